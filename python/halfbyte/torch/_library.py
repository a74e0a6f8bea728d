"""Registering operators as `torch.ops.halfbyte`, and calling them without PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from halfbyte._arguments import FLOAT_TYPES
from halfbyte._arrays import TORCH
from halfbyte._errors import UnsupportedError

Sizes = tuple[int, ...]

DTYPES = {getattr(torch, name): dtype for name, dtype in FLOAT_TYPES.items()}

_LIBRARY = torch.library.Library("halfbyte", "FRAGMENT")

# Bound once, since a call has a few microseconds in all.
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], replayable: bool = True) -> Any:
    """Registers an operator for the CPU and CUDA, and returns it.

    It can be traced with inputs that need gradients, but running its backward pass is an error.
    `torch.compile` leaves one that is not `replayable` out of its CUDA graphs, from PyTorch 2.8 on.
    """
    unsafe = None if replayable else getattr(torch.Tag, "cudagraph_unsafe", None)
    operator = _register(schema, run, fake, *([] if unsafe is None else [unsafe]))
    if not operator._schema.is_mutable:
        torch.library.register_autograd(operator, _backward, setup_context=_note_inputs, lib=_LIBRARY)
    return operator


def needs_dispatcher(x: torch.Tensor) -> bool:
    """Whether PyTorch has to see a call on `x`. If not, calling the operator's function saves host time."""
    return bool(
        _is_compiling()
        or type(x) is not torch.Tensor
        or (x.requires_grad and _is_grad_enabled())
        or _dispatch_modes()
        or _is_tracing()
        or _is_transformed()
    )


# What PyTorch's own generated code calls. Bound here, it saves the look-up in each call.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", TORCH.current_stream)

# PyTorch's generated code allocates with this, on the current GPU, in a third of the time of `new_empty`.
_empty_on_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_gpu = getattr(torch._C, "_cuda_getDevice", lambda: -1)


def new_empty(x: torch.Tensor, gpu: int | None, shape: Sizes, strides: Sizes) -> torch.Tensor:
    """A tensor like `x`, which is on that GPU or on the CPU. `strides` are the contiguous ones."""
    if gpu is None or _empty_on_gpu is None or gpu != _current_gpu():
        return x.new_empty(shape)
    y: torch.Tensor = _empty_on_gpu(shape, strides, x.dtype)
    return y


def _register(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, key)
    operator = getattr(torch.ops.halfbyte, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(x.shape, x.dtype) if getattr(x, "requires_grad", False) else None for x in inputs]


def _backward(ctx: Any, gradient: torch.Tensor, *others: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if x is None else _NO_GRADIENT(gradient, *x) for x in ctx.inputs)


def _refuse_gradient(*arguments: Any) -> torch.Tensor:
    raise UnsupportedError("halfbyte's operators have no backward pass")


# torch.compile traces the backward pass whether or not it will run, so the error has to wait in an operator.
_NO_GRADIENT = _register(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
