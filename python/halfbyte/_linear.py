"""A linear layer with quantized weights."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._arguments import optional_string, whole_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte._errors import ArgumentError
from halfbyte._formats import read_layer

_Array = TypeVar("_Array")
_Packed = TypeVar("_Packed", _core.Linear, _core.SvdqLinear)
_Held = TypeVar("_Held", _core.Linear, _core.SvdqLinear, _core.Experts)


class OnDevice(Generic[_Held]):
    """Packed weights, and where they lie."""

    def __init__(self, packed: _Held) -> None:
        self._packed: _Held = packed

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._packed.device)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer takes on its device."""
        return self._packed.bytes


class Layer(OnDevice[_Packed]):
    """What `Linear` and `SvdqLinear` tell about themselves."""

    def kernel(self, rows: int = 1) -> str:
        """The name of the kernel that a call with this many rows runs."""
        return self._packed.kernel(whole_number("rows", rows, 0, 2**63 - 1))

    @property
    def in_features(self) -> int:
        return self._packed.in_features

    @property
    def out_features(self) -> int:
        return self._packed.out_features


class Linear(Layer[_core.Linear]):
    """`y = x @ W.T + bias`, with W packed once for one device. Make one with `from_checkpoint`.

    A layer never changes, and may be called from several threads and streams at once.
    """

    def __init__(self, packed: _core.Linear) -> None:
        if not isinstance(packed, _core.Linear):
            raise ArgumentError("a Linear is made by Linear.from_checkpoint")
        super().__init__(packed)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Any],
        quantization_config: Mapping[str, Any],
        device: object = "cpu",
        activations: str = "auto",
        *,
        name: str | None = None,
        batch_invariant: bool = False,
        kernel: str | None = None,
    ) -> "Linear":
        """Packs one layer of an AWQ, GPTQ, AutoRound, compressed-tensors, FP8 or FP4 checkpoint.

        It also takes Nunchaku's W4A16 layers, and one expert's `blocks` and `scales` of gpt-oss.

        Args:
            tensors: The layer's arrays under their on-disk names (`qweight`, `scales`, `bias`, ...), without
                the module's prefix. None is kept. Other entries are ignored, but for those of a rotation,
                an adapter or further scales, which are refused.
            quantization_config: The checkpoint's config, in any of its spellings.
            device: "cpu", "cuda", "cuda:N" or "auto".
            activations: "float" never quantizes the input. "int8" rounds it in small blocks, on the CPU only.
                "auto" is "int8" on the CPU and "float" on a GPU. For W8A8 both are the checkpoint's rounding.
                "fp8" lets Hopper round both operands to FP8 in calls of many rows.
            name: The module's full name, for configs with rules for single modules.
            batch_invariant: Makes the bits of each output row independent of the other rows of the call.
            kernel: A name as `kernel` returns it, to use instead of the automatic choice.
        """
        name, kernel = optional_string("name", name), optional_string("kernel", kernel)
        options = _core.LinearOptions(
            resolve_device(device), resolve_activations(activations), bool(batch_invariant), kernel or ""
        )
        weights = read_layer(tensors, quantization_config, name)
        if not isinstance(weights.matrix, _core.QuantizedMatrix):
            raise ArgumentError("tensors: expected qweight or weight_packed, found only a dense weight")
        return cls(_core.Linear(weights.matrix, weights.bias, options))

    def __call__(self, x: _Array, *, stream: object = None) -> _Array:
        """Maps [..., in_features] to [..., out_features], of the same library, type and device as `x`.

        For a PyTorch or CuPy array on a GPU the work is queued on `stream`, by default that library's current
        one, and can be captured in a CUDA graph. Any other call has finished when it returns.
        """
        with Call(x, stream) as call:
            return cast(_Array, self._packed.run(call, x)[0])

    def dequantize(self) -> NDArray[np.float32]:
        """The exact weights, as float32 [out_features, in_features] on the host."""
        weight = np.empty((self.out_features, self.in_features), np.float32)
        self._packed.dequantize(weight)
        return weight

    def __repr__(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"Linear({sizes}, device={self.device!r})"
