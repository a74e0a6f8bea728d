"""Reused prefixes and preempted requests."""

import pytest
import tiny_rwkv
from tiny_models import random_ids, tiny_config, write_model, write_reciting_model

import halfbyte

DECODERS = {"decoder": {}, "decoder-int8": {"kv_cache": "int8"}, "decoder-int4": {"kv_cache": "int4"}}
PROMPT = random_ids(150)


@pytest.fixture(scope="module", params=[*DECODERS, "rwkv"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def load(kind, tmp_path_factory, device):
    path = tmp_path_factory.mktemp(kind)
    if kind == "rwkv":
        path = tiny_rwkv.write_pth(path / "model.pth", tiny_rwkv.random_tensors())
    else:
        write_model(path, tiny_config())
    return lambda **more: halfbyte.load(path, device, batch_invariant=True, **DECODERS.get(kind, {}), **more)


@pytest.fixture(scope="module")
def forgetful(load):
    return load(reuse_prefixes=False)


def start(model, prompt, count=6):
    return model.stream(prompt, count, 1, seed=len(prompt), ignore_eos=True, logprobs=5)


def bits(stream):
    """The tokens with their log-probabilities, which show any change of the logits."""
    list(stream)
    return stream.logprobs


def reused(model, forgetful, prompt):
    stream = start(model, prompt)
    assert bits(stream) == bits(start(forgetful, prompt))
    return stream.cached_tokens


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (64, 63), (65, 64), (150, 149)])
def test_a_repeated_prompt_is_reused_from_16_tokens_on(load, forgetful, length, cached):
    model = load()
    assert [reused(model, forgetful, PROMPT[:length]) for _ in range(3)] == [0, cached, cached]
    assert (model.stats().prompt_tokens, model.stats().cached_tokens) == (3 * length, 2 * cached)
    assert (forgetful.stats().cached_tokens, forgetful.stats().idle_pages) == (0, 0)


@pytest.mark.parametrize("common", [40, 64, 100])
def test_prompts_that_part_ways_reuse_what_they_share(load, forgetful, kind, common):
    model = load()
    found = [reused(model, forgetful, [*PROMPT[:common], token, *PROMPT[:30]]) for token in range(3)]
    # A state is kept where two prompts have been seen to part.
    assert found == [0, 0 if kind == "rwkv" else common, common]


def test_a_prompt_that_goes_on_from_a_continuation_reuses_that_too(load, forgetful):
    model, prompt = load(), PROMPT[:50]
    assert reused(model, forgetful, prompt) == 0
    for _ in range(3):
        prompt = prompt + model.generate(prompt, 25, ignore_eos=True)
        known = len(prompt) - 1  # The last token was never run.
        prompt += PROMPT[-9:]
        assert reused(model, forgetful, prompt) == known


@pytest.mark.parametrize("chunk", [32, 512])
def test_the_samples_of_one_prompt_read_it_once(load, forgetful, chunk):
    model = load(prefill_chunk=chunk)
    found = model.generate([PROMPT] * 6, 8, 1, seed=3, ignore_eos=True)
    assert found == [forgetful.generate(PROMPT, 8, 1, seed=3 + i, ignore_eos=True) for i in range(6)]
    assert len(set(map(tuple, found))) == 6
    assert (model.stats().cached_tokens, model.stats().held_pages) == (5 * 149, 0)


def test_each_turn_of_a_chat_reuses_the_earlier_ones(tmp_path, kind, device):
    if kind == "rwkv":
        path = tiny_rwkv.write_reciting_model(tmp_path, [1 + byte for byte in b"OK"])
    else:
        path = write_reciting_model(tmp_path, "OK")
    model = halfbyte.load(path, device, **DECODERS.get(kind, {}))
    messages, earlier = [], 0
    for turn in range(4):
        messages.append({"role": "user", "content": f"This is question number {turn} of a few."})
        stream = model.stream_chat(messages)
        messages.append({"role": "assistant", "content": "".join(stream)})
        assert messages[-1]["content"] == "OK"
        assert earlier - 1 <= stream.cached_tokens <= (earlier + 3 if turn else 0)
        earlier = stream.prompt_tokens


@pytest.mark.parametrize("kind", ["rwkv"], indirect=True)
def test_a_request_with_a_state_shares_nothing(load, forgetful):
    model = load()
    state = model.prefill([1, 2, 3])
    expected = bits(model.stream([1, 2, 3, *PROMPT[:20]], 3, ignore_eos=True, logprobs=0))
    for cached in (0, 19):
        stream = model.stream(PROMPT[:20], 3, ignore_eos=True, logprobs=0, state=state)
        assert (bits(stream), stream.cached_tokens) == (expected, 0)
        assert reused(model, forgetful, PROMPT[:20]) == cached


@pytest.mark.parametrize("reuse", [False, True])
def test_preemption_changes_no_bit(load, forgetful, kind, reuse):
    # A state never grows, so it is preempted only when its reader falls behind.
    limit = {"max_batch": 2} if kind == "rwkv" else {"max_cache_tokens": 320}
    model = load(reuse_prefixes=reuse, prefill_chunk=48, **limit)
    prompts = [PROMPT[:length] for length in (30, 60, 45, 70, 5, 64)]
    streams = [start(model, prompt, 140) for prompt in prompts]
    found = [bits(stream) for stream in reversed(streams)]
    assert found[::-1] == [bits(start(forgetful, prompt, 140)) for prompt in prompts]
    assert model.stats().preemptions > 0
    assert model.stats().held_pages == 0


@pytest.mark.parametrize("kind", DECODERS, indirect=True)
def test_requests_that_outgrow_the_cache_together_all_finish(load, forgetful):
    model, prompts = load(max_cache_tokens=256), [[token] for token in range(7)]
    assert model.generate(prompts, 200) == forgetful.generate(prompts, 200)
    assert model.stats().preemptions > 0
    assert model.stats().pages == 4


@pytest.mark.parametrize("kind", ["decoder"], indirect=True)
def test_the_oldest_prefix_gives_way(load, forgetful):
    model = load(max_cache_tokens=256)
    first, second, third = (random_ids(100, seed) for seed in range(3))
    found = [reused(model, forgetful, prompt) for prompt in (first, second, third, third, first)]
    assert found == [0, 0, 0, 99, 0]


@pytest.mark.parametrize("kind", ["decoder", "rwkv"], indirect=True)
def test_idle_prefixes_take_about_four_times_the_weights(load):
    model = load()
    weight_bytes = model.nbytes
    for seed in range(200):
        model.generate(random_ids(20, seed), 1)
    stats = model.stats()
    assert stats.idle_pages < 200
    # The pool grows by a quarter at a time.
    assert 3 < model._engine.memory_use().cache_bytes / weight_bytes < 4 * 1.25 + 0.5
