"""Tiny random Qwen-Image and SANA models in Nunchaku's form, and the stock models that they equal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import diffusers
import numpy as np
import torch
from flux_models import write_checkpoint

from svdq_layers import BF16, normal, padded, random_modulation, random_plain, stored, vector, wide

BLOCK = "transformer_blocks.0."


def random_state(model_class, config):
    """In bfloat16, with norms whose weights are not all 1."""
    torch.manual_seed(0)
    state = {name: value.numpy() for name, value in model_class(**config).state_dict().items()}
    for seed, (name, value) in enumerate(state.items()):
        state[name] = (
            1 + normal(*value.shape, scale=0.2, seed=seed) if (value == 1).all() else value
        ).astype(BF16)
    return state


def stock_model(model_class, config, state):
    model = model_class(**config)
    model.load_state_dict({name: torch.tensor(value.astype(np.float32)) for name, value in state.items()})
    return model.requires_grad_(False).eval()


def under(name, tensors):
    return {f"{name}.{key}": tensor for key, tensor in tensors.items()}


def with_new_names(tensors):
    names = {
        "smooth": "smooth_factor",
        "smooth_orig": "smooth_factor_orig",
        "lora_down": "proj_down",
        "lora_up": "proj_up",
    }
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def random_inputs(model, **shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator).bfloat16().to(model.device, model.dtype)
        for name, shape in shapes.items()
    }


def random_lora(state, modules, seed=0, rank=4):
    """Under diffusers' names, with values that bfloat16 holds."""
    tensors = {}
    for index, module in enumerate(modules):
        outputs, inputs = state[f"{module}.weight"].shape
        for side, matrix in (
            ("A", normal(rank, inputs, scale=inputs**-0.5, seed=seed + 2 * index)),
            ("B", normal(outputs, rank, scale=0.2, seed=seed + 2 * index + 1)),
        ):
            tensors[f"transformer.{module}.lora_{side}.weight"] = torch.tensor(matrix.astype(np.float32))
    return tensors


@dataclass(frozen=True)
class Family:
    stock_class: type
    config: dict
    checkpoint: Callable
    """From a kind of weights to the file's tensors and the stock model's state."""

    inputs: Callable

    def write(self, path, kind="int4", tensors=None, config=None, **header):
        header = {"model_class": f"Nunchaku{self.stock_class.__name__}", **header}
        tensors = {
            name: np.ascontiguousarray(each) for name, each in (tensors or self.checkpoint(kind)[0]).items()
        }
        return write_checkpoint(path, tensors, self.config | (config or {}), **header)

    def stock(self, kind="int4", **config):
        return stock_model(self.stock_class, self.config | config, self.checkpoint(kind)[1])

    def output(self, model, batch=2, **options):
        with torch.no_grad():
            return model(**self.inputs(model, batch) | options).sample.float().cpu().numpy()


@cache
def _qwen_checkpoint(kind):
    dense = random_state(QWEN.stock_class, QWEN.config)
    file = {name: value for name, value in dense.items() if BLOCK not in name or ".norm_" in name}
    layers = {"attn.to_qkv": "attn.to_q attn.to_k attn.to_v"}
    layers["attn.add_qkv_proj"] = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
    plain = "attn.to_out.0 attn.to_add_out img_mlp.net.0.proj img_mlp.net.2 txt_mlp.net.0.proj txt_mlp.net.2"
    for name, parts in (layers | {name: name for name in plain.split()}).items():
        modules = [BLOCK + part for part in parts.split()]
        height, inputs = dense[f"{modules[0]}.weight"].shape
        shifted = name.endswith("net.2") and kind == "int4"
        layer = random_plain(height * len(modules), inputs, 16, kind, shifted=shifted, seed=len(file))
        file |= under(BLOCK + name, with_new_names(stored(layer)))
        for key, whole in (("weight", layer.weight()), ("bias", layer.dense_bias())):
            dense.update(
                zip((f"{each}.{key}" for each in modules), np.split(whole, len(modules)), strict=True)
            )
    for name in (BLOCK + "img_mod.1", BLOCK + "txt_mod.1"):
        tensors, weight = random_modulation(*dense[f"{name}.weight"].shape, seed=len(file))
        file |= under(name, tensors)
        dense[f"{name}.weight"] = np.vstack([weight[chunk::6] for chunk in range(6)])
        dense[f"{name}.bias"] = np.hstack(
            [wide(tensors["bias"])[chunk::6] - (chunk in (1, 4)) for chunk in range(6)]
        )
    return file, dense


def _qwen_inputs(model, batch):
    return random_inputs(model, hidden_states=(batch, 6, 16), encoder_hidden_states=(batch, 3, 24)) | {
        "encoder_hidden_states_mask": torch.tensor([[1, 1, 1], [1, 0, 0]][:batch], device=model.device),
        "timestep": torch.tensor([0.5, 0.25][:batch], device=model.device),
        "img_shapes": [[(1, 2, 2), (1, 1, 2)]] * batch,
    }


QWEN = Family(
    diffusers.QwenImageTransformer2DModel,
    {
        "num_layers": 1,
        "num_attention_heads": 2,
        "in_channels": 16,
        "out_channels": 4,
        "joint_attention_dim": 24,
    },
    _qwen_checkpoint,
    _qwen_inputs,
)


@cache
def _sana_checkpoint(kind):
    """Padded as the published model is: 5 heads are stored as 8, and 800 channels as 896."""
    dense = random_state(SANA.stock_class, SANA.config)
    file = {name: value for name, value in dense.items() if BLOCK not in name or "scale_shift" in name}
    block = {}

    def add(name, outputs, inputs, has_bias=True):
        layer = random_plain(outputs, inputs, 0 if kind == "w8a8" else 16, kind, seed=len(file))
        tensors = {key: value for key, value in stored(layer).items() if has_bias or key != "bias"}
        if "smooth" in tensors:
            tensors["smooth"] = vector(padded(layer.smooth, [128], 0))
        file.update(under(BLOCK + name, tensors))
        return layer.weight(), layer.dense_bias() * has_bias

    def halves(pairs):
        return np.concatenate((pairs[0::2], pairs[1::2]))

    queries, pairs = np.split(add("attn.qkv_proj", 768, 160, has_bias=False)[0], [256])
    keys, values = pairs.reshape(8, 2, 32, 160).swapaxes(0, 1).reshape(2, 256, 160)
    block |= {
        f"attn1.to_{part}.weight": each[:160]
        for part, each in zip("qkv", (queries, keys, values), strict=True)
    }
    add("attn.pag_to_v", 256, 160, has_bias=False)
    for name, module in (
        ("attn.out_proj", "attn1.to_out.0"),
        ("cross_attn.q_linear", "attn2.to_q"),
        ("cross_attn.out_proj", "attn2.to_out.0"),
    ):
        block[f"{module}.weight"], block[f"{module}.bias"] = add(name, 160, 160, has_bias="cross" in name)
    weight, bias = add("ff.inverted_conv", 800, 160)
    block["ff.conv_inverted.weight"], block["ff.conv_inverted.bias"] = (
        halves(weight)[..., None, None],
        halves(bias),
    )
    block["ff.conv_point.weight"] = add("ff.point_conv", 160, 400, has_bias=False)[0][..., None, None]
    weight, bias = normal(896, 3, 3, 1, scale=1 / 3), normal(896, scale=0.25, seed=2)
    file |= under(BLOCK + "ff.depth_conv", {"weight": weight, "bias": bias})
    block["ff.conv_depth.weight"] = halves(weight[:800]).reshape(800, 1, 3, 3)
    block["ff.conv_depth.bias"] = halves(bias[:800])
    for key in ("weight", "bias"):
        file[f"{BLOCK}cross_attn.kv_linear.{key}"] = np.concatenate(
            [dense[f"{BLOCK}attn2.to_{part}.{key}"] for part in "kv"]
        )
    # Gates near 1, so that a mistake in any part of the block shows.
    block["scale_shift_table"] = file[BLOCK + "scale_shift_table"] = normal(6, 160, scale=0.7)
    return file, dense | under(BLOCK[:-1], block)


def _sana_inputs(model, batch):
    return random_inputs(model, hidden_states=(batch, 4, 3, 5), encoder_hidden_states=(batch, 3, 24)) | {
        "encoder_attention_mask": torch.tensor(
            [[1, 1, 1], [1, 0, 0], [1, 1, 0]][:batch], device=model.device
        ),
        "timestep": torch.tensor([512.0, 256.0, 64.0][:batch], device=model.device),
    }


SANA = Family(
    diffusers.SanaTransformer2DModel,
    {
        "num_layers": 1,
        "num_attention_heads": 5,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 80,
        "cross_attention_dim": 160,
        "caption_channels": 24,
        "in_channels": 4,
        "out_channels": 4,
        "sample_size": 4,
        "interpolation_scale": 1,
    },
    _sana_checkpoint,
    _sana_inputs,
)
