"""Rounding a loaded dense model."""

import pytest

import halfbyte

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from twin_models import dense_model, error, logits, token_ids  # noqa: E402

from halfbyte.torch import Linear  # noqa: E402
from halfbyte.transformers import load, quantize  # noqa: E402

IDS = token_ids(1, 20)


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, Linear)}


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_it_rounds_as_the_native_loader_does_and_can_be_saved(tmp_path, weights):
    model = dense_model("qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "dense")
    assert quantize(model, weights, activations="float") is model
    assert len(quantized_names(model)) == 14
    model.save_pretrained(tmp_path / "saved")

    found = logits(model, IDS)
    assert torch.equal(logits(load(tmp_path / "saved", activations="float"), IDS), found)
    for folder, rounding in (("dense", weights), ("saved", None)):
        native = halfbyte.load(tmp_path / folder, "cpu", weights=rounding, activations="float")
        assert error(found[0], torch.from_numpy(native.logits(IDS[0]))) < 1e-4


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_other_architectures_stay_close_to_dense(tmp_path, device, model_type):
    model = dense_model(model_type, initializer_range=0.02).to(device, torch.bfloat16)
    expected = logits(model, IDS)
    found = logits(quantize(model, "int8"), IDS)
    assert 0 < error(found, expected) < 3e-2
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device=device), IDS), found)


def test_what_stays_dense():
    model = quantize(dense_model(intermediate_size=100), skip=["*.self_attn.*", "model.layers.1.*"])
    assert quantized_names(model) == {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"}
    with pytest.warns(RuntimeWarning, match="experts stay dense"):
        quantize(dense_model("mixtral"))


def test_wrong_arguments_leave_the_model_dense():
    model = dense_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    for options, message in [
        ({"weights": "int3"}, "weights: expected int4 or int8"),
        ({"skip": "lm_head"}, "skip: expected a list"),
        ({"skip": ["up_proj"]}, "skip: expected names of linear layers, found 'up_proj'"),
        ({"skip": ["*"]}, "expected linear layers to quantize"),
        ({}, "model.layers.1.mlp.up_proj: weight: "),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            quantize(model, **options)
    assert not quantized_names(model)
    with pytest.raises(halfbyte.ArgumentError, match="found a quantized one"):
        quantize(quantize(dense_model()))
