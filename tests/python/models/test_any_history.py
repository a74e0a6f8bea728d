"""Requests that arrive, share prefixes, stall, leave and crowd each other out get what they get alone."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_rwkv
from hypothesis import given
from hypothesis import strategies as st
from tiny_families import load, write_family
from tiny_models import random_ids, tiny_config, write_model

# Plain pages, a state, both, windows beside whole pages, only windows, and keys that change with the length.
KINDS = ["llama", "rwkv", "qwen3_5", "gpt_oss", "mistral", "phi3"]
LENGTHS = st.sampled_from([0, 1, 15, 16, 17, 40, 63, 64, 65, 90, 128])
LONGEST = 256
STEM = random_ids(128)

SAMPLING = st.fixed_dictionaries(
    {"max_tokens": st.sampled_from([0, 1, 2, 9, 30, 70]), "seed": st.integers(0, 1)},
    optional={
        "prompt_logprobs": st.just(1),
        "frequency_penalty": st.just(0.5),
        "stop_tokens": st.just(range(0, 272, 16)),
        "token_mask": st.just(lambda tokens: [(token + len(tokens)) % 3 > 0 for token in range(272)]),
    },
)
LIMITS = st.fixed_dictionaries(
    {
        "max_batch": st.sampled_from([1, 2, 3, 256]),
        "prefill_chunk": st.sampled_from([7, 16, 64, 100, 256]),
        "max_cache_tokens": st.sampled_from([LONGEST, LONGEST + 64, None]),
        "reuse_prefixes": st.sampled_from([True, True, False]),
    }
)


@pytest.fixture(scope="module", params=KINDS)
def loader(request, tmp_path_factory, device):
    path = tmp_path_factory.mktemp(kind := request.param)
    if kind == "rwkv":
        path = tiny_rwkv.write_pth(path / "model.pth", tiny_rwkv.random_tensors(2, 64, 64, 272))
    elif kind == "llama":
        write_model(path, tiny_config())
    else:
        write_family(path, kind)

    def loaded(max_cache_tokens=None, **options):
        cache = {"max_cache_tokens": max_cache_tokens, "kv_cache": "int4" if kind == "llama" else None}
        return load(path, device, batch_invariant=True, **options, **({} if kind == "rwkv" else cache))

    return loaded


@pytest.fixture(scope="module")
def alone(loader):
    return loader(reuse_prefixes=False)


def start(model, prompt, sampling):
    return model.stream(prompt, temperature=1, logprobs=1, **sampling)


@given(limits=LIMITS, data=st.data())
def test_any_history(loader, alone, limits, data):
    model, texts, requests = loader(**limits), [STEM], []
    for _ in range(data.draw(st.integers(2, 7))):
        # A prompt begins like the stem, or like an earlier prompt and its reply.
        sampling, earlier = data.draw(SAMPLING), texts[data.draw(st.integers(0, len(texts) - 1))]
        common = data.draw(LENGTHS | st.just(len(earlier)))
        prompt = earlier[:common] + random_ids(data.draw(LENGTHS), len(texts))
        prompt = prompt[: LONGEST - sampling["max_tokens"]] or [0]
        expected = start(alone, prompt, sampling)
        texts.append(prompt + list(expected))
        requests.append((prompt, sampling, expected))

    streams = []
    for prompt, sampling, expected in requests:
        streams.append((start(model, prompt, sampling), expected))
        for index in data.draw(st.lists(st.integers(0, 6), max_size=2)):
            stream, _ = streams[index % len(streams)]
            for _ in range(data.draw(st.sampled_from([0, 1, 5, 100]))):
                next(stream, None)
            if data.draw(st.integers(0, 3)) == 0 and not stream.finish_reason:
                stream.close()
                _, expected = streams.pop(index % len(streams))
                assert stream.logprobs == expected.logprobs[: len(stream.logprobs)]
            if not streams:
                break

    with ThreadPoolExecutor(len(requests)) as readers:  # A late mask holds others up for half a second.
        list(readers.map(list, (stream for stream, _ in streams)))
    for stream, expected in streams:
        assert (stream.logprobs, stream.finish_reason) == (expected.logprobs, expected.finish_reason)
        assert stream.prompt_logprobs == expected.prompt_logprobs

    deadline = time.monotonic() + 10  # A cancellation takes effect with the next step.
    while (stats := model.stats()).running or stats.waiting:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert stats.held_pages == 0
