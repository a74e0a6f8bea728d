"""The decoder architectures, one module each, by the `model_type` of their `config.json`."""

from halfbyte._models.architectures import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)

ARCHITECTURES = {
    "llama": llama.ARCHITECTURE,
    "mistral": mistral.ARCHITECTURE,
    "mixtral": mixtral.ARCHITECTURE,
    "qwen2": qwen2.ARCHITECTURE,
    "qwen3": qwen3.ARCHITECTURE,
    "qwen3_moe": qwen3_moe.ARCHITECTURE,
    "qwen3_5_text": qwen3_5.ARCHITECTURE,
    "qwen3_5_moe_text": qwen3_5_moe.ARCHITECTURE,
    "gemma3_text": gemma3.ARCHITECTURE,
    "gemma4_text": gemma4.ARCHITECTURE,
    "gpt_oss": gpt_oss.ARCHITECTURE,
    "granite": granite.ARCHITECTURE,
    "granitemoe": granite_moe.ARCHITECTURE,
    "phi3": phi3.ARCHITECTURE,
    "smollm3": smollm3.ARCHITECTURE,
}
