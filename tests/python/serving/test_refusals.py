"""Bad requests, limits, and who may ask."""

import json
import logging
import socket
import threading

import pytest
from servers import HELLO, openai, serving, write_random_model

import halfbyte

limits = pytest.importorskip("halfbyte._serve.limits")
Answer = pytest.importorskip("halfbyte._serve.answers").Answer

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**8, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        write_random_model(tmp_path_factory.mktemp("model"), "llama"), max_cache_tokens=256
    ) as found:
        yield found


@pytest.fixture
def rwkv(tmp_path):
    """It has no context that would end a request."""
    with serving(write_random_model(tmp_path, "rwkv")) as found:
        yield found


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": definition}}}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def called(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "1", **function("f", arguments=arguments)}]}]


@pytest.mark.parametrize(
    ("path", "parameters", "param", "code"),
    [
        (TEXT, {"temperature": 2.5}, "temperature", "invalid_value"),
        (TEXT, {"temperature": "1"}, "temperature", "invalid_type"),
        (TEXT, {"max_tokens": True}, "max_tokens", "invalid_type"),
        (TEXT, {"max_tokens": -1}, "max_tokens", "invalid_value"),
        (TEXT, {"n": 129}, "n", "invalid_value"),
        (TEXT, {"n": 65, "prompt": ["a", "b"]}, "prompt", None),
        (TEXT, {"best_of": 2}, "best_of", None),
        (TEXT, {"suffix": "b"}, "suffix", "invalid_value"),
        (TEXT, {"typical_p": 0.5}, "typical_p", "unsupported_parameter"),
        (TEXT, {"logprobs": 21}, "logprobs", "invalid_value"),
        (TEXT, {"logit_bias": {"272": 1}}, "logit_bias", None),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias.a", "invalid_value"),
        (TEXT, {"repetition_penalty": 0}, "repetition_penalty", None),
        (TEXT, {"stop": [""]}, "stop[0]", "invalid_value"),
        (TEXT, {"stop": ["a"] * 17}, "stop", "invalid_value"),
        (TEXT, {"stream_options": {"include_usage": True}}, "stream_options", None),
        (TEXT, {"prompt": []}, "prompt", None),
        (TEXT, {"prompt": [[]]}, "prompt", None),
        (TEXT, {"prompt": [1, "a"]}, "prompt", None),
        (TEXT, {"prompt": ["a", 1]}, "prompt", None),
        (TEXT, {"prompt": [272]}, "prompt", None),
        (TEXT, {"max_tokens": 511}, "prompt", "context_length_exceeded"),
        (TEXT, {"prompt": "a b" * 10**6, "stream": True}, "prompt", "context_length_exceeded"),
        (TEXT, {"prompt": [1] * 400, "stream": True}, "prompt", "context_length_exceeded"),
        (CHAT, {"messages": None}, "messages", "missing_required_parameter"),
        (CHAT, {"messages": []}, "messages", "invalid_value"),
        (CHAT, {"messages": ["a"]}, "messages[0]", "invalid_type"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", None),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "invalid_value"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
            "invalid_value",
        ),
        (CHAT, {"messages": called("{")}, "messages[0].tool_calls[0].function.arguments", None),
        (CHAT, {"max_tokens": 500}, "messages", "context_length_exceeded"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", None),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", None),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]", "invalid_value"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "unsupported_parameter"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort", None),
        (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "template_variables", None),
        (CHAT, {"tool_choice": "required"}, "tool_choice", None),
        (CHAT, {"tools": [function("f")], "tool_choice": function("g")}, "tool_choice", None),
        (CHAT, {"tools": [function("f")] * 2}, "tools", None),
        (CHAT, {"tools": [function('f"')]}, "tools[0].function.name", "invalid_value"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", None),
        (CHAT, schema({"type": "thing"}), "response_format", None),
        (CHAT, schema({"$ref": "other.json"}), "response_format", None),
        (CHAT, schema({"uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format", None),
        (CHAT, {**schema({}), "ignore_eos": True}, "ignore_eos", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_is_named(server, path, parameters, param, code):
    status, body = server.fetch(path, ({"prompt": "a"} if path == TEXT else {"messages": HELLO}) | parameters)
    assert body["error"].pop("message").startswith(f"{param}: ")
    assert (status, body) == (400, {"error": {"type": "invalid_request_error", "param": param, "code": code}})


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b"\xff",
        b"[" * 10**5,
        rb'{"prompt": "\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
    ids=lambda body: repr(body[:24]),
)
def test_a_body_that_is_no_request(server, body):
    status, answer = server.fetch(TEXT, body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_other_paths_and_methods(server):
    assert server.fetch("/v1/embeddings", {})[0] == 404
    status, body = server.fetch(TEXT)
    assert (status, body["error"]["message"]) == (405, f"Method Not Allowed: GET {TEXT}")


def test_a_large_or_slow_body_is_refused(server, monkeypatch):
    def status(header, value, data):
        connection = server.connect()
        connection.putrequest("POST", TEXT)
        connection.putheader(header, value)
        connection.endheaders(data)
        with connection.getresponse() as response:
            connection.close()
            return response.status

    assert status("Content-Length", limits.BODY_BYTES + 1, b"") == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert status("Transfer-Encoding", "chunked", b"65\r\n" + b" " * 101 + b"\r\n") == 413
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    assert status("Content-Length", 10, b"{") == 408


def test_the_work_of_one_request_is_limited(rwkv):
    for prompt, parameters in ((40000, {}), (400, {"echo": True, "logprobs": 20})):
        with pytest.raises(openai.BadRequestError, match="a request may have"):
            rwkv.complete([1] * prompt, n=128, **parameters)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(rwkv, monkeypatch, stream):
    monkeypatch.setattr(limits, "QUEUE", 3)
    connection = rwkv.send(TEXT, {**ENDLESS, "n": 2, "stream": stream})
    rwkv.wait_for("halfbyte_running", 2)
    with pytest.raises(openai.RateLimitError) as raised:
        rwkv.complete("a", n=2)
    assert raised.value.response.headers["retry-after"] == "1"
    assert len(rwkv.complete("a").choices) == 1
    connection.close()
    rwkv.wait_until_idle()
    assert len(rwkv.complete("a", n=3).choices) == 3
    for status, count in ((200, 2), (429, 1), (499, 1)):
        rwkv.wait_for(f'halfbyte_requests_total{{path="{TEXT}",status="{status}"}}', count)


def test_streams_go_on_while_a_prompt_is_tokenized(rwkv, monkeypatch):
    text = pytest.importorskip("halfbyte._text.world_chat").WorldText
    began, released = threading.Event(), threading.Event()

    def encode_chat(*arguments, original=text.encode_chat):
        began.set()
        assert released.wait(30)
        return original(*arguments)

    monkeypatch.setattr(text, "encode_chat", encode_chat)
    connection = rwkv.send(CHAT, {"messages": HELLO, "max_tokens": 1})
    assert began.wait(30)
    assert list(rwkv.complete("a", stream=True))[-1].choices[0].finish_reason
    released.set()
    assert connection.getresponse().status == 200
    connection.close()


def test_a_failure_reaches_the_client_and_no_prompt_reaches_the_log(rwkv, monkeypatch, caplog):
    failure = KeyError("a secret")

    def fail(answer):
        raise failure

    monkeypatch.setattr(Answer, "next_events", fail)
    caplog.set_level(logging.INFO, "halfbyte.serve")
    with pytest.raises(openai.APIError, match="failed with a KeyError"):
        list(rwkv.complete("a secret", stream=True, max_tokens=10**8))
    rwkv.wait_until_idle()
    assert "KeyError at test_refusals.py" in caplog.text
    assert "secret" not in caplog.text
    assert rwkv.fetch("/health")[0] == 200

    failure = halfbyte.DeviceError("an illegal address")
    with pytest.raises(openai.APIError, match="illegal address"):
        list(rwkv.complete("a", stream=True))
    assert rwkv.fetch("/health")[0] == 503


def test_draining_has_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DRAIN_SECONDS", 0.1)
    with serving(write_random_model(tmp_path, "rwkv")) as server:
        connection = server.send(TEXT, ENDLESS)
        server.wait_for("halfbyte_running", 1)
        server.stop()
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        connection.close()


def test_web_pages_are_refused(server):
    for origin in ("https://example.com", "null", server.url):
        assert server.fetch(TEXT, {"prompt": "a"}, {"Origin": origin})[0] == 403
    for host, status in {"example.com:80": 403, "localhost.example.com": 403, "localhost:1": 200}.items():
        assert server.fetch("/v1/models", headers={"Host": host})[0] == status


def test_a_key_and_an_allowed_origin(tmp_path):
    page = "http://localhost:3000"
    with serving(write_random_model(tmp_path, "rwkv"), key="sesame", origins=[page]) as server:
        assert server.complete("a").choices
        assert server.fetch("/health") == (200, {"status": "ok"})
        for path in ("/v1/models", "/metrics", "/other"):
            for headers in ({}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": "Basic sesame"}):
                status, body = server.fetch(path, headers=headers)
                assert (status, body["error"]["code"]) == (401, "invalid_api_key")

        response = server.client.models.with_raw_response.list(extra_headers={"Origin": page})
        assert response.headers["access-control-allow-origin"] == page
        with pytest.raises(openai.PermissionDeniedError):
            server.client.models.list(extra_headers={"Origin": "http://localhost:3001"})
        preflight = server.connect()
        preflight.request("OPTIONS", TEXT, headers={"Origin": page, "Access-Control-Request-Method": "POST"})
        assert preflight.getresponse().status == 200
        preflight.close()


def test_wrong_settings_show_before_the_model_loads(capsys):
    main = pytest.importorskip("halfbyte._cli").main
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for option, value, message in [
            ("--port", str(taken.getsockname()[1]), "Address already in use"),
            ("--port", "70000", "port: expected"),
            ("--api-key", "", "api_key: expected"),
            ("--allow-origin", "*", "origin: expected"),
        ]:
            assert main(["serve", "no/such/model", option, value]) == 1
            [line] = capsys.readouterr().err.splitlines()
            assert message in line
