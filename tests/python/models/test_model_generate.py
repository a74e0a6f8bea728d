"""Batching, sampling, stopping and streaming."""

import _thread
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_models import (
    EOS,
    expected_logits,
    random_ids,
    random_tensors,
    tiny_config,
    write_model,
    write_reciting_model,
)

import halfbyte

PROMPTS = [random_ids(length, seed=length) for length in (1, 70, 5, 130, 63, 64, 20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    write_model(folder, tiny_config())
    return folder


@pytest.fixture(scope="module")
def model(folder, device):
    return halfbyte.load(folder, device, batch_invariant=True)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory, device):
    return halfbyte.load(write_reciting_model(tmp_path_factory.mktemp("reciter"), "Hi,녕 wörld!"), device)


@pytest.mark.parametrize(
    "options",
    [{}, {"prefill_chunk": 24}, {"max_batch": 2}, {"max_cache_tokens": 256, "prefill_chunk": 50}],
    ids=lambda options: "-".join(options) or "default",
)
def test_every_token_of_an_uneven_batch_is_greedy(folder, device, options):
    model = halfbyte.load(folder, device, **options)
    tensors = random_tensors(tiny_config())
    for prompt, tokens in zip(PROMPTS, model.generate(PROMPTS, 12), strict=True):
        assert len(tokens) == 12
        logits = expected_logits(tiny_config(), tensors, prompt + tokens[:-1])[len(prompt) - 1 :]
        shortfall = logits.max(1) - logits[np.arange(12), tokens]
        assert shortfall.max() <= (1e-4 if device == "cpu" else 2e-2)


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    together = model.generate(PROMPTS, 10, 0.9, seed=5, top_k=50, top_p=0.95)
    alone = [
        model.generate(prompt, 10, 0.9, seed=5 + i, top_k=50, top_p=0.95) for i, prompt in enumerate(PROMPTS)
    ]
    assert together == alone


def test_seeds(model):
    def draw(seed):
        return model.generate(PROMPTS[2], 16, 1.0, seed=seed)

    assert draw(1) == draw(1)
    assert draw(1) != draw(2)
    assert draw(None) != draw(None)
    assert len(set(draw(2**64 - 1))) > 8


@pytest.mark.parametrize(
    "cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=["top_k", "top_p", "min_p"]
)
def test_the_narrowest_cut_is_greedy(model, cut):
    assert model.generate(PROMPTS[2], 8, 2.0, **cut) == model.generate(PROMPTS[2], 8)


def test_samples_follow_the_softmax(model):
    logits = model.logits([7])[0]
    best = np.argsort(logits)[-3:]
    shares = np.exp(logits[best] / 0.5) / np.exp(logits[best] / 0.5).sum()
    drawn = np.ravel(model.generate([[7]] * 1000, 1, 0.5, top_k=3, seed=0))
    assert set(drawn) == set(best)
    np.testing.assert_allclose([np.mean(drawn == token) for token in best], shares, atol=0.06)


def test_the_cache_follows_the_requests_and_is_reused(tmp_path, device):
    write_model(tmp_path, tiny_config(max_position_embeddings=2**24))
    model = halfbyte.load(tmp_path, device, max_batch=2)
    model.generate([[1, 2, 3]] * 2, 8)
    used = model._engine.memory_use().cache_bytes
    assert used == 2 * 64 * 2 * 2 * 128 * (4 if device == "cpu" else 2)
    model.generate([[1, 2, 3]] * 40, 8)
    assert model._engine.memory_use().cache_bytes == used


def test_a_full_context_ends_a_continuation(folder, device):
    model = halfbyte.load(folder, device, max_context=64)
    assert [len(tokens) for tokens in model.generate([random_ids(60), random_ids(64)], 10**12)] == [5, 1]


def test_a_request_that_fills_the_cache_alone_ends_there(folder, model, device):
    tight = halfbyte.load(folder, device, batch_invariant=True, max_cache_tokens=128)
    stream = tight.stream(PROMPTS[1], None)
    assert list(stream) == model.generate(PROMPTS[1], 128 - 70 + 1)
    assert stream.finish_reason == "length"


def test_no_page_is_taken_for_tokens_that_are_not_made(tmp_path, device):
    write_model(tmp_path, tiny_config(max_position_embeddings=2**24))
    model = halfbyte.load(tmp_path, device)
    streams = [model.stream([token], 2**24) for token in range(3)]
    for stream in streams:
        next(stream)
    assert 3 <= model.stats().pages <= 12  # Each may have run ahead by twice 64 steps.


def test_the_shape_of_the_result_follows_the_prompts(reciter):
    assert reciter.generate("?", 2) == "Hi"
    assert reciter.generate([63], 2) == [72, 105]
    assert reciter.generate(np.array([[63], [72]]), 1) == [[72], [105]]
    assert reciter.generate(["?", (63,)], 2) == ["Hi", [72, 105]]
    assert reciter.generate(["?", [63]], 0) == ["", []]
    assert reciter.generate([]) == []


def test_stop_tokens(reciter):
    assert reciter.generate("?") == "Hi,녕 wörld!"
    assert reciter.generate("?", stop_tokens=[ord(",")]) == "Hi"
    assert reciter.generate([ord("d")], 4, ignore_eos=True) == [ord("!"), EOS, ord("H"), ord("i")]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_end_tokens_of_the_configs(tmp_path, file):
    write_reciting_model(tmp_path, "abcdef")
    settings = json.loads((tmp_path / file).read_text()) if file == "config.json" else {}
    (tmp_path / file).write_text(json.dumps({**settings, "eos_token_id": [ord("e"), ord("c"), 10**6]}))
    with pytest.warns(halfbyte.CheckpointWarning, match=f"/{file}: eos_token_id 1000000 is ignored"):
        assert halfbyte.load(tmp_path, "cpu").generate(["?", "c"]) == ["ab", "d"]

    for wrong in ("99", "</s>", True, 99.5, float("inf"), [99, None], [[99]], {"id": 99}):
        (tmp_path / file).write_text(json.dumps({**settings, "eos_token_id": wrong}))
        with pytest.raises(halfbyte.CheckpointError, match=f"/{file}: eos_token_id: expected a token id"):
            halfbyte.load(tmp_path, "cpu")
    for usable, text in ((99.0, "ab"), ([], "abcdef"), (None, "abcdef")):
        (tmp_path / file).write_text(json.dumps({**settings, "eos_token_id": usable}))
        assert halfbyte.load(tmp_path, "cpu").generate("?") == text


def test_stop_strings_end_each_prompt_on_their_own(reciter):
    assert reciter.generate(["?", "w", "l"], stop=["녕 w", "rl", "d!?"]) == ["Hi,", "ö", "d!"]
    assert reciter.generate("?", stop="ör") == "Hi,녕 w"


def test_streams(reciter):
    stream = reciter.stream("?")
    assert list(stream) == list("Hi,녕 wörld!")
    assert (stream.prompt_tokens, stream.generated_tokens, stream.finish_reason) == (2, 15, "stop")

    stream = reciter.stream("?", stop=["i,x", "wör"])
    assert list(stream) == ["H", "i,녕", " "]
    assert (stream.generated_tokens, stream.finish_reason) == (11, "stop")

    stream = reciter.stream("?", 5)  # It ends two bytes into a character.
    assert list(stream) == list("Hi,")
    assert stream.finish_reason == "length"
    assert list(reciter.stream([63], 2)) == [72, 105]


def test_a_closed_or_dropped_stream_gives_up_its_place(folder, device):
    model = halfbyte.load(folder, device, max_batch=1)
    closed, dropped = model.stream([1], 400), model.stream([2], 400)
    next(closed)
    closed.close()
    next(dropped)
    del dropped
    assert len(model.generate([3], 2)) == 2
    assert list(closed) == []
    assert closed.generated_tokens == 1


def test_open_streams_survive_other_calls(model):
    expected = model.generate(PROMPTS[4], 12)
    stream = model.stream(PROMPTS[4], 12)
    first = [next(stream) for _ in range(3)]
    model.logits(random_ids(500))
    model.generate([random_ids(400, seed) for seed in range(12)], 2)  # The cache and the buffers move.
    assert first + list(stream) == expected


def test_threads(model):
    expected = [model.generate(prompt, 20) for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as pool:
        logits = pool.submit(model.logits, PROMPTS[3])
        assert list(pool.map(lambda prompt: model.generate(prompt, 20), PROMPTS * 2)) == expected * 2
    np.testing.assert_array_equal(logits.result(), model.logits(PROMPTS[3]))


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("call", ["generate", "logits"])
def test_an_interrupt_cancels_the_call(tmp_path, call):
    write_model(tmp_path, tiny_config(max_position_embeddings=50000))
    model = halfbyte.load(tmp_path, "cpu", max_batch=1, prefill_chunk=4)
    arguments = ([1], 50000) if call == "generate" else ([1] * 50000,)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(model, call)(*arguments)
    assert len(model.generate([1], 2)) == 2


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt: expected at least one token"),
        ([1, 272], {}, "from 0 to 271, found 272"),
        ([-1], {}, "from 0 to 271, found -1"),
        ([2**70], {}, "from 0 to 271"),
        ([1.5], {}, "whole number"),
        ([1] * 513, {}, "context of 512 tokens, found 513"),
        (None, {}, "prompts: expected"),
        ([b"ab"], {}, "prompt: expected a list of token ids, found bytes"),
        ("text", {}, "no tokenizer.json"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "hot"}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"min_p": 1.5}, "min_p: expected 0 to 1"),
        ([1], {"min_p": "low"}, "min_p: expected a number"),
        ([1], {"frequency_penalty": -1e38}, "frequency_penalty: expected at least"),
        ([1], {"logit_bias": {1: 10**400}}, "logit_bias: expected a number that a float can hold"),
        ([1], {"token_mask": lambda _: next(iter([]))}, "token_mask: raised StopIteration"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty: expected"),
        ([1], {"repetition_penalty": float("nan")}, "repetition_penalty: expected"),
        ([1], {"logit_bias": [1]}, "logit_bias: expected a mapping"),
        ([1], {"logit_bias": {272: 1}}, "logit_bias: .* from 0 to 271, found 272"),
        ([1], {"logit_bias": {"1": 1}}, "logit_bias: token id: expected"),
        ([1], {"logit_bias": {1: float("inf")}}, "logit_bias: expected numbers of at most"),
        ([1], {"logit_bias": dict.fromkeys(range(272), -np.inf)}, "logit_bias: .* not banned"),
        ([1], {"token_mask": [True] * 272}, "token_mask: expected a function"),
        ([1], {"logprobs": 0}, "logprobs: only a Stream"),
        ([1], {"prompt_logprobs": 1}, "prompt_logprobs: only a Stream"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"stop": [""]}, "stop: expected strings that are not empty"),
        ([1], {"stop": "x"}, "stop strings need text prompts"),
        ([1], {"stop_tokens": [999]}, "stop_tokens"),
    ],
)
def test_wrong_arguments_leave_the_model_usable(model, prompts, options, message):
    expected = model.generate([1], 3)
    with pytest.raises(halfbyte.ArgumentError, match=message):
        model.generate(prompts, **options)
    assert model.generate([1], 3) == expected


@pytest.mark.parametrize("ids", [[], [1] * 513, [[1, 2]], [300], "text"], ids=range(5))
def test_wrong_ids_for_logits(model, ids):
    with pytest.raises(halfbyte.ArgumentError, match="token_ids"):
        model.logits(ids)


def test_running_out_of_memory_leaves_the_model_usable(tmp_path, device):
    # The prompt would take more than a terabyte.
    sizes = {"num_hidden_layers": 40, "num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128}
    write_model(tmp_path, tiny_config(hidden_size=32, max_position_embeddings=2**24, **sizes))
    model = halfbyte.load(tmp_path, device)
    expected = model.generate([1], 3)
    with pytest.raises(halfbyte.OutOfMemoryError, match="MB of cache"):
        model.stream([1] * 2**20)
    assert model.generate([1], 3) == expected
