"""The case of an image model's denoising step."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepCase:
    """One step of FLUX.1 through diffusers, in milliseconds."""

    name: str
    pixels: int = 1024
    text_tokens: int = 512
    heads: int = 24
    double_blocks: int = 19
    single_blocks: int = 38
    activations: str = "auto"
    peers: tuple[str, ...] = ("diffusers",)

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        try:
            import torch

            from halfbyte.bench import _flux_models
        except ImportError as error:
            return {"skipped": f"{error.name or 'diffusers'} is not installed"}
        if device != "cpu" and not torch.cuda.is_available():
            return {"skipped": "the installed PyTorch cannot use a GPU"}
        try:
            with torch.no_grad():
                return _flux_models.measure(self, device, rotation_bytes)
        finally:
            torch.cuda.empty_cache()  # The worker's later cases allocate without PyTorch.


GPU_CASE = StepCase("flux.step")
