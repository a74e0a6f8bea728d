"""Every kind of damage to every kind of model is one line that names the file."""

import json

import numpy as np
import pytest
import tiny_rwkv
from safetensors.numpy import load_file, save_file
from tiny_models import tiny_config, write_model, write_tokenizer

import halfbyte
from halfbyte._cli import main

LAYER = "model.layers.0.self_attn.q_proj"

# The tensors that are damaged in each kind of model.
TARGETS = {
    "dense": ["model.embed_tokens.weight", "model.norm.weight", f"{LAYER}.weight"],
    "gptq": [f"{LAYER}.{name}" for name in ("qweight", "qzeros", "scales", "g_idx")],
    "awq": [f"{LAYER}.{name}" for name in ("qweight", "qzeros", "scales")],
    "compressed-tensors": [f"{LAYER}.weight_{name}" for name in ("packed", "scale", "shape")],
    "rwkv-folder": [f"model.layers.0.attn.{name}" for name in ("x_r", "r_k", "r_proj.weight")],
    "rwkv-pth": ["head.weight", "blocks.0.ln1.bias", "blocks.0.att.w1", "blocks.0.ffn.value.weight"],
}


@pytest.fixture(params=TARGETS)
def kind(request):
    return request.param


@pytest.fixture
def weights(tmp_path, kind):
    """The file of weights of a sound model."""
    folder = tmp_path / "model"
    if kind == "rwkv-pth":
        return tiny_rwkv.write_pth(tmp_path / "model.pth", tiny_rwkv.random_tensors(layers=1))
    if kind == "rwkv-folder":
        tiny_rwkv.write_fla(folder, tiny_rwkv.random_tensors(layers=1))
    else:
        dense = folder if kind == "dense" else tmp_path / "dense"
        write_model(dense, tiny_config(num_hidden_layers=1))
        write_tokenizer(dense)
        options = ["-o", str(folder), "--method", "rtn", "--format", kind, "--group-size", "64"]
        assert kind == "dense" or main(["quantize", str(dense), *options]) == 0
    return folder / "model.safetensors"


def refusal(weights):
    model = weights if weights.suffix == ".pth" else weights.parent
    with pytest.raises((halfbyte.CheckpointError, halfbyte.UnsupportedError)) as caught:
        halfbyte.load(model, "cpu")
    message = str(caught.value)
    assert message.startswith(str(model))
    assert message.count(str(model)) == 1
    assert message.isprintable()
    return message


def damaged(name, values, any_type):
    if not name.endswith("g_idx"):  # It is optional.
        yield None
    yield values[..., :-1].copy()
    yield np.zeros((0, 2**40), values.dtype)
    yield np.zeros((), values.dtype)
    yield values.reshape((1,) * (5 - values.ndim) + values.shape)
    if any_type:
        yield from (values.astype(dtype) for dtype in (bool, np.float64, np.uint16))
    if name.endswith(("g_idx", "shape")):
        yield values + 2**30
    elif values.dtype.kind != "i" and "embed" not in name:
        yield values * np.array(np.nan, values.dtype)


def test_a_damaged_tensor(kind, weights):
    pth = kind == "rwkv-pth"
    sound = tiny_rwkv.random_tensors(layers=1) if pth else load_file(weights)
    for name in TARGETS[kind]:
        for values in damaged(name, sound[name], any_type=not pth):
            tensors = {key: value for key, value in (sound | {name: values}).items() if value is not None}
            tiny_rwkv.write_pth(weights, tensors) if pth else save_file(tensors, weights)
            refusal(weights)


def test_a_damaged_file(weights):
    whole = weights.read_bytes()
    for content, cause in (
        (whole[:-100], "truncated"),
        (whole[:100], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a safetensors file"),
    ):
        weights.write_bytes(content)
        message = refusal(weights)
        assert message.startswith(f"{weights}: ")
        assert cause in message


@pytest.mark.parametrize("kind", ["dense", "awq", "rwkv-folder"])
@pytest.mark.parametrize("key", ["hidden_size", "vocab_size", "num_hidden_layers"])
def test_a_config_that_contradicts_the_tensors(weights, key):
    path = weights.with_name("config.json")
    config = json.loads(path.read_text())
    for size in (64, 2**24, 2**31 - 1):
        path.write_text(json.dumps(config | {key: size}))
        refusal(weights)


@pytest.mark.parametrize("kind", ["awq"])
@pytest.mark.parametrize("length", [2**61 + 32, 2**63 + 1])
def test_an_empty_tensor_that_claims_any_length(weights, length):
    whole = weights.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    header[f"{LAYER}.g_idx"] = {"dtype": "I32", "shape": [0, length], "data_offsets": [0, 0]}
    text = json.dumps(header).encode()
    weights.write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
    assert refusal(weights).endswith(f"g_idx' has the impossible shape [0, {length}]")


@pytest.mark.parametrize("kind", ["dense"])
def test_an_empty_chat_template(weights):
    weights.with_name("chat_template.jinja").touch()
    with pytest.raises(halfbyte.CheckpointError, match=r"chat_template\.jinja: .* makes no text"):
        halfbyte.load(weights.parent, "cpu").chat([{"role": "user", "content": "Hello"}])
