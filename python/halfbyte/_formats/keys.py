"""The keys of a quantization config that no reader acts on: those that are refused, and the harmless ones."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from halfbyte._errors import UnsupportedError
from halfbyte._formats.settings import Settings

# Writers keep renaming these features, so any key that has one of the words in its name counts.
_FEATURES = {
    "rotations at run time": re.compile(r"(^|_)(rotations?|hadamard|spinquant|quarot|transforms?)(_|$)"),
    "adapters": re.compile(r"(^|_)(adapters?|lora|eora)(_|$)"),
    "quantized activations": re.compile(r"^(activation|attention_input_activations|static_attention_dtype)$"),
    "quantized scales": re.compile(r"^super_bits$"),
    "pruned experts": re.compile(r"^moe_sparsity_config$"),
}

# A caller's mapping may hold anything else. These are what writers store for rotations, adapters and scales
# that few layouts have, or none.
_UNAPPLIED = re.compile(
    r"(lora_[AB]|had_(K|matrix))\b|hadamard_|spinquant_|rotation_matrix$"
    r"|(act_scales|channel_scales|(weight|input)_global_scale|weight_codebook)$"
    r"|(weight_scale_(2|inv)|pre_quant_scale)$"
)

CACHE_KEYS = ("kv_cache_scheme", "static_kv_dtype", "kv_cache_quant_algo")
"""They offer scales for an 8-bit cache. The weights mean the same without it."""

# How the tensors are laid out, how they were calibrated, and which kernels another engine should use.
_DESCRIPTIVE = """
    quant_method method bits w_bit wbits group_size q_group_size version format checkpoint_format backend
    sym zero_point desc_act static_groups pack_dtype is_marlin_format lm_head dynamic meta
    modules_to_not_convert modules_in_block_to_quantize model_file_base_name model_name_or_path

    damp_percent damp_auto_increment true_sequential act_group_aware mse dataset tokenizer batch_size
    block_name_to_quantize module_name_preceding_first_block model_seqlen pad_token_id cache_block_outputs
    max_input_length use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len
    modules_to_fuse

    packing_format extra_config data_type provider autoround_version act_bits act_data_type act_group_size
    act_sym act_dynamic amp iters lr minmax_lr nsamples seqlen scale_dtype gradient_accumulate_steps train_bs
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage quant_block_list
    to_quant_block_names regex_config static_kv_granularity static_attention_granularity

    config_groups ignore quantization_status global_compression_ratio sparsity_config run_compressed
""".split()  # noqa: SIM905


def refuse_features(settings: Settings, dense: bool = False) -> None:
    """Raises if a key asks for more than multiplying by the stored weights, which may be `dense`."""
    for key, _ in settings.enabled():
        for feature, names in _FEATURES.items():
            if names.search(key):
                raise UnsupportedError(f"{feature} ({key!r:.80}) are not supported")
    if (bits := settings.integer("act_bits")) is not None and bits < 16:
        raise UnsupportedError(f"quantized activations (act_bits {bits}) are not supported")
    if not dense and (data_type := settings.word("data_type")) not in (None, "int", "int_sym", "int_asym"):
        raise UnsupportedError(f"the data_type {data_type} is not supported, only int")


def refuse_tensors(tensors: Mapping[str, Any], applied: Callable[[], Container[str]] = tuple) -> None:
    """For a layer that a caller holds. None counts as absent. `applied` gives the names in its layout."""
    for name in tensors:
        if (
            isinstance(name, str)
            and _UNAPPLIED.match(name)
            and tensors[name] is not None
            and name not in applied()
        ):
            raise UnsupportedError(
                f"tensors: {name!r:.200} changes what the layer computes, and is not supported"
            )


def unknown_keys(settings: Settings) -> dict[str, Any]:
    """Those that are set, and of which halfbyte cannot tell whether they matter to another reader."""
    return {key: value for key, value in reversed(settings.enabled()) if key not in _DESCRIPTIVE}
