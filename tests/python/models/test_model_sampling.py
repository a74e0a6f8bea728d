"""Log-probabilities, and what changes the logits before a token is drawn."""

import asyncio

import numpy as np
import pytest
import tiny_rwkv
from tiny_models import EOS, random_ids, tiny_config, write_model, write_reciting_model

import halfbyte

VOCABULARY = 301  # It fills neither its last word nor its last byte of a mask.
PROMPT = random_ids(20)


@pytest.fixture(scope="module", params=["decoder", "rwkv"])
def load(request, tmp_path_factory, device):
    path = tmp_path_factory.mktemp(request.param)
    if request.param == "rwkv":
        path = tiny_rwkv.write_pth(path / "model.pth", tiny_rwkv.random_tensors(vocabulary=VOCABULARY))
    else:
        write_model(path, tiny_config(vocab_size=VOCABULARY))
    return lambda **options: halfbyte.load(path, device, batch_invariant=True, **options)


@pytest.fixture(scope="module")
def model(load):
    return load()


def logits_before(model, prompt, tokens):
    return model.logits(prompt + tokens[:-1])[len(prompt) - 1 :].astype(np.float64)


def assert_scores(found, logits, tokens, top):
    assert [score.token for score in found] == tokens
    for score, row in zip(found, logits, strict=True):
        expected = row - np.logaddexp.reduce(row)
        assert score.logprob == pytest.approx(expected[score.token], abs=1e-4)
        assert len(dict(score.top)) == len(score.top) == top
        values = [logprob for _, logprob in score.top]
        np.testing.assert_allclose(values, np.sort(expected)[::-1][:top], rtol=0, atol=1e-4)
        np.testing.assert_allclose(values, expected[[token for token, _ in score.top]], rtol=0, atol=1e-4)


def only(*tokens):
    return np.isin(np.arange(VOCABULARY), tokens)


def words(allowed, dtype):
    packed = np.zeros(10, np.uint32)
    for token in np.flatnonzero(allowed):
        packed[token // 32] |= np.uint32(1 << int(token % 32))
    return packed.view(dtype)


def in_turn(tokens, start=0):
    """A seventh of the vocabulary, which depends on both the number of tokens and the last of them."""
    return np.arange(VOCABULARY) % 7 == (start + len(tokens) + sum(tokens[-1:])) % 7


@pytest.mark.parametrize("top", [0, 3, 20])
def test_logprobs_are_those_of_the_logits_whatever_changes_the_draw(model, top):
    changes = {"repetition_penalty": 2, "logit_bias": {5: 3}, "token_mask": in_turn, "top_k": 9}
    for options in ({}, {"temperature": 0.5, "seed": 1, **changes}):
        stream = model.stream(PROMPT, 10, ignore_eos=True, logprobs=top, **options)
        tokens = list(stream)
        assert tokens == model.generate(PROMPT, 10, ignore_eos=True, **options)
        assert_scores(stream.logprobs, logits_before(model, PROMPT, tokens), tokens, top)
        assert stream.prompt_logprobs == []


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize(("length", "chunk"), [(1, 512), (2, 512), (40, 1), (300, 37), (300, 512)])
def test_prompt_logprobs_are_those_of_the_logits(load, length, chunk, max_tokens):
    model, prompt = load(prefill_chunk=chunk), random_ids(length)
    expected = model.generate(prompt, 2, ignore_eos=True)  # It leaves a prefix that must not be skipped.
    stream = model.stream(prompt, max_tokens, ignore_eos=True, prompt_logprobs=2)
    assert list(stream) == expected[:max_tokens]
    assert_scores(stream.prompt_logprobs, model.logits(prompt)[:-1].astype(np.float64), prompt[1:], 2)
    assert (stream.logprobs, stream.cached_tokens, stream.finish_reason) == ([], 0, "length")


def test_logprobs_follow_the_reader_and_include_the_stop_token(tmp_path, device):
    stream = halfbyte.load(write_reciting_model(tmp_path, "aé"), device).stream("?", logprobs=1)
    assert (next(stream), len(stream.logprobs)) == ("a", 1)
    assert list(stream) == ["é"]
    assert [score.token for score in stream.logprobs] == [*"aé".encode(), EOS]
    for score in stream.logprobs:
        assert score == halfbyte.TokenLogprobs(score.token, score.logprob, [(score.token, score.logprob)])


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
@pytest.mark.parametrize("count", [-1, 21, True, 1.5])
def test_a_wrong_number_of_logprobs(model, name, count):
    with pytest.raises(halfbyte.ArgumentError, match=f"^{name}: expected a whole number from 0 to 20"):
        model.stream(PROMPT, **{name: count})


def test_min_p_cuts_after_the_temperature(model):
    logits = model.logits([7])[0].astype(np.float64)
    shares = np.exp((logits - logits.max()) / 0.5)
    min_p = np.sort(shares)[-5:-3].mean()
    kept = np.flatnonzero(shares >= min_p)
    drawn = np.ravel(model.generate([[7]] * 1000, 1, 0.5, min_p=min_p, seed=0, ignore_eos=True))
    assert set(drawn) == set(kept)
    found = [np.mean(drawn == token) for token in kept]
    np.testing.assert_allclose(found, shares[kept] / shares[kept].sum(), atol=0.06)


@pytest.mark.parametrize(
    ("penalty", "shift", "presence"),
    [(1.5, 0, 0), (0.5, 0, 0), (1.1, -9, 0), (1, 1, 0), (1.3, 1, -1.5)],
    ids=["penalty", "reward", "negative-logits", "bias", "all"],
)
def test_the_bias_comes_first_and_then_the_penalties(model, penalty, shift, presence):
    bias = shift * np.random.default_rng(0).uniform(0.5, 1.5, VOCABULARY)
    options = {
        "repetition_penalty": penalty,
        "logit_bias": dict(enumerate(bias)) if shift else None,
        "presence_penalty": presence,
    }
    prompts = [random_ids(length, seed=length) for length in (150, 3, 40, 9, 70)]
    found = model.generate(prompts, 20, ignore_eos=True, **options)
    assert found != model.generate(prompts, 20, ignore_eos=True)
    for prompt, tokens in zip(prompts, found, strict=True):
        for step, logits in enumerate(logits_before(model, prompt, tokens) + bias):
            penalized = np.where(logits > 0, logits / penalty, logits * penalty)
            changed = np.where(only(*prompt, *tokens[:step]), penalized, logits)
            changed -= presence * only(*tokens[:step])
            assert changed[tokens[step]] > changed.max() - 1e-4


def test_a_bias_of_minus_infinity_bans_a_token(model):
    bias = dict.fromkeys(range(2, VOCABULARY - 1), -np.inf)
    assert set(model.generate(PROMPT, 60, 100, seed=0, logit_bias=bias, ignore_eos=True)) == {0, 1, 300}


@pytest.mark.parametrize(
    "form",
    [np.asarray, list, lambda mask: words(mask, np.int32), lambda mask: words(mask, np.uint32)],
    ids=["booleans", "list", "int32", "uint32"],
)
def test_each_token_is_the_best_that_its_mask_allows(model, form):
    asked = []

    def mask(tokens):
        asked.append(tokens)
        return None if len(tokens) == 4 else form(in_turn(tokens))

    tokens = model.generate(PROMPT, 12, ignore_eos=True, token_mask=mask)
    assert asked == [tokens[:step] for step in range(12)]
    for step, logits in enumerate(logits_before(model, PROMPT, tokens)):
        assert tokens[step] == np.argmax(np.where(in_turn(tokens[:step]) | (step == 4), logits, -np.inf))


@pytest.mark.parametrize("token", [0, 31, 32, VOCABULARY - 1])
def test_a_mask_of_one_token_leaves_no_choice(model, token):
    assert (
        model.generate(PROMPT, 3, 5, top_k=2, ignore_eos=True, token_mask=lambda _: only(token))
        == [token] * 3
    )


def test_a_mask_must_allow_a_token_that_is_not_banned(model):
    bias = {5: -np.inf}
    assert model.generate(PROMPT, 2, logit_bias=bias, token_mask=lambda _: only(5, 9)) == [9, 9]
    with pytest.raises(halfbyte.ArgumentError, match="allowed and not banned"):
        model.generate(PROMPT, 2, logit_bias=bias, token_mask=lambda _: only(5))


def test_bits_past_the_vocabulary_allow_nothing(model):
    padding = ~words(np.ones(VOCABULARY, bool), np.uint32)
    assert model.generate(PROMPT, 2, token_mask=lambda _: padding | words(only(9), np.uint32)) == [9, 9]
    with pytest.raises(halfbyte.ArgumentError, match="mask: expected a token that is allowed"):
        model.generate(PROMPT, 2, token_mask=lambda _: padding)


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.ones(300, bool), r"token_mask: expected None, 301 booleans or 10 words .* found bool \[300\]"),
        (np.ones((1, 301), bool), r"found bool \[1, 301\]"),
        (np.ones(301, np.float32), "found float32"),
        (np.ones(9, np.int32), r"found int32 \[9\]"),
        ([1, 2, 3], "token_mask: expected"),
        ([[1], 2], "token_mask: expected an array"),
        ("all", "token_mask: expected"),
        (only(), "mask: expected a token that is allowed"),
    ],
    ids=range(8),
)
def test_a_wrong_mask_ends_its_call(model, wrong, message, step):
    expected = model.generate(PROMPT, 4, ignore_eos=True)
    with pytest.raises(halfbyte.ArgumentError, match=message):
        model.generate(
            PROMPT, 4, ignore_eos=True, token_mask=lambda made: wrong if len(made) == step else None
        )
    assert model.generate(PROMPT, 4, ignore_eos=True) == expected
    assert (model.stats().running, model.stats().waiting, model.stats().held_pages) == (0, 0, 0)


def test_what_a_mask_raises_reaches_the_reader_and_ends_only_its_stream(model):
    expected = model.generate(PROMPT, 90, ignore_eos=True)
    bystander = model.stream(PROMPT, 90, ignore_eos=True)
    stream = model.stream(PROMPT, 90, ignore_eos=True, token_mask=lambda tokens: [None, None][len(tokens)])
    assert next(stream) == expected[0]
    with pytest.raises(IndexError):
        next(stream)
    assert (list(stream), stream.finish_reason) == ([], None)
    assert list(bystander) == expected
    assert model.stats().held_pages == 0


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}], ids=["together", "taking-turns"])
def test_many_masked_streams_give_what_they_give_alone(model, load, options):
    def start(model, index):
        mask = None if index % 4 == 3 else lambda tokens: in_turn(tokens, index)
        return model.stream(
            random_ids(5 + 6 * index, index), 12, 1, seed=index, ignore_eos=True, token_mask=mask
        )

    async def read(stream):
        return [token async for token in stream]

    async def read_all(streams):
        return await asyncio.wait_for(asyncio.gather(*map(read, streams)), 120)

    alone = [list(start(model, index)) for index in range(14)]
    shared = load(**options)
    assert asyncio.run(read_all([start(shared, index) for index in range(14)])) == alone
    # A stream whose reader is busy with others has no mask, and must not hold them up.
    streams = [start(shared, index) for index in range(14)]
    assert [list(stream) for stream in reversed(streams)] == alone[::-1]


def test_each_prompt_of_a_call_is_masked_by_its_own_tokens(model):
    prompts = [random_ids(length, seed=length) for length in range(1, 60, 9)]
    options = {"ignore_eos": True, "token_mask": in_turn}
    assert model.generate(prompts, 8, **options) == [model.generate(one, 8, **options) for one in prompts]
