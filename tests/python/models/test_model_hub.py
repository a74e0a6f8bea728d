"""Hub ids, against a stand-in for the Hub that each test serves on the loopback interface."""

import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny_rwkv
from safetensors.numpy import load_file
from tiny_models import tiny_config, write_reciting_model

from halfbyte import CheckpointError, CheckpointWarning
from halfbyte._model_files import is_side_file
from halfbyte._models.hub import find_file, find_folder


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, path = self.server, self.path.partition("?")[0]
        name = path.removeprefix("/test/model/resolve/").partition("/")[2]
        headers = {"X-Repo-Commit": server.commit}
        status, body = 200, b""
        if busy := next((key for key in server.busy if re.search(key, f"{self.command} {path}")), None):
            server.busy.remove(busy)
            status, headers = 429, {"Retry-After": 0}
        elif path.startswith("/api/models/test/model"):
            siblings = [{"rfilename": name} for name in names(server.folder)]
            body = json.dumps({"id": "test/model", "sha": server.commit, "siblings": siblings}).encode()
        elif name == server.refused:
            status = 403
        elif path.startswith("/test/model/resolve/") and name in names(server.folder):
            body = (server.folder / name).read_bytes()
            server.asked.add(name)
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


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_reciting_model(tmp_path / "served", "Yes.")
        server.asked = set()
        server.down = False
        server.commit, server.busy, server.refused = "a" * 40, [], None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(hub, model="test/model", *options, **variables):
    return python(hub, "-m", "halfbyte", "generate", model, "?", "--device", "cpu", *options, **variables)


def python(hub, *arguments, **variables):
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
    command = [sys.executable, *arguments]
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


def find(hub, **variables):
    """The first letter of the commit that the id leads to, and the warnings or the error."""
    code = "from halfbyte._models import hub; print(hub.find_folder('test/model', None, id).name[0], end='')"
    result = python(hub, "-c", code, **variables)
    return result.stdout, result.stderr


def test_an_interrupted_update_leaves_the_older_snapshot_in_use(hub):
    assert find(hub)[0] == "a"
    hub.commit, hub.refused = "b" * 40, "model.safetensors"
    commit, errors = find(hub)
    assert commit == "a"
    assert "status 403; using the cached commit aaaa" in errors
    assert find(hub, HF_HUB_OFFLINE="1") == ("a", "")
    hub.refused = None
    assert find(hub)[0] == "b"
    assert find(hub, HF_HUB_OFFLINE="1") == ("b", "")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """As another program leaves it: the branch has moved on to a snapshot that lacks a shard."""
    from huggingface_hub import constants

    home = tmp_path / "models--test--model"
    index = {"weight_map": {"x": "model-1-of-2.safetensors", "y": "model-2-of-2.safetensors"}}
    for commit, last in (("a", "model-2-of-2.safetensors"), ("b", "tokenizer.json")):
        (home / "snapshots" / (commit * 40)).mkdir(parents=True)
        for name in ("config.json", "model.safetensors.index.json", "model-1-of-2.safetensors", last):
            (home / "snapshots" / (commit * 40) / name).write_text(json.dumps(index))
    (home / "refs").mkdir()
    (home / "refs/main").write_text("b" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return home


def test_a_snapshot_that_the_branch_has_left_is_found_offline(cache):
    with pytest.warns(CheckpointWarning, match="last update is incomplete.* cached commit aaaa"):
        assert find_folder("test/model", None, print).name == "a" * 40
    with pytest.warns(CheckpointWarning, match="cached commit aaaa"):
        assert find_file("test/model/model-2-of-2.safetensors", None).parent.name == "a" * 40


def test_another_revision_never_stands_in(cache):
    assert find_folder("test/model", "a" * 40, print).name == "a" * 40
    for revision in ("b" * 40, "other"):
        with pytest.raises(CheckpointError, match="no such folder or whole cached model"):
            find_folder("test/model", revision, print)
    (cache / "refs/8-bit").write_text("a" * 40)
    with pytest.raises(CheckpointError, match="no such folder or whole cached model"):
        find_folder("test/model", None, print)


def test_a_busy_hub_is_waited_for_unless_the_model_is_cached(hub):
    hub.busy = ["/api/", "/api/", "HEAD .*safetensors", "GET .*safetensors"]
    assert find(hub)[0] == "a"
    assert not hub.busy
    hub.busy = ["/api/", "/api/"]
    assert find(hub) == ("a", "")
    assert len(hub.busy) == 1


def test_quantize_carries_over_the_side_files_of_a_hub_model(hub, tmp_path):
    side = {"vocab.json", "merges.txt", "LICENSE.txt", "additional_chat_templates/tools.jinja"}
    (hub.folder / "additional_chat_templates").mkdir()
    for name in side:
        (hub.folder / name).write_text("{}")
    assert python(hub, "-m", "halfbyte", "quantize", "test/model", "-o", tmp_path / "out").returncode == 0
    assert names(tmp_path / "out") == names(hub.folder)


def test_files_that_change_the_weights_meaning_are_downloaded(hub):
    for name in ("adapter_config.json", "quantization_config.json"):
        (hub.folder / name).write_text("{}")
    assert find(hub)[0] == "a"
    assert hub.asked == names(hub.folder)


def test_every_file_that_a_tokenizer_of_transformers_names_is_a_side_file():
    if not (spec := importlib.util.find_spec("transformers")):
        pytest.skip("no transformers")
    sources = [
        path.read_text("utf-8") for path in Path(spec.origin).parent.glob("models/*/tokenization_*.py")
    ]
    tables = re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", "\n".join(sources), re.DOTALL | re.MULTILINE)
    files = set(re.findall(r': "([^"]+)"', "".join(tables)))
    assert "merges.txt" in files
    assert not {name for name in files if not is_side_file(name)}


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
