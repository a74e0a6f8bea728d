"""`halfbyte chat` on a terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import write_reciting_model

COMMAND = [sys.executable, "-c", "import sys, _halfbyte_command; sys.exit(_halfbyte_command.main())", "chat"]
CTRL_C, CTRL_D, UP, ALT_ENTER = b"\x03", b"\x04", b"\x1b[A", b"\x1b\r"
TAKES_PASTES = rb"\x1b\[\?2004h"

# The tokens of the template around a message, and of a whole turn beside its message.
FRAME, TURN = 19, 21


def pasted(text):
    return b"\x1b[200~" + text + b"\x1b[201~"


def take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job's children start with it ignored.


class Chat:
    def __init__(self, cleanup, arguments, stdout):
        self._screen, terminal = pty.openpty()
        cleanup.callback(os.close, self._screen)
        settings = {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=terminal,
            stdout=stdout or terminal,
            stderr=terminal,
            env=os.environ | settings,
            start_new_session=True,
            preexec_fn=take_the_terminal,
        )
        os.close(terminal)
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        self._unread = b""
        self.greeting = self.read_until(TAKES_PASTES)

    def read_until(self, pattern):
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._screen], [], [], 120)[0], self._unread
            self._unread += os.read(self._screen, 65536)
        shown, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return shown

    def type(self, keys, until=TAKES_PASTES):
        """Returns what is shown up to the next prompt."""
        os.write(self._screen, keys)
        return self.read_until(until)

    def prompt_tokens(self, keys):
        (count,) = re.findall(rb"OK\r\n(\d+) prompt tokens", self.type(keys + b"\r"))
        return int(count)

    def leave(self, keys):
        os.write(self._screen, keys)
        return self.process.wait(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that says OK, and fails on an exclamation mark."""
    folder = write_reciting_model(tmp_path_factory.mktemp("model"), "OK", max_position_embeddings=10**6)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][ord("!")] = np.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def start(folder):
    with ExitStack() as cleanup:
        yield lambda *options, stdout=None: Chat(cleanup, [folder, "--device", "cpu", *options], stdout)


def test_a_pasted_block_is_one_message_and_stays_text(start):
    chat = start()
    block = "  a = 'ü'\n\n/exit\nb".encode()
    assert chat.prompt_tokens(pasted(block.replace(b"\n", b"\r\n") + b"\r")) == FRAME + len(block)
    chat.type(b"/clear\r")
    assert chat.prompt_tokens(b"a" + ALT_ENTER + b"b") == FRAME + 3

    shown = chat.type(pasted("<b>x</b>\x1b]0;title\x07\x9b2J".encode()) + b"\r")
    assert b"<b>x</b>^[]0;title^G<9b>2J" in re.sub(rb"\x1b\[[\d;?]*[a-zA-Z]", b"", shown)
    assert chat.leave(CTRL_D) == 0


def test_keys_and_commands(start):
    chat = start()
    assert b"/help" in chat.greeting
    assert chat.prompt_tokens(b"first") == FRAME + 5
    assert b"OK" not in chat.type(b"never sent" + CTRL_C) + chat.type(CTRL_C) + chat.type(b" \r")
    assert re.search(rb"(?s)Ctrl-C .*/clear .*/exit", chat.type(b"/help\r"))
    assert chat.prompt_tokens(b"/etc") == TURN + 5 + FRAME + 4
    chat.type(b"/clear\r")
    assert chat.prompt_tokens(UP + UP) == FRAME + 4
    assert chat.leave(b"/exit\r") == 0


def test_ctrl_c_stops_an_answer_and_not_the_chat(start):
    chat = start("--ignore-eos")
    chat.type(b"a\r", until=b"OKOK")
    assert b"prompt tokens" not in chat.type(CTRL_C)
    assert b"/clear" in chat.type(b"/help\r")
    assert chat.leave(CTRL_D) == 0


def test_an_error_leaves_the_conversation_as_it_was(start):
    chat = start("--max-context", "100")
    assert chat.prompt_tokens(b"a") == FRAME + 1
    for message, error in [
        (b"!", b"the model's logits are not finite"),
        (b"a" * 90, b"prompt: expected at most the context of 100 tokens"),
        (b"f\xfcr", b"not valid Unicode"),
    ]:
        shown = chat.type(message + b"\r")
        assert re.search(b"halfbyte: error: .*" + error, shown)
        assert b"dropped" not in shown
    assert chat.prompt_tokens(b"b") == TURN + 1 + FRAME + 1
    assert b"The context is full: dropped the oldest 1 of 2 turns." in chat.type(b"c" * 20 + b"\r")


def test_redirected_output_gets_only_the_replies(start):
    chat = start(stdout=subprocess.PIPE)
    assert b"hello" in chat.type(b"hello\r")
    assert chat.leave(CTRL_D) == 0
    assert chat.process.stdout.read() == b"OK\n"
