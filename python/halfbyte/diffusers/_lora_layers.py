"""One LoRA in a model's layers: as further ranks of a low-rank branch where it can be, and else beside it."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.nn import functional

from halfbyte import _core
from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._dense import dense_layer, dense_sources
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._lora_changes import FLUX_INPUT, Change
from halfbyte.diffusers._side_loras import SideLora, side_loras
from halfbyte.torch import SvdqLinear


def add_lora(
    model: torch.nn.Module, layers: Sequence[Layer], key: str, changes: Mapping[str, Change]
) -> tuple[str, ...]:
    """At strength 0. Gives the names of the layers that have it. If it fails, none has."""
    changed: list[str] = []
    try:
        for layer in layers:
            if any(source in changes for source in layer.sources):
                _add(model, layers, layer, key, changes)
                changed.append(layer.name)
    except BaseException:
        remove_lora(model, changed, key)
        raise
    return tuple(changed)


def set_strength(model: torch.nn.Module, names: Iterable[str], key: str, strength: float) -> None:
    for module in map(model.get_submodule, names):
        if key in side_loras(module):
            side_loras(module)[key].set_strength(strength)
        else:
            module.set_lora_strength(key, strength)


def remove_lora(model: torch.nn.Module, names: Iterable[str], key: str) -> None:
    for module in map(model.get_submodule, names):
        if key in side_loras(module):
            del side_loras(module)[key]
        else:
            module.unload_lora(key)


def _add(
    model: torch.nn.Module, layers: Sequence[Layer], layer: Layer, key: str, changes: Mapping[str, Change]
) -> None:
    module = model.get_submodule(layer.name)
    if (
        layer.name == FLUX_INPUT
        and layer.kind != "dense"
        and changes[FLUX_INPUT].down.shape[1] > layer.in_features
    ):
        raise UnsupportedError(f"the LoRA widens {FLUX_INPUT}, which this checkpoint has quantized")
    parts = [
        (rows, changes[source])
        for source, rows in zip(layer.sources, layer.rows, strict=True)
        if source in changes
    ]
    down, up = _stacked(layer, parts)
    bias = torch.zeros(layer.out_features)
    for rows, change in parts:
        if change.bias is not None and not layer.first_input:
            bias[rows] = change.bias
    is_dora = any(change.magnitude is not None for _, change in parts)
    if not is_dora and not bias.any() and _has_room(module, len(down)):
        module.load_lora(key, down, up, 0.0)
        return
    norms = _dora_norms(model, layers, layer, changes) if is_dora else None
    layer_bias = dense_layer(module, loras=False)[1] if is_dora else None
    side = SideLora(down, up, bias if bias.any() else None, norms, layer_bias)
    side_loras(module)[key] = side.to(model.device, model.dtype)


def _has_room(module: torch.nn.Module, rank: int) -> bool:
    """A DoRA scales the whole branch, but must not scale a LoRA that comes after it."""
    if not isinstance(module, SvdqLinear) or any(lora.is_dora for lora in side_loras(module).values()):
        return False
    return module.layer.weight_type != "int8" and -(-module.layer.rank // 16) * 16 + rank <= _core.MAX_RANK


def _stacked(layer: Layer, parts: list[tuple[torch.Tensor, Change]]) -> tuple[torch.Tensor, torch.Tensor]:
    """One down and up matrix for the layer. Sources with the same down matrix share its ranks."""
    downs: list[torch.Tensor] = []
    ups: list[torch.Tensor] = []
    for rows, change in parts:
        down = change.down
        if layer.kind != "dense":
            down = functional.pad(down, (0, layer.inputs.stop - down.shape[1]))[:, layer.inputs]
        if not downs or not torch.equal(down, downs[-1]):
            downs.append(down)
            ups.append(down.new_zeros(layer.out_features, len(down)))
        ups[-1][rows] = change.up
    return torch.cat(downs), torch.cat(ups, dim=1)


def _dora_norms(
    model: torch.nn.Module, layers: Sequence[Layer], layer: Layer, changes: Mapping[str, Change]
) -> torch.Tensor:
    """As `SideLora` takes them. A norm covers all the inputs of a source, which two layers may share."""
    dense = dense_sources(model, [each for each in layers if each.sources == layer.sources], loras=False)
    norms = torch.tensor([1.0, 1.0, 0.0, 0.0])[:, None].repeat(1, layer.out_features)
    for source, rows in zip(layer.sources, layer.rows, strict=True):
        if source in changes and (change := changes[source]).magnitude is not None:
            weight, down, up = dense[f"{source}.weight"], change.down, change.up
            shared = min(weight.shape[1], down.shape[1])
            linear = 2 * (weight[:, :shared] @ down[:, :shared].T * up).sum(1)
            square = (up @ (down @ down.T) * up).sum(1)
            norms[:, rows] = torch.stack((change.magnitude, weight.square().sum(1), linear, square))
    return norms
