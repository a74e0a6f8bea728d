"""A linear layer with quantized weights."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arrays, _core
from halfbyte._arguments import FLOAT_NAMES, optional_string, whole_number
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte.errors import ArgumentError
from halfbyte.formats import read_layer

_Array = TypeVar("_Array")


class Linear:
    """`y = x @ W.T + bias`, with W packed once for one device. Make one with `from_checkpoint`.

    A layer never changes, and may be called from several threads and streams at once.
    """

    def __init__(self, packed: _core.Linear) -> None:
        if not isinstance(packed, _core.Linear):
            raise ArgumentError("a Linear is made by Linear.from_checkpoint")
        self._packed = packed
        self._inputs = packed.in_features
        self._outputs = packed.out_features
        self._on_gpu = packed.device.is_cuda
        self._dtypes = ("float16", "bfloat16") if self._on_gpu else FLOAT_NAMES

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
        """Packs one layer of an AWQ, GPTQ, AutoRound or compressed-tensors checkpoint, or Nunchaku's W4A16.

        Args:
            tensors: The layer's arrays under their on-disk names (`qweight`, `scales`, `bias`, ...), without
                the module's prefix. None is kept. Other entries are ignored, but for those of a rotation,
                an adapter or further scales, which are refused.
            quantization_config: The checkpoint's config, in any of its spellings.
            device: "cpu", "cuda", "cuda:N" or "auto".
            activations: "float" never quantizes the input. "int8" rounds it in small blocks, on the CPU only.
                "auto" is "int8" on the CPU and "float" on a GPU. For W8A8 both are the checkpoint's rounding.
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
        handle = None if stream is None else _arrays.stream_handle(stream)
        library = _arrays.library_of(x)
        if library is None:
            result = self._packed.apply(_arrays.export_foreign("x", x, handle or 0), handle or 0)
            return cast(_Array, _arrays.import_foreign(result, like=x))
        if not self._check_input(library, x):
            return cast(_Array, self._run(library, x, handle or 0, queued=False))
        current = library.current_stream(x)
        if handle is None or handle == current:
            return cast(_Array, self._run(library, x, current, queued=True))
        with library.using_stream(x, handle):
            return cast(_Array, self._run(library, x, handle, queued=True))

    def dequantize(self) -> NDArray[np.float32]:
        """The exact weights, as float32 [out_features, in_features] on the host."""
        weight = np.empty((self._outputs, self._inputs), np.float32)
        self._packed.dequantize(weight)
        return weight

    def kernel(self, rows: int = 1) -> str:
        """The name of the kernel that a call with this many rows runs."""
        return self._packed.kernel(whole_number("rows", rows, 0, 2**63 - 1))

    @property
    def in_features(self) -> int:
        return self._inputs

    @property
    def out_features(self) -> int:
        return self._outputs

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._packed.device)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer takes on its device."""
        return self._packed.bytes

    def __repr__(self) -> str:
        return f"Linear(in_features={self._inputs}, out_features={self._outputs}, device={self.device!r})"

    def _check_input(self, library: _arrays.Library, x: Any) -> bool:
        """Returns whether `x` is on a GPU."""
        if x.ndim == 0 or x.shape[-1] != self._inputs:
            raise ArgumentError(f"x: expected shape [..., {self._inputs}], found {list(x.shape)}")
        if (dtype := library.dtype_name(x)) not in self._dtypes:
            raise ArgumentError(f"x: expected {' or '.join(self._dtypes)} on {self.device}, found {dtype}")
        return library.on_gpu(x)

    def _run(self, library: _arrays.Library, x: Any, stream: int, queued: bool) -> Any:
        count = math.prod(x.shape[:-1])
        rows = library.rows(x, count)
        y = library.empty(x, (count, self._outputs))
        workspace = None
        if queued and (size := self._packed.workspace_bytes(count)):
            workspace = library.export(library.empty(x, (size,), raw=True))
        self._packed.run(library.export(rows), library.export(y), stream, workspace)
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], self._outputs)
