"""A random FLUX.1 on halfbyte, and the stock model with the same weights that it is checked against."""

import copy
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

from halfbyte import _core
from halfbyte._errors import Error
from halfbyte.bench._image_step import StepCase
from halfbyte.diffusers import SvdqTransformer, load_transformer
from halfbyte.diffusers._flux import norm_names, quantized_layers
from halfbyte.diffusers._layers import Layer, bias_offset

Tensors = dict[str, torch.Tensor]

RANK = 32
PIXELS_PER_TOKEN = 16
STEPS = 10

# Of the relative error, by compute type. At full size, fp8 has shown 0.035.
BOUNDS = {"float": 0.02, "int8": 0.02, "fp8": 0.04, "int4": 0.12}


def normal(*shape: int, scale: float = 1) -> torch.Tensor:
    return (torch.randn(shape) * scale).bfloat16()


def random_layer(layer: Layer) -> Tensors:
    """Random values need no permuting. The scales keep the size of the activations."""
    outputs, inputs = layer.out_features, layer.in_features
    codes = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
    scales = ((0.5 + torch.rand(inputs // 64, outputs)) / 4.6 / inputs**0.5).bfloat16()
    if layer.chunks:
        words = codes.view(torch.int32).view(outputs // 4, -1)
        return {
            "qweight": words,
            "wscales": scales,
            "wzeros": -7.5 * scales,
            "bias": bias_offset(layer).bfloat16(),
        }
    return {
        "qweight": codes,
        "wscales": scales,
        "bias": normal(outputs, scale=0.1),
        "smooth": (0.5 + torch.rand(inputs)).bfloat16(),
        "lora_down": normal(inputs, RANK, scale=inputs**-0.5),
        "lora_up": normal(outputs, RANK, scale=0.1),
    }


def config_of(case: StepCase) -> dict[str, Any]:
    blocks = {"num_layers": case.double_blocks, "num_single_layers": case.single_blocks}
    return blocks | {"num_attention_heads": case.heads, "guidance_embeds": True}


def short_model(case: StepCase, device: str) -> SvdqTransformer:
    """It has one block of each kind."""
    config = config_of(case) | {"num_layers": 1, "num_single_layers": 1}
    outside = diffusers.FluxTransformer2DModel(**config | {"num_layers": 0, "num_single_layers": 0})
    tensors = outside.bfloat16().state_dict()
    tensors |= {name: torch.ones(128).bfloat16() for name in norm_names(config)}
    for layer in quantized_layers(config):
        tensors |= {f"{layer.name}.{name}": tensor for name, tensor in random_layer(layer).items()}
    with tempfile.TemporaryDirectory(prefix="halfbyte-bench-") as folder:
        path = Path(folder, "flux.safetensors")
        save_file(tensors, path, {"config": json.dumps(config)})
        return load_transformer(path, device, case.activations)


def dense_twin(model: SvdqTransformer) -> Any:
    with torch.device("meta"):
        dense = diffusers.FluxTransformer2DModel.from_config(model.config)
    state = {name: weight.to(model.device).bfloat16() for name, weight in model.dequantize().items()}
    dense.load_state_dict(state, assign=True)
    return dense.eval()


def lengthen(model: Any, case: StepCase, rotation_bytes: int) -> None:
    """The blocks of each kind run through copies of the first, whose weights pass `rotation_bytes`."""
    for blocks, count in (
        (model.transformer_blocks, case.double_blocks),
        (model.single_transformer_blocks, case.single_blocks),
    ):
        size = sum(tensor.nbytes for tensor in blocks[0].state_dict().values())
        distinct = min(_core.copies_to_pass(size, rotation_bytes), count)
        for index in range(1, count):
            blocks.append(copy.deepcopy(blocks[0]) if index < distinct else blocks[index % distinct])


def step_inputs(config: Any, case: StepCase, device: str) -> Tensors:
    side = torch.arange(case.pixels // PIXELS_PER_TOKEN)
    inputs = {
        "hidden_states": normal(1, len(side) ** 2, config.in_channels),
        "encoder_hidden_states": normal(1, case.text_tokens, config.joint_attention_dim),
        "pooled_projections": normal(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(side[:1], side, side).float(),
        "txt_ids": torch.zeros(case.text_tokens, 3),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def checked_error(found: torch.Tensor, expected: torch.Tensor, compute_type: str) -> float:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not error < (bound := BOUNDS[compute_type]):
        raise Error(f"wrong result: expected a relative error below {bound}, found {error:.3g}")
    return error


def median_milliseconds(model: Any, inputs: Tensors) -> float:
    """By the host's clock, from an idle device to the end of a step."""
    device, times = _core.Device(str(model.device)), []
    for _ in range(STEPS):
        _core.synchronize(device)
        start = time.perf_counter()
        model(**inputs)
        _core.synchronize(device)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(case: StepCase, device: str, rotation_bytes: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model = short_model(case, device)
    dense = dense_twin(model)
    lengthen(model, case, rotation_bytes)
    lengthen(dense, case, 0)
    inputs = step_inputs(model.config, case, device)
    activations = model.transformer_blocks[0].qkv_proj.layer.activations
    error = checked_error(model(**inputs).sample, dense(**inputs).sample, activations)
    return {"value": median_milliseconds(model, inputs), "activations": activations, "error": error}
