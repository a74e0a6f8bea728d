"""`halfbyte bench`. Its options and its JSON are public; these modules are not."""

__all__: list[str] = []
