"""Saving RWKV-7 quantized."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models import relative_error
from tiny_rwkv import random_tensors, reference, write_pth, write_vocabulary

import halfbyte
from halfbyte._cli import main
from halfbyte._models.families import open_source
from halfbyte._models.options import model_options
from halfbyte.quantization import perplexity, quantize

TENSORS = random_tensors(inner=256)
TOKENS = list(range(3, 19))


@pytest.fixture
def path(tmp_path):
    return write_pth(tmp_path / "model.pth", TENSORS)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_folder_is_the_model_that_loading_rounds_and_takes_its_states(path, tmp_path, bits):
    write_vocabulary(tmp_path)
    assert (
        main(["quantize", str(path), "-o", str(tmp_path / "out"), "--bits", str(bits), "--method", "rtn"])
        == 0
    )
    saved, rounded = halfbyte.load(tmp_path / "out", "cpu"), halfbyte.load(path, "cpu", weights=f"int{bits}")
    state = rounded.prefill("abcd")
    assert np.array_equal(saved.logits(TOKENS, state), rounded.logits(TOKENS, state))
    assert saved.encode("abcd") == [257]
    with pytest.raises(halfbyte.ArgumentError, match="already quantized"):
        halfbyte.load(tmp_path / "out", "cpu", weights="int8")
    with pytest.raises(halfbyte.UnsupportedError, match="already quantized"):
        quantize(tmp_path / "out", tmp_path / "again")


@pytest.mark.parametrize(("format", "group_size"), [("awq", 32), ("gptq", -1), ("compressed-tensors", 8)])
def test_every_format_runs_the_weights_that_it_stores(tmp_path, device, format, group_size):
    wkv = np.random.default_rng(0).normal(0, 1, (2, 2, 64, 64)).astype(np.float32)
    path = write_pth(
        tmp_path / "model.pth", TENSORS | {f"blocks.{i}.att.time_state": wkv[i] for i in range(2)}
    )
    quantize(path, tmp_path / "out", format, method="rtn", group_size=group_size)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    stored = load_file(tmp_path / "out/model.safetensors")
    tensors = dict(TENSORS)
    source = open_source(tmp_path / "out", None, model_options("cpu", None, None, None, "auto"), None)
    for name, place in source.places.items():
        if place.name not in stored:
            prefix = f"{place.module}."
            layer = {
                key.removeprefix(prefix): array for key, array in stored.items() if key.startswith(prefix)
            }
            tensors[name] = halfbyte.Linear.from_checkpoint(layer, config).dequantize()
            assert 0 < relative_error(tensors[name], TENSORS[name]) < 0.15
    model = halfbyte.load(tmp_path / "out", device, activations="float")
    tolerance = 1e-5 if device == "cpu" else 1e-2
    assert relative_error(model.logits(TOKENS), reference(tensors, TOKENS, wkv)[0]) < tolerance


def test_calibration_lowers_the_divergence_and_keeps_the_states(path, tmp_path, device):
    dense = halfbyte.load(path, "cpu")
    text = dense.generate([5], 200, 1.0, seed=99, ignore_eos=True)

    def divergence(**options):
        report = quantize(path, tmp_path / "out", device=device, force=True, **options)
        model = halfbyte.load(tmp_path / "out", "cpu", activations="float")
        model.logits(TOKENS, dense.prefill(TOKENS))
        return perplexity(model, text, dense).kl_divergence, report.size_bytes

    (rounded, size), few = divergence(method="rtn"), {"calibration_tokens": 2048, "context": 64}
    fitted, _ = divergence(**few)
    assert fitted < 0.8 * rounded
    larger, larger_size = divergence(max_size=size + 40_000, **few)
    assert larger < 0.8 * fitted
    assert size < larger_size <= size + 40_000
    for method in ("gptq", "awq"):
        assert divergence(method=method, bits=8, calibration=text * 2)[0] < rounded / 50


def test_what_is_not_quantized_is_as_flas_converter_writes_it(fixtures, tmp_path):
    folder = fixtures / "rwkv7/random"
    quantize(folder / "model.pth", tmp_path / "out", method="rtn")
    ours, theirs = (load_file(place / "model.safetensors") for place in (tmp_path / "out", folder / "fla"))
    assert len(theirs.keys() - ours.keys()) == 3 * 6
    for name in theirs.keys() & ours.keys():
        assert np.array_equal(ours[name], theirs[name]), name
    ours, theirs = (
        json.loads((place / "config.json").read_text()) for place in (tmp_path / "out", folder / "fla")
    )
    assert ours.keys() - theirs.keys() == {"dtype", "quantization_config", "halfbyte_fingerprint"}
    assert all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def test_a_single_file_takes_its_vocabulary_and_licence_along(path, tmp_path):
    vocabulary = write_vocabulary(tmp_path)
    for name in ("LICENSE", "merges.txt"):
        (tmp_path / name).touch()
    for _ in range(2):
        quantize(path, tmp_path / "out", method="rtn", force=True)
    names = {file.name for file in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "model.safetensors", "LICENSE", vocabulary.name}

    vocabulary.unlink()
    vocabulary.symlink_to(tmp_path / "out" / vocabulary.name)
    with pytest.raises(halfbyte.ArgumentError, match="would replace the input"):
        quantize(path, tmp_path / "out", force=True)


def test_a_refusal_leaves_nothing(path, tmp_path):
    with pytest.raises(halfbyte.UnsupportedError, match="no act-order"):
        quantize(path, tmp_path / "out", act_order=True)
    write_pth(path, TENSORS | {"blocks.1.ffn.value.weight": np.full((128, 256), np.inf, np.float32)})
    with pytest.raises(halfbyte.CheckpointError, match=r"blocks\.1\.ffn\.value\.weight: expected finite"):
        quantize(path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
