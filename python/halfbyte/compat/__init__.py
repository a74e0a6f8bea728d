"""The entry points of other kernel packages, under their own names."""

__all__: list[str] = []
