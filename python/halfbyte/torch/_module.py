"""Modules whose weights are packed in halfbyte's memory.

An operator's arguments are tensors and numbers, so a module stands for its packed weights by a *handle*: a
buffer with one integer. Compiled code takes it as an input, like a weight, and so serves every layer of that
shape. It lies on the layer's device, since an input on the host would rule out CUDA graphs.

The replay of a CUDA graph runs no Python, and `torch.compile` chooses the graph by the addresses of the
buffers. So once a graph has captured a handle, its address never stands for other weights.
"""

import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from halfbyte._arrays import to_numpy
from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError, DeviceError, Error, UnsupportedError
from halfbyte._formats.tensors import E4M3, E8M0

Tensors = dict[str, torch.Tensor]

META = torch.device("meta")


class _Entry:
    """Holds the handle's memory, so that no other tensor takes its address while it is listed."""

    def __init__(self, packed: Any, device: torch.device) -> None:
        number = secrets.randbits(63)  # A handle that was saved must name nothing in another process.
        self.packed = packed
        self.captured = False
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], dtype=torch.int64, device=device)
        _by_number[number] = _by_address[self.handle.data_ptr()] = self


_by_number: "weakref.WeakValueDictionary[int, _Entry]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[int, _Entry]" = weakref.WeakValueDictionary()
_captured: list[torch.Tensor] = []  # Never freed, so that no later handle gets one of their addresses.


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor would now go into a CUDA graph."""
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def packed_of(handle: torch.Tensor) -> Any:
    """What `_pack` returned. Only a copy of a handle has to be read, which waits for its device."""
    entry = _by_address.get(handle.data_ptr())
    if entry is None and handle.dtype == torch.int64 and handle.shape == (1,):
        if is_capturing(handle):
            raise UnsupportedError('a CUDA graph cannot take a copy of a handle; use mode="reduce-overhead"')
        entry = _by_number.get(handle.item())
    if entry is None:
        raise ArgumentError("handle: expected that of a layer, found none that is alive and has not moved")
    if not entry.captured and is_capturing(handle):
        entry.captured = True
        _captured.append(entry.handle)
    return entry.packed


def check_tensor(x: object, name: str = "x") -> None:
    if not isinstance(x, (torch.Tensor, torch.fx.Proxy)):
        raise ArgumentError(f"{name}: expected a tensor, found {type(x).__name__}")


def check_device(x: torch.Tensor, handle: torch.Tensor) -> None:
    if x.device != handle.device:
        raise ArgumentError(f"x: expected a tensor on {handle.device}, found one on {x.device}")


def fake_output(x: torch.Tensor, handle: torch.Tensor, out_features: int, *others: Any) -> torch.Tensor:
    """What a layer's operator gives while it is traced."""
    check_device(x, handle)
    return x.new_empty((*x.shape[:-1], out_features))


def torch_device(device: object) -> torch.device:
    """A device that halfbyte can use, or "meta". As in PyTorch, "cuda" is the current GPU."""
    if str(device) == "meta":
        return META
    name = f"cuda:{device}" if type(device) is int else str(device)
    resolved = torch.device(str(resolve_device(name)))
    if resolved.type == "cuda" and ":" not in name:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def host_copy(name: str, value: Any) -> torch.Tensor:
    """A contiguous tensor on the CPU with the values of an array of any library."""
    if isinstance(value, torch.Tensor) and not value.is_meta:
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    array = to_numpy(name, value).copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.name in (E4M3, E8M0):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


class PackedModule(torch.nn.Module):
    """Keeps a checkpoint's tensors on the host, as its state, and packs them for the device it is moved to.

    A subclass defines `_pack`, and calls `_place` at the end of its constructor. Its `forward` passes
    `handle` to an operator, or uses `_packed` where `needs_dispatcher` allows that.
    """

    def __init__(self, tensors: Tensors) -> None:
        torch.nn.Module.__init__(self)  # Not that of another base, which would make dense weights.
        self._tensors = tensors
        self._packed: Any = None  # None on the meta device.
        self._entry: _Entry | None = None
        self.register_buffer("handle", torch.empty(1, dtype=torch.int64, device=META), persistent=False)

    @property
    def device(self) -> torch.device:
        return META if self._entry is None else self._entry.handle.device

    def _pack(self, tensors: Tensors, device: torch.device) -> Any:
        """Whatever the module's operator needs to run these tensors on the CPU or a GPU."""
        raise NotImplementedError

    def _placed(self) -> Any:
        if self._packed is None:
            raise DeviceError("the layer is on the meta device: move it to the CPU or a GPU first")
        return self._packed

    def _place(self, device: torch.device, tensors: Tensors | None = None) -> None:
        """Packs anew. If that fails, the module stays as it was."""
        tensors = self._tensors if tensors is None else tensors
        self._enter(None if device == META else _Entry(self._pack(tensors, device), device))
        self._tensors = tensors

    def _hold(self, packed: Any, device: torch.device) -> None:
        """In place of `_place`, for a module that has packed its weights itself."""
        self._enter(_Entry(packed, device))

    def _swap(self, packed: Any) -> None:
        """Runs `packed` from now on, on the same device."""
        if self._entry is None or self._entry.captured:
            self._enter(_Entry(packed, self.device))
        else:  # A new handle would cost a copy to the device.
            self._packed = self._entry.packed = packed

    def _enter(self, entry: _Entry | None) -> None:
        self._entry = entry
        self._packed = entry.packed if entry else None
        self._buffers["handle"] = entry.handle if entry else torch.empty(1, dtype=torch.int64, device=META)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `cuda` and `half` call. The stored tensors keep their types."""
        try:
            device = fn(torch.empty(0, device=self.device)).device
        except NotImplementedError:  # Nothing can be copied from the meta device.
            device = fn(torch.empty(0, device="cpu")).device
        if device != self.device:
            self._place(torch_device(device))
        handle = self._buffers["handle"]
        return super()._apply(lambda tensor: tensor if tensor is handle else fn(tensor), recurse)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {prefix + name: name for name in self._tensors}
        others = {key: value for key, value in state_dict.items() if key not in own}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in own if key not in state_dict)
        try:
            self._replace({name: state_dict[key] for key, name in own.items() if key in state_dict})
        except Error as error:
            error_msgs.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")

    def _replace(self, values: Mapping[str, Any]) -> None:
        tensors = {name: host_copy(name, value) for name, value in values.items()}
        for name, tensor in tensors.items():
            if tensor.shape != (shape := self._tensors[name].shape):
                raise ArgumentError(f"{name}: expected shape {list(shape)}, found {list(tensor.shape)}")
        if tensors:
            self._place(self.device, self._tensors | tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None, "_entry": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A shallow copy shares the table of buffers, and `torch.load` may have moved every tensor.
        super().__setstate__({**state, "_buffers": dict(state["_buffers"])})
        tensors = {name: tensor.cpu() for name, tensor in self._tensors.items()}
        self._place(torch_device(self.handle.device), tensors)
