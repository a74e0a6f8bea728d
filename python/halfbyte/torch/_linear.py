"""The weight-only linear layer, as an operator and as a module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from halfbyte import _core, _linear
from halfbyte._arguments import dtype_name, optional_string
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte._errors import ArgumentError
from halfbyte._formats.layers import StoredLayer, Weights
from halfbyte._formats.loose import loose_layer, read_method
from halfbyte._formats.method import Method
from halfbyte.torch._library import DTYPES, Sizes, current_stream, define, needs_dispatcher, new_empty
from halfbyte.torch._module import (
    PackedModule,
    Tensors,
    check_tensor,
    fake_output,
    host_copy,
    packed_of,
    torch_device,
)


class PackedLinear:
    """The fast path: it checks tensors itself and passes their addresses, without a `Call`."""

    __slots__ = (
        "_device",
        "_dtypes",
        "_gpu",
        "_inputs",
        "_last",
        "_needs_workspace",
        "_run_at",
        "layer",
        "outputs",
    )

    def __init__(self, layer: _core.Linear) -> None:
        self.layer = layer
        self.outputs = layer.out_features
        self._inputs = layer.in_features
        self._run_at = layer.run_at
        self._device = torch.device(str(layer.device))
        self._gpu = self._device.index  # None on the CPU.
        self._dtypes = {t: code for t, code in DTYPES.items() if self._gpu is None or t != torch.float32}
        self._needs_workspace = layer.workspace_bytes(1 << 20) > 0
        self._last = self._sizes((self._inputs,))

    def run(self, x: torch.Tensor) -> torch.Tensor:
        last_shape, rows, shape, strides = self._last
        if x.shape != last_shape:
            if x.shape[-1:] != (self._inputs,):
                raise self._error(x)
            _, rows, shape, strides = self._last = self._sizes(x.shape)
        dtype = self._dtypes.get(x.dtype)
        if dtype is None or x.device != self._device:
            raise self._error(x)
        stride = self._inputs
        if not x.is_contiguous():
            x = x if x.ndim == 2 else x.reshape(rows, self._inputs)
            if x.stride(1) != 1 or (rows > 1 and x.stride(0) < self._inputs):
                x = x.contiguous()
            stride = x.stride(0) if rows > 1 else stride
        y = new_empty(x, self._gpu, shape, strides)
        if self._gpu is None:
            self._run_at(dtype, rows, x.data_ptr(), stride, y.data_ptr(), 0, 0, 0)
            return y
        address = size = 0
        if self._needs_workspace:
            size = self.layer.workspace_bytes(rows)
            workspace = x.new_empty(size, dtype=torch.uint8)
            address = workspace.data_ptr()
        self._run_at(
            dtype, rows, x.data_ptr(), stride, y.data_ptr(), current_stream(self._gpu), address, size
        )
        return y

    def _sizes(self, input_shape: Sizes) -> tuple[Sizes, int, Sizes, Sizes]:
        """That shape, its rows, and the output's shape and strides."""
        shape = (*input_shape[:-1], self.outputs)
        strides = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return input_shape, math.prod(shape[:-1]), shape, strides

    def _error(self, x: torch.Tensor) -> ArgumentError:
        if x.shape[-1:] != (self._inputs,):
            return ArgumentError(f"x: expected shape [..., {self._inputs}], found {list(x.shape)}")
        if x.device != self._device:
            return ArgumentError(f"x: expected a tensor on {self._device}, found one on {x.device}")
        names = " or ".join(code.name for code in self._dtypes.values())
        return ArgumentError(f"x: expected {names} on {self._device}, found {dtype_name(x.dtype)}")


def _run(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    packed = packed_of(handle)
    if not isinstance(packed, PackedLinear) or packed.outputs != out_features:
        raise ArgumentError(f"handle: expected that of a Linear with {out_features} outputs, found another")
    return packed.run(x)


_OPERATOR = define("linear(Tensor x, Tensor handle, int out_features) -> Tensor", _run, fake_output)


@dataclass(frozen=True)
class Shard:
    """The part of a layer that one rank runs. Of the shards of the inputs, the first has the bias."""

    axis: Literal["outputs", "inputs"]
    first: int
    count: int

    def cut(self, weights: Weights) -> Weights:
        matrix, bias, part = weights.matrix, weights.bias, slice(self.first, self.first + self.count)
        outputs = self.axis == "outputs"
        if isinstance(matrix, _core.QuantizedMatrix):
            matrix = (_core.slice_outputs if outputs else _core.slice_inputs)(matrix, self.first, self.count)
        else:
            matrix = np.ascontiguousarray(matrix[part] if outputs else matrix[:, part])
        if bias is not None and outputs:
            return Weights(matrix, bias[part])
        return Weights(matrix, None if self.first else bias)


class Linear(PackedModule):
    """`y = x @ W.T + bias` with quantized weights, in place of `torch.nn.Linear`.

    Make one with `from_checkpoint`. Its state is the checkpoint's tensors, under their on-disk names.
    """

    def __init__(
        self,
        tensors: Tensors,
        method: Method,
        name: str | None,
        activations: str,
        batch_invariant: bool = False,
        shard: Shard | None = None,
        warned: set[str] | None = None,
    ) -> None:
        """A layer on the meta device, which keeps `tensors` themselves. `warned` is as in StoredLayer."""
        if not isinstance(method, Method):
            raise ArgumentError("a Linear is made by Linear.from_checkpoint")
        super().__init__(tensors)
        resolve_activations(activations)
        self._method, self._name, self._shard = method, name, shard
        self._activations, self._batch_invariant = activations, batch_invariant
        self._warned = set() if warned is None else warned
        description = self._stored(tensors).describe()
        if description.format.dense:
            raise ArgumentError("tensors: expected qweight or weight_packed, found only a dense weight")
        self._layout = f"{description.format.bits}-bit {description.layout}"
        self._shape = description.format.out_features, description.format.in_features
        self.out_features, self.in_features = self._shape
        if shard:
            setattr(self, "out_features" if shard.axis == "outputs" else "in_features", shard.count)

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
    ) -> "Linear":
        """As `halfbyte.Linear.from_checkpoint`, but that the layer keeps a copy of its tensors on the host.

        On the device "meta" nothing is packed until the layer is moved.
        """
        name = optional_string("name", name)
        target = torch_device(device)
        method = read_method(quantization_config)
        stored = loose_layer(tensors, method, name).tensors
        kept = {key: host_copy(key, tensors[key]) for key in tensor_names(method, name) if key in stored}
        layer = cls(kept, method, name, activations, bool(batch_invariant))
        layer._place(target)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if needs_dispatcher(x) or self._packed is None:
            check_tensor(x)
            return _OPERATOR(x, self.handle, self.out_features)
        return self._packed.run(x)

    def dequantize(self) -> torch.Tensor:
        """The exact weights, as float32 [out_features, in_features] on the CPU."""
        return torch.from_numpy(self._layer().dequantize())

    def kernel(self, rows: int = 1) -> str:
        """The name of the kernel that a call with this many rows runs."""
        return self._layer().kernel(rows)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer takes on its device."""
        return 0 if self._packed is None else self._layer().nbytes

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._layout}"

    def _layer(self) -> _linear.Linear:
        return _linear.Linear(self._placed().layer)

    def _sharded(self, shard: Shard) -> "Linear":
        """A part of this layer, on the meta device."""
        if self._shard:
            raise ArgumentError("layer: expected a whole layer, found a shard")
        options = self._activations, self._batch_invariant
        return Linear(self._tensors, self._method, self._name, *options, shard, self._warned)

    def _stored(self, tensors: Tensors) -> StoredLayer:
        return replace(loose_layer(tensors, self._method, self._name), warned=self._warned)

    def _pack(self, tensors: Tensors, device: torch.device) -> PackedLinear:
        weights = self._stored(tensors).weights()
        matrix = weights.matrix
        if not isinstance(matrix, _core.QuantizedMatrix):
            raise ArgumentError("tensors: expected quantized weights, found dense ones")
        if (shape := (matrix.format.out_features, matrix.format.in_features)) != self._shape:
            raise ArgumentError(
                f"tensors: expected a layer of shape {list(self._shape)}, found {list(shape)}"
            )
        if self._shard:
            weights = self._shard.cut(weights)
            assert isinstance(weights.matrix, _core.QuantizedMatrix)
            matrix = weights.matrix
        options = _core.LinearOptions(
            resolve_device(device), resolve_activations(self._activations), self._batch_invariant
        )
        return PackedLinear(_core.Linear(matrix, weights.bias, options))


def tensor_names(method: Method, module: str | None) -> list[str]:
    """Those that can belong to a layer. The other layouts' codes are among them, for a better error."""
    scheme = method.scheme(module)
    return list(
        dict.fromkeys(("qweight", "weight_packed", "weight", scheme.packed_name, *scheme.side_names, "bias"))
    )
