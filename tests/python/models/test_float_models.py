"""Decoders with FP8 and FP4 weights, in which every projection has its own tensor scale."""

import json

import pytest
from tiny_models import (
    TOLERANCES,
    expected_logits,
    on_every_device_and_dtype,
    random_ids,
    relative_error,
)

import halfbyte
from float_layers import CONFIG, write_float_model
from halfbyte._cli import main
from halfbyte.quantization import quantize

LAYOUTS = {
    "fp8 block": "FP8 in blocks of 128 x 128",
    "compressed tensor": "compressed-tensors FP8, per channel, E4M3",
    "compressed nvfp4": "compressed-tensors NVFP4, group 16, E2M1",
    "modelopt nvfp4": "ModelOpt NVFP4, group 16, E2M1",
    "compressed mxfp4": "compressed-tensors MXFP4, group 32, E2M1",
}


@on_every_device_and_dtype
@pytest.mark.parametrize("name", LAYOUTS)
def test_logits(tmp_path, device, dtype, name):
    dense, ids = write_float_model(tmp_path, name), random_ids(40)
    logits = halfbyte.load(tmp_path, device, dtype, activations="float").logits(ids)
    assert relative_error(logits, expected_logits(CONFIG, dense, ids)) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", LAYOUTS)
def test_inspect_names_the_format_of_joined_layers(tmp_path, capsys, monkeypatch, name):
    write_float_model(tmp_path, name)
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["inspect", str(tmp_path), "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for layer in ("q + k + v", "gate + up"):
        assert LAYOUTS[name] in next(line for line in lines if line.startswith(layer))


@pytest.mark.parametrize("name", ["fp8 block", "compressed nvfp4"])
@pytest.mark.parametrize("target", ["gptq", "awq", "compressed-tensors"])
def test_conversion_is_refused(tmp_path, name, target):
    (source := tmp_path / "source").mkdir()
    write_float_model(source, name)
    with pytest.raises(halfbyte.UnsupportedError, match=r"FP[48] weights, which integers cannot reproduce"):
        quantize(source, tmp_path / "output", format=target)


def test_the_two_configs_of_modelopt_must_agree(tmp_path):
    write_float_model(tmp_path, "modelopt nvfp4")
    inline = {"quant_method": "modelopt", "quant_algo": "FP8"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": inline}))
    with pytest.raises(halfbyte.CheckpointError, match=r"quant_algo is 'FP8' in config.json, but .*NVFP4"):
        halfbyte.load(tmp_path, "cpu")


def test_the_cache_scales_of_modelopt_earn_a_warning(tmp_path):
    write_float_model(tmp_path, "modelopt nvfp4")
    inline = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": inline}))
    with pytest.warns(halfbyte.CheckpointWarning, match="kv_cache_quant_algo is not applied"):
        halfbyte.load(tmp_path, "cpu")
