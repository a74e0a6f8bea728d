"""The two functions of AutoAWQ's extension `awq_v2_ext`, for PyTorch tensors on the CPU or a GPU.

    from halfbyte.compat import awq as awq_v2_ext

Their weights arrive on every call, in the `gemv_fast` layout. Each set is packed at its first call, again
when it has changed, and dropped with its memory. To find a change, a call compares the tensors with copies,
which on a GPU waits for the device. `freeze` ends that.
"""

import math
import re
import weakref
from dataclasses import dataclass

import torch

from halfbyte import _core
from halfbyte._arguments import whole_number
from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats import read_layer
from halfbyte.torch._library import define, needs_dispatcher
from halfbyte.torch._linear import PackedLinear
from halfbyte.torch._module import is_capturing

__all__ = ["forget", "freeze", "gemm_forward_cuda_prefill", "gemv_forward_cuda_decode"]

_NAMES = ("qweight", "scales", "offsets")


@dataclass(frozen=True, slots=True)
class _Repacked:
    layer: PackedLinear
    versions: list[int]
    copies: list[torch.Tensor]
    watchers: list["weakref.ref[torch.UntypedStorage]"]

    def differs(self, weights: tuple[torch.Tensor, ...]) -> bool:
        if not self.copies:
            return False
        changes = [(_words(tensor) != copy).any() for tensor, copy in zip(weights, self.copies, strict=True)]
        return bool(torch.stack(changes).any())  # One wait for all three.


# By where the tensors lie, since callers also pass new views such as `self.qweight.data`.
_repacked: dict[tuple[object, ...], _Repacked] = {}
_frozen = False


def gemm_forward_cuda_prefill(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """Maps [..., K] to [..., N]. The groups, of 128, 64 or 32, follow from the shape of `scales`."""
    _check_tensors(x, qweight, scales, offsets)
    rows_at_128 = 8 * math.ceil(qweight.shape[1] / 1024)
    group_size = {2 * rows_at_128: 64, 4 * rows_at_128: 32}.get(scales.shape[0], 128)
    return (_OPERATOR if needs_dispatcher(x) else _run)(x, qweight, scales, offsets, group_size)


def gemv_forward_cuda_decode(
    x: torch.Tensor,
    qweight: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor,
    m: int,
    n: int,
    k: int,
    group_size: int,
) -> torch.Tensor:
    """The GEMM of `gemm_forward_cuda_prefill`. `m`, `n` and `k` must agree with the tensors."""
    _check_tensors(x, qweight, scales, offsets)
    sizes = math.prod(x.shape[:-1]), 4 * qweight.shape[0], qweight.shape[1]
    if (m, n, k) != sizes:
        raise ArgumentError(f"m, n, k: expected {sizes} as the tensors have, found {(m, n, k)}")
    if type(group_size) is not int or group_size < 1:
        group_size = whole_number("group_size", group_size, 1)
    return (_OPERATOR if needs_dispatcher(x) else _run)(x, qweight, scales, offsets, group_size)


def forget() -> None:
    """Drops all packed weights. The next call packs its own again."""
    _repacked.clear()


def freeze() -> None:
    """Promises that weights change only by writes that PyTorch counts, or else are followed by `forget`.

    For the rest of the process, calls then keep no copies, never wait, and can be captured in a CUDA graph.
    """
    global _frozen
    if not _frozen:
        _frozen = True
        forget()


def _check_tensors(x: object, *weights: object) -> None:
    if not isinstance(x, torch.Tensor):
        raise ArgumentError(f"x: expected a tensor, found {type(x).__name__}")
    for name, tensor in zip(_NAMES, weights, strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{name}: expected a tensor, found {type(tensor).__name__}")
        if tensor.ndim != 2:
            raise ArgumentError(f"{name}: expected a matrix, found shape {list(tensor.shape)}")


def _run(
    x: torch.Tensor, qweight: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, group_size: int
) -> torch.Tensor:
    if not _frozen and is_capturing(qweight):
        raise UnsupportedError(
            "a CUDA graph would not notice changed weights; call halfbyte.compat.awq.freeze() before the "
            "first call, to promise that they stay as they are"
        )
    weights = qweight, scales, offsets
    key = (
        group_size,
        *[(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in weights],
    )
    versions = [0 if tensor.is_inference() else tensor._version for tensor in weights]
    repacked = _repacked.get(key)
    if repacked is None or repacked.versions != versions or repacked.differs(weights):
        layer = _pack(qweight, scales, offsets, group_size)
        copies = [] if _frozen else [_words(tensor).clone() for tensor in weights]
        watchers = [
            weakref.ref(tensor.untyped_storage(), lambda _: _repacked.pop(key, None)) for tensor in weights
        ]
        repacked = _repacked[key] = _Repacked(layer, versions, copies, watchers)
    return repacked.layer.run(x)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits, which compare quickly, and are equal where they are NaN."""
    flat = tensor.detach().contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() % 4 else flat).view(torch.int64)


def _pack(
    qweight: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, group_size: int
) -> PackedLinear:
    if is_capturing(qweight):
        raise ArgumentError(
            "qweight: expected weights that were used before the graph's capture, found new ones"
        )
    config = {"quant_method": "awq", "version": "gemv_fast", "group_size": group_size}
    try:
        matrix = read_layer({"qweight": qweight, "scales": scales, "qzeros": offsets}, config, None).matrix
    except CheckpointError as error:
        message = str(error).partition("gemv_fast: ")[2] or str(error)
        raise ArgumentError(re.sub("qzeros( or scaled_zeros)?", "offsets", message)) from None
    assert isinstance(matrix, _core.QuantizedMatrix)
    options = _core.LinearOptions(resolve_device(qweight.device), _core.Activations.floating)
    return PackedLinear(_core.Linear(matrix, None, options))


_OPERATOR = define(
    "awq_linear(Tensor x, Tensor qweight, Tensor scales, Tensor offsets, int group_size) -> Tensor",
    _run,
    lambda x, qweight, *others: x.new_empty((*x.shape[:-1], 4 * qweight.shape[0])),
    replayable=False,  # A replay would not look for changed weights.
)
