"""A LoRA's tensors, checked and scaled, as what they change in each of diffusers' modules."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.patterns import Patterns
from halfbyte._formats.settings import Settings
from halfbyte.diffusers._lora_keys import Group, Targets
from halfbyte.torch._module import host_copy

FLUX_INPUT = "x_embedder"
"""The one layer that a LoRA may widen, as the Control LoRAs do."""

# Settings of PEFT under which the matrices are no plain addition to the model's weights.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "use_bdlora", "use_qalora")
_CHANGED_WEIGHTS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@dataclass(frozen=True)
class Change:
    """In float32. `up` and `bias` include alpha / rank. `magnitude` is a DoRA's."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None


@dataclass(frozen=True)
class Lora:
    changes: dict[str, Change]
    norms: dict[str, torch.Tensor]
    """Weights that replace the model's."""


def read_changes(
    tensors: Mapping[str, Any], groups: Iterable[Group], config: Settings, targets: Targets
) -> Lora:
    """`config` is PEFT's."""
    _refuse_variants(config)
    alphas = {rf"(.*\.)?({pattern})": alpha for pattern, alpha in config.table("alpha_pattern").items()}
    patterns = Patterns("alpha_pattern", alphas, "fullmatch")
    lora = Lora({}, {})
    for group in groups:
        first = group.modules[0]
        parts = {role: floats(key, tensors[key]) for role, key in group.keys.items()}
        if "norm" in parts:
            _check_shape(group, parts, "norm", tuple(targets.norms[first].shape))
            lora.norms[first] = parts["norm"]
            continue
        _check_matrices(group, parts, targets)
        if config.flag("use_dora") and "magnitude" not in parts:
            raise CheckpointError(f"{group.keys['down']}: use_dora is set, but its magnitude is missing")
        alpha = next((alphas[pattern] for pattern in patterns.matching(first)), config.raw("lora_alpha"))
        scale = _scale(group, parts, config, alpha)
        factors = {"up": scale, "bias": scale, "magnitude": 1.0}
        outputs = {role: parts[role] * factors[role] for role in factors if role in parts}
        rows = torch.arange(len(parts["up"])).roll(len(parts["up"]) // 2 * group.swapped)
        heights = [targets.shapes[module][0] for module in group.modules]
        for module, own in zip(group.modules, rows.split(heights), strict=True):
            if module in lora.changes:
                raise CheckpointError(f"{group.keys['down']}: {module} has a LoRA under another name too")
            lora.changes[module] = Change(parts["down"], **{role: outputs[role][own] for role in outputs})
    return lora


def floats(key: str, value: Any) -> torch.Tensor:
    tensor = torch.tensor(value) if isinstance(value, int | float) else host_copy(key, value)
    if not (tensor := tensor.float()).isfinite().all():
        raise CheckpointError(f"{key}: expected finite values, found NaN or infinity")
    return tensor


def _refuse_variants(config: Settings) -> None:
    if (kind := config.word("peft_type")) not in (None, "lora"):
        raise UnsupportedError(f"peft_type: only LoRA is supported, found {kind}")
    for key in _VARIANTS:
        if config.raw(key):
            raise UnsupportedError(f"{key}: only a plain LoRA or a DoRA is supported")
    if (start := str(config.raw("init_lora_weights")).lower()).startswith(_CHANGED_WEIGHTS):
        raise UnsupportedError(f"init_lora_weights: a {start!r} adapter is for changed weights of the model")


def _check_matrices(group: Group, parts: Mapping[str, torch.Tensor], targets: Targets) -> None:
    for side in ("down", "up"):
        if side not in parts:
            raise CheckpointError(f"{next(iter(group.keys.values()))}: its {side} matrix is missing")
    outputs = sum(targets.shapes[module][0] for module in group.modules)
    inputs = targets.shapes[group.modules[0]][1]
    rank, columns = (max(size, 1) for size in (*parts["down"].shape, 1, 1)[:2])
    # As in diffusers, a LoRA for FLUX.1 with fewer inputs than the layer takes the first.
    if targets.is_flux and (columns < inputs or group.modules[0] == FLUX_INPUT):
        inputs = columns
    shapes = {"down": (rank, inputs), "up": (outputs, rank), "bias": (outputs,), "magnitude": (outputs,)}
    for role, shape in shapes.items():
        if role in parts:
            _check_shape(group, parts, role, shape)


def _check_shape(group: Group, parts: Mapping[str, torch.Tensor], role: str, shape: tuple[int, ...]) -> None:
    if (found := parts[role].shape) != shape:
        raise CheckpointError(f"{group.keys[role]}: expected shape {list(shape)}, found {list(found)}")


def _scale(group: Group, parts: Mapping[str, torch.Tensor], config: Settings, value: object) -> float:
    """Alpha is a tensor, or is the PEFT config's `value`, or else equals the rank."""
    rank = len(parts["down"])
    if (alpha := parts.get("alpha")) is not None:
        if alpha.numel() != 1:
            raise CheckpointError(
                f"{group.keys['alpha']}: expected one number, found shape {list(alpha.shape)}"
            )
        return float(alpha) / rank
    if value is None:
        return 1.0
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise CheckpointError(f"lora_alpha: expected a number, found {value!r}")
    return value / (math.sqrt(rank) if config.flag("use_rslora") else rank)
