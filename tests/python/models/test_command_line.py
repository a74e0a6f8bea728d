"""`halfbyte generate`, `chat` and `inspect`."""

import contextlib
import io
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_models import random_tensors, tiny_config, write_model, write_reciting_model

import halfbyte
from halfbyte._cli import main

COMMAND = [sys.executable, "-m", "halfbyte"]
SCRIPT = [sys.executable, "-c", "import sys, _halfbyte_command; sys.exit(_halfbyte_command.main())"]
TEXT = "[b]é\x1bc:x"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "[red]model"
    return str(write_reciting_model(folder, TEXT, max_position_embeddings=100000))


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "ascii", newline="\n")
        )
        try:
            status = main(arguments)
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


def test_version(run):
    status, out, _ = run("--version")
    assert status == 0
    assert out.startswith(f"halfbyte {halfbyte.__version__}, built for CPU")


def test_generate(run, folder, device):
    status, out, err = run("generate", folder, "?", "--device", device, "--weights", "int4")
    assert (status, out) == (0, TEXT + "\n")
    loaded, speed = err.splitlines()
    assert loaded.startswith(f"Loaded {folder} on {device}")
    assert re.fullmatch(r"2 prompt tokens in [\d.]+ s, 10 new tokens at [\d.]+ tokens/s", speed)


@pytest.mark.parametrize(
    ("options", "text", "note"),
    [
        (["--max-tokens", "2"], "[b", "cut short"),
        (["--max-tokens", "0"], "", "0 new tokens"),
        (["--stop", "zz", "--stop", "é"], "[b]", "5 new tokens"),
        (["--temperature", "50", "--top-k", "1", "--seed", "3"], TEXT, "10 new tokens"),
        (["--chat"], TEXT[3:], "20 prompt tokens"),  # The template ends in "]".
        (["--chat", "--system", "ab"], TEXT[3:], "31 prompt tokens"),
    ],
)
def test_generate_options(run, folder, options, text, note):
    status, out, err = run("generate", folder, "?", "--device", "cpu", *options)
    assert (status, out) == (0, text + "\n")
    assert note in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["1\r\nc\r\n", "1\rc\r"], ids=["crlf", "cr"])
def test_a_prompt_from_standard_input(run, folder, encoding, text):
    status, out, err = run("generate", folder, "-", "--device", "cpu", stdin=text.encode(encoding))
    assert (status, out) == (0, ":x\n")
    assert "4 prompt tokens" in err


def test_chat_keeps_the_conversation_until_it_is_cleared(run, folder):
    status, out, err = run("chat", folder, "--device", "cpu", stdin=b"?\n\n?\n/clear\n?\n/exit\n?\n")
    assert (status, out) == (0, (TEXT[3:] + "\n") * 3)
    assert re.findall(r"(\d+) prompt tokens", err) == ["20", "46", "20"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"], ids=["crlf", "cr"])
def test_messages_from_a_file(run, folder, encoding, end):
    status, _, err = run("chat", folder, "--device", "cpu", stdin=f"ü{end}?{end}".encode(encoding))
    assert (status, re.findall(r"(\d+) prompt tokens", err)) == (0, ["21", "47"])


@pytest.mark.parametrize("command", [["chat"], ["generate", "-"]], ids=["chat", "generate"])
def test_standard_input_in_another_encoding_is_refused(run, folder, command):
    status, out, err = run(
        command[0], folder, *command[1:], "--device", "cpu", stdin="für\n".encode("cp1252")
    )
    assert (status, out) == (1, "")
    assert re.search(r"error: standard input: .*not valid UTF-8", err)


def test_a_piped_chat_ends_at_its_first_error(run, folder):
    lines = b"?\n" + b"?" * 99 + b"\n?\n"
    status, out, err = run("chat", folder, "--device", "cpu", "--max-context", "100", stdin=lines)
    assert (status, out) == (1, TEXT[3:] + "\n")
    assert err.splitlines()[2:] == [
        "halfbyte: error: prompt: expected at most the context of 100 tokens, found 118"
    ]


def test_only_the_context_cuts_a_chats_reply_short(run, folder):
    err = run("chat", folder, "--device", "cpu", "--max-context", "1500", "--ignore-eos", stdin=b"?\n")[2]
    assert re.search(r"20 prompt tokens .* 1481 new tokens .*cut short", err)


@pytest.mark.parametrize(
    ("options", "lengths", "prompts", "dropped"),
    [
        # A turn takes 25 tokens beside its message, and a prompt 19.
        ([], [1] * 8, [20, 46, 72, 98, 124, 150, 98, 124], [(3, 6)]),
        (["--max-tokens", "9"], [1] * 8, [20, 46, 72, 98, 124, 150, 176, 98], [(4, 7)]),
        ([], [30, 70, 20], [49, 144, 134], [(1, 2)]),
        ([], [1, 1, 170], [20, 46, 189], [(2, 2)]),
        (["--system", "ab"], [100, 50], [130, 80], [(1, 1)]),
    ],
    ids=["to-half", "short-replies", "the-last-stays", "none-stays", "system"],
)
def test_a_full_context_drops_the_oldest_turns(run, folder, options, lengths, prompts, dropped):
    lines = b"\n".join(b"?" * length for length in lengths)
    status, out, err = run("chat", folder, "--device", "cpu", "--max-context", "200", *options, stdin=lines)
    assert (status, out) == (0, (TEXT[3:] + "\n") * len(lengths))
    assert list(map(int, re.findall(r"(\d+) prompt tokens", err))) == prompts
    notes = [line for line in err.splitlines()[1:] if "prompt tokens" not in line]
    assert notes == [
        "The context is full: dropped the oldest {} of {} turns.".format(*two) for two in dropped
    ]


def test_only_a_typed_chat_imports_prompt_toolkit(folder):
    code = "import sys, _halfbyte_command as c; sys.exit(c.main() or 'prompt_toolkit' in sys.modules)"
    command = [sys.executable, "-c", code, "chat", folder, "--device", "cpu"]
    assert subprocess.run(command, input=b"?\n", capture_output=True).returncode == 0


def test_inspect(run, folder, device):
    status, out, err = run("inspect", folder, "--device", device, "--weights", "int4")
    assert (status, err) == (0, "")
    assert f"{folder} (llama)" in out
    assert re.search(
        r"^q \+ k \+ v +0 +512 x 320 +rounded at load, group 64, zeros +4 +[\d.]+ kB +\w", out, re.M
    )
    assert re.search(r"^lm_head +272 x 320 +dense, float16 +16 ", out, re.M)


@pytest.mark.parametrize("width", ["int8", "int4"])
def test_the_cache_option_reaches_the_model(run, folder, device, width, monkeypatch):
    options = (folder, "--device", device, "--kv-cache", width)
    size = {"int8": 276, "int4": 148}[width]
    assert f"Cache    {width}, {size} B a token" in run("inspect", *options)[1]

    asked, load = [], halfbyte.load
    monkeypatch.setattr(halfbyte, "load", lambda *a, **k: asked.append(k["kv_cache"]) or load(*a, **k))
    assert run("generate", *options, "?")[:2] == (0, TEXT + "\n")
    assert run("chat", *options, stdin=b"?\n")[1].endswith("c:x\n")
    assert asked == [width, width]


def test_inspect_states_widening_and_joins_equal_input_orders(run, tmp_path, device):
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 2, "group_size": 64}
    config = tiny_config(quantization_config={**settings, "sym": False, "desc_act": True})
    tensors = random_tensors(config)
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors.pop(f"{module}.weight").shape
        groups = np.arange(columns, dtype=np.int32) % (columns // 64)
        tensors[f"{module}.qweight"] = np.ones((columns // 16, rows), np.int32)
        tensors[f"{module}.qzeros"] = np.ones((columns // 64, rows // 16), np.int32)
        tensors[f"{module}.scales"] = np.ones((columns // 64, rows), np.float16)
        tensors[f"{module}.g_idx"] = np.roll(groups, module.endswith("up_proj"))
    write_model(tmp_path, config, tensors)
    status, out, _ = run("inspect", str(tmp_path), "--device", device)
    assert status == 0
    for layer in (r"q \+ k \+ v", "gate", "up"):
        assert re.search(f"^{layer} +0-1 .*group 64, zeros, act-order +2, widened to 4 ", out, re.M)


def test_inspect_shows_layers_that_run_apart(run, fixtures):
    status, out, _ = run("inspect", str(fixtures / "llm/models/llama-gptq-dynamic"), "--device", "cpu")
    assert status == 0
    for row in (r"q \+ k \+ v +0-1 .*gptq", r"gate \+ up +0 .* 8 ", r"gate +1 .* 8 ", "up +1 .*dense"):
        assert re.search(f"^{row}", out, re.M)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        ([], 2, "COMMAND"),
        (["generate", "MODEL"], 2, "PROMPT"),
        (["generate", "MODEL", "?", "--weights", "int3"], 2, "--weights"),
        (["generate", "MODEL", "", "--chat"], 1, "PROMPT: expected some text"),
        (["generate", "MODEL", "-"], 1, "standard input: expected some text"),
        (["generate", "MODEL", "?", "--system", "x"], 1, "add --chat"),
        (["generate", "MODEL", "?", "--top-p", "2"], 1, "top_p"),
        (["generate", "MODEL", "long", "--max-context", "2"], 1, "context of 2 tokens"),
        (["chat", "MODEL", "--device", "cuda:99"], 1, "cuda:99 is not available"),
        (["inspect", "./[bold]no\x1b[2J\nsuch"], 1, r"[bold]no\x1b[2J such: no such folder"),
    ],
)
def test_an_error_is_one_line(run, folder, arguments, expected_status, message):
    status, out, err = run(*(folder if argument == "MODEL" else argument for argument in arguments))
    assert (status, out) == (expected_status, "")
    (line,) = (line for line in err.splitlines() if not line.startswith(("Loaded", "halfbyte: warning")))
    assert line.startswith("halfbyte: error: ")
    assert message in line


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGPIPE], ids=["ctrl-c", "closed-pipe"])
def test_leaving_early_is_quiet(folder, how):
    arguments = ["generate", folder, "?", "--device", "cpu", "--ignore-eos", "--max-tokens", "90000"]
    with subprocess.Popen(
        [*SCRIPT, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with Ctrl-C ignored, which their children inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(3) == b"[b]"
        if how == signal.SIGINT:
            process.send_signal(how)
        else:
            process.stdout.close()
        assert process.wait(60) == 128 + how
        assert [line.split()[0] for line in process.stderr] == [b"Loaded"]


def test_the_command_loads_no_pytorch_and_names_a_full_disk(folder):
    code = "import sys, _halfbyte_command as c; s = c.main(); sys.exit(9 if 'torch.nn' in sys.modules else s)"
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [sys.executable, "-c", code, "generate", folder, "?", "--device", "cpu"],
            stdout=full,
            stderr=subprocess.PIPE,
            env=buffered,
            text=True,
        )
    assert result.returncode == 1
    assert result.stderr.splitlines()[1:] == ["halfbyte: error: [Errno 28] No space left on device"]


def test_a_model_that_ends_a_raw_prompt_at_once_suggests_chat(run, folder):
    assert "add --chat" in run("generate", folder, TEXT[-1], "--device", "cpu")[2]
    assert "add --chat" not in run("generate", folder, "?", "--device", "cpu", "--stop", "[")[2]


def test_only_the_options_that_are_given_replace_a_chats_defaults(run, tmp_path):
    (write_reciting_model(tmp_path, "OK") / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 99}'
    )
    command = ("generate", str(tmp_path), "?", "--device", "cpu", "--seed", "1", "--max-tokens", "4")
    assert run(*command, "--chat")[1] != "OK\n"
    assert run(*command, "--chat", "--top-k", "1")[1] == run(*command)[1] == "OK\n"


INTERRUPTED_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
from _halfbyte_command import main
main()
"""


def test_ctrl_c_during_the_imports_is_quiet():
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], capture_output=True)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


@pytest.mark.parametrize(
    ("closed", "status", "out"), [("stdin", 1, ""), ("stdout", 141, ""), ("stderr", 0, TEXT + "\n")]
)
def test_a_standard_stream_that_is_closed(folder, capsys, monkeypatch, closed, status, out):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"?")))
    monkeypatch.setattr(sys, closed, None)
    assert main(["generate", folder, "-", "--device", "cpu"]) == status
    assert capsys.readouterr().out == out


def test_a_terminal_shows_progress_and_gets_no_commands_from_the_model(folder):
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "generate", folder, "?", "--device", "cpu"]
    environment = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(arguments, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with (
            os.fdopen(screen, "rb", 0) as file,
            contextlib.suppress(OSError),
        ):  # Reading fails once it has exited.
            while chunk := file.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"Loading" in shown
    assert "[b]é\\x1bc:x\r\n".encode() in shown
