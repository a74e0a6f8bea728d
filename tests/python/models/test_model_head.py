"""Rounding the output head while loading."""

import re

import numpy as np
import pytest
from tiny_models import (
    TOLERANCES,
    expected_logits,
    random_ids,
    random_tensors,
    relative_error,
    tiny_config,
    write_model,
)

import halfbyte
from halfbyte._cli import main
from halfbyte._models.options import model_options
from halfbyte._models.source import DecoderSource


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_head_moves_to_its_grid(tmp_path, device, tied, bits):
    config = tiny_config(tie_word_embeddings=tied)
    tensors = random_tensors(config)
    name = "model.embed_tokens.weight" if tied else "lm_head.weight"
    low, high, step = (-6, 9, 2**-2) if bits == 4 else (-127, 127, 2**-4)
    rng = np.random.default_rng(1)
    levels = rng.integers(max(low, -9), 10, tensors[name].shape).astype(np.float16)
    levels[:, 0], levels[:, 1] = low, high
    nudges = rng.choice([-1 / 16, 1 / 16], levels.shape) * ((levels > low) & (levels < high))
    stored = {**tensors, name: ((levels + nudges) * step).astype(np.float16)}
    write_model(tmp_path, config, stored)

    rounded = {**tensors, name: levels * step}
    if tied and device == "cuda":
        config = tiny_config()
        rounded = {**stored, "lm_head.weight": levels * step}
    model = halfbyte.load(tmp_path, device, head=f"int{bits}", activations="float")
    ids = random_ids(20)
    error = relative_error(model.logits(ids), expected_logits(config, rounded, ids))
    assert error < TOLERANCES[model.dtype]


@pytest.mark.parametrize("tied", [False, True])
def test_the_plan_has_the_memory_of_a_rounded_head(tmp_path, device, tied):
    write_model(tmp_path, tiny_config(tie_word_embeddings=tied))
    savings = []
    for head in (None, "int8"):
        source = DecoderSource(tmp_path, model_options(device, None, None, None, "auto", head), None)
        planned = sum(layer.bytes for layer in source.plan())
        savings.append(np.array([planned, source.load(None).memory_use().weight_bytes]))
    planned, loaded = savings[0] - savings[1]
    assert planned == loaded
    assert (loaded < 0) == (tied and device == "cuda")


def test_the_option_reaches_the_commands(tmp_path, device, capsys):
    write_model(tmp_path, tiny_config(tie_word_embeddings=True))
    assert main(["inspect", str(tmp_path), "--device", device, "--head", "int8"]) == 0
    name = "embedding = head" if device == "cpu" else "head"
    assert re.search(f"^{name} +272 x 128 +rounded at load", capsys.readouterr().out, re.M)


def test_a_quantized_head_is_not_rounded_again(tmp_path):
    settings = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": False, "lm_head": True}
    config = tiny_config(quantization_config={**settings, "checkpoint_format": "gptq_v2"})
    tensors = random_tensors(config)
    del tensors["lm_head.weight"]
    tensors["lm_head.qweight"] = np.ones((32, 272), np.int32)
    tensors["lm_head.qzeros"] = np.ones((1, 68), np.int32)
    tensors["lm_head.scales"] = np.ones((1, 272), np.float16)
    write_model(tmp_path, config, tensors)
    with pytest.raises(halfbyte.ArgumentError, match=r"head: .* is already quantized"):
        halfbyte.load(tmp_path, "cpu", head="int4")
    with pytest.raises(halfbyte.ArgumentError, match="head: expected None or int8 or int4, found 'q6'"):
        halfbyte.load(tmp_path, "cpu", head="q6")
