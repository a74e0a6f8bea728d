"""Whatever changes the meaning of a checkpoint's weights is refused by name, however it is opened."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import tiny_config, write_model

import halfbyte
from halfbyte import CheckpointError, CheckpointWarning, Linear, UnsupportedError
from halfbyte._cli import main
from halfbyte.quantization import quantize
from packers import assert_reads, awq, compressed, gptq, random_layer

LAYER = "model.layers.0.mlp.down_proj"
FORMATS = ["gptq", "awq", "compressed-tensors"]
KEYS = {
    "rotation": "hadamard",
    "rotation_config": {"hadamard_type": "hadamard", "block_size": 32},
    "spinquant_config": {"r4": True},
    "transform_config": {"config_groups": {"u": {}}},
    "online_hadamard": True,
    "adapter": {"name": "lora", "rank": 8},
    "activation": "w4afp8",
    "act_bits": 8,
    "static_attention_dtype": "fp8",
    "attention_input_activations": {"num_bits": 8},
    "data_type": "nv_fp",
    "super_bits": 6,
    "moe_sparsity_config": {"method": "novice"},
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    write_model(root / "dense", tiny_config(num_hidden_layers=1))
    for format in FORMATS:
        quantize(root / "dense", root / format, format, method="rtn", group_size=64)
    return root


@pytest.fixture
def folder(sound, tmp_path, kind):
    return shutil.copytree(sound / kind, tmp_path / "model")


@pytest.fixture
def assert_refused(folder, capsys):
    def check(name, error=UnsupportedError):
        output = folder.with_name("output")
        with pytest.raises(error, match=name):
            halfbyte.load(folder, "cpu")
        with pytest.raises(error, match=name):
            quantize(folder, output, "compressed-tensors")
        assert not output.exists()
        assert main(["inspect", str(folder)]) != 0
        assert name in capsys.readouterr().err

    return check


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def add_keys(path, keys):
    path.write_text(json.dumps(read(path) | keys))


def add_settings(folder, keys):
    path = folder / "config.json"
    add_keys(path, {"quantization_config": read(path)["quantization_config"] | keys})


def add_tensor(folder, name):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: np.ones(4, np.float32)}, path)


def logits(folder):
    return halfbyte.load(folder, "cpu").logits([1, 2, 3])


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_refused_under_every_method(key):
    layer = random_layer()
    auto_round = {"quant_method": "auto-round", "bits": 4}
    configs = [packer(layer)[1] | {key: KEYS[key]} for packer in (awq, gptq, compressed)]
    configs.append(auto_round | {key: KEYS[key]})
    configs.append(auto_round | {"extra_config": {LAYER: {key: KEYS[key]}}})
    configs.append(gptq(layer)[1] | {"dynamic": {".*": {key: KEYS[key]}}})
    for config in configs:
        with pytest.raises(UnsupportedError, match=key):
            Linear.from_checkpoint({}, config)


@pytest.mark.parametrize("off", [None, False, "false", "None", {}, []])
def test_a_feature_that_is_off_is_no_obstacle(off):
    layer = random_layer()
    tensors, config = gptq(layer)
    keys = {"rotation": off, "adapter": off, "act_bits": 16, "transformers_version": "5.0"}
    assert_reads(tensors, config | keys, layer.weight())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_key_in_the_config(folder, assert_refused):
    add_settings(folder, {"rotation": "hadamard"})
    assert_refused("rotation")


@pytest.mark.parametrize("kind", ["gptq"])
@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json", "quantization_config.json"])
def test_a_key_in_a_side_file(folder, assert_refused, file):
    add_settings(folder, {"rotation": False})
    add_keys(folder / file, {"rotation": "random"})
    assert_refused("rotation")


@pytest.mark.parametrize("kind", ["dense", "awq"])
@pytest.mark.parametrize("key", ["rotation_config", "spinquant_config"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_key_elsewhere_in_config_json(folder, assert_refused, key, nested):
    keys = {key: KEYS[key]}
    add_keys(folder / "config.json", {"text_config": {"quantization_config": keys}} if nested else keys)
    assert_refused(key)


@pytest.mark.parametrize("kind", ["dense", "gptq"])
def test_an_adapter_beside_the_weights(folder, assert_refused):
    add_keys(folder / "adapter_config.json", {"peft_type": "LORA"})
    assert_refused("adapter_config.json")


@pytest.mark.parametrize("kind", ["dense", *FORMATS])
@pytest.mark.parametrize("name", ["spinquant_r4_matrix", "input_scale", "output_scale"])
def test_an_unknown_tensor_in_a_layer(folder, assert_refused, name):
    add_tensor(folder, f"{LAYER}.{name}")
    assert_refused(name)


@pytest.mark.parametrize("kind", ["gptq"])
def test_an_unknown_tensor_deeper_in_a_layer(folder):
    add_tensor(folder, f"{LAYER}.lora_A.weight")
    with pytest.raises(UnsupportedError, match=r"unknown tensor 'lora_A\.weight'"):
        halfbyte._formats.Checkpoint(folder).describe(LAYER)


@pytest.mark.parametrize("name", ["lora_A", "lora_B.weight", "hadamard_matrix", "weight_global_scale"])
def test_a_known_tensor_that_a_single_layer_would_not_apply(name):
    tensors, config = gptq(random_layer())
    with pytest.raises(UnsupportedError, match=name):
        Linear.from_checkpoint(tensors | {name: np.ones(4, np.float32)}, config)


@pytest.mark.parametrize("kind", ["gptq"])
def test_a_wrong_version_label(folder, assert_refused):
    (folder / "quantize_config.json").unlink()
    add_settings(folder, {"checkpoint_format": "gptq_v2"})
    assert_refused("set checkpoint_format to gptq", CheckpointError)


@pytest.mark.parametrize("kind", ["gptq"])
def test_harmless_extras_load_and_unknown_keys_survive_conversion(folder, tmp_path):
    expected = logits(folder)
    add_settings(folder, {"damp_percent": 0.01, "vendor": {"a": 1}})
    add_keys(folder / "quantize_config.json", {"side_note": "b"})
    add_tensor(folder, f"{LAYER}.wf_unsqueeze_zero")
    np.testing.assert_array_equal(logits(folder), expected)

    quantize(folder, tmp_path / "output", "awq")
    written = read(tmp_path / "output/config.json")["quantization_config"]
    assert (written["vendor"], written["side_note"]) == ({"a": 1}, "b")
    assert not written.keys() & {"damp_percent", "checkpoint_format", "sym", "meta"}


@pytest.mark.parametrize("kind", ["compressed-tensors"])
@pytest.mark.parametrize("key", ["kv_cache_scheme", "static_kv_dtype"])
def test_cache_scales_load_but_are_not_lost_in_conversion(folder, tmp_path, key):
    expected = logits(folder)
    add_settings(folder, {key: {"num_bits": 8}})
    add_tensor(folder, "model.layers.0.self_attn.k_proj.output_scale")
    with pytest.warns(CheckpointWarning, match=f"{key} is not applied"):
        np.testing.assert_array_equal(logits(folder), expected)
    with pytest.warns(CheckpointWarning), pytest.raises(UnsupportedError, match=f"would lose its {key}"):
        quantize(folder, tmp_path / "output", "gptq")
