"""halfbyte's KV cache in Transformers models, against their own."""

import copy
import warnings

import pytest

import halfbyte

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from twin_models import dense_model, error, logits, token_ids  # noqa: E402

from halfbyte.transformers import Cache  # noqa: E402

# Later releases call it `cache`, which earlier ones do not know.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

EXACT = 1e-4
IDS = token_ids(3, 12)
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [5], [11]])).long()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


def unquantized(model):
    return Cache(model, key_bits=None, value_bits=None)


def in_two_calls(model, cache, ids=IDS, mask=None):
    mask = (torch.ones_like(ids) if mask is None else mask).to(model.device)
    first = logits(model, ids[:, :-4], attention_mask=mask[:, :-4], past_key_values=cache)
    return torch.cat([first, logits(model, ids[:, -4:], attention_mask=mask, past_key_values=cache)], dim=1)


@pytest.mark.parametrize(
    ("model_type", "changes", "rotated_layers"),
    [
        ("llama", {}, [True, True]),
        ("qwen3", {"rope_parameters": YARN}, [True, True]),
        ("granite", {"attention_multiplier": 0.05}, [True, True]),
        ("smollm3", {"no_rope_layers": [0, 1]}, [False, True]),
        ("mistral", {"sliding_window": 12}, [True, True]),
        ("gpt2", {}, [False, False]),
        ("cohere", {}, None),  # Interleaved pairs.
        ("gpt_neox", {}, [True, True]),  # A quarter of the channels.
        ("gpt_neox", {"rotary_pct": 0.1875}, None),  # An odd number of pairs.
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, None),
    ],
)
def test_the_cache_rotates_only_as_the_model_would(model_type, changes, rotated_layers):
    model = dense_model(model_type, **changes)
    expected = logits(model, IDS, attention_mask=LEFT_PADDED)
    cache = unquantized(model)
    real = LEFT_PADDED.bool()
    assert error(in_two_calls(model, cache, mask=LEFT_PADDED)[real], expected[real]) < EXACT
    assert [bool(layer._frequencies) for layer in cache.layers] == (rotated_layers or [False, False])
    assert torch.equal(logits(model, IDS, attention_mask=LEFT_PADDED), expected)  # Without this cache.

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        default = Cache(model)
        assert not caught
        Cache(model, key_bits=8)
    assert any("rotary embedding" in str(warning.message) for warning in caught) == (rotated_layers is None)
    assert {layer._bits for layer in default.layers} == {(8 if rotated_layers else None, 8)}


def with_positions(model, cache, positions, mask):
    parts = [
        logits(
            model,
            IDS[:, part],
            attention_mask=mask[:, : part.stop],
            position_ids=positions[:, part],
            past_key_values=cache,
        )
        for part in (slice(0, 8), slice(8, 12))
    ]
    return torch.cat(parts, dim=1)[mask.bool()]


COUNT = torch.arange(12)[None]
HOLES = LEFT_PADDED * (COUNT != 6)


@pytest.mark.parametrize(
    ("positions", "mask", "steady"),
    [
        (COUNT + torch.tensor([[0], [100], [7]]), LEFT_PADDED, True),
        (HOLES.cumsum(1), HOLES, True),
        (COUNT + 200 * (COUNT >= 8), LEFT_PADDED, False),  # Between the calls.
        (COUNT % 5, LEFT_PADDED, False),
        (COUNT, HOLES, False),
    ],
    ids=["offsets", "holes skipped", "gap", "restarts", "holes counted"],
)
@pytest.mark.parametrize("changes", [{}, {"rope_parameters": YARN}], ids=["plain", "yarn"])
def test_position_ids_are_applied_or_refused(positions, mask, steady, changes):
    model = dense_model(initializer_range=0.05, **changes)
    expected = logits(model, IDS, attention_mask=mask, position_ids=positions)[mask.bool()]
    assert error(with_positions(model, unquantized(model), positions, mask), expected) < EXACT
    if steady:
        assert error(with_positions(model, Cache(model), positions, mask), expected) < 3e-2
    else:
        with pytest.raises(halfbyte.UnsupportedError, match=r"position_ids: .* key_bits=None"):
            with_positions(model, Cache(model), positions, mask)


def test_first_positions_follow_their_sequences():
    model = dense_model(initializer_range=0.05)
    cache, positions = Cache(model), COUNT + torch.tensor([[0], [100], [7]])
    logits(model, IDS[:, :8], position_ids=positions[:, :8], past_key_values=cache)
    cache.batch_select_indices([2, 1])
    found = logits(model, IDS[[2, 1], 8:], position_ids=positions[[2, 1], 8:], past_key_values=cache)
    assert error(found, logits(model, IDS)[[2, 1], 8:]) < 3e-2
    cache.reset()
    assert error(logits(model, IDS, past_key_values=cache), logits(model, IDS)) < 3e-2


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 3e-2), (4, 3e-1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quantized_keys_and_values(device, bits, tolerance, dtype):
    model = dense_model(initializer_range=0.05).to(device, dtype)
    cache, whole = Cache(model, bits, bits), unquantized(model)
    found, expected = (
        in_two_calls(model, each, mask=LEFT_PADDED)[LEFT_PADDED.bool()] for each in (cache, whole)
    )
    assert 0 < error(found, expected) < tolerance
    assert 0 < cache.nbytes < whole.nbytes * (bits + 1) / 16


def test_large_key_channels_that_turn_quickly_stay_exact():
    model = dense_model("qwen2", num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.bias.data.view(2, 64)[:, :2] = 300
    ids = token_ids(1, 40)
    cache, theirs = Cache(model), transformers.DynamicCache()
    for each in (cache, theirs):
        logits(model, ids, past_key_values=each)
    keys, _ = cache.layers[0].pages.dequantize(0)
    # Rotated first, the large channels would set a step of about 0.5 for all.
    assert (torch.from_numpy(keys) - theirs.layers[0].keys[0].transpose(0, 1)).square().mean().sqrt() < 0.02


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "beams", "samples"],
)
def test_generate_with_padding(options):
    model = dense_model()

    def generate(**cache):
        torch.manual_seed(0)
        return model.generate(IDS, attention_mask=LEFT_PADDED, max_new_tokens=8, **options, **cache)

    expected = generate()
    cache = unquantized(model)
    assert torch.equal(generate(past_key_values=cache), expected)
    assert cache.get_seq_length() == 19
    assert sorted(set(cache.layers[0].pages.lengths)) == [8, 14, 19]


def test_speculation_and_a_second_turn():
    model = dense_model()
    prompt = IDS[:1, :4].repeat(1, 3)
    cache = unquantized(model)
    first = model.generate(prompt, max_new_tokens=6, past_key_values=cache, prompt_lookup_num_tokens=3)
    assert torch.equal(first, model.generate(prompt, max_new_tokens=6))
    prompt = torch.cat([first, IDS[1:2]], dim=1)
    second = model.generate(prompt, max_new_tokens=6, past_key_values=cache)
    assert torch.equal(second, model.generate(prompt, max_new_tokens=6))


def test_cropping_selecting_and_resetting():
    model = dense_model()
    expected = logits(model, IDS, attention_mask=LEFT_PADDED)[:, -1]
    cache = unquantized(model)
    in_two_calls(model, cache, mask=LEFT_PADDED)
    cache.crop(-8)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 2]))
    found = logits(model, IDS[[2, 1], 4:], attention_mask=LEFT_PADDED[[2, 1]], past_key_values=cache)
    assert error(found[:, -1], expected[[2, 1]]) < EXACT
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)
    assert error(in_two_calls(model, cache, IDS[:1])[:, -1], expected[:1]) < EXACT


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    model = dense_model()
    cache = unquantized(model)
    logits(model, IDS[:, :8], past_key_values=cache)
    hook = model.model.layers[1].register_forward_pre_hook(lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logits(model, IDS[:, 8:], past_key_values=cache)
    hook.remove()
    for inputs, kind, message in [
        ({"attention_mask": LEFT_PADDED}, halfbyte.ArgumentError, "the earlier columns"),
        ({"attention_mask": torch.ones(3, 4)}, halfbyte.ArgumentError, r"expected shape \[3, 12\]"),
        ({"attention_mask": torch.zeros(3, 1, 4, 12)}, halfbyte.UnsupportedError, "only a causal mask"),
    ]:
        with pytest.raises(kind, match=message):
            logits(model, IDS[:, 8:], past_key_values=cache, **inputs)
    with pytest.raises(halfbyte.ArgumentError, match="expected 3 sequences"):
        logits(model, IDS[:1, 8:], past_key_values=cache)
    with pytest.raises(halfbyte.ArgumentError, match="made for this model"):
        logits(dense_model(), IDS[:, 8:], past_key_values=cache)
    assert error(logits(model, IDS[:, 8:], past_key_values=cache), logits(model, IDS)[:, 8:]) < EXACT


def test_an_interrupt_leaves_the_model_and_the_cache_usable():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = dense_model()
    expected = logits(model, IDS)
    cache = unquantized(model)
    logits(model, IDS[:, :8], past_key_values=cache)
    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        logits(model, IDS[:, 8:], past_key_values=cache)
    hook.remove()
    assert cache.get_seq_length() == 8
    assert torch.equal(logits(model, IDS), expected)
    assert error(logits(model, IDS[:, 8:], past_key_values=cache), expected[:, 8:]) < EXACT


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("llama4_text", "chunked_attention layers"),
        ("bloom", "BloomForCausalLM: "),
        ("mamba", "MambaForCausalLM: "),
    ],
)
def test_other_attention_is_refused_and_the_model_still_runs(model_type, message):
    model = dense_model(model_type)
    expected = logits(model, IDS, use_cache=False)
    with pytest.raises(halfbyte.UnsupportedError, match=message):
        Cache(model)
    assert torch.equal(logits(model, IDS, use_cache=False), expected)


def test_other_misuse_is_named():
    model = dense_model()
    with pytest.raises(halfbyte.ArgumentError, match="key_bits: expected 4, 8 or None, found 3"):
        Cache(model, key_bits=3)
    with pytest.raises(halfbyte.ArgumentError, match="evaluation mode"):
        Cache(model.train())
    cache = Cache(model.eval())
    with pytest.raises(halfbyte.UnsupportedError, match="cannot be copied"):
        copy.deepcopy(cache)
    model.set_attn_implementation("eager")
    with pytest.raises(halfbyte.ArgumentError, match="attn_implementation: expected halfbyte"):
        logits(model, IDS[:, :4], past_key_values=cache)
