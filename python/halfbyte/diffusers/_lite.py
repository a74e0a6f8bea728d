"""diffusers' `nunchaku_lite` checkpoints: any of its models, with single linear layers quantized."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import diffusers
import torch
from diffusers.quantizers.quantization_config import NunchakuLiteQuantizationConfig

from halfbyte._arguments import FLOAT_TYPES, dtype_name
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.files import first_of, naming
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.nunchaku import weight_type
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import StoredTensor
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._transformer import SvdqTransformer

METHOD = "nunchaku_lite"

_SECTION_KEYS = ("precision", "group_size", "rank", "targets")


class LiteConfig(NunchakuLiteQuantizationConfig):
    """Refuses the keys that would change a layer, which diffusers' own class passes over."""

    def __init__(self, **values: Any) -> None:
        with naming("quantization_config"):
            refuse_features(Settings({"the config": values}))
            try:
                super().__init__(**values)
            except ValueError as error:
                raise CheckpointError(str(error)) from None
            if (dtype := dtype_name(self.compute_dtype)) not in FLOAT_TYPES:
                raise UnsupportedError(f"the compute_dtype {dtype} is not supported")
            for name, section in (("svdq_w4a4", self.svdq_w4a4), ("awq_w4a16", self.awq_w4a16)):
                keys = [key for key, _ in Settings({name: section or {}}).enabled()]
                if unknown := [key for key in keys if key not in _SECTION_KEYS]:
                    raise UnsupportedError(f"{name}: {first_of(unknown)} is not supported")
            if self.awq_w4a16 and (size := self.awq_w4a16["group_size"]) != 64:
                raise UnsupportedError(f"awq_w4a16: groups of {size} are not supported, only of 64")


def stock_class(name: object) -> type:
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not isinstance(found, type) or not issubclass(found, diffusers.ModelMixin):
        raise UnsupportedError(f"_class_name: diffusers {diffusers.__version__} has no model {name!r:.80}")
    return found


@cache
def quantized_class(stock: type) -> type[SvdqTransformer]:
    """It keeps the name, by which diffusers looks up what it knows of a model."""

    def reduce(model: SvdqTransformer, protocol: int) -> tuple[Any, ...]:
        return _blank_model, (stock,), model.__getstate__()

    return type(stock.__name__, (SvdqTransformer, stock), {"__reduce_ex__": reduce, "__module__": __name__})


def _blank_model(stock: type) -> SvdqTransformer:
    """For pickle, which cannot find the class by its name."""
    return object.__new__(quantized_class(stock))


def lite_layers(
    model: torch.nn.Module, config: LiteConfig, tensors: Mapping[str, StoredTensor]
) -> list[Layer]:
    """The config's targets. None is shifted, and the modulations have diffusers' order."""
    with naming("quantization_config"):
        layers = list(_targets(model, config))
    for layer in layers:
        if layer.kind == "svdq":
            with naming(layer.name):
                _check_tensors(layer.name, config.svdq_w4a4, tensors)
    return layers


def _targets(model: torch.nn.Module, config: LiteConfig) -> Iterator[Layer]:
    linear = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    seen = set()
    for section in filter(None, (config.svdq_w4a4, config.awq_w4a16)):
        for name in section["targets"]:
            if name in seen:
                raise CheckpointError(f"the target {name!r:.200} is listed twice")
            if (module := linear.get(name)) is None:
                raise CheckpointError(f"the target {name!r:.200} is no linear layer of the model")
            seen.add(name)
            yield Layer(
                name,
                (name,),
                module.out_features,
                module.in_features,
                "svdq" if section is config.svdq_w4a4 else "w4a16",
                needs_bias=module.bias is not None,
            )


def _check_tensors(name: str, section: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    scales, down = (tensors.get(f"{name}.{part}") for part in ("wscales", "proj_down"))
    if scales and (found := weight_type(scales)) != section["precision"]:
        raise CheckpointError(f"expected {section['precision']} as in the config, found tensors of {found}")
    if (rank := down.shape[-1] if down and down.shape else 0) != section["rank"]:
        raise CheckpointError(f"proj_down: expected rank {section['rank']} as in the config, found {rank}")
