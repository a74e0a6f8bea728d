"""/v1/completions through OpenAI's client, held against the model's own methods."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny_models
from servers import NAME, openai, serving, write_random_model, write_scripted_model


@pytest.fixture(scope="module", params=["llama", "rwkv"])
def server(request, tmp_path_factory):
    path = write_random_model(tmp_path_factory.mktemp("model"), request.param)
    with serving(path, batch_invariant=True) as endpoint:
        yield endpoint


def log_softmax(logits):
    return logits - np.logaddexp.reduce(np.float64(logits), axis=-1, keepdims=True)


def test_models(server):
    assert [model.id for model in server.client.models.list()] == [NAME]
    assert server.client.models.retrieve(NAME).max_model_len == server.model.max_context
    with pytest.raises(openai.NotFoundError) as raised:
        server.complete("a", model="other")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_defaults_are_openais_and_null_is_a_default(server):
    nulls = dict.fromkeys(["max_tokens", "temperature", "top_p", "n", "stop", "logprobs", "echo", "suffix"])
    for parameters in ({}, nulls):
        answer = server.complete("Hello", seed=3, **parameters)
        assert answer.choices[0].text == server.model.generate("Hello", 16, 1.0, seed=3)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({"top_p": 0.3}, None),
        ({"top_p": 0}, {"top_k": 1}),
        ({"top_k": 3}, None),
        ({"min_p": 0.5}, None),
        ({"temperature": 0.2}, None),
        ({"presence_penalty": -2}, None),
        ({"frequency_penalty": -1.5, "penalty_decay": 0.9}, None),
        ({"repetition_penalty": 0.2}, None),
        ({"logit_bias": {"70": 5}}, {"logit_bias": {70: 5}}),
        ({"stop_token_ids": [*range(60, 200)]}, {"stop_tokens": [*range(60, 200)]}),
        ({"seed": -1}, {"seed": 2**64 - 1}),
    ],
    ids=lambda value: next(iter(value or ["same"])),
)
def test_each_parameter_reaches_the_sampler(server, parameters, options):
    usual = {"max_tokens": 40, "temperature": 1.0, "seed": 3}
    text = server.complete("Hello", extra_body=usual | parameters).choices[0].text
    assert text == server.model.generate("Hello", **usual | (options or parameters))
    assert text != server.model.generate("Hello", **usual)


def test_each_choice_has_its_own_seed_streamed_or_not(server):
    expected = server.model.generate(["One", "One", "Three", "Three"], 16, 1.0, seed=5)
    answer = server.complete(["One", "Three"], n=2, seed=5)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == len(server.model.encode("One") + server.model.encode("Three"))

    usage = {"include_usage": True}
    *chunks, last = server.complete(["One", "Three"], n=2, seed=5, stream=True, stream_options=usage)
    for choice in answer.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)
    assert {chunk.usage for chunk in chunks} == {None}


def test_token_ids_as_the_prompt(server):
    ids = server.model.encode("Hello")
    choice = server.complete(ids, temperature=0, extra_body={"return_token_ids": True}).choices[0]
    assert choice.text == server.model.generate("Hello", 16)
    assert choice.token_ids == server.model.generate(ids, 16)


def test_no_prompt_begins_a_document(server):
    start = server.model.encode("") or [0]
    assert server.complete(None, seed=1).choices[0].text == server.complete(start, seed=1).choices[0].text


def test_a_second_request_reuses_the_prompt(server):
    prompt = tiny_models.random_ids(300, seed=9)
    first, second = (server.complete(prompt, n=2, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 256 <= second.prompt_tokens_details.cached_tokens < 300


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt_as_logits_do(server, max_tokens):
    parameters = {"max_tokens": max_tokens, "echo": True, "logprobs": 3, "seed": 1}
    choice = server.complete("Hé you", extra_body={"return_token_ids": True}, **parameters).choices[0]
    ids = server.model.encode("Hé you") + choice.token_ids
    expected = log_softmax(server.model.logits(ids))[:-1]
    scores = choice.logprobs
    assert choice.text == "Hé you" + server.model.generate("Hé you", max_tokens, 1.0, seed=1)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=1e-4)
    for token, top, row in zip(scores.tokens[1:], scores.top_logprobs[1:], expected, strict=True):
        assert token in top
        assert list(top.values())[:3] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)
    first = scores.tokens.index("H")
    assert scores.tokens[first : first + 4] == ["H", "bytes:\\xc3", "bytes:\\xa9", " "]
    assert scores.text_offset[first : first + 4] == [0, 1, 1, 2]

    parts = [chunk.choices[0] for chunk in server.complete("Hé you", stream=True, **parameters)]
    assert "".join(part.text for part in parts) == choice.text
    for name, whole in scores:
        assert [item for part in parts for item in getattr(part.logprobs, name)] == whole


def test_a_schema(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "two", "schema": schema}}}
    for choice in server.complete("Two:", n=4, max_tokens=30, seed=0, extra_body=wanted).choices:
        assert [type(item) for item in json.loads(choice.text)] == [bool, bool]


def test_stop_strings_and_the_end_token(tmp_path):
    with serving(write_scripted_model(tmp_path, ["one", " two", " th", "ree"])) as server:
        whole = server.complete("Go", temperature=0, logprobs=0)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("one two three", "stop")
        assert whole.choices[0].logprobs.tokens == ["one", " two", " th", "ree"]
        assert whole.choices[0].logprobs.text_offset == [2, 5, 9, 12]
        parts = [
            chunk.choices[0] for chunk in server.complete("Go", temperature=0, stop="o thr", stream=True)
        ]
        assert ("".join(part.text for part in parts), parts[-1].finish_reason) == ("one tw", "stop")
        endless = server.complete("Go", temperature=0, max_tokens=6, extra_body={"ignore_eos": True})
        assert endless.choices[0].text == "one two threeone"


def test_a_model_without_a_tokenizer_streams_token_ids(tmp_path):
    tiny_models.write_model(tmp_path, tiny_models.tiny_config())
    with serving(tmp_path) as server:
        chunks = server.complete([1, 2, 3], temperature=0, stream=True)
        found = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        assert found == server.model.generate([1, 2, 3], 16)
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            server.complete("Hello")
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()


LM_EVAL = """
import json, sys
sys.modules["torch"] = None  # These two would import it, which takes seconds.
import datasets, transformers
del sys.modules["torch"]
import lm_eval, lm_eval.tasks
task, arguments, output = sys.argv[1:]
results = lm_eval.simple_evaluate(
    "local-completions", json.loads(arguments), [json.loads(task)], batch_size=4, bootstrap_iters=0,
    task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
)
json.dump([sample["filtered_resps"] for sample in results["samples"]["local"]], open(output, "w"))
"""


def test_lm_eval_scores_a_task_as_logits_do(tmp_path):
    pytest.importorskip("lm_eval")
    questions = [
        {"question": "The sky is", "choices": ["blue", "a fish", "é"], "label": 0},
        {"question": "Two and two make", "choices": ["five", "four", "twenty-two"], "label": 1},
    ]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    with serving(write_random_model(tmp_path / "model", "llama")) as server:
        url = f"{server.url}/v1/completions"
        arguments = {"model": NAME, "base_url": url, "tokenizer": str(server.path), "add_bos_token": True}
        subprocess.run(
            [
                sys.executable,
                "-c",
                LM_EVAL,
                json.dumps(task),
                json.dumps(arguments),
                tmp_path / "scores.json",
            ],
            env=os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"},
            check=True,
        )
    for question, scores in zip(questions, json.loads((tmp_path / "scores.json").read_text()), strict=True):
        start = len(server.model.encode(question["question"]))
        for choice, (score, _) in zip(question["choices"], scores, strict=True):
            ids = server.model.encode(f"{question['question']} {choice}")
            rows = log_softmax(server.model.logits(ids))[start - 1 : -1]
            assert score == pytest.approx(rows[range(len(rows)), ids[start:]].sum(), abs=1e-4)
