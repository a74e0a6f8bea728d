"""What takes the place of a model's linear layers and activations."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

import halfbyte.torch
from halfbyte._errors import CheckpointError, UnsupportedError

_PACKED = (
    "this needs the dense weight of a quantized layer, which can only be called. Merging an adapter, DoRA "
    "and PiSSA need the dense model"
)


class Linear(halfbyte.torch.Linear, torch.nn.Linear):
    """Also a `torch.nn.Linear`, since PEFT wraps only the kinds of layer that it knows."""

    _is_hf_initialized = True


class Marker(torch.Tensor):
    """An empty tensor that tells models a layer's type and device. Computing with it is an error."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An empty matrix fits no GEMM or sum, but it does have decompositions and norms.
        if getattr(function, "__name__", "").startswith(("linalg_", "svd")):
            raise UnsupportedError(_PACKED)
        try:
            result = super().__torch_function__(function, types, args, kwargs)
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            raise UnsupportedError(_PACKED) from error
        if isinstance(result, Marker):
            with torch._C.DisableTorchFunctionSubclass():
                if result.numel():  # As from `x.type_as(weight)`.
                    return result.as_subclass(torch.Tensor)
        return result

    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()


class ScaledActivation(torch.nn.Module):
    """AWQ divides an activation's output by `scales` where no weight before it could take them."""

    def __init__(self, act: torch.nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass with a `forward` of its own may do anything with its weight."""
    # Falcon's only spells the same GEMM differently.
    plain = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return plain or isinstance(module, Conv1D)


def dense_weight(module: torch.nn.Module) -> torch.Tensor:
    """[out_features, in_features]"""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def replace_linear(model: torch.nn.Module, name: str, layer: Linear) -> None:
    dense = model.get_submodule(name)
    if not is_linear(dense):
        raise UnsupportedError(f"only linear layers can be quantized, and this is a {type(dense).__name__}")
    check_layer(layer, dense)
    # With two axes, since a model's `_init_weights` may ask for its number of inputs.
    weight = dense.weight.detach().new_empty(0, 1)
    layer.register_buffer("weight", weight.as_subclass(Marker), persistent=False)
    layer.register_buffer("bias", None if dense.bias is None else weight.new_empty(0), persistent=False)
    model.set_submodule(name, layer.train(dense.training))


def check_layer(layer: Linear, dense: torch.nn.Module) -> None:
    check_shape((layer.out_features, layer.in_features), dense_weight(dense).shape)
    check_bias("bias" in layer._tensors, getattr(dense, "bias", None) is not None)


def check_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if list(found) != list(expected):
        raise CheckpointError(
            f"expected a layer of shape {list(expected)}, as in config.json, found {list(found)}"
        )


def check_bias(found: bool, expected: bool) -> None:
    if expected and not found:
        raise CheckpointError("no bias, though the model in config.json has one")


def scale_activation(model: torch.nn.Module, name: str, scales: torch.Tensor) -> None:
    """The loader then fills in the scales, as it does any dense tensor."""
    act, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if next(act.parameters(), None) is not None or "weight" in act._buffers:
        raise UnsupportedError(f"activation scales are not supported on a {type(act).__name__}")
    if not any(getattr(layer, "in_features", None) == len(scales) for layer in parent.children()):
        raise CheckpointError(f"expected a scale for each input of the next layer, found {len(scales)}")
    if not (scales.is_floating_point() and scales.isfinite().all() and scales.all()):
        raise CheckpointError("expected finite floats other than 0")
    model.set_submodule(name, ScaledActivation(act, torch.empty_like(scales, device="meta")))
