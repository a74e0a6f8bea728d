"""What an image model's step is compared with: diffusers in bfloat16, with its blocks compiled."""

import diffusers
import torch

from halfbyte.bench._flux_models import checked_error, config_of, median_milliseconds, step_inputs
from halfbyte.bench._image_step import StepCase


def checked_milliseconds(device: str, case: StepCase) -> float:
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(**config_of(case)).bfloat16()
    for module in model.to_empty(device=device).eval().requires_grad_(False).modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
        elif isinstance(module, torch.nn.RMSNorm):
            module.weight.fill_(1)
    inputs = step_inputs(model.config, case, device)
    expected = model(**inputs).sample
    # A worker may have no child processes.
    model.compile_repeated_blocks(fullgraph=True, options={"compile_threads": 1})
    checked_error(model(**inputs).sample, expected, "float")
    return median_milliseconds(model, inputs)
