"""What `halfbyte quantize` writes, in stock Transformers."""

import warnings

import numpy as np
import pytest
import transformers

import halfbyte
from halfbyte.quantization import quantize

torch = pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")

from twin_models import dense_model  # noqa: E402

IDS = list(range(3, 43))
FEW = {"calibration_tokens": 512, "context": 64}


def stock_error(folder, model_class=transformers.AutoModelForCausalLM):
    model, loading = model_class.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        found = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*only the text model")
        expected = halfbyte.load(folder, "cpu", activations="float").logits(IDS)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", FEW), ("qwen3_moe", FEW), ("llama", {"head": "int8", "method": "rtn"})],
    ids=["default", "experts", "head"],
)
def test_output_without_a_warning_loads(tmp_path, model_type, options):
    dense_model(model_type, tie_word_embeddings=False).save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "out", device="cpu", **options)
    assert stock_error(tmp_path / "out") < 1e-4


@pytest.mark.filterwarnings("error::RuntimeWarning")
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
