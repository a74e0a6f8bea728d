"""The kind of case that is one call of an operator, and knows how to measure itself."""

from abc import ABC, abstractmethod
from typing import Any


class OperatorCase(ABC):
    """Timed in microseconds. The methods run in workers, so an instance must survive pickling."""

    name: str
    peers: tuple[str, ...] = ()

    @abstractmethod
    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        """Checks and times halfbyte. Returns `value`, `baselines` by name, and any other facts."""

    def time_peer(self, name: str, device: str, rotation_bytes: int) -> float:
        """Checks and times one of `peers`."""
        raise NotImplementedError(name)
