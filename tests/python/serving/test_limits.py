"""Past each limit a request is refused at little cost, and other clients are served."""

import json
import re
import resource
import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from servers import HELLO, serving, serving_command, write_random_model
from test_refusals import CHAT, ENDLESS, TEXT, called, function, limits, schema

MANY = 10**5


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """RWKV-7, which has no context that would refuse a request."""
    return write_random_model(tmp_path_factory.mktemp("model"), "rwkv")


@pytest.fixture(scope="module")
def capped(path):
    """The command, which may take 400 MB beyond what it has after one request."""
    with serving_command(path, path.with_name("log")) as server:
        server.complete("a", logprobs=1)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        cap = 1024 * int(re.search(r"VmData:\s*(\d+)", status)[1]) + 400 * 10**6
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server


def chain(links, depth):
    """Definitions that each refer to the next."""
    definitions = {str(links): {}}
    for number in range(links):
        link = {"$ref": f"#/d/{number + 1}"}
        for _ in range(depth):
            link = {"anyOf": [link]}
        definitions[str(number)] = link
    return {"$ref": "#/d/0", "d": definitions}


REQUESTS = {
    "unknown parameters": (TEXT, lambda: dict.fromkeys(range(6 * MANY), 1), "65536 JSON items"),
    "empty prompts": (TEXT, lambda: {"prompt": [[]] * 20 * MANY}, "65536 JSON items"),
    "texts": (TEXT, lambda: {"prompt": ["\\"] * 10 * MANY}, "65536 JSON items"),
    "token ids": (TEXT, lambda: {"prompt": [1] * 30 * MANY, "n": 2}, "4194304 prompt tokens"),
    "biases": (TEXT, lambda: {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024 items"),
    "stop strings": (TEXT, lambda: {"stop": ["a" * 257]}, "at most 256 characters"),
    "stop tokens": (TEXT, lambda: {"stop_token_ids": [1] * 30 * MANY}, "at most 256 items"),
    "scores": (TEXT, lambda: {"n": 128, "logprobs": 20, "max_tokens": 1561}, "4194304 log-probabilities"),
    "messages": (CHAT, lambda: {"messages": HELLO * 2 * MANY}, "65536 JSON items"),
    "variables": (CHAT, lambda: {"chat_template_kwargs": {"a": [1] * 30 * MANY}}, "65536 JSON items"),
    "arguments": (CHAT, lambda: {"messages": called(f'{{"a": {[[]] * 20000}}}') * 90}, "65536 JSON items"),
    "tools": (CHAT, lambda: {"tools": [function(f"f{i}") for i in range(129)]}, "at most 128 items"),
    "a pattern": (CHAT, lambda: schema({"pattern": "a?" * 30 * MANY}), "262144 bytes of schemas"),
    "references": (CHAT, lambda: schema(chain(8500, 0)), "cannot be followed"),
    "nested references": (CHAT, lambda: schema(chain(950, 20)), "cannot be followed"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_past_a_limit(capped, name):
    path, parameters, cause = REQUESTS[name]
    body = ({"prompt": "a"} if path == TEXT else {"messages": HELLO}) | parameters()
    before = capped.metric("process_cpu_seconds_total")
    status, answer = capped.fetch(path, json.dumps(body, separators=(",", ":")))
    assert status == 400
    assert cause in answer["error"]["message"]
    assert capped.metric("process_cpu_seconds_total") - before < 3
    assert capped.complete("a").choices


def test_refused_requests_leave_nothing_behind(capped):
    body = json.dumps({"prompt": "a", "n": 0, "user": "a" * 80 * MANY})
    sizes = []
    for _ in range(20):
        assert capped.fetch(TEXT, body)[0] == 400
        sizes.append(capped.metric("process_resident_memory_bytes"))
    assert max(sizes) - sizes[0] < 8 * len(body)


def test_punctuation_in_a_text_is_no_item(capped):
    assert capped.chat(max_tokens=1, user='\\"[{,:\\' * MANY, metadata={"a": "\\", "b": "," * MANY}).choices


def test_the_whole_queue_and_one_more(capped):
    with ExitStack() as clients:
        for _ in range(limits.QUEUE // limits.CHOICES):
            clients.enter_context(closing(capped.send(TEXT, {**ENDLESS, "n": limits.CHOICES})))
        capped.wait_for("halfbyte_queued_choices", limits.QUEUE)
        assert capped.fetch(TEXT, {"prompt": "a"})[0] == 429
    capped.wait_until_idle()
    assert capped.complete("a").choices


def test_the_bodies_of_the_queue(path, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_BYTES", 1500)
    long = {"prompt": "a", "user": "a" * 1000}
    with serving(path) as server:
        with closing(server.send(TEXT, ENDLESS | long)):
            server.wait_for("halfbyte_running", 1)
            assert [server.fetch(TEXT, body)[0] for body in (long, {"prompt": "a"})] == [429, 200]
        server.wait_until_idle()
        assert server.fetch(TEXT, long)[0] == 200


def test_a_reply_without_a_length_ends_where_its_scores_must(path, monkeypatch):
    monkeypatch.setattr(limits, "HELD_LOGPROBS", 60)
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "logit_bias": {"98": 100}}
    with serving(path) as server:
        whole, streamed = server.chat(**options), server.streamed_chat(max_tokens=11, **options)
    for answer, tokens in ((whole, 10), (streamed, 11)):
        assert [(len(c.logprobs.content), c.finish_reason) for c in answer.choices] == [
            (tokens, "length")
        ] * 2


def connected(server, receive_bytes=2**16):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    client.settimeout(30)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    return client


def test_a_client_that_stops_reading_loses_its_place(path, monkeypatch):
    monkeypatch.setattr(limits, "SEND_SECONDS", 0.5)
    body = json.dumps({**ENDLESS, "stream": True, "logprobs": 20})
    with serving(path) as server, connected(server, 2**10) as client:
        client.sendall(f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        assert server.complete("a").choices
        server.wait_until_idle()


def test_long_headers(capped):
    assert capped.fetch("/health", headers={"Cookie": "a" * 60000})[0] == 200
    with connected(capped) as client, suppress(ConnectionResetError):
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * limits.HEADER_BYTES)
        assert client.recv(12) == b"HTTP/1.1 400"


def test_late_headers(path, monkeypatch):
    with serving(path) as server:
        monkeypatch.setattr(limits, "IDLE_SECONDS", 0.5)
        with closing(server.send(TEXT, ENDLESS)), connected(server) as silent, connected(server) as slow:
            slow.sendall(b"GET /health HTTP/1.1\r\n")
            assert silent.recv(1) == slow.recv(1) == b""
            server.wait_for("halfbyte_running", 1)
