"""What saving an RWKV-7 state may replace, and the ways in which states and weights are stored."""

import copy
import os
import pickle
import resource
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import relative_error
from tiny_rwkv import random_tensors, reference, write_fla, write_pth, write_vocabulary

import halfbyte
from halfbyte._cli import main, terminal
from halfbyte.quantization import quantize

TENSORS = {name: values.astype(np.float16) for name, values in random_tensors(inner=128).items()}
WKV = np.random.default_rng(0).normal(0, 1, (2, 2, 64, 64)).astype(np.float16)
TUNED = {f"blocks.{i}.att.time_state": WKV[i] for i in range(2)}
LOW_RANK = ("w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2")
TOKENS = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return halfbyte.load(write_pth(tmp_path_factory.mktemp("rwkv") / "model.pth", TENSORS), "cpu")


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_vocabulary(write_fla(tmp_path / "fla", TENSORS))

    def generate(line):
        try:
            status = main(f"generate fla hi --device cpu --max-tokens 2 --ignore-eos {line}".split())
        except SystemExit as error:
            status = error.code
        return status, capsys.readouterr().err

    return generate


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def transposed(tensors, *endings):
    return {
        name: values.swapaxes(-1, -2).copy() if name.endswith(endings) else values
        for name, values in tensors.items()
    }


def test_force_replaces_only_a_saved_state(generate, model, tmp_path):
    for _ in range(2):
        assert generate("--save-state fla/saved.state --force")[0] == 0
    write_pth(tmp_path / "tuned.pth", TUNED)
    before = snapshot(tmp_path)
    for name in ("fla/model.safetensors", "fla/config.json", "fla/rwkv_vocab_v20230424.txt", "tuned.pth"):
        assert "is no saved state" in generate(f"--save-state {name} --force")[1]
        with pytest.raises(halfbyte.ArgumentError, match="is no saved state"):
            model.prefill(TOKENS).save(name, force=True)
    assert "is no saved state" in generate("--state tuned.pth --save-state tuned.pth --force")[1]
    assert snapshot(tmp_path) == before


def test_a_state_is_carried_on_in_its_own_file(generate, tmp_path):
    assert generate("--save-state own")[0] == 0
    first = load_file(tmp_path / "own")["wkv"].copy()
    assert generate("--state own --save-state other")[0] == 0
    assert generate("--state own --save-state own --force")[0] == 0
    own, other = (load_file(tmp_path / name)["wkv"] for name in ("own", "other"))
    assert np.array_equal(own, other)
    assert not np.array_equal(own, first)


def test_a_failed_write_is_said_once_and_leaves_nothing(generate, tmp_path):
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        status, errors = generate("--save-state state")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, errors.count("nothing was written")) == (1, 1)
    assert snapshot(tmp_path) == before


def test_kill_leaves_nothing(generate, tmp_path, monkeypatch):
    before = snapshot(tmp_path)
    monkeypatch.setattr(terminal, "write", lambda text: os.kill(os.getpid(), signal.SIGTERM))
    assert generate("--save-state state")[0] == 128 + signal.SIGTERM
    assert snapshot(tmp_path) == before


def test_a_state_that_is_not_finite_is_never_returned(tmp_path):
    embedding = TENSORS["emb.weight"].copy()
    embedding[9] = np.nan
    model = halfbyte.load(write_pth(tmp_path / "model.pth", TENSORS | {"emb.weight": embedding}), "cpu")
    with pytest.raises(halfbyte.Error, match="state is not finite"):
        model.prefill([1, 9])
    assert np.isfinite(model.prefill([1, 2]).wkv).all()


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_state_pickles_and_copies(model, tmp_path, protocol):
    for state in (model.prefill(TOKENS), model.load_state(write_pth(tmp_path / "tuned.pth", TUNED))):
        for again in (pickle.loads(pickle.dumps(state, protocol)), copy.copy(state), copy.deepcopy(state)):
            assert np.array_equal(model.logits(TOKENS, again), model.logits(TOKENS, state))
            assert not again.wkv.flags.writeable


@pytest.mark.parametrize(
    ("name", "header"),
    [("a.state", None), ("a.st", {"format": "pt"}), ("a.safetensors", {"rwkv_version": "x070"})],
)
def test_a_converted_state_is_transposed_back(model, tmp_path, name, header):
    save_file(transposed(TUNED, "time_state"), tmp_path / name, header)
    assert np.array_equal(model.load_state(tmp_path / name).wkv, WKV)


def test_a_state_that_no_converter_wrote_is_taken_as_it_is(model, tmp_path):
    save_file({name: values.astype(np.float32) for name, values in TUNED.items()}, tmp_path / "wide.state")
    for path in (tmp_path / "wide.state", write_pth(tmp_path / "pickled.state", TUNED)):
        assert np.array_equal(model.load_state(path).wkv, WKV)


def test_a_state_that_may_lie_either_way_is_refused(model, tmp_path):
    save_file(TUNED, tmp_path / "tuned.safetensors", {"format": "pt"})
    with pytest.raises(halfbyte.UnsupportedError, match="may be transposed"):
        model.load_state(tmp_path / "tuned.safetensors")


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("model.st", (*LOW_RANK, "time_state")),
        ("model.safetensors", (*LOW_RANK, "time_state")),
        ("model.st", ("time_state",)),
        ("model.safetensors", ()),
    ],
)
def test_a_converted_model_is_the_same_model(model, tmp_path, name, endings):
    save_file(transposed(TENSORS | TUNED, *endings), tmp_path / name)
    converted = halfbyte.load(tmp_path / name, "cpu")
    expected = reference(TENSORS, TOKENS, WKV)[0]
    assert relative_error(converted.logits(TOKENS), expected) < 1e-5
    state = model.prefill(TOKENS)
    assert np.array_equal(converted.logits(TOKENS, state), model.logits(TOKENS, state))
    quantize(tmp_path / name, tmp_path / "out", bits=8)
    rounded = halfbyte.load(tmp_path / name, "cpu", weights="int8")
    assert np.array_equal(halfbyte.load(tmp_path / "out", "cpu").logits(TOKENS), rounded.logits(TOKENS))
