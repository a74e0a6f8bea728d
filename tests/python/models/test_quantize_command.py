"""`halfbyte quantize` and `halfbyte perplexity`."""

import json
import os
import re
import resource
import signal

import pytest
from safetensors.numpy import load_file
from tiny_models import tiny_config, write_model, write_tokenizer

from halfbyte._cli import main, terminal


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "dense", tiny_config())
    write_tokenizer(tmp_path / "dense")
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog.\r\n" * 8, "utf-16")


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_quantize_convert_and_score(run, monkeypatch):
    monkeypatch.setattr(terminal, "_LOG_SECONDS", 0)
    status, out, err = run("quantize dense -o awq --format awq --calibration text --device cpu")
    assert (status, out) == (0, "")
    assert (
        "fitted, 4 bits, groups of 64, with zero points, as awq; calibrating on 1 x 361 tokens on cpu" in err
    )
    assert re.search(r"Quantizing: 5\d%, about 0:00:\d\d left", err)
    assert "Wrote awq: " in err
    assert re.search(r"on 1022 tokens of other text: KL divergence 0\.0\d+, .* at \d\d\.\d%", err)
    assert run("quantize awq -o packed")[0] == 0

    status, out, _ = run("perplexity packed text --against awq --activations float --device cpu --json")
    result = json.loads(out)
    assert (status, result["tokens"], result["top1_agreement"]) == (0, 360, 1)
    assert result["kl_divergence"] < 1e-9
    rows = dict(line.rsplit(None, 1) for line in run("perplexity awq text --against dense")[1].splitlines())
    assert float(rows["Perplexity"]) == pytest.approx(result["perplexity"], rel=0.01)
    assert 1e-4 < float(rows["KL divergence"]) < 0.1


def test_only_force_replaces_and_never_the_source(run, tmp_path):
    assert run("quantize dense -o out --method rtn")[0] == 0
    before = snapshot(tmp_path)
    for line, message in [("-o out --bits 8", "exists; --force"), ("-o dense --force", "replace the input")]:
        status, _, err = run(f"quantize dense {line}")
        assert (status, err.count("\n")) == (1, 1)
        assert message in err
    assert snapshot(tmp_path) == before
    assert run("quantize dense -o out --bits 8 --force")[0] == 0
    assert '"num_bits": 8' in (tmp_path / "out/config.json").read_text()


def test_force_spares_shards_in_a_subfolder_of_the_source(run, tmp_path):
    (tmp_path / "outer").mkdir()
    assert run("quantize dense -o outer/inner --method rtn")[0] == 0
    (tmp_path / "outer/config.json").write_bytes((tmp_path / "outer/inner/config.json").read_bytes())
    shards = dict.fromkeys(load_file(tmp_path / "outer/inner/model.safetensors"), "inner/model.safetensors")
    (tmp_path / "outer/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    before = snapshot(tmp_path)
    assert "replace the input" in run("quantize outer -o outer/inner --force")[2]
    assert snapshot(tmp_path) == before


def test_force_spares_the_calibration_text_and_a_dense_model(run, tmp_path):
    assert run("quantize dense -o out --method rtn")[0] == 0
    os.link("text", "out/vocab.txt")
    write_model(tmp_path / "other", tiny_config())
    before = snapshot(tmp_path)
    assert "replace the input" in run("quantize dense -o out --force --calibration text --device cpu")[2]
    assert "is no quantized model" in run("quantize dense -o other --force")[2]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("format", ["awq", "gptq", "compressed-tensors"])
def test_every_side_file_is_carried_over_and_replaced_again(run, tmp_path, format):
    carried = {"tokenizer.model.v3", "tekken.json", "spiece.model", "tokenization_x.py", "license.txt"}
    carried |= {"MODEL_LICENSE", "COPYING", "chat_template.json", "additional_chat_templates/tools.jinja"}
    left = {"train.py", "check_license.py", "tokenized.bin", "additional_chat_templates/notes.txt"}
    (tmp_path / "dense/additional_chat_templates").mkdir()
    for name in carried | left:
        (tmp_path / "dense" / name).write_text(name)
    for _ in range(2):
        assert run(f"quantize dense -o out --force --method rtn --format {format}")[0] == 0
    assert all((tmp_path / "out" / name).read_text() == name for name in carried)
    assert not any((tmp_path / "out" / name).exists() for name in left)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_within_a_block_leaves_the_old_output(run, tmp_path, monkeypatch, number):
    assert run("quantize dense -o out --method rtn")[0] == 0
    before = snapshot(tmp_path)

    def interrupt(done, total):
        if done > 0.6 * total:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(terminal, "_progress_lines", lambda label: interrupt)
    assert run("quantize dense -o out --force --calibration text --device cpu")[0] == 128 + number
    assert snapshot(tmp_path) == before


def test_a_write_that_fails_leaves_nothing(run, tmp_path):
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        status, _, err = run("quantize dense -o out --method rtn")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "File too large; nothing was written" in err.splitlines()[-1]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "line", ["perplexity dense none.txt", "quantize dense -o out --calibration none.txt"]
)
def test_a_missing_text_is_noticed_first(run, line):
    assert run(line) == (1, "", "halfbyte: error: none.txt: no such file or directory\n")
