"""Windows, recurrent states and LongRoPE in the cache: batches, prefixes and preemption."""

import numpy as np
import pytest
from test_prefix_reuse import bits, reused, start
from tiny_families import ORIGINAL, load, logits_of, reference, write_family
from tiny_models import TOLERANCES, random_ids, relative_error

PROMPT = random_ids(200)
KINDS = {
    "hybrid": ("qwen3_5", None),
    "hybrid-experts-int8": ("qwen3_5_moe", "int8"),
    "some-windows": ("gpt_oss", None),
    "some-windows-int4": ("gemma4", "int4"),
    "only-windows": ("mistral", None),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def loader(kind, tmp_path_factory, device):
    family, kv_cache = KINDS.get(kind, (kind, None))
    path = write_family(tmp_path_factory.mktemp(kind), family)
    return lambda **more: load(path, device, batch_invariant=True, kv_cache=kv_cache, **more)


@pytest.fixture(scope="module")
def forgetful(loader):
    return loader(reuse_prefixes=False)


def test_no_bit_depends_on_the_chunks_or_the_batch(loader, forgetful):
    model = loader(prefill_chunk=23)
    np.testing.assert_array_equal(model.logits(PROMPT), forgetful.logits(PROMPT))
    prompts = [PROMPT[first:last] for first, last in ((0, 140), (9, 10), (30, 93), (1, 66), (50, 55))]
    streams = [start(model, prompt) for prompt in prompts]
    assert list(map(bits, streams)) == [bits(start(forgetful, prompt)) for prompt in prompts]


def test_a_repeated_prompt_and_the_next_turn_are_reused(loader, forgetful, kind):
    model, prompt = loader(), PROMPT[:140]
    assert [reused(model, forgetful, prompt) for _ in range(2)] == [0, 132 if "hybrid" in kind else 139]
    prompt = prompt + model.generate(prompt, 60)
    assert reused(model, forgetful, prompt + PROMPT[:9]) == len(prompt) - 1


@pytest.mark.parametrize("common", [40, 128, 150])
def test_prompts_that_part_ways(loader, forgetful, kind, common):
    model = loader(prefill_chunk=48)
    found = [reused(model, forgetful, [*PROMPT[:common], token, *PROMPT[:70]]) for token in range(3)]
    assert found == [0, 0 if "hybrid" in kind else common, common]


def test_the_samples_of_one_prompt_read_it_once(loader, forgetful):
    model = loader(prefill_chunk=48)
    found = model.generate([PROMPT] * 3, 8, 1, seed=3)
    assert found == [forgetful.generate(PROMPT, 8, 1, seed=3 + i) for i in range(3)]
    assert model.stats().cached_tokens >= 2 * (len(PROMPT) - 16)  # None waits for fewer than 16 tokens.


@pytest.mark.parametrize("kind", [*KINDS, "phi3"], indirect=True)
def test_preemption_changes_no_bit(loader, forgetful):
    prompts = [PROMPT[:length] for length in (30, 120, 45, 70, 5)]
    expected = [bits(start(forgetful, prompt, 100)) for prompt in prompts]
    for reuse in (False, True):
        model = loader(reuse_prefixes=reuse, prefill_chunk=48, max_cache_tokens=256)
        streams = [start(model, prompt, 100) for prompt in prompts]
        assert [bits(stream) for stream in reversed(streams)][::-1] == expected
        assert model.stats().preemptions > 0
        assert model.stats().held_pages == 0


@pytest.mark.parametrize(("kind", "whole"), [("only-windows", 0), ("some-windows", 16)], indirect=["kind"])
def test_windowed_layers_give_their_pages_back(loader, whole):
    model = loader(reuse_prefixes=False, prefill_chunk=64)
    assert len(model.generate(random_ids(700), 300)) == 300
    # A chunk and its window touch three pages. Pools grow by a quarter at a time.
    assert whole < model.stats().pages <= 1.25 * whole + 4


@pytest.mark.parametrize("family", ["phi3", "phi4"])
@pytest.mark.parametrize("length", [ORIGINAL - 3, ORIGINAL])
def test_longrope_changes_all_keys_when_a_sequence_grows_long(tmp_path, device, family, length):
    model = load(write_family(tmp_path, family), device, "float32" if device == "cpu" else "float16")
    stream = model.stream(PROMPT[:length], 7, 1, seed=0, logprobs=20)
    ids = PROMPT[:length] + list(stream)
    for known, score in enumerate(stream.logprobs, length):
        logits = logits_of(reference(family), ids[:known])[-1]
        tokens, found = map(np.array, zip(*score.top, strict=True))
        expected = logits[tokens] - np.log(np.exp(logits).sum())
        assert relative_error(found, expected) < TOLERANCES[model.dtype], known


@pytest.mark.parametrize("kind", ["phi3", "phi4"], indirect=True)
def test_short_and_long_sequences_share_no_prefix(loader, forgetful):
    model, short, long = loader(), PROMPT[:80], PROMPT[:120]
    found = [reused(model, forgetful, prompt) for prompt in (short, long, short, long, PROMPT[:100])]
    assert found == [0, 0, 79, 119, 99]
    model = loader()
    streams = [start(model, prompt) for prompt in (long, short)]
    assert list(map(bits, streams)) == [bits(start(forgetful, prompt)) for prompt in (long, short)]
