"""Model folders: where configs and tensors are found, and what is said when they are damaged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte import CheckpointError, CheckpointWarning, Linear, UnsupportedError, _core
from halfbyte._formats import Checkpoint
from halfbyte._formats.tensors import open_file
from packers import awq, compressed, flatten, gptq, random_layer, write_folder

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
LAYER = random_layer()
TENSORS, CONFIG = gptq(LAYER, "gptq_v2")
DENSE = {"weight": np.arange(12, dtype=np.float16).reshape(3, 4)}


def assert_holds_layer(folder):
    matrix = Checkpoint(folder).weights(UP).matrix
    layer = Linear(_core.Linear(matrix, None, _core.LinearOptions(_core.Device("cpu"))))
    np.testing.assert_array_equal(layer.dequantize(), LAYER.weight())


def assert_refused(folder, message, error=CheckpointError):
    with pytest.raises(error, match=message) as raised:
        Checkpoint(folder).weights(UP)
    assert str(folder) in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, {UP: TENSORS}, CONFIG)


@pytest.fixture
def sharded(folder):
    """The one layer is split over two shards."""
    (folder / "model.safetensors").unlink()
    tensors = flatten({UP: TENSORS})
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_other_files_are_not_read(folder):
    (folder / "expected.safetensors").write_bytes(b"junk")
    assert_holds_layer(folder)


def test_an_only_file_may_have_any_name(folder):
    weights = (folder / "model.safetensors").rename(folder / "7B-GPTQ-4bit-128g.no-act.order.safetensors")
    assert_holds_layer(folder)
    shard = weights.rename(folder / "model-00001-of-00002.safetensors")
    assert_refused(folder, "index.json, only 'model-00001-of-00002.safetensors'$")
    shard.rename(folder / "a.safetensors")
    (folder / "b.safetensors").touch()
    assert_refused(folder, "only 'a.safetensors', 'b.safetensors'$")


def test_shards(sharded):
    assert_holds_layer(sharded)


def test_shards_may_be_links_as_in_the_hub_cache(sharded, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("snapshot")
    for path in sharded.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert_holds_layer(snapshot)


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
@pytest.mark.parametrize(
    ("named", "stem"), [(None, "gptq_model-4bit-32g"), ("a-1.5b", "a-1.5b"), ("stale", "model")]
)
def test_side_files_and_weight_names(tmp_path, file, named, stem):
    write_folder(tmp_path, {UP: TENSORS}, stem=stem)
    config = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2", "model_file_base_name": named}
    (tmp_path / file).write_text(json.dumps(config))
    assert_holds_layer(tmp_path)


def test_a_side_file_completes_the_config_but_may_not_contradict_it(tmp_path):
    write_folder(tmp_path, {UP: TENSORS}, {"quant_method": "gptq", "bits": 4})
    (tmp_path / "quantize_config.json").write_text(json.dumps(CONFIG))
    assert_holds_layer(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({**CONFIG, "bits": 8}))
    assert_refused(tmp_path, "bits is 4 in config.json, but bits is 8 in quantize_config.json")


def test_the_early_key_of_compressed_tensors(tmp_path):
    tensors, config = compressed(LAYER)
    write_folder(tmp_path, {UP: tensors})
    (tmp_path / "config.json").write_text(
        json.dumps({"compression_config": {**config, "kv_cache_scheme": {"num_bits": 8}}})
    )
    with pytest.warns(CheckpointWarning, match="kv_cache_scheme is not applied"):
        assert_holds_layer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(sharded, encoding):
    for path in sharded.glob("*.json"):
        text = path.read_text().replace('"gptq_v2"', '"GPTQ_V2"').replace("\n", "\r\n")
        path.write_bytes(f"\r\n{text}\r\n".encode(encoding))
    assert_holds_layer(sharded)


@pytest.mark.parametrize(
    ("packer", "rule"),
    [
        (awq, {"modules_to_not_convert": ["down_proj"]}),
        (awq, {"modules_to_not_convert": ["down"]}),
        (awq, {"modules_to_not_convert": [r"model\.layers\.\d+\.mlp\.d"]}),
        (gptq, {"dynamic": {"-:.*down": {}}}),
        (gptq, {"modules_in_block_to_quantize": [["mlp.up_proj"]]}),
        (compressed, {"ignore": [DOWN]}),
    ],
)
def test_skipped_modules_stay_dense(tmp_path, packer, rule):
    tensors, config = packer(LAYER)
    modules = {UP: tensors, DOWN: DENSE, "lm_head": DENSE}
    checkpoint = Checkpoint(write_folder(tmp_path, modules, {**config, **rule}))
    for module in (DOWN, "lm_head"):
        np.testing.assert_array_equal(checkpoint.weights(module).matrix, DENSE["weight"], strict=True)
        assert checkpoint.describe(module).layout == "dense"
    assert_holds_layer(tmp_path)

    with pytest.warns(
        CheckpointWarning, match="down_proj: stored dense, though the config does not exclude it"
    ):
        Checkpoint(write_folder(tmp_path, modules, config)).weights(DOWN)


@pytest.mark.parametrize(
    ("options", "zero_kind", "ordered_columns"),
    [({}, "integer", 0), ({"symmetric": True}, "symmetric", 0), ({"shuffled": True}, "integer", 128)],
)
@pytest.mark.parametrize(("packer", "layout"), [(gptq, "gptq v1"), (compressed, "compressed-tensors")])
def test_describing_does_not_read_the_codes(tmp_path, packer, layout, options, zero_kind, ordered_columns):
    tensors, config = packer(random_layer(bits=3, **options))
    checkpoint = Checkpoint(write_folder(tmp_path, {UP: tensors}, config))
    packed = checkpoint.tensors[f"{UP}.{next(iter(tensors))}"]
    object.__setattr__(packed, "read", pytest.fail)
    description = checkpoint.describe(UP)
    form = description.format
    assert (description.layout, form.out_features, form.in_features, form.bits) == (layout, 32, 128, 3)
    assert (form.group_size, form.zero_kind.name, form.ordered_columns) == (32, zero_kind, ordered_columns)


def test_a_cause_is_warned_of_once(tmp_path):
    checkpoint = Checkpoint(write_folder(tmp_path, {UP: TENSORS, DOWN: TENSORS}, {**CONFIG, "sym": True}))
    with pytest.warns(CheckpointWarning, match=f"model.safetensors: {UP}: sym is true"):
        checkpoint.weights(UP)
    checkpoint.weights(DOWN)  # A second warning would be an error here.


def test_a_bias_of_zeros_is_dropped(tmp_path):
    modules = {
        UP: {**TENSORS, "bias": np.zeros(32, np.float16)},
        DOWN: {**TENSORS, "bias": np.ones(32, np.float16)},
    }
    checkpoint = Checkpoint(write_folder(tmp_path, modules, CONFIG))
    assert checkpoint.weights(UP).bias is None
    assert checkpoint.weights(DOWN).bias.tolist() == [1] * 32


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], r"truncated: expected \d+ bytes"),
        ("model.safetensors", lambda data: data[:40], r"truncated: expected at least \d+ bytes, found 40"),
        ("model.safetensors", lambda data: b"", "truncated: only 0 bytes"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "truncated"),
        ("model.safetensors", lambda data: data.replace(b"[128]", b"[129]"), ".*shape"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        ("model.safetensors", lambda data: LFS_POINTER, "a Git LFS pointer"),
        ("config.json", lambda data: LFS_POINTER, "a Git LFS pointer"),
        ("config.json", lambda data: data[:-3], ".*line"),
        ("config.json", lambda data: b"", ".*(line 1|empty)"),
        ("config.json", lambda data: b"// mine\n" + data, ".*line 1"),
        ("config.json", lambda data: b'{"a": 1,}', ".*line 1"),
        ("config.json", lambda data: b"[" * 100_000, ".*(recursion|JSON)"),
        ("config.json", lambda data: data.decode().encode("utf-32"), ".*save it as UTF-8"),
        ("config.json", lambda data: data.decode().encode("utf-16-le"), ".*save it as UTF-8"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
        ("config.json", lambda data: b'{"a": "\xe9"}', ".*(utf|UTF)-8"),
        ("config.json", lambda data: b'{"quantization_config": "awq"}', ".*expected an object"),
    ],
)
def test_damaged_files(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert_refused(folder, f"{file}: {message}")


def test_a_file_that_shrinks_after_opening(folder):
    checkpoint = Checkpoint(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"model\.safetensors: .*cannot be read"):
        checkpoint.weights(UP)


def test_missing_files(folder):
    assert_refused(folder / "nothing", "no such folder")
    assert_refused(folder / "config.json", "not a folder")
    assert_refused(folder / ("x" * 300), "too long")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, r"\.bin weights are not supported", UnsupportedError)
    (folder / "pytorch_model.bin").unlink()
    assert_refused(folder, "no model.safetensors or model.safetensors.index.json")
    (folder / "config.json").unlink()
    assert_refused(folder, "config.json: no such file")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("part-2.safetensors", "part-2.safetensors: this shard is listed in .* but is missing"),
        ("../part-0.safetensors", "not a file inside the folder"),
        ("{folder}/part-0.safetensors", "not a file inside the folder"),
        ("part\0", "not a file inside the folder"),
        (".", "is a directory"),
        (None, "weight_map: expected an object"),
    ],
)
def test_a_wrong_index(sharded, shard, message):
    index = sharded / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    weight_map[f"{UP}.qweight"] = shard and shard.format(folder=sharded)
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(sharded, message)


def add_to_index(folder, entries):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | entries}))


@pytest.mark.parametrize("name", ["mtp.fc.weight", "mtp.fc.qweight", f"{UP}.weight", f"{UP}.qweight"])
def test_a_stale_entry_of_the_index_is_passed_over(sharded, name):
    add_to_index(sharded, {name: "part-1.safetensors"})
    assert Checkpoint(sharded).tensors.keys() == flatten({UP: TENSORS}).keys()
    assert_holds_layer(sharded)


def test_a_layer_may_not_lack_a_tensor_that_the_index_lists(sharded):
    add_to_index(sharded, {f"{UP}.bias": "part-1.safetensors"})
    assert_refused(sharded, f"part-1.safetensors: no tensor '{UP}.bias', which .* places here")


@pytest.mark.parametrize(
    ("modules", "config", "error", "message"),
    [
        ({DOWN: TENSORS}, CONFIG, CheckpointError, f"{UP}: no tensor named weight"),
        (
            {UP: {"qweight": TENSORS["qweight"]}},
            CONFIG,
            CheckpointError,
            f"{UP}: .*scales: this tensor is missing",
        ),
        ({UP: TENSORS}, None, CheckpointError, "there is no quantization_config"),
        ({UP: TENSORS}, {**CONFIG, "model_file_base_name": "../m"}, CheckpointError, "not a file inside"),
        ({UP: {"weight": np.ones(4, np.float16)}}, None, CheckpointError, "weight: expected a matrix"),
        ({UP: {"weight": np.ones((4, 4), np.int8)}}, None, UnsupportedError, "weight of type int8"),
        ({UP: {**DENSE, "weight_scale": np.ones(3)}}, None, UnsupportedError, "with weight_scale"),
        ({"mlp.act": {"scales": np.ones(4)}}, awq(LAYER)[1], UnsupportedError, "AWQ activation scales"),
    ],
)
def test_tensors_that_cannot_be_used(tmp_path, modules, config, error, message):
    assert_refused(write_folder(tmp_path, modules, config), message, error)


MEASURE_PEAK = """
import json, re, sys
from halfbyte import _core
from halfbyte._formats import Checkpoint
from halfbyte._formats.tensors import open_file

def kibibytes(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

options = _core.LinearOptions(_core.Device("cpu"))
pack = lambda checkpoint, i: _core.Linear(checkpoint.weights(f"layers.{i}").matrix, None, options)
_core.Linear(Checkpoint(sys.argv[1]).weights("small").matrix, None, options)  # Starts the threads.
before = kibibytes("VmRSS")
checkpoint = Checkpoint(sys.argv[1])
layers = [pack(checkpoint, i) for i in range(32)]
print(json.dumps([1024 * (kibibytes("VmHWM") - before), sum(layer.bytes for layer in layers)]))
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_peak_memory_is_the_final_size_plus_one_layer(tmp_path):
    """The peak resident size counts the pages of mapped files too."""
    size = 4096
    large = {
        "qweight": np.random.default_rng(0).integers(0, 2**31, (size // 8, size), np.int32),
        "qzeros": np.zeros((size // 32, size // 8), np.int32),
        "scales": np.ones((size // 32, size), np.float16),
    }
    write_folder(tmp_path, {"small": TENSORS, **{f"layers.{i}": large for i in range(32)}}, CONFIG)
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, tmp_path])
    (tmp_path / "model.safetensors").unlink()
    peak, final = json.loads(output)
    # A layer in flight: its stored tensors, one byte for each code, and the tables of scales and zeros.
    one_layer = sum(array.nbytes for array in large.values()) + size * size + 5 * large["scales"].size
    assert final <= peak <= final + 1.5 * one_layer


def test_an_open_file_outlives_its_name(tmp_path):
    values = np.arange(3 * 300_001, dtype=np.int32).reshape(3, -1)  # Several threads read it.
    save_file({"first": values[0, :3], "values": values}, tmp_path / "a.safetensors")
    tensor = open_file(tmp_path / "a.safetensors")["values"]
    save_file({"values": -values}, tmp_path / "b.safetensors")
    (tmp_path / "b.safetensors").replace(tmp_path / "a.safetensors")
    assert np.array_equal(tensor.read(), values)
    assert np.array_equal(tensor.row(2).read(), values[2])


def test_a_file_that_shrinks_once_it_is_open(tmp_path):
    save_file({"values": np.ones(2**20, np.float32)}, tmp_path / "a.safetensors")
    tensor = open_file(tmp_path / "a.safetensors")["values"]
    os.truncate(tmp_path / "a.safetensors", 3 * 2**20)
    with pytest.raises(CheckpointError, match="cannot be read: the file has become shorter"):
        tensor.read()
