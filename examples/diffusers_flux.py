"""Quantizes a tiny random FLUX.1 transformer, and runs it in a stock pipeline with a LoRA.

With a real checkpoint, start at `load_transformer` and make the pipeline with `FluxPipeline.from_pretrained`.
"""

import tempfile
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

from halfbyte.diffusers import load_transformer, quantize_transformer

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
dense = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1).to(device).bfloat16()
prompt = {  # What the text encoders would give.
    "prompt_embeds": torch.randn(1, 8, 4096, dtype=torch.bfloat16, device=device),
    "pooled_prompt_embeds": torch.randn(1, 768, dtype=torch.bfloat16, device=device),
}


def pipeline_of(transformer: FluxTransformer2DModel) -> FluxPipeline:
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline: FluxPipeline) -> torch.Tensor:
    options = {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images.float()


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "svdq-int4_r32-tiny.safetensors")
    quantize_transformer(dense, path, calibrate=lambda: generate(pipeline_of(dense)))
    quantized = pipeline_of(load_transformer(path, device))

expected, latents = generate(pipeline_of(dense)), generate(quantized)
print(f"The latents are {(latents - expected).norm() / expected.norm():.1%} from the dense model's.")

lora = {
    "transformer.transformer_blocks.0.attn.to_v.lora_A.weight": torch.randn(4, 128) / 10,
    "transformer.transformer_blocks.0.attn.to_v.lora_B.weight": torch.randn(128, 4),
}
quantized.load_lora_weights(lora, "style")
assert not torch.equal(generate(quantized), latents)
quantized.transformer.set_lora_strength("style", 0)
assert torch.equal(generate(quantized), latents)
