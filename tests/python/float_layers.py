"""Random FP8 and FP4 layers and models as their writers store them, with the weights that they stand for."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tiny_models import random_tensors, tiny_config

E4M3 = ml_dtypes.float8_e4m3fn
CONFIG = tiny_config(hidden_size=160, intermediate_size=224, head_dim=64)


def compressed_config(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


FORMATS = {
    "fp8 block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "fp8 e8m0": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    "fp8 tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "compressed tensor": compressed_config("float-quantized", strategy="tensor"),
    "compressed channel": compressed_config("naive-quantized", strategy="channel"),
    "compressed group": compressed_config("float-quantized", strategy="group", group_size=32),
    "compressed block": compressed_config("float-quantized", strategy="block", block_structure="48x64"),
    "modelopt fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt channel": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "compressed nvfp4": compressed_config(
        "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "modelopt nvfp4": {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "NVFP4", "group_size": 16},
    },
    "compressed mxfp4": compressed_config(
        "mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32
    ),
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}


def random_layer(name, outputs, inputs, seed=0):
    """The tensors, of which the codes come first, a copy of the config, and the float32 weights."""
    random = np.random.default_rng(seed)
    make = _fp4_layer if name.endswith(("fp4", "gpt-oss")) else _fp8_layer
    tensors, weight = make(name, outputs, inputs, random)
    return tensors, dict(FORMATS[name]), weight


def save_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_float_model(folder, name):
    """Returns the dense tensors that it stands for. ModelOpt's config goes to its own file."""
    dense, stored = random_tensors(CONFIG), {}
    for seed, (key, tensor) in enumerate(list(dense.items())):
        if key.endswith("_proj.weight"):
            tensors, settings, dense[key] = random_layer(name, *tensor.shape, seed)
            stored |= {key.removesuffix("weight") + part: values for part, values in tensors.items()}
        else:
            stored[key] = tensor
    save_tensors(folder, stored)
    if "producer" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    inline = {} if "producer" in settings else {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(CONFIG | inline))
    return dense


def _spread(scales, block, shape):
    return np.kron(scales.astype(np.float32), np.ones(block, np.float32))[: shape[0], : shape[1]]


def _fp8_layer(name, outputs, inputs, random):
    whole = (outputs, inputs)
    scale_name, dtype, block, shape = {
        "fp8 block": ("weight_scale_inv", np.float32, (128, 128), None),
        "fp8 e8m0": ("weight_scale_inv", ml_dtypes.float8_e8m0fnu, (128, 128), None),
        "fp8 tensor": ("weight_scale", np.float32, whole, ()),
        "compressed tensor": ("weight_scale", ml_dtypes.bfloat16, whole, (1,)),
        "compressed channel": ("weight_scale", np.float16, (1, inputs), None),
        "compressed group": ("weight_scale", ml_dtypes.bfloat16, (1, 32), None),
        "compressed block": ("weight_scale", np.float32, (48, 64), None),
        "modelopt fp8": ("weight_scale", np.float32, whole, ()),
        "modelopt channel": ("weight_scale", np.float32, (1, inputs), (outputs,)),
    }[name]
    codes = random.normal(0, 100, whole).clip(-448, 448).astype(E4M3)
    blocks = (-(-outputs // block[0]), -(-inputs // block[1]))
    scales = (random.uniform(0.5, 1.5, blocks) / 100 / inputs**0.5).astype(dtype)
    tensors = {"weight": codes, scale_name: scales.reshape(blocks if shape is None else shape)}
    if shape == ():
        tensors["input_scale"] = np.array(0.02, np.float32)
    return tensors, codes.astype(np.float32) * _spread(scales, block, whole)


def _fp4_layer(name, outputs, inputs, random):
    codes = random.integers(16, size=(outputs, inputs), dtype=np.uint8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    if name.endswith("nvfp4"):
        stored = random.uniform(100, 448, (outputs, inputs // 16)).astype(E4M3)
        divisor = np.float32(random.uniform(600, 1200) * inputs**0.5)
        if name == "modelopt nvfp4":
            scales = stored.astype(np.float32) * (1 / divisor)
            tensors = {"weight": packed, "weight_scale": stored, "weight_scale_2": np.array(1 / divisor)}
            tensors["input_scale"] = np.array(0.002, np.float32)
        else:
            scales = stored.astype(np.float32) / divisor
            tensors = {"weight_packed": packed, "weight_scale": stored, "weight_global_scale": divisor[None]}
            tensors["input_global_scale"] = np.array([500], np.float32)
    else:
        stored = random.integers(120, 123, (outputs, inputs // 32), dtype=np.uint8)
        scales = np.ldexp(np.float32(1), stored.astype(int) - 127)
        tensors = {"weight_packed": packed, "weight_scale": stored}
        if name == "gpt-oss":
            tensors = {"blocks": packed.reshape(outputs, -1, 16), "scales": stored}
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return tensors, values * _spread(scales, (1, inputs // scales.shape[1]), values.shape)
