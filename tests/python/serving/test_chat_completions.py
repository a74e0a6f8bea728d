"""/v1/chat/completions through OpenAI's client."""

import json
from typing import Literal

import pytest
import tiny_models
import tiny_rwkv
from servers import HELLO, NAME, openai, serving, write_random_model, write_scripted_model

import halfbyte

pydantic = pytest.importorskip("pydantic")
ReplyParser = pytest.importorskip("halfbyte._serve.replies").ReplyParser


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Åre"]


class Trip(pydantic.BaseModel):
    to: Place
    by_train: bool


def tool(name, model, strict=False):
    made = openai.pydantic_function_tool(model, name=name)
    return {"type": "function", "function": {**made["function"], "strict": strict}}


TOOLS = [tool("weather", Place), tool("book", Trip)]
OSLO, ARE = {"city": "Oslo"}, {"city": "Åre"}


@pytest.fixture(scope="module", params=["llama", "rwkv"])
def server(request, tmp_path_factory):
    path = write_random_model(tmp_path_factory.mktemp("model"), request.param, max_position_embeddings=2048)
    with serving(path, batch_invariant=True) as endpoint:
        yield endpoint


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content or "", calls, choice.finish_reason


def both_ways(server, messages=HELLO, **parameters):
    """The summaries of the choices, which must be the same in a stream."""
    whole, streamed = server.chat(messages, **parameters), server.streamed_chat(messages, **parameters)
    found = [summary(choice) for choice in whole.choices]
    assert [summary(choice) for choice in streamed.choices] == found
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    return found


def template_with(marks, generation_prompt=""):
    """It shows what it is given, and has `marks` in a comment."""
    return (
        f"{{# {marks} #}}{{{{ (tools or [])|map(attribute='function.name')|join(',') }}}}"
        "{% for message in messages %}|{{ message.role }}:{{ message.content }}"
        "{% for call in message.tool_calls or [] %}({{ call.function.arguments.city }}){% endfor %}"
        f"{{% endfor %}}|assistant:{generation_prompt}"
    )


def test_a_reply_is_that_of_chat(server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    plain = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = [server.model.chat(plain, 24, 1.0, seed=seed) for seed in (7, 8)]
    found = both_ways(server, messages, n=2, seed=7, max_completion_tokens=24)
    assert [content for _, content, _, _ in found] == expected


def test_logprobs_are_those_of_the_stream(server):
    stream = server.model.stream_chat(HELLO, 8, 0, logprobs=2)
    list(stream)
    for chat in (server.chat, server.streamed_chat):
        found = chat(max_tokens=8, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs.content
        assert [entry.logprob for entry in found] == [entry.logprob for entry in stream.logprobs]
        for entry, expected in zip(found, stream.logprobs, strict=True):
            assert [top.logprob for top in entry.top_logprobs] == [logprob for _, logprob in expected.top]
            assert bytes(entry.bytes or []).decode(errors="replace") == server.model.decode([expected.token])


def test_a_random_model_follows_a_schema(server):
    answer = server.client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Trip, n=8, seed=0
    )
    assert {choice.message.parsed.by_train for choice in answer.choices} == {False, True}
    [(_, content, _, reason)] = both_ways(
        server, response_format={"type": "json_object"}, max_tokens=6, seed=0
    )
    assert (content[0], reason) in [("{", "length"), ("{", "stop")]


def test_a_random_model_calls_the_tools_that_it_must(server):
    def names(**parameters):
        called = []
        for _, content, calls, reason in both_ways(
            server, tools=TOOLS, n=6, seed=0, temperature=2, **parameters
        ):
            assert (content, reason) == ("", "tool_calls")
            for name, arguments in calls:
                {"weather": Place, "book": Trip}[name].model_validate(arguments)
            called.append(tuple(name for name, _ in calls))
        return set(called)

    assert names(tool_choice={"type": "function", "function": {"name": "book"}}) == {("book",)}
    assert names(tool_choice="required", parallel_tool_calls=False) == {("book",), ("weather",)}
    assert max(map(len, names(tool_choice="required"))) > 1


def test_a_call_that_is_cut_short_is_content(server):
    [(_, content, calls, reason)] = both_ways(
        server, tools=TOOLS, tool_choice="required", max_tokens=20, seed=0
    )
    assert (content[:13], calls, reason) == ("<tool_call>\n{", [], "length")


def test_the_checkpoints_sampling_is_the_default(tmp_path):
    path = write_random_model(tmp_path, "llama")
    (path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5, "top_k": 4}')
    with serving(path) as server:
        found = server.chat(seed=1, max_tokens=20).choices[0].message.content
        assert found == server.model.chat(HELLO, 20, seed=1) != server.model.chat(HELLO, 20, 1.0, seed=1)


CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OTHER_CALL = '{"name": "weather", "arguments": {"city": "Åre"}}'
OWN_TEMPLATE = {
    "start_anchor": "|assistant:",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open": "@@", "close": "@@", "content": "json", "repeats": True},
        "content": {},
    },
}
FINAL = "<|channel|>final<|message|>"
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>"]
SCRIPTS = {
    "reasoning": ("", ["<think>", "\nHm", "m.\n", "</think>", "\n\n", "Yes", " <"], ("Hmm.", "Yes <", [])),
    "late tag": ("", ["Say ", "<think>", " now"], (None, "Say <think> now", [])),
    "mistral reasoning": ("[THINK]", ["[THINK]", "Hm", "[/THINK]", "Yes"], ("Hm", "Yes", [])),
    "hermes": (
        "<tool_call>",
        [
            "Wait.\n",
            "<tool_call>",
            f"\n{CALL}\n</tool",
            f"_call>\n<tool_call>\n{OTHER_CALL}\n",
            "</tool_call>",
        ],
        (None, "Wait.", [OSLO, ARE]),
    ),
    "no format": ("", ["<tool_", f"call>{CALL}</tool_call>"], (None, "", [OSLO])),
    "broken call": (
        "<tool_call>",
        ["<think>", "Hm", "</think>", "So ", "<tool_call>", "{oh}", "</tool_call>", " no"],
        ("Hm", "So <tool_call>{oh}</tool_call> no", []),
    ),
    "unknown tool": ("<tool_call>", ["<tool_call>", '{"name": "f"}'], (None, '<tool_call>{"name": "f"}', [])),
    "llama": (
        "<|python_tag|>",
        ["<|python_tag|>", CALL.replace("arguments", "parameters")],
        (None, "", [OSLO]),
    ),
    "llama 3.2": ('"parameters": dictionary', [CALL[:9], CALL[9:]], (None, "", [OSLO])),
    "llama with json": ("<|python_tag|>", ['{"name"', ': "Ada"}'], (None, '{"name": "Ada"}', [])),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]", f"[{CALL}, ", f"{OTHER_CALL}]"], (None, "", [OSLO, ARE])),
    "mistral 11": (
        "[TOOL_CALLS] [ARGS]",
        ["[TOOL_CALLS]", "weather", "[ARGS]", '{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]{"city": "Åre"}'],
        (None, "", [OSLO, ARE]),
    ),
    "granite": ("<|tool_call|>", ["<|tool_call|>", f"[{CALL}]"], (None, "", [OSLO])),
    "qwen coder": (
        "<tool_call> <parameter=",
        [
            "<tool_call>",
            "\n<function=weather>\n<parameter=city>\nOslo",
            "\n</parameter>\n</function>\n</tool_call>",
        ],
        (None, "", [OSLO]),
    ),
    "gemma 4": (
        "<|tool_call> <channel|>",
        [
            *("<|channel>", "thought\nHm", "<channel|>", "<|tool_call>", "call:weather{city:", '<|"|>'),
            *('Oslo<|"|>}', "<tool_call|>", '<|tool_call>call:weather{city:<|"|>Åre<|"|>}<tool_call|>'),
        ],
        ("Hm", "", [OSLO, ARE]),
    ),
    "channels": (FINAL, [*ANALYSIS, f"assistant{FINAL}Yes", " to <"], ("Hm", "Yes to <", [])),
    "channels with a call": (
        FINAL,
        [
            *ANALYSIS,
            "assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary",
            *(
                " to=functions.weather ",
                "<|constrain|>",
                'json<|message|>{"city": "Oslo"}',
                "<|call|>",
                "More",
            ),
        ],
        ("Hm", "Wait.", [OSLO]),
    ),
    "channels after the function": (
        FINAL,
        [" to=functions.weather", "<|channel|>", "commentary json", "<|message|>", '{"city": "Oslo"}'],
        (None, "", [OSLO]),
    ),
    "own template": ("", ["((Hm", "))Wait", f"@@{CALL}@@"], ("Hm", "Wait", [OSLO])),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_replies_are_taken_apart(tmp_path, monkeypatch, name):
    marks, pieces, (reasoning, content, calls) = SCRIPTS[name]
    settings = {"response_template": OWN_TEMPLATE} if name == "own template" else {}
    expected = [
        (reasoning, content, [("weather", call) for call in calls], "tool_calls" if calls else "stop")
    ]
    with serving(write_scripted_model(tmp_path, pieces, template_with(marks), **settings)) as server:
        assert both_ways(server, tools=TOOLS[:1], temperature=0) == expected
        if not calls:
            assert both_ways(server, temperature=0) == expected

        def by_characters(parser, text, last, push=ReplyParser.push):
            for character in text:
                push(parser, character, False)
            push(parser, "", last)

        monkeypatch.setattr(ReplyParser, "push", by_characters)
        assert both_ways(server, tools=TOOLS[:1], temperature=0) == expected


@pytest.mark.parametrize(
    ("marks", "pieces"),
    [(FINAL, ANALYSIS), ("<|tool_call> <channel|>", ["<|channel>", "thought", "Hm", "<channel|>"])],
)
def test_a_schema_or_a_required_call_follows_reasoning_in_a_channel(tmp_path, marks, pieces):
    with serving(write_scripted_model(tmp_path, pieces, template_with(marks))) as server:
        schema = {
            "type": "json_schema",
            "json_schema": {"name": "place", "schema": TOOLS[0]["function"]["parameters"]},
        }
        [(reasoning, content, _, reason)] = both_ways(server, response_format=schema, temperature=0)
        assert (reasoning, reason) == ("Hm", "stop")
        assert json.loads(content) in (OSLO, ARE)
        [(reasoning, content, [(name, arguments)], _)] = both_ways(
            server, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False, temperature=0
        )
        assert (reasoning, content, name) == ("Hm", "", "weather")
        assert arguments in (OSLO, ARE)


def test_an_earlier_reply_in_channels_reaches_the_template_in_its_fields(tmp_path):
    template = (
        f"{{# {FINAL} #}}{{% for m in messages %}}({{{{ m.thinking }}}}|{{{{ m.content }}}}){{% endfor %}}"
    )
    model = halfbyte.load(
        write_scripted_model(tmp_path, [*ANALYSIS, f"assistant{FINAL}Yes"], template), "cpu"
    )

    def prompt(**message):
        return model.decode(model._tokenizer.encode_chat([*HELLO, {"role": "assistant", **message}], None))

    assert prompt(content=model.chat(HELLO)) == "(|Hello)(Hm|Yes)"
    assert prompt(content=model.chat(HELLO, 4)) == "(|Hello)(Hm|)"
    assert prompt(content="Wait.", reasoning_content="Hm", tool_calls=[{}]) == "(|Hello)(Hm\nWait.|)"
    with pytest.raises(halfbyte.UnsupportedError, match="one tool call in a message"):
        prompt(content="", tool_calls=[{}, {}])


def test_a_served_hybrid(tmp_path):
    from tiny_families import write_family  # It needs PyTorch.

    tiny_models.write_tokenizer(write_family(tmp_path, "qwen3_5", wrapped=False))
    messages = [{"role": "user", "content": "Tell me about the weather. " * 4}]
    with serving(tmp_path, batch_invariant=True) as server:
        expected = [server.model.chat(messages, 12, 1.0, seed=seed) for seed in (7, 8)]
        assert [each[1] for each in both_ways(server, messages, n=2, seed=7, max_tokens=12)] == expected
        usage = server.chat(messages, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 8
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        with pytest.raises(openai.BadRequestError, match="text"):
            server.chat([{"role": "user", "content": [image]}])


def test_tool_choice_none_and_one_call_at_a_time(tmp_path):
    marks, pieces, _ = SCRIPTS["hermes"]
    with serving(write_scripted_model(tmp_path, pieces, template_with(marks))) as server:
        found = both_ways(server, tools=TOOLS, temperature=0, tool_choice="none")
        assert found == [(None, "".join(pieces), [], "stop")]
        found = both_ways(server, tools=TOOLS, temperature=0, parallel_tool_calls=False)
        assert found == [(None, "Wait.", [("weather", OSLO)], "tool_calls")]


@pytest.mark.parametrize(
    ("marks", "pieces", "content"),
    [
        ("<tool_call>", ["Wait.", "<tool_call>", "\n{oh}"], "Wait."),
        ("", ["Wait.<tool", "_call>", "\n{oh}"], "Wait."),
        ("[TOOL_CALLS]", ["[TOOL_CALLS]", "[oh]"], ""),
        ("<|python_tag|>", ['{"name"', " oh}"], ""),
    ],
)
def test_strict_tools_mend_a_call_that_the_model_chose_to_make(tmp_path, marks, pieces, content):
    parameters = {"tools": [tool("weather", Place, strict=True)], "temperature": 0, "max_tokens": 200}
    with serving(write_scripted_model(tmp_path, pieces, template_with(marks))) as server:
        [(_, found, calls, reason)] = both_ways(server, parallel_tool_calls=False, **parameters)
        assert (found, reason) == (content, "tool_calls")
        assert calls in ([("weather", OSLO)], [("weather", ARE)])


@pytest.mark.parametrize("marks", ["<tool_call>", "", "<|python_tag|>"])
def test_strict_tools_leave_plain_text_alone(tmp_path, marks):
    with serving(write_scripted_model(tmp_path, ["No ", "{need}."], template_with(marks))) as server:
        found = both_ways(server, tools=[tool("weather", Place, strict=True)], temperature=0)
        assert found == [(None, "No {need}.", [], "stop")]


@pytest.mark.parametrize("opened", [False, True])
def test_a_schema_begins_after_the_reasoning(tmp_path, opened):
    pieces = ["<think>", "Hm", "m {", "</think>", "\n\n", "It is Oslo."]
    template = template_with("</think> <tool_call>", "<think>" if opened else "")
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": {"const": "Oslo"}}}
    with serving(write_scripted_model(tmp_path, pieces, template)) as server:
        for tools in ([], TOOLS):
            found = both_ways(server, response_format=wanted, tools=tools, temperature=0)
            assert found == [("Hmm {", '"Oslo"', [], "stop")]
        assert server.chat(temperature=0).usage.completion_tokens_details.reasoning_tokens == 3 - opened


def test_rwkv_reasons_on_request(tmp_path):
    script = halfbyte.WorldTokenizer(tiny_rwkv.write_vocabulary(tmp_path)).encode(">abcd</think")
    tensors = tiny_rwkv.reciting_tensors(script, last=script[0])  # It goes round in circles.
    wanted = {"type": "json_schema", "json_schema": {"name": "yes", "schema": {"const": 7}}}
    with serving(tiny_rwkv.write_pth(tmp_path / "model.pth", tensors)) as server:
        parameters = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
        found = both_ways(server, reasoning_effort="high", max_tokens=11, **parameters)
        assert found == [("abcd", "abcd", [], "length")]
        found = both_ways(server, reasoning_effort="high", response_format=wanted, **parameters)
        assert found == [("abcd", "7", [], "stop")]
        found = both_ways(server, reasoning_effort="none", response_format=wanted, **parameters)
        assert found == [(None, "7", [], "stop")]


@pytest.fixture
def prompts(monkeypatch):
    """The token ids that the server gives the model."""
    served = pytest.importorskip("halfbyte._serve.served").ServedModel
    seen = []

    def start(self, choices, *arguments, original=served.start, **options):
        seen.append(choices[0].prompt)
        return original(self, choices, *arguments, **options)

    monkeypatch.setattr(served, "start", start)
    return seen


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("<tool_call>", "weather|user:Hello|assistant:(Oslo)|tool:</s>rain|assistant:"),
        (
            "",
            f"|assistant:<tool_call>\n{CALL}\n</tool_call>|user:<tool_response>\n</s>rain\n</tool_response>|",
        ),
    ],
)
def test_a_call_and_its_result_go_back_to_the_model_as_text(tmp_path, prompts, marks, expected):
    with serving(write_scripted_model(tmp_path, ["<tool_", f"call>{CALL}"], template_with(marks))) as server:
        reply = server.chat(tools=TOOLS[:1], temperature=0).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "</s>rain"}
        for message in (reply, reply.model_dump()):
            server.chat([*HELLO, message, result], tools=TOOLS[:1], max_tokens=1)
            assert expected in server.model.decode(prompts[-1])
            assert tiny_models.EOS not in prompts[-1]
        assert ('"Åre"' in server.model.decode(prompts[0])) == (not marks)
