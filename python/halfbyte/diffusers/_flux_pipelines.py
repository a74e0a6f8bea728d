"""Lets the `load_lora_weights` of FLUX.1's pipelines reach a quantized transformer.

Other pipelines hand a LoRA straight to the model. These also look up each layer's `weight`, which a
quantized layer lacks, and replace layers and norms by their stock names. Our models do all that themselves.
"""

import functools
from typing import Any

from diffusers.loaders import FluxLoraLoaderMixin

from halfbyte._errors import CheckpointError
from halfbyte._formats.files import first_of
from halfbyte.diffusers._transformer import SvdqTransformer


def route_loras() -> None:
    """A pipeline with any other transformer runs diffusers' own method."""
    stock = FluxLoraLoaderMixin.load_lora_weights

    @functools.wraps(stock)
    def load_lora_weights(pipeline: Any, *arguments: Any, **options: Any) -> Any:
        transformer = getattr(pipeline, "transformer", None)
        is_ours = isinstance(getattr(transformer, "_orig_mod", transformer), SvdqTransformer)
        return (_load if is_ours else stock)(pipeline, *arguments, **options)

    FluxLoraLoaderMixin.load_lora_weights = load_lora_weights


def _load(
    pipeline: Any,
    pretrained_model_name_or_path_or_dict: Any,
    adapter_name: str | None = None,
    hotswap: bool = False,
    low_cpu_mem_usage: bool = False,
    **options: Any,
) -> None:
    source = pretrained_model_name_or_path_or_dict
    options |= {"return_alphas": True, "return_lora_metadata": True}
    # The converters empty the dictionary that they are given.
    tensors, alphas, metadata = pipeline.lora_state_dict(
        dict(source) if isinstance(source, dict) else source, **options
    )
    shared = {"adapter_name": adapter_name, "metadata": metadata, "hotswap": hotswap, "_pipeline": pipeline}
    has_encoder_keys = any(key.startswith(f"{pipeline.text_encoder_name}.") for key in tensors)
    if not has_encoder_keys and not any(key.startswith("transformer.") for key in tensors):
        raise CheckpointError(
            f"the LoRA has no key that the pipeline knows, only {first_of(list(tensors), 3)}"
        )
    pipeline.load_lora_into_transformer(tensors, alphas, pipeline.transformer, **shared)
    if has_encoder_keys:
        scale = pipeline.lora_scale
        pipeline.load_lora_into_text_encoder(
            tensors,
            alphas,
            pipeline.text_encoder,
            lora_scale=scale,
            low_cpu_mem_usage=low_cpu_mem_usage,
            **shared,
        )
