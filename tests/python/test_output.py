"""Output appears whole or not at all."""

import errno
from pathlib import Path

import pytest

from halfbyte import ArgumentError
from halfbyte._output import new_file, new_folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def write(output, text, force=False, failure=None, **options):
    with new_folder(output, force, **options) as folder:
        for name in ("config.json", "model.safetensors"):
            (folder / name).write_text(text)
        if failure:
            raise failure


def test_a_folder_appears_at_the_end_with_its_parents(tmp_path):
    with new_folder(tmp_path / "a/[b]", force=False) as folder:
        (folder / "x").write_text("1")
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {"a": False, "a/[b]": False, "a/[b]/x": "1"}


def test_only_force_replaces(tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    write(output, "old")
    (output / "stale").write_text("")
    with pytest.raises(ArgumentError, match="exists; --force"):
        write(output, "new")
    assert (output / "config.json").read_text() == "old"
    write(output, "new", force=True)
    assert contents(tmp_path) == {"out": False, "out/config.json": "new", "out/model.safetensors": "new"}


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
    with pytest.raises(ArgumentError, match="is no model folder"):
        write(tmp_path / "notes", "new", force=True)
    with pytest.raises(ArgumentError, match="is not a folder"):
        write(tmp_path / "notes/a.txt", "new", force=True)
    with pytest.raises(ArgumentError, match="would replace the input"):
        write(tmp_path / "link", "new", force=True, inputs=[tmp_path / "model"])
    monkeypatch.chdir(tmp_path / "model")
    with pytest.raises(ArgumentError, match="is in use"):
        write(".", "new", force=True)
    assert contents(tmp_path) == before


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
    assert (tmp_path / "out/config.json").read_text() == "first"


def test_what_a_killed_run_left_is_removed(tmp_path):
    (tmp_path / ".out.abc.halfbyte-partial/new").mkdir(parents=True)
    write(tmp_path / "out", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_file(tmp_path):
    def write_file(text, force):
        with new_file(tmp_path / "out.bin", force) as path:
            path.touch(0o600)
            path.write_text(text)

    write_file("old", force=False)
    with pytest.raises(ArgumentError, match="exists"):
        write_file("new", force=False)
    write_file("new", force=True)
    assert contents(tmp_path) == {"out.bin": "new"}
    (tmp_path / "plain").touch()
    assert (tmp_path / "out.bin").stat().st_mode == (tmp_path / "plain").stat().st_mode
