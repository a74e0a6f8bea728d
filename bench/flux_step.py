"""Times one denoising step of FLUX.1 with random weights: halfbyte against diffusers in bfloat16.

Both models have the same weights, so the error is that of the compute type. At full size it needs
32 GB on the device and 7 GB in the temporary folder.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

from halfbyte import _core
from halfbyte.diffusers import SvdqTransformer, load_transformer
from halfbyte.diffusers._flux import norm_names, quantized_layers
from halfbyte.diffusers._layers import Layer, bias_offset

Tensors = dict[str, torch.Tensor]

RANK = 32
LORA_RANK = 16
PIXELS_PER_TOKEN = 16

# By compute type: about twice the largest relative difference of the outputs that a correct model has shown.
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


def in_first_block(name: str) -> str:
    return re.sub(r"blocks\.\d+\.", "blocks.0.", name)


def load(tensors: Tensors, config: dict[str, Any], device: str, activations: str) -> SvdqTransformer:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "flux.safetensors")
        save_file(tensors, path, {"config": json.dumps(config)})
        return load_transformer(path, device, activations)


def twins(config: dict[str, Any], device: str, activations: str) -> tuple[SvdqTransformer, Any]:
    """The blocks of a kind all hold the same values, each in its own memory."""
    outside = diffusers.FluxTransformer2DModel(**config | {"num_layers": 0, "num_single_layers": 0})
    tensors = outside.bfloat16().state_dict()
    short = config | {"num_layers": 1, "num_single_layers": 1}
    tensors |= {name: torch.ones(128).bfloat16() for name in norm_names(short)}
    for layer in quantized_layers(short):
        tensors |= {f"{layer.name}.{name}": tensor for name, tensor in random_layer(layer).items()}
    weights = load(tensors, short, "cpu", "float").dequantize()

    with torch.device("meta"):
        dense = diffusers.FluxTransformer2DModel(**config)
    state = {name: weights[in_first_block(name)].to(device, torch.bfloat16) for name in dense.state_dict()}
    dense.load_state_dict(state, assign=True)
    for prefix, key in (
        ("transformer_blocks", "num_layers"),
        ("single_transformer_blocks", "num_single_layers"),
    ):
        first = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for block in range(1, config[key]):
            tensors |= {
                name.replace(".0.", f".{block}.", 1): tensor.clone() for name, tensor in first.items()
            }
    return load(tensors, config, device, activations), dense.eval()


def step_inputs(config: Any, pixels: int, text_tokens: int, device: str) -> Tensors:
    side = torch.arange(pixels // PIXELS_PER_TOKEN)
    inputs = {
        "hidden_states": normal(1, len(side) ** 2, config.in_channels),
        "encoder_hidden_states": normal(1, text_tokens, config.joint_attention_dim),
        "pooled_projections": normal(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(side[:1], side, side).float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def random_lora(dense: Any) -> Tensors:
    tensors = {}
    for name, module in dense.named_modules():
        if isinstance(module, torch.nn.Linear):
            tensors[f"{name}.lora_A.weight"] = normal(LORA_RANK, module.in_features, scale=0.01)
            tensors[f"{name}.lora_B.weight"] = normal(module.out_features, LORA_RANK, scale=0.01)
    return tensors


def milliseconds(work: Callable[[], object], device: str) -> float:
    wait = partial(torch.cuda.synchronize, device) if device != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return 1e3 * (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--activations", default="auto")
    parser.add_argument("--pixels", type=int, default=1024, help="the image's width and height")
    parser.add_argument("--text-tokens", type=int, default=512)
    parser.add_argument("--heads", type=int, default=24)
    parser.add_argument("--blocks", type=int, nargs=2, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args(argv)
    if min(*arguments.blocks, arguments.heads, arguments.repeats, arguments.pixels // PIXELS_PER_TOKEN) < 1:
        parser.error(f"sizes start at 1, and --pixels at {PIXELS_PER_TOKEN}")
    device = arguments.device
    versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
    print(f"{_core.device_name(_core.Device(device))}, {versions}")

    torch.manual_seed(0)
    config = dict(zip(("num_layers", "num_single_layers"), arguments.blocks, strict=True))
    config |= {"num_attention_heads": arguments.heads, "guidance_embeds": True}
    model, dense = twins(config, device, arguments.activations)
    inputs = step_inputs(model.config, arguments.pixels, arguments.text_tokens, device)
    compute_type = model.transformer_blocks[0].qkv_proj.layer.activations
    steps = [partial(each, **inputs) for each in (model, dense)]
    with torch.no_grad():
        found, expected = (step().sample.float() for step in steps)
        if not (error := float((found - expected).norm() / expected.norm())) < BOUNDS[compute_type]:
            raise SystemExit(
                f"the two models disagree by {error:.3f}, and {compute_type} allows {BOUNDS[compute_type]}"
            )
        # In turns, so that both see the same clocks.
        times = [[milliseconds(step, device) for step in steps] for _ in range(arguments.repeats)]
    own, stock = map(statistics.median, zip(*times, strict=True))
    print(f"diffusers, bfloat16: {stock:.1f} ms, {sum(p.nbytes for p in dense.parameters()) / 1e9:.3f} GB")
    print(f"halfbyte, {compute_type}: {own:.1f} ms, {model.nbytes / 1e9:.3f} GB")
    print(f"speed: {stock / own:.2f} times; relative difference of the outputs: {error:.3f}")

    loading = milliseconds(partial(model.load_lora, random_lora(dense)), device)
    changing = milliseconds(partial(model.set_lora_strength, "default", 0.5), device)
    print(
        f"rank-{LORA_RANK} LoRA on all layers: {loading:.1f} ms to load, {changing:.1f} ms to change strength"
    )


if __name__ == "__main__":
    main()
