"""Which of the model's modules each key of a LoRA is for. diffusers translates the original FLUX.1 names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from diffusers.loaders import FluxLoraLoaderMixin

from halfbyte._errors import CheckpointError

_KEY = re.compile(
    r"(?:(?:transformer|unet|diffusion_model|base_model\.model)\.|lora_(?:unet|transformer)_)*(?P<name>.+?)\.(?:"
    r"(?P<down>(?:lora_A|lora[._]down|down)(?:\.default)?\.weight)"
    r"|(?P<up>(?:lora_B|lora[._]up|up)(?:\.default)?\.weight)"
    r"|(?P<bias>lora_B(?:\.default)?\.bias)"
    r"|(?P<magnitude>lora_magnitude_vector(?:\.default)?(?:\.weight)?)"
    r"|(?P<alpha>alpha)|(?P<norm>weight))"
)

# The outputs of a single block's first layer in FLUX.1, the only height at which diffusers cuts that up.
_PROBE_ROWS = 7 * 3072


@dataclass(frozen=True)
class Targets:
    """What a LoRA can change in a model, under diffusers' names."""

    shapes: Mapping[str, tuple[int, int]]
    """The outputs and inputs of each linear layer."""

    norms: Mapping[str, torch.Tensor]
    """The weight of each Q and K norm."""

    is_flux: bool


@dataclass(frozen=True)
class Group:
    """The keys that share a name."""

    modules: tuple[str, ...]
    """Those whose outputs its up matrix stacks."""

    swapped: bool = False
    """Whether the two halves of the outputs are in the other order than in diffusers."""

    keys: dict[str, str] = field(default_factory=dict)
    """For "down", "up", "bias", "magnitude" and "alpha", or for "norm"."""


def group_keys(keys: Iterable[str], targets: Targets) -> tuple[list[Group], list[str]]:
    """The groups, and the keys that have no place."""
    own = {name.replace(".", "_"): name for name in (*targets.shapes, *targets.norms)}
    groups: dict[str, Group | None] = {}
    unknown = []
    for key in keys:
        group = None
        if match := _KEY.fullmatch(key):
            if (name := match["name"].replace(".", "_")) not in groups:
                groups[name] = Group((own[name],)) if name in own else _translated(match["name"], targets)
            group, role = groups[name], str(match.lastgroup)
        if group is None or (role == "norm") != (group.modules[0] in targets.norms):
            unknown.append(key)
        elif (other := group.keys.setdefault(role, key)) != key:
            raise CheckpointError(f"{key} and {other} name the same tensor")
    return [group for group in groups.values() if group and group.keys], unknown


def _translated(name: str, targets: Targets) -> Group | None:
    """Has diffusers convert a LoRA whose rows are numbered, and sees where they go.

    Converting the real tensors would lose some in silence, and would fail for a model of another width.
    """
    if not targets.is_flux:
        return None
    stem = (
        f"{name}." if ".processor." in name else f"lora_unet_{name.replace('.', '_')}.lora_"
    )  # XLabs, kohya
    numbers = torch.arange(_PROBE_ROWS, dtype=torch.float32)[:, None]
    try:
        converted = FluxLoraLoaderMixin.lora_state_dict(
            {f"{stem}down.weight": torch.ones(1, 1), f"{stem}up.weight": numbers}
        )
    except (ValueError, LookupError, AttributeError):
        return None
    starts = {
        key.removeprefix("transformer.").removesuffix(".lora_B.weight"): int(rows[0])
        for key, rows in converted.items()
        if key.endswith(".lora_B.weight")
    }
    if not starts or not starts.keys() <= targets.shapes.keys():
        return None
    return Group(tuple(sorted(starts, key=starts.__getitem__)), swapped=min(starts.values()) > 0)
