"""Models of any sizes, types and chunks against NumPy."""

import numpy as np
import tiny_models
import tiny_rwkv
from hypothesis import given
from hypothesis import strategies as st
from test_rwkv_logits import TOLERANCES as RWKV_TOLERANCES
from tiny_models import random_ids, relative_error

import halfbyte
from accuracy import DTYPES

prompts = st.lists(st.builds(random_ids, st.integers(1, 70), st.integers(0, 9)), min_size=1, max_size=4)


def load(path, device, data):
    dtype = data.draw(st.sampled_from(list(DTYPES) if device == "cpu" else ["float16", "bfloat16"]))
    chunk, batch = data.draw(st.integers(1, 80)), data.draw(st.integers(1, 4))
    return halfbyte.load(path, device, dtype, prefill_chunk=chunk, max_batch=batch)


def stored_in_any_type(tensors, data):
    dtype = data.draw(st.sampled_from(list(DTYPES.values())))
    return {name: values.astype(np.float32).astype(dtype) for name, values in tensors.items()}


def assert_follows(model, prompts, reference, tolerance):
    """A generated token may be any whose logit is within the error of the largest."""
    for prompt, tokens in zip(prompts, model.generate(prompts, 3, ignore_eos=True), strict=True):
        ids = prompt + tokens[:-1]
        expected = reference(ids)
        assert relative_error(model.logits(ids), expected) < tolerance
        assert (expected[-3:].max(1) - expected[[-3, -2, -1], tokens] < 6 * tolerance * expected.std()).all()


@given(prompts=prompts, data=st.data())
def test_any_decoder(tmp_path_factory, device, prompts, data):
    kv_heads = data.draw(st.integers(1, 3))
    config = tiny_models.tiny_config(
        model_type=data.draw(st.sampled_from(["llama", "mistral", "qwen2", "qwen3"])),
        vocab_size=data.draw(st.integers(256, 400)),
        hidden_size=data.draw(st.integers(33, 200)),
        intermediate_size=data.draw(st.integers(1, 300)),
        num_hidden_layers=data.draw(st.integers(1, 2)),
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * data.draw(st.integers(1, 3)),
        head_dim=data.draw(st.sampled_from([64, 96, 128, 256])),
        tie_word_embeddings=data.draw(st.booleans()),
        sliding_window=None,
    )
    folder, tensors = (
        tmp_path_factory.mktemp("any"),
        stored_in_any_type(tiny_models.random_tensors(config), data),
    )
    tiny_models.write_model(folder, config, tensors)
    model = load(folder, device, data)
    tolerance = tiny_models.TOLERANCES[model.dtype]
    assert_follows(model, prompts, lambda ids: tiny_models.expected_logits(config, tensors, ids), tolerance)


@given(prompts=prompts, data=st.data())
def test_any_rwkv(tmp_path_factory, device, prompts, data):
    layers, heads, inner, vocabulary = (
        data.draw(st.integers(*limits)) for limits in ((1, 2), (1, 3), (1, 300), (256, 400))
    )
    tensors = stored_in_any_type(tiny_rwkv.random_tensors(layers, 64 * heads, inner, vocabulary), data)
    model = load(tiny_rwkv.write_pth(tmp_path_factory.mktemp("any") / "model.pth", tensors), device, data)
    tolerance = RWKV_TOLERANCES[model.dtype]
    assert_follows(model, prompts, lambda ids: tiny_rwkv.reference(tensors, ids)[0], tolerance)
