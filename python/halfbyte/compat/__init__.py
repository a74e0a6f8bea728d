"""The entry points of other kernel packages, under their own names."""
