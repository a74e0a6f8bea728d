"""Quantizes every block of a trained ViT by SVDQuant, and prints each compute type's error in its logits."""

import argparse
import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

from halfbyte import SvdqLinear, svdq

COMPUTE_TYPES = ("float", "int8", "fp8", "int4")


def pixels(paths: list[Path], size: int) -> torch.Tensor:
    images = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in paths])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1


def multiply(layer: SvdqLinear, x: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(layer(x.bfloat16())).float()


def quantized_tensors(model: Any, images: torch.Tensor, weight_type: str) -> dict[str, Any]:
    """Of each linear layer but the classifier."""
    tensors: dict[str, Any] = {}

    def quantize(name: str, module: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        layer = svdq.quantize_layer(module.weight.data, module.bias.data, inputs[0], type=weight_type)
        tensors[name] = layer.to_checkpoint()

    traced = copy.deepcopy(model)
    for name, module in traced.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "classifier":
            module.register_forward_pre_hook(partial(quantize, name))
    traced(images)
    return tensors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images", nargs="+", type=Path, help="the first two calibrate, and the others are scored"
    )
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--type", default="int4", choices=["int4", "e2m1"])
    arguments = parser.parse_args()

    model = AutoModelForImageClassification.from_pretrained(arguments.model).eval()
    images = pixels(arguments.images, model.config.image_size)
    tensors = quantized_tensors(model, images[:2], arguments.type)
    dense, logits = model(images[2:]).logits, {}
    print('| `activations` | Against `"float"` | Against the dense model | KL divergence from it |')
    print("| --- | --- | --- | --- |")
    for compute in COMPUTE_TYPES:
        for name, stored in tensors.items():
            module = model.get_submodule(name)
            layer = SvdqLinear.from_checkpoint(
                stored, module.in_features, module.out_features, activations=compute
            )
            module.forward = partial(multiply, layer)
        found = logits[compute] = model(images[2:]).logits
        errors = " | ".join(
            f"{(found - exact).norm() / exact.norm():.1%}" for exact in (logits["float"], dense)
        )
        divergence = (dense.softmax(1) * (dense.log_softmax(1) - found.log_softmax(1))).sum(1).mean()
        print(f'| `"{compute}"` | {errors} | {divergence:.4f} |', flush=True)


if __name__ == "__main__":
    main()
