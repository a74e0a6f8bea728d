"""A tiny random FLUX.1 in Nunchaku's form, and the stock model that it equals."""

import json
from functools import cache

import diffusers
import numpy as np
import torch
from safetensors.numpy import save_file

from svdq_layers import BF16, normal, random_modulation, random_plain, stored, wide

WIDTH = 256
CONFIG = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "in_channels": 16,
    "joint_attention_dim": 24,
    "pooled_projection_dim": 8,
    "guidance_embeds": True,
}
DOUBLE, SINGLE = "transformer_blocks.0.", "single_transformer_blocks.0."
FUSED = {
    DOUBLE + "qkv_proj": "attn.to_q attn.to_k attn.to_v",
    DOUBLE + "qkv_proj_context": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    DOUBLE + "out_proj": "attn.to_out.0",
    DOUBLE + "out_proj_context": "attn.to_add_out",
    DOUBLE + "mlp_fc1": "ff.net.0.proj",
    DOUBLE + "mlp_fc2": "ff.net.2",
    DOUBLE + "mlp_context_fc1": "ff_context.net.0.proj",
    DOUBLE + "mlp_context_fc2": "ff_context.net.2",
    SINGLE + "qkv_proj": "attn.to_q attn.to_k attn.to_v",
    SINGLE + "mlp_fc1": "proj_mlp",
}


def stock_model(state=None):
    torch.manual_seed(0)
    with torch.device("meta" if state else "cpu"):
        model = diffusers.FluxTransformer2DModel(**CONFIG)
    if state:
        model.load_state_dict({name: torch.tensor(value) for name, value in state.items()}, assign=True)
    return model.requires_grad_(False)


@cache
def random_checkpoint(kind):
    """The file's tensors, and the stock model's state."""
    dense = {name: value.numpy().astype(BF16) for name, value in stock_model().state_dict().items()}
    file = {name: value for name, value in dense.items() if "blocks" not in name}
    for seed, name in enumerate(name for name in dense if ".attn.norm_" in name):
        dense[name] = file[name.replace("attn.", "")] = (1 + normal(128, scale=0.2, seed=seed)).astype(BF16)

    def add(name, outputs, inputs):
        plain = random_plain(
            outputs, inputs, 16, kind, shifted="fc2" in name and kind == "int4", seed=len(file)
        )
        file.update({f"{name}.{key}": tensor for key, tensor in stored(plain).items()})
        return plain.weight(), plain.dense_bias()

    for name, parts in FUSED.items():
        modules = [name.rpartition(".")[0] + "." + part for part in parts.split()]
        height, inputs = dense[f"{modules[0]}.weight"].shape
        for key, whole in zip(("weight", "bias"), add(name, height * len(modules), inputs), strict=True):
            dense.update(
                zip((f"{module}.{key}" for module in modules), np.split(whole, len(modules)), strict=True)
            )
    attention, mlp = add(SINGLE + "out_proj", WIDTH, WIDTH), add(SINGLE + "mlp_fc2", WIDTH, 4 * WIDTH)
    dense[SINGLE + "proj_out.weight"] = np.hstack((attention[0], mlp[0]))
    dense[SINGLE + "proj_out.bias"] = attention[1] + mlp[1]

    for name, chunks in ((DOUBLE + "norm1", 6), (DOUBLE + "norm1_context", 6), (SINGLE + "norm", 3)):
        tensors, weight = random_modulation(chunks * WIDTH, WIDTH, seed=len(file))
        file.update({f"{name}.linear.{key}": tensor for key, tensor in tensors.items()})
        dense[f"{name}.linear.weight"] = np.vstack([weight[chunk::chunks] for chunk in range(chunks)])
        dense[f"{name}.linear.bias"] = np.hstack(
            [wide(tensors["bias"])[chunk::chunks] - (chunk in (1, 4)) for chunk in range(chunks)]
        )
    return file, {name: value.astype(np.float32) for name, value in dense.items()}


def write_checkpoint(path, tensors, config=CONFIG, **metadata):
    header = {"model_class": "NunchakuFluxTransformer2dModel", "config": json.dumps(config), **metadata}
    save_file(tensors, path, {key: value for key, value in header.items() if value is not None})
    return path


def pipeline_of(transformer, text_encoder=None):
    absent = dict.fromkeys(("vae", "text_encoder_2", "tokenizer", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, transformer=transformer, text_encoder=text_encoder, **absent)


def model_inputs(model, batch=1):
    generator = torch.Generator().manual_seed(1)
    channels = model.config.in_channels
    sizes = {"hidden_states": (6, channels), "encoder_hidden_states": (3, 24), "pooled_projections": (8,)}
    inputs = {
        name: torch.randn(batch, *size, generator=generator).bfloat16().to(model.dtype)
        for name, size in sizes.items()
    }
    inputs |= {
        "timestep": torch.tensor([0.5, 0.25][:batch]),
        "guidance": torch.full((batch,), 4.0),
        "img_ids": torch.tensor([[0.0, row, column] for row in range(2) for column in range(3)]),
        "txt_ids": torch.zeros(3, 3),
    }
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def output(model, batch=1, **options):
    return model(**model_inputs(model, batch), **options).sample.float().cpu().numpy()
