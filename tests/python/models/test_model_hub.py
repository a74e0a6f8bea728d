"""Hub ids, against a stand-in for the Hub that each test serves on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny_rwkv
from safetensors.numpy import load_file
from tiny_models import tiny_config, write_reciting_model

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        file = self.server.folder / path.rpartition("/")[2]
        headers = {"X-Repo-Commit": COMMIT}
        status, body = 200, b""
        if path.startswith("/api/models/test/model"):
            siblings = [{"rfilename": file.name} for file in self.server.folder.iterdir()]
            body = json.dumps({"id": "test/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith("/test/model/resolve/") and file.is_file():
            body = file.read_bytes()
            self.server.asked.add(file.name)
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for name, value in {
            **headers,
            "ETag": hashlib.sha256(body).hexdigest(),
            "Content-Length": len(body),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        if self.server.down:
            return
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_reciting_model(tmp_path / "served", "Yes.")
        server.asked = set()
        server.down = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(hub, model="test/model", *options, **variables):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder.with_name("cache")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **variables,
    }
    command = [sys.executable, "-m", "halfbyte", "generate", model, "?", "--device", "cpu", *options]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_only_the_needed_files_are_downloaded_and_then_work_offline(hub):
    shard = (hub.folder / "model.safetensors").rename(hub.folder / "model-1-of-1.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    needed = {file.name for file in hub.folder.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (hub.folder / name).write_text("not needed")
    assert generate(hub).stdout == "Yes.\n"
    assert hub.asked == needed

    hub.down = True
    assert generate(hub).stdout == "Yes.\n"
    assert generate(hub, HF_HUB_OFFLINE="1").stdout == "Yes.\n"


def test_one_file_of_a_repository_is_named_after_it(hub):
    (hub.folder / "config.json").unlink()
    tiny_rwkv.write_reciting_model(hub.folder, [byte + 1 for byte in b"No."])
    assert "such as test/model/reciter.pth" in generate(hub).stderr
    vocabulary = ("--vocabulary", hub.folder / "rwkv_vocab_v20230424.txt")
    assert generate(hub, "test/model/reciter.pth", *vocabulary).stdout == "No.\n"
    assert hub.asked == {"reciter.pth"}
    assert generate(hub, "test/model/reciter.pth", *vocabulary, HF_HUB_OFFLINE="1").stdout == "No.\n"


def test_an_unknown_architecture_is_refused_before_its_weights_come(hub):
    (hub.folder / "config.json").write_text(json.dumps(tiny_config(model_type="gpt2")))
    assert "model type 'gpt2' is not supported" in generate(hub).stderr
    assert hub.asked == {"config.json"}


@pytest.mark.parametrize(("down", "message"), [(True, "cannot be reached"), (False, "has no such model")])
def test_a_failure_is_one_line(hub, down, message):
    hub.down = down
    result = generate(hub, "test/other")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
