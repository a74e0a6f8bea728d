"""What `halfbyte quantize` writes, in stock Transformers."""

import json

import numpy as np
import pytest
import transformers

from halfbyte.quantization import quantize

torch = pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*too few for GPTQ")

from tiny_families import FAMILIES, load, text_config, write_family  # noqa: E402
from twin_models import dense_model  # noqa: E402

import halfbyte.transformers  # noqa: E402

IDS = list(range(3, 43))
FEW = {"calibration_tokens": 64, "context": 32}
GRANITE = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
    "attention_multiplier": 0.05,
}


def error_of(model, folder):
    with torch.no_grad():
        found = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    expected = load(folder, activations="float").logits(IDS)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def stock_model(folder, model_class=transformers.AutoModelForCausalLM):
    model, loading = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    return model


def stock_error(folder, model_class=transformers.AutoModelForCausalLM):
    return error_of(stock_model(folder, model_class), folder)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [(name, FEW) for name in ("llama", "qwen3", "granite", "mixtral", "qwen3_moe", "granitemoe")]
    + [("llama", {"head": "int8", "method": "rtn"})],
)
def test_output_without_a_warning_loads(tmp_path, model_type, options):
    dense_model(model_type, tie_word_embeddings=False).save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "out", device="cpu", **options)
    assert stock_error(tmp_path / "out") < 1e-4


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gemma4_moe"}))
def test_each_familys_default_output_loads(tmp_path, family):
    dense = write_family(tmp_path / "dense", family, wrapped=False)
    quantize(dense, tmp_path / "out", device="cpu", **({} if family == "gpt_oss" else FEW))
    # Transformers rounds experts to the type of their scales, which is bfloat16 here.
    assert stock_error(tmp_path / "out") < (2**-7 if family == "qwen3_5_moe" else 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_granite_moe_becomes_the_mixtral_that_computes_the_same(tmp_path, tied):
    dense = dense_model("granitemoe", tie_word_embeddings=tied, rms_norm_eps=1.0, **GRANITE)
    dense.save_pretrained(tmp_path / "dense")
    config = json.loads((tmp_path / "dense/config.json").read_text())
    del config["rope_parameters"]  # The two have different defaults.
    (tmp_path / "dense/config.json").write_text(json.dumps(config))
    quantize(tmp_path / "dense", tmp_path / "out", bits=8, group_size=8)
    mixtral = stock_model(tmp_path / "out")
    assert type(mixtral) is transformers.MixtralForCausalLM
    assert mixtral.config.rope_parameters == dense.config.rope_parameters
    assert error_of(mixtral, tmp_path / "dense") < 1e-2


@pytest.mark.parametrize("family", ["gemma4_moe", "gpt_oss", "granitemoe"])
def test_experts_that_transformers_would_leave_random_are_refused(tmp_path, family):
    if family == "granitemoe":
        dense_model(family, attention_bias=True).save_pretrained(tmp_path / "dense")
    else:
        write_family(tmp_path / "dense", family, wrapped=False)
    with pytest.warns(RuntimeWarning, match="Transformers cannot read this model's quantized experts"):
        quantize(tmp_path / "dense", tmp_path / "out", "compressed-tensors", method="rtn")
    with pytest.raises(ValueError, match="Transformers cannot read this model's quantized experts"):
        stock_model(tmp_path / "out")
    model = halfbyte.transformers.load(tmp_path / "out", dtype=torch.float32, activations="float")
    assert error_of(model, tmp_path / "out") < 1e-4

    # Once this fails, Transformers has learnt to read them, and the refusal can go.
    config = json.loads((tmp_path / "out/config.json").read_text())
    del config["transformers_weights"]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    _, loading = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert any(name.endswith("experts.down_proj") for name in loading["missing_keys"])


def test_a_multimodal_folder_loads(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config={**sizes, "vocab_size": 96, "num_key_value_heads": 1, "head_dim": 64},
        vision_config={**sizes, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "out", device="cpu", **FEW)
    assert stock_error(tmp_path / "out", transformers.AutoModelForImageTextToText) < 1e-4


def test_a_multimodal_folder_with_dense_layers_also_loads_as_its_text_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128}
    config = transformers.Qwen3_5MoeConfig(text_config=text_config("qwen3_5_moe"), vision_config=vision)
    transformers.Qwen3_5MoeForConditionalGeneration(config).save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "out", method="rtn")
    for model_class in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        assert stock_error(tmp_path / "out", model_class) < 1e-4
