"""The case of an image model's denoising step."""

from dataclasses import dataclass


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


GPU_CASE = StepCase("flux.step")
