"""The KV cache with windows, soft caps, sinks, partial rope and mixed layers, against the stock one."""

import copy

import pytest

import halfbyte

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from test_transformers_cache import EXACT, IDS, LEFT_PADDED, unquantized  # noqa: E402
from twin_models import SIZES, dense_model, error, logits, token_ids  # noqa: E402

from halfbyte.transformers import Cache  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = MIXED | {"global_head_dim": 128, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
PHI3 = {"sliding_window": 5, "partial_rotary_factor": 0.75}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 24, "long_factor": [4.0] * 24}
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
# The model type, its settings, and how many pairs the cache turns in each layer of attention.
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 5}, [32, 32]),
    "gemma2": ("gemma2", MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32}, [32, 32]),
    "gemma3": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 100}, [32, 32]),
    "gemma4": ("gemma4_text", GEMMA4 | {"num_global_key_value_heads": 1}, [32, 64]),
    "gemma4 with shared keys": (
        "gemma4_text",
        GEMMA4 | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": MIXED["layer_types"] * 2},
        [32, 64, 0, 0],
    ),
    "gpt_oss": ("gpt_oss", MIXED | {"max_position_embeddings": 131072}, [32, 32]),
    "phi3": ("phi3", PHI3, [24, 24]),
    "longrope": (
        "phi3",
        PHI3 | {"rope_parameters": LONGROPE, "hidden_size": 256, "original_max_position_embeddings": 128},
        [0, 0],
    ),
    "smollm3": ("smollm3", MIXED | {"no_rope_layers": [0, 1], "use_sliding_window": True}, [0, 32]),
    "qwen3_5": ("qwen3_5_text", QWEN35, [8]),
}


def family(name, **changes):
    model_type, settings, _ = FAMILIES[name]
    model = dense_model(model_type, **copy.deepcopy(settings) | changes)
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            parameter.data.normal_(2, 1)
        elif model_type == "gemma4_text" and key.endswith("q_norm.weight"):
            parameter.data.fill_(0.2)  # Its scores are not scaled.
    return model


def in_pieces(model, cache, ids, mask, ends):
    mask, parts = mask.to(model.device), []
    for start, end in zip([0, *ends], ends, strict=False):
        parts.append(logits(model, ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache))
    return torch.cat(parts, dim=1)[mask.bool().cpu()]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_its_own_cache(name):
    model, ids = family(name), token_ids(2, 80)
    inputs = ids, (torch.arange(80) >= torch.tensor([[0], [9]])).long(), [70, 71, 72, 80]
    expected = in_pieces(model, transformers.DynamicCache(config=model.config), *inputs)
    cache = unquantized(model)
    assert error(in_pieces(model, cache, *inputs), expected) < EXACT
    assert [len(layer._frequencies or ()) for layer in cache._paged] == FAMILIES[name][2]
    assert {layer._bits for layer in Cache(model)._paged} == {(None if name == "longrope" else 8, 8)}
    assert torch.equal(in_pieces(model, transformers.DynamicCache(config=model.config), *inputs), expected)


@pytest.mark.parametrize("name", ["gemma2", "gemma4 with shared keys", "gpt_oss", "phi3", "qwen3_5"])
def test_a_family_in_8_bits(device, name):
    changes = {"num_experts_per_tok": 3} if name == "gpt_oss" else {}  # Rounding cannot change the routing.
    model = family(name, initializer_range=0.05, **changes).to(device, torch.float16)
    inputs = IDS, LEFT_PADDED, [8, 9, 12]
    expected = in_pieces(model, transformers.DynamicCache(config=model.config), *inputs)
    assert 0 < error(in_pieces(model, Cache(model), *inputs), expected) < 3e-2


@pytest.mark.parametrize("name", ["gemma4 with shared keys", "gpt_oss", "qwen3_5"])
def test_generating(name):
    model = family(name)
    beams = {"inputs": IDS, "attention_mask": LEFT_PADDED, "num_beams": 2}
    drafts = {"inputs": IDS[:1, :4].repeat(1, 3), "prompt_lookup_num_tokens": 3}
    for options in (beams, drafts):
        expected = model.generate(max_new_tokens=5, **options)
        found = model.generate(max_new_tokens=5, past_key_values=unquantized(model), **options)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt_oss", "phi3", "qwen3_5"])
def test_large_key_channels_that_turn_quickly_stay_exact(name):
    model, ids = family(name), token_ids(1, 40)
    layer = 1 if name == "qwen3_5" else 0
    attention = model.model.layers[layer].self_attn
    source = next(
        getattr(attention, part) for part in ("k_norm", "k_proj", "qkv_proj") if hasattr(attention, part)
    )
    channels = torch.arange(64) < 2
    source.register_forward_hook(lambda module, inputs, out: out + 300 * channels.repeat(out.shape[-1] // 64))
    cache, theirs = Cache(model), transformers.DynamicCache(config=model.config)
    for each in (theirs, cache):
        logits(model, ids, past_key_values=each)
    expected = theirs.layers[layer].keys[0].transpose(0, 1)  # With a window, only the last ones.
    keys = torch.from_numpy(cache.layers[layer].pages.dequantize(0)[0])[-len(expected) :]
    assert (keys - expected).square().mean().sqrt() < 0.02


def test_a_window_gives_pages_back_and_refuses_a_crop_to_them():
    model, ids = family("gemma3", layer_types=MIXED["layer_types"][::-1]), token_ids(1, 250)
    cache, expected = unquantized(model), logits(model, ids)
    in_pieces(model, cache, ids, torch.ones_like(ids), list(range(50, 251, 50)))
    full, windowed = (layer.pages for layer in cache.layers)
    assert windowed.nbytes < 0.8 * full.nbytes
    with pytest.raises(halfbyte.ArgumentError, match=r"the window .* has given back"):
        cache.crop(-100)
    assert (cache.get_seq_length(), full.lengths) == (250, [250])
    cache.crop(-50)
    assert error(logits(model, ids[:, 200:], past_key_values=cache), expected[:, 200:]) < EXACT


def test_padding_inside_a_window_is_exact_or_refused():
    model, columns = family("mistral"), torch.arange(12).expand(3, -1)
    at_the_end = (columns < 4) | (columns == 4) & LEFT_PADDED.bool()
    inside_the_first = (columns != 2) & (columns < 5)
    for mask in (at_the_end, inside_the_first):
        expected = logits(model, IDS, attention_mask=mask)[mask]
        assert error(in_pieces(model, unquantized(model), IDS, mask, [4, 12]), expected) < EXACT
    with pytest.raises(halfbyte.UnsupportedError, match=r"sliding window of 5 .* no padding between"):
        in_pieces(model, unquantized(model), IDS, (columns != 2) & (columns < 6), [4, 12])


def test_recurrent_states_are_selected_and_cannot_go_back():
    model = family("qwen3_5")
    cache, expected = unquantized(model), logits(model, IDS)
    logits(model, IDS[:, :8], past_key_values=cache)
    assert cache.nbytes > cache.layers[1].pages.nbytes
    with pytest.raises(halfbyte.UnsupportedError, match="crop: the recurrent layers have no state from 2"):
        cache.crop(-2)
    with pytest.raises(halfbyte.ArgumentError, match="expected 3 sequences"):
        logits(model, IDS[:1, 8:], past_key_values=cache)
    cache.batch_select_indices([2, 0])
    assert error(logits(model, IDS[[2, 0], 8:11], past_key_values=cache), expected[[2, 0], 8:11]) < EXACT

    hook = model.model.layers[1].register_forward_pre_hook(lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logits(model, IDS[[2, 0], 11:], past_key_values=cache)
    hook.remove()
    with pytest.raises(halfbyte.ArgumentError, match=r"changed its recurrent layers; call reset\(\)"):
        logits(model, IDS[[2, 0], 11:], past_key_values=cache)
    cache.reset()
    assert error(logits(model, IDS, past_key_values=cache), expected) < EXACT


def test_positions_of_images_need_unquantized_keys():
    model = family("qwen3_5")
    positions = torch.arange(12).expand(3, 3, -1) // torch.tensor([1, 2, 3])[:, None, None]
    expected = logits(model, IDS, position_ids=positions)
    assert (
        error(logits(model, IDS, position_ids=positions, past_key_values=unquantized(model)), expected)
        < EXACT
    )
    with pytest.raises(halfbyte.UnsupportedError, match=r"position_ids: .* key_bits=None"):
        logits(model, IDS, position_ids=positions, past_key_values=Cache(model))


@pytest.mark.parametrize(("name", "rotates"), [("gemma3", True), ("qwen3_5", False)])
def test_text_in_a_model_with_vision(name, rotates):
    vision = {"hidden_size": 32, "intermediate_size": 32}
    if name == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "patch_size": 2}
    text = copy.deepcopy(SIZES | FAMILIES[name][1])
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model, inputs = (
        transformers.AutoModelForImageTextToText.from_config(config).eval(),
        (IDS, LEFT_PADDED, [8, 9, 12]),
    )
    expected = in_pieces(model, transformers.DynamicCache(config=config), *inputs)
    cache = unquantized(model)
    if name == "gemma3":
        with pytest.raises(halfbyte.UnsupportedError, match="no token types"):
            logits(model, IDS, token_type_ids=torch.ones_like(IDS), past_key_values=cache)
    assert error(in_pieces(model, cache, *inputs), expected) < EXACT
    assert bool(cache.layers[1]._frequencies) is rotates
    assert torch.equal(in_pieces(model, transformers.DynamicCache(config=config), *inputs), expected)

    twin, options = copy.deepcopy(model), {"attention_mask": LEFT_PADDED, "max_new_tokens": 4}
    found = twin.generate(IDS, past_key_values=unquantized(twin), **options)
    assert torch.equal(found, model.generate(IDS, **options))


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_prepared_model_still_compiles_whole(name):
    model = family(name)
    expected = logits(model, IDS, use_cache=False)
    Cache(model)
    model.compile(fullgraph=True, backend="eager")
    assert error(logits(model, IDS, use_cache=False), expected) < EXACT
