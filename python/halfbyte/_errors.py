"""What halfbyte raises. Every message is one line."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_MESSAGE = 900


class Error(Exception):
    """The base of every halfbyte error."""

    def __str__(self) -> str:
        """A message may quote a file, so its middle is left out if it is long."""
        text = " ".join(super().__str__().splitlines())
        end = _LONGEST_MESSAGE // 3
        return text if len(text) <= _LONGEST_MESSAGE else f"{text[: 2 * end]} ... {text[-end:]}"


class ArgumentError(Error, ValueError):
    """A wrong argument. The message names it, what was expected and what was found."""


class CheckpointError(Error):
    """A checkpoint that is damaged or contradicts itself."""


class UnsupportedError(Error):
    """A valid format, architecture or option that halfbyte does not run."""


class DeviceError(Error):
    """A device that is missing, or a failure reported by its driver."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. Existing objects stay usable."""


class CheckpointWarning(UserWarning):
    """A checkpoint that loads, but may not hold what its author meant."""


@contextmanager
def blame(kind: type[Error], prefix: str = "") -> Iterator[None]:
    """An ArgumentError from inside becomes one of this kind, with `prefix` before its message."""
    try:
        yield
    except ArgumentError as error:
        raise kind(f"{prefix}{error}") from None
