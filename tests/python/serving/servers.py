"""Servers on loopback, in a thread or as the command, and the models that they serve."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import tiny_models
import tiny_rwkv

import halfbyte

openai = pytest.importorskip("openai")
Server = pytest.importorskip("halfbyte._serve.server").Server

NAME = "org/tiny"
HELLO = [{"role": "user", "content": "Hello"}]
COMMAND = [sys.executable, "-c", "import sys, _halfbyte_command; sys.exit(_halfbyte_command.main())", "serve"]


def write_random_model(folder, family, **config):
    if family == "rwkv":
        tiny_rwkv.write_vocabulary(folder)
        return tiny_rwkv.write_pth(folder / "random.pth", tiny_rwkv.random_tensors())
    tiny_models.write_model(folder, tiny_models.tiny_config(**config))
    tiny_models.write_tokenizer(folder)
    return folder


def write_scripted_model(folder, pieces, template=tiny_models.TEMPLATE, **settings):
    """A decoder that says the pieces, a token each. Those in angle or square brackets are special tokens."""
    ids = range(14, 14 + len(pieces))  # These take the place of control characters.
    tiny_models.write_reciting_model(folder, bytes(ids).decode(), max_position_embeddings=1024)
    tiny_models.write_tokenizer(folder, chat_template=template, **settings)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    names = {token: name for name, token in tokenizer["model"]["vocab"].items()}
    spelled = {}
    for token, piece in zip(ids, pieces, strict=True):
        spelled[token] = "".join(names[byte] for byte in piece.encode())
        if re.fullmatch(r"<[^<>]+>|\[[A-Z_/]+\]", piece):
            tokenizer["added_tokens"].append({**tokenizer["added_tokens"][0], "id": token, "content": piece})
    vocabulary = {name: token for token, name in (names | spelled).items()}
    assert len(vocabulary) == 256, "each piece must be new"
    tokenizer["model"] |= {"vocab": vocabulary, "ignore_merges": True}  # A grammar spells words as it does.
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


class Endpoint:
    def __init__(self, url, key=None):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60)

    def complete(self, prompt, **parameters):
        return self.client.completions.create(prompt=prompt, **{"model": NAME, **parameters})

    def chat(self, messages=HELLO, **parameters):
        return self.client.chat.completions.create(model=NAME, messages=messages, **parameters)

    def streamed_chat(self, messages=HELLO, **parameters):
        """The chunks, put together by OpenAI's own code."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, stream_options={"include_usage": True}, **parameters):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)

    def send(self, path, body=None, headers=None):
        """Returns the connection, without waiting for the answer."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if text.startswith("{") else text

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)", self.fetch("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0.0

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while (found := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is still {found}"
            time.sleep(0.01)

    def wait_until_idle(self):
        for name in ("queued_choices", "running", "waiting", "held_pages"):
            self.wait_for(f"halfbyte_{name}", 0)


@contextmanager
def serving(path, key=None, origins=(), **options):
    model = halfbyte.load(path, device="cpu", **options)
    server = Server(model, NAME, "127.0.0.1", 0, key, origins)
    thread = threading.Thread(target=server.run)
    thread.start()
    endpoint = Endpoint(server.url, key)
    endpoint.model, endpoint.path, endpoint.stop = model, path, server.stop
    try:
        with endpoint.client:
            yield endpoint
    finally:
        server.stop()
        thread.join()


@contextmanager
def serving_command(path, log, *options):
    command = [*COMMAND, path, "--device", "cpu", "--port", "0", "--name", NAME, *options]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (found := re.search(r"Serving .* at (http://127.0.0.1:\d+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            endpoint = Endpoint(found[1])
            endpoint.process = process
            with endpoint.client:
                yield endpoint
        finally:
            process.kill()
