"""Models with a quantized KV cache."""

import numpy as np
import pytest
from tiny_models import (
    TOLERANCES,
    expected_logits,
    on_every_device_and_dtype,
    random_ids,
    random_tensors,
    relative_error,
    tiny_config,
    write_model,
)

import halfbyte

pytestmark = pytest.mark.parametrize("width", ["int8", "int4"])

# The relative error of a stored row: normal elements reach about 2.6 deviations, and rounding is uniform.
ROW_ERRORS = {"int8": 2.6 / 128 / 12**0.5, "int4": 2.6 / 8 / 12**0.5}
PROMPTS = [random_ids(length, seed=length) for length in (1, 70, 5, 130, 60, 64, 20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    write_model(folder, tiny_config())
    return folder


@on_every_device_and_dtype
@pytest.mark.parametrize("changes", [{}, {"model_type": "qwen3", "head_dim": 128}], ids=["llama", "qwen3"])
def test_logits_have_the_error_of_the_rows(tmp_path, device, dtype, width, changes):
    config = tiny_config(**changes)
    tensors = write_model(tmp_path, config)
    ids = random_ids(150)
    logits = halfbyte.load(tmp_path, device, dtype, kv_cache=width).logits(ids)
    error = relative_error(logits, expected_logits(config, tensors, ids))
    assert ROW_ERRORS[width] / 4 < error < 2 * ROW_ERRORS[width] + TOLERANCES[dtype]


@pytest.mark.parametrize("pairs", [[0, 1, 2, 3], [28, 29, 30, 31]], ids=["fast", "slow"])
def test_a_large_key_bias_costs_no_accuracy(tmp_path, device, width, pairs):
    """No query reads the biased channels, so they can do harm only through the cache."""
    config = tiny_config(model_type="qwen2")
    ids = random_ids(200)
    errors = []
    for bias in (0, 300):
        tensors = random_tensors(config)
        for name, values in tensors.items():
            if "q_proj" in name:
                values.reshape(4, 2, 32, -1)[:, :, pairs] = 0
            elif name.endswith("k_proj.bias"):
                values.reshape(2, 64)[:, pairs] += bias
        write_model(tmp_path / str(bias), config, tensors)
        logits = halfbyte.load(tmp_path / str(bias), device, kv_cache=width).logits(ids)
        errors.append(relative_error(logits, expected_logits(config, tensors, ids)))
    assert errors[1] < 2 * errors[0]


def test_logits_do_not_depend_on_the_chunk(folder, device, width):
    whole, *pieces = (
        halfbyte.load(folder, device, kv_cache=width, batch_invariant=True, prefill_chunk=chunk).logits(
            PROMPTS[3]
        )
        for chunk in (256, 1, 37)
    )
    for logits in pieces:
        np.testing.assert_array_equal(logits, whole)


@pytest.mark.parametrize("head_size", [64, 128])
def test_memory_at_4096_tokens(tmp_path, device, width, head_size):
    write_model(tmp_path, tiny_config(head_dim=head_size, max_position_embeddings=4096))

    def memory(kv_cache):
        model = halfbyte.load(tmp_path, device, "float16", kv_cache=kv_cache)
        model.generate([1] * 4096, 1)
        return model._engine.memory_use()

    plain, quantized = memory(None), memory(width)
    assert plain.cache_bytes == 4096 * 2 * 2 * 2 * head_size * 2
    assert quantized.cache_bytes <= {"int8": 0.55, "int4": 0.32}[width] * plain.cache_bytes
    assert quantized.buffer_bytes <= plain.buffer_bytes


def test_requests_wait_for_pages_and_reuse_them(folder, device, width):
    roomy = halfbyte.load(folder, device, kv_cache=width, batch_invariant=True)
    tight = halfbyte.load(folder, device, kv_cache=width, batch_invariant=True, max_cache_tokens=256)
    alone = [roomy.generate(prompt, 12) for prompt in PROMPTS]
    assert tight.generate(PROMPTS, 12) == alone
    assert roomy.generate(PROMPTS, 12) == alone
    assert tight._engine.memory_use().cache_bytes < roomy._engine.memory_use().cache_bytes


def test_prompts_are_admitted_while_another_runs(folder, device, width):
    model = halfbyte.load(folder, device, kv_cache=width, batch_invariant=True, max_cache_tokens=256)
    expected = model.generate(PROMPTS[2], 150)
    short = [random_ids(10, seed) for seed in range(5)]
    alone = [model.generate(prompt, 4) for prompt in short]

    # The five and the stream share four pages.
    stream = model.stream(PROMPTS[2], 150)
    first = next(stream)
    assert model.generate(short, 4) == alone
    assert stream.finish_reason is None
    assert [first, *stream] == expected


def test_a_request_that_cannot_fit_fails_alone(folder, device, width):
    model = halfbyte.load(folder, device, kv_cache=width, batch_invariant=True, max_cache_tokens=128)
    expected = model.generate(PROMPTS[4], 20)
    stream = model.stream(PROMPTS[4], 20)
    first = next(stream)
    with pytest.raises(halfbyte.OutOfMemoryError, match="max_cache_tokens"):
        model.stream(PROMPTS[3], 1)
    assert [first, *stream] == expected
    assert model.generate(PROMPTS[4], 20) == expected
