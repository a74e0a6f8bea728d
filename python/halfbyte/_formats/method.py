"""What each quantization method provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError

Arrays = dict[str, NDArray[Any]]
Parsed = tuple[_core.ParsedLayer, list[str]]


class Scheme(ABC):
    """How one module's tensors are to be read."""

    packed_name: ClassVar[str]
    """The tensor of codes. A module that has it is quantized."""

    side_names: ClassVar[tuple[str, ...]]
    """The other tensors that the module may have, without its bias."""

    takes_bytes: ClassVar[bool] = False
    """Whether its tensors may be 8-bit floats, and uint8 means bytes rather than words of codes."""

    bits: int

    @property
    @abstractmethod
    def layout(self) -> str:
        """The packing's name, such as "awq gemm"."""

    @abstractmethod
    def parse(self, arrays: Arrays) -> Parsed:
        """The layer and any warnings. The packed tensor is only looked at for its shape."""


class Method(ABC):
    """A parsed `quantization_config`. The tensors decide whether a module is quantized; this says how."""

    code_types: ClassVar[tuple[str, ...]] = ()
    """A plain `weight` of one of these types holds codes."""

    @abstractmethod
    def scheme(self, module: str | None) -> Scheme:
        """The scheme of a module that is stored quantized. None stands for a module of unknown name."""

    @abstractmethod
    def quantizes(self, module: str) -> bool | None:
        """Whether the config says that a linear layer is quantized. None if it can be read either way."""


def checked_bits(bits: int | None) -> int:
    if bits is None:
        raise CheckpointError("bits is missing")
    if bits not in (2, 3, 4, 8):
        raise UnsupportedError(f"{bits}-bit weights are not supported, only 2, 3, 4 and 8 bits")
    return bits


def default_group_size(scales: NDArray[Any] | None, group_axis: int) -> int:
    """Writers leave the size out when it is their default, which is one group for some and 128 for others."""
    return 128 if scales is not None and scales.ndim == 2 and scales.shape[group_axis] > 1 else -1
