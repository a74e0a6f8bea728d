"""`halfbyte.quantization.quantize`."""

import json
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models import expected_logits, random_ids, random_tensors, tiny_config, write_model, write_tokenizer

import halfbyte
from halfbyte._formats import Checkpoint, saving
from halfbyte.quantization import _calibration_text, perplexity, quantize

FORMATS = ["awq", "gptq", "compressed-tensors"]
CALIBRATED = {"calibration": random_ids(512, seed=1), "context": 128}
PROMPT = random_ids(96)


def write_outlier_model(folder, dtype=np.float16, **changes):
    """As in trained models, a few inputs of every layer are far larger than the others."""
    config = tiny_config(**changes)
    tensors = random_tensors(config)
    for name, values in tensors.items():
        if "layernorm" in name or ".v_proj" in name or ".up_proj" in name:
            values[3::29] *= 10
        if name.endswith("proj.weight"):
            values *= 0.4
    write_model(folder, config, {name: values.astype(dtype) for name, values in tensors.items()})
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_outlier_model(tmp_path_factory.mktemp("dense"))


def load(folder):
    return halfbyte.load(folder, "cpu", activations="float")


def divergence(source, output, device="cpu", **options):
    quantize(source, output, device=device, force=True, **options)
    return perplexity(load(output), PROMPT, load(source)).kl_divergence


def matrices(folder):
    """The exact weights of the quantized layers."""
    checkpoint = Checkpoint(folder)
    config, found = checkpoint.config["quantization_config"], {}
    for module, _, last in (name.rpartition(".") for name in checkpoint.tensors):
        if last in ("qweight", "weight_packed"):
            names = [name for name in checkpoint.tensors if name.startswith(f"{module}.")]
            tensors = {name.rpartition(".")[2]: checkpoint.tensor(name) for name in names}
            found[module] = halfbyte.Linear.from_checkpoint(tensors, config, name=module).dequantize()
    assert found
    return found


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen3", "tie_word_embeddings": True, "dtype": ml_dtypes.bfloat16},
    ],
    ids=["biases", "qwen3"],
)
def test_calibration_lowers_the_divergence(tmp_path, changes):
    source = write_outlier_model(tmp_path / "dense", **changes)
    rounded = divergence(source, tmp_path / "out", method="rtn")
    for options in ({}, {"method": "awq"}, {"method": "gptq"}, {"method": "gptq", "act_order": True}):
        with pytest.warns(match="act-order") if "act_order" in options else nullcontext():
            assert divergence(source, tmp_path / "out", **options, **CALIBRATED) < 0.6 * rounded, options


def test_the_default_needs_no_text_and_is_the_best_method(dense, tmp_path):
    found = divergence(dense, tmp_path / "out")
    assert found < 0.9 * min(divergence(dense, tmp_path / "out", method=name) for name in ("gptq", "awq"))


@pytest.mark.parametrize(
    "options", [{"method": "rtn", "head": "int4"}, {"format": "fp8"}], ids=["int4", "fp8"]
)
def test_the_report_is_that_of_the_written_files(dense, tmp_path, options):
    report = quantize(dense, tmp_path, device="cpu", **options)
    assert report.size_bytes == (tmp_path / "model.safetensors").stat().st_size
    text = Path(halfbyte.quantization.__file__).with_name("report.txt").read_text("utf-8")
    ids = load(dense).encode(text)
    assert ids[0] == load(dense).encode("")[0]
    middle = 1 + (len(ids) - 1) // 2
    expected = perplexity(load(tmp_path), [*ids[:512], ids[0], *ids[middle : middle + 511]], load(dense))
    assert report.tokens == expected.tokens
    assert report.kl_divergence == pytest.approx(expected.kl_divergence, rel=1e-3)
    assert report.top1_agreement == pytest.approx(expected.top1_agreement, abs=2e-3)


@pytest.mark.parametrize(("head", "tied"), [("int8", True), ("int4", False)])
def test_the_head_is_rounded_as_load_rounds_it(tmp_path, head, tied):
    source = write_outlier_model(tmp_path / "dense", tie_word_embeddings=tied)
    with pytest.warns(match="refuses a quantized embedding") if tied else nullcontext():
        quantize(source, tmp_path / "out", method="rtn", head=head, bits=8, group_size=64)
    found = matrices(tmp_path / "out")
    assert ("model.embed_tokens" in found, "lm_head" in found) == (tied, not tied)
    rounded = halfbyte.load(source, "cpu", weights="int8", head=head, activations="float")
    assert perplexity(load(tmp_path / "out"), PROMPT, rounded).kl_divergence < 1e-3


@pytest.mark.filterwarnings("ignore:.*refuses a quantized embedding")
def test_a_size_limit_is_kept_and_spent_where_it_matters(tmp_path):
    config = tiny_config()
    tensors = random_tensors(config)
    for name in ("0.self_attn.o_proj", "0.mlp.down_proj", "1.self_attn.o_proj"):
        tensors[f"model.layers.{name}.weight"] *= 0.05
    write_model(tmp_path / "dense", config, tensors)
    for limit in (280_000, 320_000):
        report = quantize(tmp_path / "dense", tmp_path / "out", max_size=limit, force=True, **CALIBRATED)
        assert 0.94 * limit < report.size_bytes <= limit
    checkpoint = Checkpoint(tmp_path / "out")
    wide = {module for module in matrices(tmp_path / "out") if checkpoint.describe(module).format.bits == 8}
    loud = {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert wide >= {"model.embed_tokens", "lm_head", *loud}
    assert "model.layers.0.mlp.up_proj" not in wide


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_fp8_is_the_nearest_e4m3_and_loads_in_transformers(tmp_path):
    source = write_outlier_model(tmp_path / "dense", ml_dtypes.bfloat16, architectures=["LlamaForCausalLM"])
    quantize(source, tmp_path / "out", "fp8")
    module, written = "model.layers.1.mlp.up_proj", Checkpoint(tmp_path / "out")
    weight = Checkpoint(source).tensor(f"{module}.weight").astype(np.float32)
    scales = written.tensor(f"{module}.weight_scale").astype(np.float32)
    np.testing.assert_allclose(scales[:, 0], np.abs(weight).max(1) / 448, rtol=2**-7)
    codes = (weight / scales).astype(ml_dtypes.float8_e4m3fn)
    assert written.tensor(f"{module}.weight").tobytes() == codes.tobytes()
    assert written.describe(module).format.fp8_inputs

    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    unpacked = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=unpacked)
    found = model.get_submodule(module).weight.detach().float().numpy()
    np.testing.assert_allclose(found, codes.astype(np.float32) * scales, rtol=2**-8)


@pytest.mark.parametrize("method", ["rtn", "fitted", "gptq", "awq"])
def test_eight_bits_keep_the_model(tmp_path, method):
    """Four more bits make the squared error 256 times smaller, unless a factor is folded wrongly."""
    source = write_outlier_model(tmp_path / "dense", attention_bias=True, mlp_bias=True)
    options = {"method": method, **({} if method == "rtn" else CALIBRATED)}
    assert (
        divergence(source, tmp_path / "out", bits=8, **options)
        < divergence(source, tmp_path / "out", **options) / 100
    )


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("method", ["fitted", "gptq", "awq"])
def test_a_gpu_calibrates_as_well_as_the_cpu(tmp_path, device, method):
    source = write_outlier_model(
        tmp_path / "dense", num_hidden_layers=1, model_type="qwen3", attention_bias=True
    )
    on_cpu, on_gpu = (
        divergence(source, tmp_path / "out", place, method=method, **CALIBRATED) for place in ("cpu", device)
    )
    assert on_gpu < 1.25 * on_cpu


def second_block_inputs(source, output):
    """What the quantized first block gives the second, by the NumPy decoder."""
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    tensors.update({f"{module}.weight": weight for module, weight in matrices(output).items()})
    tensors["model.norm.weight"] = tensors["model.layers.1.input_layernorm.weight"]
    tensors["lm_head.weight"] = np.eye(config["hidden_size"])
    windows = np.reshape(CALIBRATED["calibration"], (-1, CALIBRATED["context"]))
    return np.vstack([expected_logits({**config, "num_hidden_layers": 1}, tensors, ids) for ids in windows])


def test_gptq_matches_the_published_algorithm(tmp_path):
    """Column by column in float64, with the inverse Hessian's Cholesky factor, on the same grids."""
    config = tiny_config(hidden_size=320, model_type="qwen3", attention_bias=True)
    tensors = write_model(tmp_path / "dense", config)
    quantize(tmp_path / "dense", tmp_path / "out", "gptq", method="gptq", device="cpu", **CALIBRATED)
    module = "model.layers.1.self_attn.q_proj"
    x = second_block_inputs(tmp_path / "dense", tmp_path / "out")
    hessian = x.T @ x
    order = np.argsort(-np.diag(hessian))
    hessian = hessian[np.ix_(order, order)] + 0.01 * np.mean(np.diag(hessian)) * np.eye(len(order))
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    scales = load_file(tmp_path / "out/model.safetensors")[f"{module}.scales"].astype(np.float64)
    weight = tensors[f"{module}.weight"][:, order].astype(np.float64)
    expected = np.empty_like(weight)
    for k, column in enumerate(order):
        expected[:, column] = (
            np.clip(np.round(weight[:, k] / scales[column // 64]), -8, 7) * scales[column // 64]
        )
        weight[:, k:] -= np.outer((weight[:, k] - expected[:, column]) / upper[k, k], upper[k, k:])
    assert np.mean(matrices(tmp_path / "out")[module] == expected) > 0.99


@pytest.mark.parametrize("method", ["fitted", "gptq", "awq"])
def test_dead_channels_and_layers(tmp_path, method):
    config = tiny_config()
    tensors = random_tensors(config)
    tensors["model.layers.0.input_layernorm.weight"][:40] = 0
    tensors["model.layers.0.post_attention_layernorm.weight"][:] = 0
    tensors["model.layers.1.self_attn.v_proj.weight"][:] = 0
    write_model(tmp_path / "dense", config, tensors)
    assert divergence(tmp_path / "dense", tmp_path / "out", method=method, bits=8, **CALIBRATED) < 1e-3


@pytest.mark.parametrize("format", FORMATS)
def test_the_folder_is_a_whole_model(dense, tmp_path, format, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 100_000)
    calls = []
    text = "Some text, of which each byte is a token. " * 9
    quantize(
        dense, tmp_path, format, calibration=text, device="cpu", progress=lambda *call: calls.append(call)
    )
    assert calls == sorted(calls)
    assert calls[-1] == (sum(weight.size for weight in matrices(tmp_path).values()),) * 2
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 1
    assert (tmp_path / "tokenizer_config.json").read_bytes() == (dense / "tokenizer_config.json").read_bytes()

    config, checkpoint = json.loads((tmp_path / "config.json").read_text()), Checkpoint(tmp_path)
    assert config.pop("quantization_config")["quant_method"] == format
    assert config == tiny_config()
    tensors = {name: checkpoint.tensor(name) for name in checkpoint.tensors}
    tensors.update({f"{module}.weight": weight for module, weight in matrices(tmp_path).items()})
    np.testing.assert_allclose(
        load(tmp_path).logits(PROMPT), expected_logits(config, tensors, PROMPT), atol=1e-3
    )


def test_the_same_input_gives_the_same_bytes(dense, tmp_path):
    for name in "ab":
        quantize(dense, tmp_path / name, calibration_tokens=512, context=64)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.filterwarnings("ignore:.*not symmetric")
def test_the_models_own_text_does_not_depend_on_the_room_for_its_cache(dense, tmp_path, monkeypatch):
    options = {"calibration_tokens": 512, "context": 128, "device": "cpu"}
    quantize(dense, tmp_path / "together", **options)
    monkeypatch.setattr(_calibration_text, "_CACHE_BYTES", 0)
    quantize(dense, tmp_path / "alone", **options)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("together", "alone")}) == 1


def test_a_large_model_writes_its_text_in_less_memory(dense, tmp_path, monkeypatch):
    sizes = []

    class Watched(halfbyte.Model):
        def __del__(self):
            sizes.append(self._engine.memory_use())

    monkeypatch.setattr(_calibration_text, "Model", Watched)
    usual = divergence(dense, tmp_path / "out", calibration_tokens=1024)
    monkeypatch.setattr(_calibration_text, "_LARGE_WEIGHTS", 0)
    assert divergence(dense, tmp_path / "out", calibration_tokens=1024) < 1.25 * usual
    assert sizes[1].weight_bytes < 0.8 * sizes[0].weight_bytes
    assert sizes[1].cache_bytes < 0.5 * sizes[0].cache_bytes


def test_converting_through_every_format_changes_nothing(tmp_path):
    quantize(write_outlier_model(tmp_path / "dense", ml_dtypes.bfloat16), tmp_path / "0", "awq", **CALIBRATED)
    for i, format in enumerate(["gptq", "compressed-tensors", "awq"]):
        quantize(tmp_path / str(i), tmp_path / str(i + 1), format)
        np.testing.assert_equal(matrices(tmp_path / str(i + 1)), matrices(tmp_path / "0"))
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "3" / name).read_bytes() == (tmp_path / "0" / name).read_bytes()


def test_a_zero_point_of_0_makes_gptq_v2(tmp_path):
    config = tiny_config()
    tensors = random_tensors(config)
    tensors["model.layers.1.mlp.down_proj.weight"][0] = np.linspace(0, 1, 192)
    write_model(tmp_path / "dense", config, tensors)
    quantize(tmp_path / "dense", tmp_path / "awq", "awq", method="rtn")
    with pytest.warns(RuntimeWarning, match="written as gptq_v2"):
        quantize(tmp_path / "awq", tmp_path / "gptq", "gptq")
    np.testing.assert_equal(matrices(tmp_path / "gptq"), matrices(tmp_path / "awq"))


@pytest.mark.filterwarnings("ignore:.*(refuse|written as gptq_v2)")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "name", ["llama-awq-gemm", "llama-gptq-dynamic", "qwen2-gptq-actorder", "qwen3-ct-w4a16"]
)
def test_upstream_models_convert_exactly_or_not_at_all(fixtures, tmp_path, name, format):
    source = fixtures / "llm/models" / name
    if format == "awq" and "gptq" in name:
        with pytest.raises(halfbyte.UnsupportedError, match=r"cannot write awq: model.*(4 bits|act-order)"):
            quantize(source, tmp_path / "out", format)
        assert not list(tmp_path.iterdir())
        return
    quantize(source, tmp_path / "out", format)
    np.testing.assert_equal(matrices(tmp_path / "out"), matrices(source))
    expected = load_file(source / "expected.safetensors")
    np.testing.assert_allclose(
        load(tmp_path / "out").logits(expected["input_ids"][0]), expected["logits"][0], atol=1e-3
    )


@pytest.mark.parametrize(
    "options",
    [CALIBRATED, {"symmetric": True, "method": "rtn"}, {"bits": 8, "group_size": -1}],
    ids=["fitted", "symmetric", "8"],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_compressed_tensors_reads_the_same_weights(tmp_path, options):
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    source = write_outlier_model(tmp_path / "dense", np.float32, architectures=["LlamaForCausalLM"])
    quantize(source, tmp_path / "out", **options)
    unpacked = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=unpacked)
    for module, weight in matrices(tmp_path / "out").items():
        np.testing.assert_array_equal(model.get_submodule(module).weight.detach().numpy(), weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf"}, "format: expected awq, gptq, compressed-tensors, fp8 or mxfp4"),
        ({"format": "mxfp4"}, "format: mxfp4 is only for a dense gpt-oss"),
        ({"method": "hqq"}, "method: expected fitted, gptq, awq or rtn"),
        ({"method": "rtn", **CALIBRATED}, "calibration: is for the calibrated methods"),
        ({"act_order": True, "method": "awq"}, "act_order: is for the methods fitted and gptq"),
        ({"head": "int3"}, "head: expected"),
        ({"head": "int4", "format": "awq"}, "no quantized head"),
        ({"format": "fp8", "bits": 8}, "bits: the format fp8 .* has no options"),
        ({"max_size": "103"}, "max_size: expected a size such as 103MB"),
        ({"max_size": "0.1 MiB"}, r"needs at least 0\.3 MB, found 0\.104857 MB"),
        ({"max_size": "1GB", "bits": 8}, "bits: max_size chooses"),
        ({"max_size": "1GB", "format": "gptq"}, "max_size: needs the format compressed-tensors"),
        ({"max_size": "1GB", "method": "rtn"}, "max_size: needs a calibrated method"),
        ({"bits": 3}, "bits: expected 4 or 8"),
        ({"group_size": 128}, "of 128 and 192 and 256 inputs, such as 64; found 128"),
        ({"group_size": 0}, "group_size: expected -1"),
        ({"calibration": "some words"}, "at least 64 tokens, found 10"),
        ({"calibration": "sample.txt"}, "is a file's name"),
        ({"calibration": [272] * 99}, "token id: expected a whole number from 0 to 271"),
        ({**CALIBRATED, "context": 513}, "context: expected a whole number from 2 to 512"),
        ({"format": "awq", "bits": 8}, "cannot write awq: .* only 4 bits"),
        ({"format": "awq", "method": "gptq", "act_order": True, **CALIBRATED}, "no act-order"),
    ],
)
def test_wrong_options(dense, tmp_path, options, message):
    with pytest.raises((halfbyte.ArgumentError, halfbyte.UnsupportedError), match=message):
        quantize(dense, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_is_not_quantized_again(dense, tmp_path):
    quantize(dense, tmp_path / "once", bits=8)
    with pytest.raises(halfbyte.ArgumentError, match=r"bits: .* is already quantized"):
        quantize(tmp_path / "once", tmp_path / "twice", bits=4)


def test_too_little_text_earns_a_warning(dense, tmp_path):
    with pytest.warns(RuntimeWarning, match="100 tokens are too few"):
        quantize(dense, tmp_path, calibration=random_ids(100))


@pytest.mark.parametrize(
    "options", [{"method": "rtn"}, {}, CALIBRATED], ids=["rtn", "own text", "given text"]
)
def test_a_nan_names_its_tensor_and_leaves_nothing(tmp_path, options):
    config = tiny_config()
    tensors = random_tensors(config)
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] = np.nan
    write_model(tmp_path / "dense", config, tensors)
    with pytest.raises(halfbyte.CheckpointError, match=r"layers.1.mlp.up_proj.weight: expected finite"):
        quantize(tmp_path / "dense", tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]
