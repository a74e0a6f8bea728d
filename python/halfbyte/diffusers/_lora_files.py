"""A LoRA in any of its namings, as matrices for diffusers' modules."""

import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from halfbyte import _arguments
from halfbyte._errors import CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats.files import first_of, naming, optional_json, parse_json
from halfbyte._formats.patterns import Patterns
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import open_file, read_metadata
from halfbyte.torch._module import host_copy

Shapes = Mapping[str, tuple[int, int]]
Matrices = tuple[torch.Tensor, torch.Tensor]

_KEY = re.compile(
    r"(?:(?:transformer|diffusion_model|base_model\.model)\.|lora_(?:unet|transformer)_)*(?P<module>.+?)\."
    r"(?:(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up))(?:\.default)?\.weight|(?P<alpha>alpha))"
)
_TEXT_ENCODER_KEY = re.compile(r"lora_te\d?_|text_encoder")

# Settings of PEFT under which the matrices are no plain addition to the model's weights.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "use_bdlora", "use_dora", "use_qalora")
_CHANGED_WEIGHTS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")

# The original model's names, which kohya's trainer uses, and the diffusers modules that each one stacks.
_ORIGINAL_DOUBLE = {
    "img_mod_lin": "norm1.linear",
    "img_attn_qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn_proj": "attn.to_out.0",
    "img_mlp_0": "ff.net.0.proj",
    "img_mlp_2": "ff.net.2",
    "txt_mod_lin": "norm1_context.linear",
    "txt_attn_qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn_proj": "attn.to_add_out",
    "txt_mlp_0": "ff_context.net.0.proj",
    "txt_mlp_2": "ff_context.net.2",
}
_ORIGINAL_SINGLE = {
    "modulation_lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
}
_FINAL_MODULATION = "final_layer_adaLN_modulation_1"
_ORIGINAL_OUTSIDE = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer_linear": "proj_out",
    _FINAL_MODULATION: "norm_out.linear",
    **{
        f"{original}_in_{side}_layer": f"time_text_embed.{name}_embedder.linear_{number}"
        for original, name in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for side, number in (("in", 1), ("out", 2))
    },
}


def read_lora(source: object, shapes: Shapes) -> dict[str, Matrices]:
    """Float32 `down` and `up` for the modules of `shapes` that it changes; `up` includes alpha / rank."""
    if isinstance(source, Mapping):
        with naming("the LoRA"):
            return _read(source, Settings({}), shapes)
    path = _arguments.path("source", source)
    stored = open_file(path)
    with naming(path):
        config = _peft_config(path, list(stored))
        _refuse_variants(config)
        return _read({key: tensor.read() for key, tensor in stored.items()}, config, shapes)


def _peft_config(path: Path, keys: list[str]) -> Settings:
    """diffusers puts it into the header, where a pipeline adds a prefix. PEFT puts it beside the file."""
    if (header := read_metadata(path).get("lora_adapter_metadata")) is not None:
        config = parse_json("lora_adapter_metadata", header)
        return Settings(
            {
                "lora_adapter_metadata": {
                    key.removeprefix("transformer."): value for key, value in config.items()
                }
            }
        )
    # In a folder of many LoRAs, the config is not that of another trainer's file.
    if path.stem == "adapter_model" or any(key.startswith("base_model.model.") for key in keys):
        return Settings({"adapter_config.json": optional_json(path.with_name("adapter_config.json"))})
    return Settings({})


def _refuse_variants(config: Settings) -> None:
    if (kind := config.word("peft_type")) not in (None, "lora"):
        raise UnsupportedError(f"peft_type: only LoRA is supported, found {kind}")
    for key in _VARIANTS:
        if config.raw(key):
            raise UnsupportedError(f"{key}: only a plain LoRA is supported")
    if (start := str(config.raw("init_lora_weights")).lower()).startswith(_CHANGED_WEIGHTS):
        raise UnsupportedError(f"init_lora_weights: a {start!r} adapter is for changed weights of the model")


def _read(tensors: Mapping[Any, Any], config: Settings, shapes: Shapes) -> dict[str, Matrices]:
    found: dict[str, Matrices] = {}
    alphas = {rf"(.*\.)?({pattern})": alpha for pattern, alpha in config.table("alpha_pattern").items()}
    patterns = Patterns("alpha_pattern", alphas, "fullmatch")
    for name, parts in _group_keys(tensors, shapes).items():
        modules = _modules_of(name, shapes)
        heights = [shapes[module][0] for module in modules]
        down, up = _matrices(tensors, parts, (sum(heights), shapes[modules[0]][1]))
        alpha = next((alphas[pattern] for pattern in patterns.matching(modules[0])), config.raw("lora_alpha"))
        up = up * _scale(tensors, parts.get("alpha"), config, alpha, len(down))
        if name == _FINAL_MODULATION:  # The original has the shift first, and diffusers the scale.
            up = up.roll(len(up) // 2, 0)
        for module, rows in zip(modules, up.split(heights), strict=True):
            if module in found:
                raise CheckpointError(f"{parts['down']}: {module} has a LoRA under another name too")
            found[module] = down, rows
    if not found:
        raise CheckpointError("no key is for the transformer")
    return found


def _group_keys(tensors: Mapping[Any, Any], shapes: Shapes) -> dict[str, dict[str, str]]:
    """The keys of "down", "up" and "alpha", for each module's name with underscores for dots."""
    groups: dict[str, dict[str, str]] = {}
    unknown, for_encoders = [], []
    for key in map(str, tensors):
        match = _KEY.fullmatch(key)
        if _TEXT_ENCODER_KEY.match(key):
            for_encoders.append(key)
        elif match and _modules_of(name := match["module"].replace(".", "_"), shapes):
            if (other := groups.setdefault(name, {}).setdefault(str(match.lastgroup), key)) != key:
                raise CheckpointError(f"{key} and {other} name the same tensor")
        else:
            unknown.append(key)
    if unknown:
        raise UnsupportedError(f"this model has no place for {first_of(unknown, 8)}")
    if for_encoders:
        message = f"the LoRA's keys for the text encoders are not applied: {first_of(for_encoders, 8)}"
        warnings.warn(message, CheckpointWarning, stacklevel=5)
    return groups


def _modules_of(name: str, shapes: Shapes) -> list[str]:
    """Empty for a name that this model lacks."""
    if block := re.fullmatch(r"(double|single)_blocks_(\d+)_(.+)", name):
        double = block[1] == "double"
        parts = (_ORIGINAL_DOUBLE if double else _ORIGINAL_SINGLE).get(block[3], "").split()
        modules = [f"{'' if double else 'single_'}transformer_blocks.{block[2]}.{part}" for part in parts]
    elif name in _ORIGINAL_OUTSIDE:
        modules = [_ORIGINAL_OUTSIDE[name]]
    else:
        return [module for module in shapes if len(module) == len(name) and module.replace(".", "_") == name]
    return [module for module in modules if module in shapes]


def _matrices(tensors: Mapping[Any, Any], parts: dict[str, str], shape: tuple[int, int]) -> Matrices:
    for side in ("down", "up"):
        if side not in parts:
            raise CheckpointError(f"{next(iter(parts.values()))}: its {side} matrix is missing")
    down, up = (_floats(parts[side], tensors[parts[side]]) for side in ("down", "up"))
    rank = max((*down.shape, 1)[0], 1)
    for side, matrix, expected in (("down", down, (rank, shape[1])), ("up", up, (shape[0], rank))):
        if matrix.shape != expected:
            raise CheckpointError(
                f"{parts[side]}: expected shape {list(expected)}, found {list(matrix.shape)}"
            )
    return down, up


def _floats(key: str, value: Any) -> torch.Tensor:
    tensor = torch.tensor(value) if isinstance(value, int | float) else host_copy(key, value)
    if not (tensor := tensor.float()).isfinite().all():
        raise CheckpointError(f"{key}: expected finite values, found NaN or infinity")
    return tensor


def _scale(tensors: Mapping[Any, Any], key: str | None, config: Settings, value: object, rank: int) -> float:
    """Alpha is a tensor, or is the PEFT config's `value`, or else equals the rank."""
    if key:
        if (alpha := _floats(key, tensors[key])).numel() != 1:
            raise CheckpointError(f"{key}: expected one number, found shape {list(alpha.shape)}")
        return float(alpha) / rank
    if value is None:
        return 1.0
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise CheckpointError(f"lora_alpha: expected a number, found {value!r}")
    return value / (math.sqrt(rank) if config.flag("use_rslora") else rank)
