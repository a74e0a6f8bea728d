"""The manual's blocks of code run, or at least parse or compile, as they are printed."""

import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from halfbyte import _cli
from manual import BLOCKS, ROOT, blocks, commands, pages_with
from manual_stand_ins import STAND_INS, write_language_models

ADDRESS = "127.0.0.1:8000"

# These pages' commands take measurements, so they are only parsed.
MEASURING = ("accuracy.md", "benchmarks.md")

# Not run here. `.ci/installed-library` and vllm_plugin/ have the like of those that use halfbyte.
OTHER_PROGRAMS = {"build/example/example", "cmake", "export", "sudo", "tar", "vllm", "zcat"}


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The current folder, with the stand-ins for language models. A model that has none cannot be found."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # On a GPU, Transformers would ask the Hub for some.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    write_language_models()


def test_no_block_escapes():
    tested = {"python", "sh", "cpp", "cmake"}
    assert tested <= {block.language for block in BLOCKS}
    formulas = [block for block in blocks("") if " = " in block.text and "·" in block.text]
    assert not [str(block) for block in BLOCKS if block.language not in tested and block not in formulas]


@contextmanager
def documented_server(page):
    """Runs the page's own `halfbyte serve` on a free port, and gives its address."""
    pytest.importorskip("openai")
    pytest.importorskip("halfbyte._serve.server")
    words = next(words for words, _ in commands(page) if words[:2] == ["halfbyte", "serve"])
    script = "import sys, _halfbyte_command; sys.exit(_halfbyte_command.main())"
    command = [sys.executable, "-c", script, *words[1:], "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"http://(127.0.0.1:\d+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield found[1]
        finally:
            process.kill()


def run_python(page, device, patch, subtests):
    """A page's blocks share their variables. On the CPU they get that device wherever they name a GPU."""
    variables, prepared = {"__name__": "__main__"}, set()
    with ExitStack() as stack:
        for block in blocks("python", page):
            with subtests.test(str(block)):
                code = block.text.replace('"cuda"', f'"{device}"')
                if device == "cpu" and "torch.cuda" in code:
                    pytest.skip(f"{block} needs a GPU, and runs in test_python_on_a_gpu")
                for text, prepare in STAND_INS.items():
                    if text in code and prepare not in prepared:
                        variables |= stack.enter_context(contextmanager(prepare)(patch, device))
                        prepared.add(prepare)
                if ADDRESS in code:
                    code = code.replace(ADDRESS, stack.enter_context(documented_server(page)))
                exec(compile("\n" * block.line + code, page, "exec"), variables)


@each_page(pages_with("python"))
def test_python(page, readers_folder, monkeypatch, subtests):
    run_python(page, "cpu", monkeypatch, subtests)


@each_page(sorted({block.page for block in blocks("python") if "cuda" in block.text}))
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_python_on_a_gpu(page, device, readers_folder, monkeypatch, subtests):
    run_python(page, device, monkeypatch, subtests)


def check_halfbyte(arguments, piped, page, patch):
    if arguments == ["--version"]:
        with pytest.raises(SystemExit, match=r"^0$"):
            _cli.main(arguments)
    elif arguments[0] in ("bench", "serve") or page.name in MEASURING:
        _cli._parser().parse_args(arguments)
    else:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{piped or 'Hello'}\n".encode())))
        assert _cli.main(arguments) == 0


def check_other_command(program, arguments):
    if program == "python":
        source = (ROOT / arguments[0]).read_text("utf-8")
        assert all(f'"{word}"' in source for word in arguments if word.startswith("--"))
    elif program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text("utf-8")
    elif program == "pip":
        for extra in re.findall(r"(?:\.|halfbyte)\[(\w+)\]", " ".join(arguments)):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text("utf-8")
    else:
        assert program in OTHER_PROGRAMS
        assert "halfbyte" not in arguments or program == "vllm"


@each_page(pages_with("sh"))
def test_commands(page, readers_folder, monkeypatch, subtests):
    for (program, *arguments), piped in commands(page):
        with subtests.test(" ".join([program, *arguments])):
            if program == "halfbyte":
                check_halfbyte(arguments, piped, page, monkeypatch)
            else:
                check_other_command(program, arguments)


@pytest.mark.parametrize("block", blocks("cpp"), ids=str)
def test_cpp_compiles(block):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-I", ROOT / "include"]
    subprocess.run([*compiler, "-x", "c++", "-"], input=block.text, text=True, check=True)


@pytest.mark.parametrize("block", blocks("cmake"), ids=str)
def test_cmake_is_part_of_the_example(block):
    example = (ROOT / "examples/cpp/CMakeLists.txt").read_text("utf-8")
    assert set(block.text.splitlines()) <= set(example.splitlines())
