"""Finds a checkpoint's quantization config and the method that it belongs to."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.autoround import AutoRound
from halfbyte._formats.awq import Awq
from halfbyte._formats.compressed import CompressedTensors
from halfbyte._formats.files import naming, optional_json, read_json
from halfbyte._formats.float_methods import Fp8, ModelOpt, Mxfp4
from halfbyte._formats.gptq import Gptq
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.method import Method
from halfbyte._formats.nunchaku import Svdquant
from halfbyte._formats.settings import Settings

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "svdquant": Svdquant,
}

# Old configs have no `quant_method`. The first entry with a key that is present names theirs.
_TELLING_KEYS = (
    ("modelopt", ("quant_algo",)),
    ("compressed-tensors", ("config_groups", "sparsity_config")),
    ("bitsandbytes", ("load_in_4bit", "load_in_8bit")),
    ("gptq", ("desc_act", "sym", "damp_percent", "checkpoint_format", "wbits")),
    ("awq", ("zero_point", "version", "w_bit", "q_group_size", "modules_to_not_convert")),
    ("gptq", ("bits",)),
)

_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
_AUTOROUND_FILE = "quantization_config.json"
CONFIG_FILES = (*_SIDE_FILES, _MODELOPT_FILE, _AUTOROUND_FILE, "adapter_config.json")
"""Those beside config.json that change what the weights mean."""


def find_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, object]:
    """The quantization configs of a folder by file name, the most trusted first. A dense one has none."""
    sources: dict[str, object] = {}
    nested = _text_quantization(config)
    if not isinstance(nested, Mapping) or "quant_method" not in nested:  # As Transformers requires.
        nested = None
    if inline := config.get("quantization_config") or config.get("compression_config") or nested:
        sources["config.json"] = flattened(inline)
    keys = sources.get("config.json")
    keys = keys if isinstance(keys, Mapping) else {}
    method = str(keys.get("quant_method", "modelopt" if "quant_algo" in keys else "gptq")).lower()
    # Beside another method's config, side files are leftovers.
    if method in ("awq", "gptq"):
        sources.update({name: read_json(folder / name) for name in _SIDE_FILES if (folder / name).exists()})
    if (method == "modelopt" or not sources) and (folder / _MODELOPT_FILE).exists():
        sources[_MODELOPT_FILE] = flattened(read_json(folder / _MODELOPT_FILE))
    return sources


def flattened(config: Any) -> Any:
    """ModelOpt's own file has its keys under `quantization`. Any other config stays as it is."""
    if (
        isinstance(config, Mapping)
        and isinstance(inner := config.get("quantization"), Mapping)
        and "quant_algo" in inner
    ):
        return {
            "quant_method": "modelopt",
            **{key: config[key] for key in config if key != "quantization"},
            **inner,
        }
    return config


def parse_method(settings: Settings) -> Method:
    name = settings.word("quant_method", "method")
    if name is None:
        name = next((method for method, keys in _TELLING_KEYS if any(key in settings for key in keys)), None)
    if name is None:
        raise CheckpointError("quant_method is missing")
    method = _METHODS.get(name.replace("_", "-").removeprefix("intel/"))
    if method is None:
        raise UnsupportedError(f"the quantization method {name} is not supported, only {', '.join(_METHODS)}")
    if method is not Svdquant:  # Its config is about the W4A4 layers, which `SvdqLinear` runs.
        refuse_features(settings)
    return method(settings)


def refuse_features_elsewhere(folder: Path, config: Mapping[str, Any]) -> None:
    """Looks in the places that `find_sources` does not read."""
    with naming(folder / "config.json"):
        # AutoRound puts its rotations at the top level of a model that has no quantization_config.
        own = {key: config.get(key) for key in ("rotation_config", "spinquant_config")}
        nested = _text_quantization(config)
        refuse_features(Settings({"config.json": own, "text_config.quantization_config": nested or {}}))
    copy = folder / _AUTOROUND_FILE  # It can outlive the one in config.json.
    settings = Settings({copy.name: optional_json(copy)})
    with naming(copy):
        refuse_features(settings)


def _text_quantization(config: Mapping[str, Any]) -> Any:
    text_config = config.get("text_config")
    return text_config.get("quantization_config") if isinstance(text_config, Mapping) else None
