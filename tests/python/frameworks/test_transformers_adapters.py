"""PEFT adapters on a quantized language model, against the same adapters on its dense twin."""

import copy

import pytest

import halfbyte

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from tiny_models import TOLERANCES  # noqa: E402
from twin_models import dense_model, error, logits, token_ids, write_twins  # noqa: E402

from halfbyte.transformers import load, quantize  # noqa: E402

IDS = token_ids(2, 9)
TARGETS = {"first": ["q_proj", "down_proj"], "second": "all-linear"}


def lora(targets, **options):
    return peft.LoraConfig(r=4, target_modules=targets, **{"init_lora_weights": False} | options)


def write_adapter(folder, dense, config):
    """Returns the logits of the dense model with it."""
    torch.manual_seed(0)
    tuned = peft.get_peft_model(copy.deepcopy(dense), config).eval()
    tuned.save_pretrained(folder)
    return logits(tuned, IDS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of a model and its adapters, and the logits with each and with none."""
    root = tmp_path_factory.mktemp("adapters")
    _, dense = write_twins(root, dense_model(num_hidden_layers=1))
    expected = {name: write_adapter(root / name, dense, lora(targets)) for name, targets in TARGETS.items()}
    expected[None] = logits(dense, IDS)
    assert min(error(expected[name], expected[None]) for name in TARGETS) > 0.1
    return root, expected


@pytest.fixture
def model(written, device):
    dtype = "float32" if device == "cpu" else "float16"
    return load(written[0] / "quantized", device=device, dtype=dtype, activations="float")


@pytest.fixture
def gives(written, device):
    limit = TOLERANCES["float32" if device == "cpu" else "float16"]
    return lambda model, name: error(logits(model, IDS), written[1][name]) < limit


def test_through_peft(written, model, gives, tmp_path):
    before = logits(model, IDS)
    tuned = peft.PeftModel.from_pretrained(model, written[0] / "first", "first")
    tuned.load_adapter(written[0] / "second", "second")
    assert gives(tuned, "first")
    tuned.set_adapter("second")
    assert gives(tuned, "second")
    with tuned.disable_adapter():
        assert gives(tuned, None)
    assert torch.equal(logits(tuned.unload(), IDS), before)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device=model.device, activations="float"), IDS), before)


def test_through_transformers(written, model, gives):
    for name in TARGETS:
        model.load_adapter(str(written[0] / name), name)
    for name in TARGETS:
        model.set_adapter(name)
        assert gives(model, name)
    model.disable_adapters()
    assert gives(model, None)
    model.enable_adapters()
    model.delete_adapter("second")
    model.set_adapter("first")
    assert gives(model, "first")


def test_what_needs_dense_weights_is_refused(written, model, gives):
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}):
        with pytest.raises(halfbyte.UnsupportedError, match="dense weight of a quantized layer"):
            peft.get_peft_model(model, lora(["q_proj"], **options))
        assert gives(model, None)
    tuned = peft.PeftModel.from_pretrained(model, written[0] / "first")
    for safe in (False, True):
        with pytest.raises(halfbyte.UnsupportedError, match="Merging an adapter"):
            tuned.merge_and_unload(safe_merge=safe)
        assert gives(tuned, "first")


def test_a_mixture_takes_adapters_but_not_on_its_experts(tmp_path):
    folder, dense = write_twins(tmp_path, dense_model("qwen3_moe", num_hidden_layers=1))
    expected = write_adapter(tmp_path / "around", dense, lora(["v_proj", "gate"]))
    tuned = peft.PeftModel.from_pretrained(load(folder, activations="float"), tmp_path / "around")
    assert error(logits(tuned, IDS), expected) < TOLERANCES["float32"]

    write_adapter(tmp_path / "inside", dense, lora(["v_proj", "down_proj"]))
    for model in (load(folder), quantize(dense)):
        with pytest.raises(halfbyte.UnsupportedError, match="an adapter on quantized experts"):
            peft.PeftModel.from_pretrained(model, tmp_path / "inside")


def test_a_model_that_asks_a_layer_for_its_type_compiles():
    model = quantize(dense_model("t5", transformers.AutoModelForSeq2SeqLM, num_hidden_layers=1))
    mlp, x = model.encoder.block[0].layer[1].DenseReluDense, torch.randn(2, 128)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))
    assert type(x.type_as(mlp.wo.weight)) is torch.Tensor
