"""Output appears whole or not at all, and replaces only an earlier output."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from halfbyte import ArgumentError
from halfbyte._output import FileKind, new_file, new_folder

CONFIG = json.dumps({"quantization_config": {"quant_method": "awq"}})
NOTE = FileKind("note", lambda path: path.read_text().startswith("note "))

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
forking = multiprocessing.get_context("fork")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def write(output, text, force=False, failure=None, **options):
    with new_folder(output, force, **options) as folder:
        (folder / "config.json").write_text(CONFIG)
        (folder / "model.safetensors").write_text(text)
        if failure:
            raise failure


def write_file(output, text, force=False, **options):
    with new_file(output, NOTE, force, **options) as path:
        path.touch(0o600)
        path.write_text(f"note {text}")


def test_a_folder_appears_at_the_end_with_its_parents(tmp_path):
    with new_folder(tmp_path / "a/[b]", force=False) as folder:
        (folder / "x").write_text("1")
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {"a": False, "a/[b]": False, "a/[b]/x": "1"}


def test_only_force_replaces(tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    write(output, "old")
    (output / "additional_chat_templates").mkdir()
    for name in ("model-00001-of-00002.safetensors", "merges.txt", "additional_chat_templates/tools.jinja"):
        (output / name).touch()
    with pytest.raises(ArgumentError, match="exists; --force"):
        write(output, "new")
    assert (output / "model.safetensors").read_text() == "old"
    write(output, "new", force=True)
    assert contents(tmp_path) == {"out": False, "out/config.json": CONFIG, "out/model.safetensors": "new"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_what_was_there(tmp_path, failure):
    write(tmp_path / "out", "old")
    before = contents(tmp_path)
    with pytest.raises(type(failure)):
        write(tmp_path / "out", "new", force=True, failure=failure)
    assert contents(tmp_path) == before


def test_an_interrupt_between_the_renames_puts_the_old_folder_back(tmp_path, monkeypatch):
    write(tmp_path / "out", "old")
    before = contents(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", "new", force=True)
    assert contents(tmp_path) == before


def test_force_spares_what_is_no_earlier_output(tmp_path, monkeypatch):
    write(tmp_path / "model", "old")
    (tmp_path / "link").symlink_to("model")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match=r"holds 'a\.txt'"):
        write(tmp_path / "notes", "new", force=True)
    with pytest.raises(ArgumentError, match="is not a folder"):
        write(tmp_path / "notes/a.txt", "new", force=True)
    with pytest.raises(ArgumentError, match="would replace the input"):
        write(tmp_path / "link", "new", force=True, inputs=[tmp_path / "model"])
    monkeypatch.chdir(tmp_path / "model")
    with pytest.raises(ArgumentError, match="is in use"):
        write(".", "new", force=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name",
    [
        ".git/HEAD",
        "train.py",
        "README.md",
        "adapter_model.safetensors",
        "tokenizer_notes.txt",
        "tokenizer.json/inside",
        "additional_chat_templates/notes.txt",
    ],
)
def test_force_spares_an_earlier_output_with_an_addition(tmp_path, name):
    def add():
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "out" / name).write_text("mine")

    write(tmp_path / "out", "old")
    with pytest.raises(ArgumentError, match="would not write"), new_folder(tmp_path / "out", force=True):
        add()
    with pytest.raises(ArgumentError, match="would not write"):
        write(tmp_path / "out", "new", force=True, failure=AssertionError())
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize(
    "config", ['{"model_type": "llama"}', "[1]", "{", CONFIG.replace("awq", "fp8"), None]
)
def test_force_spares_a_model_that_quantize_would_not_write(tmp_path, config):
    (tmp_path / "model.safetensors").write_text("mine")
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(ArgumentError, match="is no quantized model"):
        write(tmp_path, "new", force=True)


def test_an_unusual_side_file_is_replaced_if_the_source_has_it(tmp_path):
    for name in ("source", "out"):
        write(tmp_path / name, "old")
        (tmp_path / name / "qwen.tiktoken").touch()
    write(tmp_path / "out", "new", force=True, inputs=[tmp_path / "source"])
    assert (tmp_path / "out/model.safetensors").read_text() == "new"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_spared_under_any_name(tmp_path, monkeypatch, link):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "out", "old")
    write_file(tmp_path / "note", "old")
    (tmp_path / "source").mkdir()
    link(tmp_path / "out/model.safetensors", tmp_path / "source/weights")
    link(tmp_path / "note", tmp_path / "other")
    before = contents(tmp_path)
    for kept in ("~/source", "~/source/weights"):
        with pytest.raises(ArgumentError, match="would replace the input"):
            write(tmp_path / "out", "new", force=True, inputs=[kept])
    for output, kept in (("~/note", "~/other"), ("~/other", "~/note")):
        with pytest.raises(ArgumentError, match="would replace the input"):
            write_file(output, "new", force=True, inputs=[kept])
    assert contents(tmp_path) == before


def test_an_output_inside_the_source_can_be_replaced(tmp_path):
    for text in ("old", "new"):
        write(tmp_path / "out", text, force=True, inputs=[tmp_path])
    assert (tmp_path / "out/model.safetensors").read_text() == "new"


def test_a_small_disk_is_noticed_before_the_work(tmp_path):
    with pytest.raises(OSError, match=r"MB are needed and .* nothing was written"):
        write(tmp_path / "out", "new", size_bytes=2**62, failure=AssertionError())
    assert contents(tmp_path) == {}


def test_of_two_runs_the_first_to_end_wins(tmp_path):
    def overtaken():
        with new_folder(tmp_path / "out", force=False) as folder:
            write(tmp_path / "out", "first")
            (folder / "config.json").write_text("second")

    with pytest.raises(ArgumentError, match="exists"):
        overtaken()
    assert (tmp_path / "out/model.safetensors").read_text() == "first"


def test_what_a_killed_run_left_is_removed(tmp_path):
    (tmp_path / ".out.abc.halfbyte-partial/new").mkdir(parents=True)
    write(tmp_path / "out", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_folder_that_a_killed_run_had_moved_aside_comes_back(tmp_path):
    def die_between_the_renames():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        write(tmp_path / "out", "new", force=True)

    write(tmp_path / "out", "old")
    before = contents(tmp_path)
    process = forking.Process(target=die_between_the_renames)
    process.start()
    process.join()
    assert not (tmp_path / "out").exists()
    with pytest.raises(ArgumentError, match="exists"):
        write(tmp_path / "out", "new")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("module", "step"), [(tempfile, "mkdtemp"), (os, "open")])
def test_a_writer_that_is_taken_for_dead_before_it_has_its_lock_starts_again(
    tmp_path, monkeypatch, module, step
):
    def then_another_writes(*arguments):
        monkeypatch.undo()
        result = getattr(module, step)(*arguments)
        write(tmp_path / "out", "first")
        return result

    monkeypatch.setattr(module, step, then_another_writes)
    write(tmp_path / "out", "second", force=True)
    assert contents(tmp_path) == {"out": False, "out/config.json": CONFIG, "out/model.safetensors": "second"}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("writer", [write, write_file])
def test_threads_and_processes_write_at_once(tmp_path, writer, force):
    outputs = [tmp_path / f"{'long' * 10}-{i}" for i in range(10)]

    def thread(text):
        for output in outputs:
            try:
                writer(output, text, force)
                written.put((output, text))
            except ArgumentError as error:
                if "exists; --force" not in str(error):
                    raise
                written.put((output, None))

    def process():
        with ThreadPoolExecutor() as pool:
            list(pool.map(thread, [f"{os.getpid()}-{i}" for i in range(3)]))

    written = forking.SimpleQueue()
    processes = [forking.Process(target=process) for _ in range(3)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    assert [each.exitcode for each in processes] == [0, 0, 0]
    results = [written.get() for _ in range(9 * len(outputs))]
    assert sorted(tmp_path.iterdir()) == outputs
    for output in outputs:
        texts = {text for place, text in results if place == output and text}
        assert len(texts) == (9 if force else 1)
        assert (output / "model.safetensors" if writer is write else output).read_text().split()[-1] in texts


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with new_file(tmp_path / "out", NOTE, force=True) as path:
        write_file(tmp_path / "out", "first")
        path.write_text("note second")
    assert contents(tmp_path) == {"out": "note second"}


def test_a_file(tmp_path):
    output = tmp_path / "out.bin"
    write_file(output, "old")
    with pytest.raises(ArgumentError, match="exists; --force"):
        write_file(output, "new")
    write_file(output, "new", force=True)
    assert contents(tmp_path) == {"out.bin": "note new"}

    (tmp_path / "plain").touch()
    assert output.stat().st_mode == (tmp_path / "plain").stat().st_mode
    write_file(tmp_path / "plain", "in place of nothing", force=True)
    output.write_text("mine")
    with pytest.raises(ArgumentError, match="is no note"):
        write_file(output, "new", force=True)
    assert contents(tmp_path) == {"out.bin": "mine", "plain": "note in place of nothing"}
