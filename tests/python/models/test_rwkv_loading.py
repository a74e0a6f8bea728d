"""What RWKV-7 checkpoints are refused for, where their vocabulary comes from, and their commands."""

import re

import numpy as np
import pytest
from tiny_models import write_tokenizer
from tiny_rwkv import random_tensors, write_fla, write_pth, write_reciting_model, write_vocabulary

import halfbyte
from halfbyte._cli import main
from halfbyte._models.families import open_source
from halfbyte._models.options import model_options

TENSORS = random_tensors()
VECTOR = np.ones(128, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"blocks.0.att.time_maa_x": VECTOR}, "Unsupported", "time_maa_x' belongs to RWKV-6"),
        ({"blocks.0.att.time_faaaa": VECTOR}, "Unsupported", "RWKV-5"),
        ({"blocks.0.att.time_first": VECTOR}, "Unsupported", "RWKV-4"),
        ({"blocks.1.ffn.s_emb.weight": VECTOR}, "Unsupported", "RWKV-7a"),
        ({"blocks.1.qkv.qq.weight": VECTOR}, "Unsupported", "RWKV-7b"),
        ({"blocks.0.att.r_k": VECTOR.reshape(4, 32)}, "Unsupported", "heads of 32"),
        ({"blocks.1.att.key.bias": VECTOR}, "Checkpoint", "no place for 'blocks.1.att.key.bias'"),
        ({"blocks.1.att.v1": None, "ln_out.bias": None}, "Checkpoint", "no weights for 'ln_out.bias' and 1"),
        ({"blocks.0.att.time_state": VECTOR}, "Checkpoint", "no weights for 'blocks.1.att.time_state'"),
        ({"emb.weight": VECTOR}, "Checkpoint", "emb.weight: expected a matrix"),
        ({"blocks.1.att.k_a": VECTOR[:64]}, "Checkpoint", "k_a: expected shape [128], found [64]"),
        ({"head.weight": VECTOR[None]}, "Checkpoint", "expected shape [272, 128], found [1, 128]"),
        ({"blocks.1.att.w0": VECTOR * np.inf}, "Checkpoint", "w0: expected finite values"),
        ({"blocks.1.ffn.value.weight": np.full((128, 200), np.nan, "f")}, "Checkpoint", "expected finite"),
    ],
)
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_wrong_tensor_is_named(tmp_path, changes, error, message, weights):
    tensors = {name: values for name, values in (TENSORS | changes).items() if values is not None}
    with pytest.raises(getattr(halfbyte, f"{error}Error"), match=rf"wrong\.pth: .*{re.escape(message)}"):
        halfbyte.load(write_pth(tmp_path / "wrong.pth", tensors), "cpu", weights=weights)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attn": {"layers": [1]}}, "attn = "),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"value_dim": [128, 256]}, "value_dim = 256"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 3, but the tensors have 2"),
        ({"model_type": "rwkv6"}, "model type 'rwkv6' is not supported"),
    ],
)
def test_a_config_for_another_model_is_refused(tmp_path, config, message):
    with pytest.raises(halfbyte.Error, match=message):
        halfbyte.load(write_fla(tmp_path / "fla", TENSORS, **config), "cpu")


def test_names_in_a_config_may_be_upper_case(tmp_path):
    folder = write_fla(tmp_path / "fla", TENSORS, model_type="RWKV7", hidden_act="SqReLU")
    assert halfbyte.load(folder, "cpu").vocabulary_size == len(TENSORS["emb.weight"])


def test_files_that_are_no_model_say_what_they_are(tmp_path):
    for name, message in [
        ("blocks.0.att.time_state", "a tuned state"),
        ("other", "not an RWKV-7 checkpoint"),
    ]:
        with pytest.raises(halfbyte.Error, match=message):
            halfbyte.load(write_pth(tmp_path / f"{name}.pth", {name: VECTOR}), "cpu")
    with pytest.raises(halfbyte.ArgumentError, match=r"several \.pth files; name one"):
        halfbyte.load(tmp_path, "cpu")
    with pytest.raises(halfbyte.CheckpointError, match=r"missing\.pth: no such file"):
        halfbyte.load(tmp_path / "missing.pth", "cpu")


@pytest.mark.parametrize(
    "option", [{"kv_cache": "int8"}, {"max_cache_tokens": 9}, {"state_dtype": "bfloat16"}]
)
def test_options_that_do_not_apply_are_refused(tmp_path, option):
    with pytest.raises(halfbyte.ArgumentError, match=f"{next(iter(option))}: "):
        halfbyte.load(write_pth(tmp_path / "model.pth", TENSORS), "cpu", **option)


def test_the_vocabulary_comes_from_the_option_the_folder_or_the_package(tmp_path, monkeypatch):
    (tmp_path / "site/rwkv").mkdir(parents=True)
    (tmp_path / "site/rwkv/__init__.py").touch()
    packaged = write_vocabulary(tmp_path / "site/rwkv")
    monkeypatch.syspath_prepend(tmp_path / "site")
    world = write_pth(tmp_path / "world.pth", random_tensors(1, 64, 32, vocabulary=65536))
    small = write_pth(tmp_path / "small.pth", TENSORS)
    write_tokenizer(tmp_path)
    assert halfbyte.load(world, "cpu").encode("abcd") == [257]
    assert halfbyte.load(small, "cpu").encode("abcd")[-4:] == list(b"abcd")

    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(halfbyte.ArgumentError, match="--vocabulary"):
        halfbyte.load(small, "cpu").generate("abcd")
    beside = write_vocabulary(tmp_path)
    beside.write_text(beside.read_text("utf-8").replace("'abcd'", "'dcba'"), "utf-8")
    assert halfbyte.load(world, "cpu").encode("dcba") == [257]
    assert halfbyte.load(small, "cpu", vocabulary=packaged).encode("abcd") == [257]
    with pytest.raises(halfbyte.CheckpointError, match=r"has ids up to 263, but .* only 256 tokens"):
        halfbyte.load(write_pth(small, random_tensors(1, 64, 32, vocabulary=256)), "cpu")


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_the_plan_has_the_size_of_the_loaded_model(tmp_path, device, weights):
    path = write_pth(tmp_path / "model.pth", TENSORS)
    source = open_source(path, None, model_options(device, None, weights, None, "auto"), None)
    sizes = [layer.bytes for layer in source.plan()] + [size for _, size in source.other_weights().values()]
    steps = []
    model = halfbyte.load(path, device, weights=weights, progress=lambda *step: steps.append(step))
    assert sum(sizes) == model.nbytes
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1] > steps[-2][0]


def test_inspect_shows_the_state_and_the_sparse_kernel(tmp_path, capsys):
    path = write_fla(tmp_path / "fla", TENSORS)
    command = ["inspect", str(path), "--device", "cpu", "--weights", "int8", "--state-dtype", "float16"]
    assert main([*command, "--batch-invariant"]) == 0
    assert "float32, 67.6 kB a sequence" in capsys.readouterr().out
    assert main(command) == 0
    output = capsys.readouterr().out
    assert "2 blocks of width 128, ranks w 16, a 24, v 12, g 32, vocabulary 272" in output
    assert "float16, 34.8 kB a sequence" in output
    assert re.search(r"ffn\.value +0-1 +128 x 200 +rounded at load.* 8 .*sparse", output)


def test_generate_chats_and_saves_and_resumes_a_state(tmp_path, capsys):
    def generate(path, *arguments):
        status = main(["generate", str(path), *map(str, arguments), "--device", "cpu"])
        output, errors = capsys.readouterr()
        return output if status == 0 else errors.splitlines()[-1]

    reciter = write_reciting_model(tmp_path, [byte + 1 for byte in b"> Hi"])
    assert generate(reciter, "?", "--chat", "--no-think") == "Hi\n"
    assert generate(reciter, "?", "--chat", "--think") == "<think> Hi\n"
    state = tmp_path / "state.safetensors"
    assert generate(reciter, "?", "--save-state", state) == "> Hi\n"

    path = write_pth(tmp_path / "random.pth", TENSORS)
    assert "exists; --force" in generate(path, "One, ", "--save-state", state)
    assert "another model, 'reciter.pth'" in generate(path, "One, ", "--state", state)
    assert generate(path, "One, ", "--save-state", state, "--force", "--max-tokens", 0) == "\n"
    whole = generate(path, "One, two", "--max-tokens", 9, "--frequency-penalty", 1)
    assert generate(path, "two", "--max-tokens", 9, "--frequency-penalty", 1, "--state", state) == whole
    assert generate(path, "two", "--max-tokens", 9, "--frequency-penalty", 1) != whole

    later = tmp_path / "later.safetensors"
    shown = generate(path, "two", "--max-tokens", 9, "--state", state, "--save-state", later)
    model = halfbyte.load(path, "cpu")
    np.testing.assert_allclose(
        model.load_state(later).wkv, model.prefill("One, two" + shown[:-1]).wkv, atol=1e-4
    )
