"""What a KvCache stores and computes, and the memory that it takes."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import halfbyte
import kv_oracle as oracle
from halfbyte import KvCache
from kv_oracle import frequencies_of, relative_error

# Four unit roundoffs: the query, the probabilities and the output are each rounded.
TOLERANCE = {np.float16: 4 * 2.0**-11, ml_dtypes.bfloat16: 4 * 2.0**-8}
CHANNELS = {"fast": [0, 1, 66, 67], "middle": [20, 25, 94, 99], "slow": [60, 61, 126, 127]}


def normal(seed, *shape, dtype=np.float16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def stored(cache):
    return [np.stack(cache.dequantize(s)) for s in range(len(cache.lengths))]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_attends_to_what_is_stored(cache, out, queries, counts, frequencies):
    ends = np.cumsum(counts)
    for s in np.flatnonzero(counts):
        rows = slice(ends[s] - counts[s], ends[s])
        expected = oracle.attention(queries[rows], *cache.dequantize(s), frequencies)
        assert relative_error(out[rows], expected) < TOLERANCE[queries.dtype.type]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("head_size", [64, 96, 128, 256, 512])
def test_storage_follows_the_page_format(device, head_size, bits):
    frequencies = frequencies_of(head_size)
    keys, values = normal(0, 2, 150, 2, head_size)
    keys[:, 1, [0, 7, -1]] += 100
    cache = KvCache(
        1, 2, head_size, key_bits=bits, value_bits=bits, rope_frequencies=frequencies, device=device
    )
    cache.append(keys, values)
    found_keys, found_values = cache.dequantize(0)

    # In float32 a few elements fall on the other side of a tie, which moves them by one step.
    expected, step = oracle.round_rows(values, bits)
    assert np.all(np.abs(found_values - expected) <= 1.001 * step)
    assert np.mean(np.abs(found_values - expected) > 0.001 * step) < 0.002
    expected = oracle.round_keys(keys, bits, frequencies)
    rounding = np.linalg.norm(expected - oracle.rotate(keys, frequencies))
    assert np.linalg.norm(found_keys - expected) < 0.1 * rounding


@pytest.mark.parametrize(
    ("key_bits", "value_bits", "query_heads", "kv_heads", "head_size", "dtype", "rope"),
    [
        (16, 16, 4, 2, 64, np.float16, True),
        (8, 8, 8, 1, 128, np.float16, True),
        (4, 4, 2, 2, 96, np.float16, False),
        (8, 4, 6, 2, 128, ml_dtypes.bfloat16, True),
        (16, 4, 2, 1, 256, np.float16, True),
    ],
)
def test_uneven_sequences(device, key_bits, value_bits, query_heads, kv_heads, head_size, dtype, rope):
    frequencies = frequencies_of(head_size) if rope else None
    options = {
        "key_bits": key_bits,
        "value_bits": value_bits,
        "dtype": dtype,
        "rope_frequencies": frequencies,
    }
    fused, apart = (KvCache(3, kv_heads, head_size, device=device, **options) for _ in range(2))
    for seed, counts in enumerate([[130, 0, 63], [1, 1, 1], [0, 1, 1], [3, 70, 0]]):
        queries = normal(seed, sum(counts), query_heads, head_size, dtype=dtype)
        keys, values = normal(seed + 10, 2, sum(counts), kv_heads, head_size, dtype=dtype)
        out = fused.append_and_attend(queries, keys, values, counts)
        assert (out.shape, out.dtype) == (queries.shape, queries.dtype)
        assert_attends_to_what_is_stored(fused, out, queries, counts, frequencies)
        apart.append(keys, values, counts)
        assert_attends_to_what_is_stored(apart, apart.attend(queries, counts), queries, counts, frequencies)
    assert fused.lengths == [134, 72, 65]
    assert_same(stored(fused), stored(apart))


def test_float32_is_kept_exactly():
    queries, keys, values = normal(0, 3, 70, 2, 10, dtype=np.float32)
    cache = KvCache(1, 2, 10, key_bits=32, value_bits=32, dtype="float32")
    out = cache.append_and_attend(queries, keys, values)
    assert_same(cache.dequantize(0), (keys, values))
    assert relative_error(out, oracle.attention(queries, keys, values)) < 1e-6


def test_wide_heads_and_a_long_context(device):
    frequencies = frequencies_of(256)
    cache = KvCache(1, 4, 256, rope_frequencies=frequencies, device=device)
    cache.append(*normal(0, 2, 2047, 4, 256))
    queries = normal(1, 1, 8, 256)
    out = cache.append_and_attend(queries, *normal(2, 2, 1, 4, 256))
    assert cache.device.startswith(device)
    assert_attends_to_what_is_stored(cache, out, queries, [1], frequencies)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rope", [False, True])
@pytest.mark.parametrize("channels", CHANNELS)
def test_large_key_channels_cost_no_accuracy(device, channels, rope, bits):
    frequencies = frequencies_of(128) if rope else None
    queries = normal(0, 64, 8, 128)

    def errors(bias):
        keys, values = normal(1, 2, 256, 4, 128)
        keys[..., CHANNELS[channels]] += bias
        cache = KvCache(1, 4, 128, key_bits=bits, value_bits=16, rope_frequencies=frequencies, device=device)
        cache.append(keys, values)
        exact = oracle.rotate(keys, frequencies)
        expected = oracle.attention(queries, exact, values, frequencies)
        return np.array(
            [
                np.sqrt(np.mean((cache.dequantize(0)[0] - exact) ** 2)),
                relative_error(cache.attend(queries), expected),
                relative_error(cache.attend(queries[-1:]), expected[-1:]),
            ]
        )

    plain = errors(0)
    assert np.all(plain < 3 * 2.0**-bits)
    assert np.all(errors(300) <= 2 * plain)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_storage_depends_on_neither_splits_nor_padding(device, bits):
    options = {"key_bits": bits, "value_bits": bits, "rope_frequencies": frequencies_of(64), "device": device}
    keys, values = normal(0, 2, 3, 140, 2, 64)
    keys[..., 3] += 300
    mask = np.arange(140) >= np.array([[0], [75], [139]])  # Left padding.
    keys[~mask] = values[~mask] = np.nan

    expected = []
    for s in range(3):
        alone = KvCache(1, 2, 64, **options)
        alone.append(keys[s, mask[s]], values[s, mask[s]])
        expected += stored(alone)
    assert all(np.isfinite(sequence).all() for sequence in expected)
    for cuts in ([], [1, 63, 65, 100], range(1, 140)):
        cache = KvCache(3, 2, 64, **options)
        for k, v, real in zip(*(np.split(x, cuts, axis=1) for x in (keys, values, mask)), strict=True):
            cache.append(k[real], v[real], real.sum(axis=1))
        assert_same(stored(cache), expected)


def test_batch_invariant_outputs(device):
    queries, keys, values = normal(0, 3, 2, 70, 2, 64)
    together = KvCache(2, 2, 64, device=device, batch_invariant=True).append_and_attend(queries, keys, values)
    alone = KvCache(1, 2, 64, device=device, batch_invariant=True)
    parts = [alone.append_and_attend(queries[1, t], keys[1, t], values[1, t]) for t in np.s_[:69, 69:]]
    np.testing.assert_array_equal(np.concatenate(parts), together[1])


@pytest.mark.parametrize("bits", [8, 4])
def test_edits_keep_what_is_stored(device, bits):
    frequencies = frequencies_of(64)
    cache = KvCache(2, 2, 64, key_bits=bits, value_bits=bits, rope_frequencies=frequencies, device=device)
    keys, values = normal(0, 2, 2, 40, 2, 64)
    keys[1, ..., 0] += 300
    cache.append(keys, values)
    first, second = stored(cache)
    for edit, argument, expected in [
        (cache.select, [1, 0], [second, first]),
        (cache.select, [1], [first]),
        (cache.select, [0, 0], [first, first]),
        (cache.crop, 20, [first[:, :20]] * 2),
        (cache.crop, [50, 7], [first[:, :20], first[:, :7]]),
    ]:
        edit(argument)
        assert cache.lengths == [sequence.shape[1] for sequence in expected]
        assert_same(stored(cache), expected)
        queries = normal(1, len(expected), 4, 64)
        assert_attends_to_what_is_stored(
            cache, cache.attend(queries), queries, [1] * len(expected), frequencies
        )


@settings(max_examples=25, deadline=None)
@given(data=st.data())
def test_any_history_equals_one_append(device, data):
    options = {"key_bits": 4, "rope_frequencies": frequencies_of(64), "device": device}
    cache = KvCache(2, 1, 64, **options)
    history = [np.empty((2, 0, 1, 64), np.float16)] * 2
    for seed in range(6):
        sizes = st.lists(st.sampled_from([0, 1, 30, 64, 100]), min_size=len(history), max_size=len(history))
        if data.draw(st.booleans()):
            lengths = data.draw(sizes)
            cache.crop(lengths)
            history = [old[:, :length] for old, length in zip(history, lengths, strict=True)]
        counts = data.draw(sizes)
        new = normal(seed, 2, sum(counts), 1, 64)
        new[0, ..., seed] += 50
        cache.append(*new, counts)
        parts = np.split(new, np.cumsum(counts)[:-1], axis=1)
        history = [np.concatenate(pair, axis=1) for pair in zip(history, parts, strict=True)]
        indices = data.draw(st.lists(st.integers(0, len(history) - 1), min_size=1, max_size=4))
        cache.select(indices)
        history = [history[index] for index in indices]
    fresh = KvCache(len(history), 1, 64, **options)
    fresh.append(*np.concatenate(history, axis=1), [old.shape[1] for old in history])
    assert_same(stored(cache), stored(fresh))


def test_beams_share_their_prompt(device):
    cache = KvCache(1, 2, 64, device=device)
    cache.append(*normal(0, 2, 1000, 2, 64))
    prompt_bytes = cache.nbytes
    cache.select([0] * 4)
    for step in range(10):
        cache.append(*normal(step, 2, 4, 2, 64))
        cache.select([1, 1, 0, 3])
    assert cache.nbytes < 1.01 * prompt_bytes * (16 + 3) / 16  # Only the last of 16 pages is copied.


@pytest.mark.parametrize(("bits", "share"), [(8, 0.55), (4, 0.32)])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("piece", [4096, 32])
def test_memory(device, piece, head_size, bits, share):
    cache = KvCache(2, 2, head_size, key_bits=bits, value_bits=bits, device=device)
    keys = normal(0, 2, piece, 2, head_size)
    for _ in range(4096 // piece):
        cache.append(keys, keys)
    assert bits / 16 < cache.nbytes / (2 * 2 * 4096 * 2 * head_size * 2) <= share


PEAK_SCRIPT = """
import re, sys
import numpy as np
import halfbyte

def taken():
    if sys.argv[1] == "cpu":
        return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    sys.path.append(sys.argv[2])
    import memory
    return memory.gpu_bytes(memory.USED_MOST)

def run(tokens):
    cache = halfbyte.KvCache(1, 32, 128, device=sys.argv[1])
    cache.reserve(tokens)
    while cache.lengths[0] < tokens - 10:
        cache.append(x, x)
    for _ in range(10):
        assert np.isfinite(cache.append_and_attend(x[:1], x[:1], x[:1])).all()

x = np.random.default_rng(0).standard_normal((10, 32, 128)).astype(np.float16)
run(20)
before = taken()
run(int(sys.argv[3]))
print(taken() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_while_decoding(device):
    tokens = 6000 if device == "cpu" else 3600  # From 32 MiB on, a GPU's pages are outside the counted pool.
    command = [sys.executable, "-c", PEAK_SCRIPT, device, Path(__file__).parent, str(tokens)]
    assert 0.45 < int(subprocess.check_output(command)) / (2 * tokens * 32 * 128 * 2) <= 0.55


def test_a_cache_keeps_its_sequences_as_it_becomes_a_mapping_and_grows_on(device):
    cache = KvCache(1, 32, 128, device=device)
    keys, values = normal(0, 2, 70, 32, 128)
    cache.append(keys, values)
    before, out = stored(cache), cache.attend(keys[-1:])
    for tokens in (4500, 9000):
        cache.reserve(tokens)
        assert 2**25 < tokens * 2 * 32 * 128 < cache.nbytes < 0.55 * tokens * 2 * 32 * 128 * 2 + 2**21
        assert_same(stored(cache), before)
        np.testing.assert_array_equal(cache.attend(keys[-1:]), out)


def test_a_full_cache_keeps_its_sequences(device):
    page_bytes = 2 * (2 * 64 * (64 + 4) + 128)
    cache = KvCache(1, 2, 64, max_bytes=3 * page_bytes, device=device)
    keys, values = normal(0, 2, 200, 2, 64)
    cache.append(keys[:100], values[:100])
    cache.select([0, 0, 0])
    before = stored(cache)
    for call in (
        lambda: cache.append(keys[:2], values[:2], [1, 0, 1]),  # Two copies of the shared page.
        lambda: cache.append_and_attend(keys, keys, values, [0, 200, 0]),
        lambda: cache.reserve(128),
    ):
        with pytest.raises(halfbyte.OutOfMemoryError, match=r"^the KV cache is full: .* may have 3$"):
            call()
        assert_same(stored(cache), before)
    cache.select([0, 1])
    cache.append(keys[:2], values[:2])
    assert_same([sequence[:, :100] for sequence in stored(cache)], before[:2])


def test_running_out_of_memory_keeps_the_sequences(device):
    cache = KvCache(1, 512, 256, device=device)
    cache.append(*normal(0, 2, 1, 512, 256))
    before = stored(cache)
    with pytest.raises(halfbyte.OutOfMemoryError, match=r"^the KV cache is full: out of"):
        cache.reserve(2**30)  # More than an address space.
    assert_same(stored(cache), before)


def test_qwens_keys_and_values(device, fixtures):
    tensors = load_file(fixtures / "llm/kv/qwen_kv_f16.safetensors")
    queries, keys, values = (tensors[name].swapaxes(1, 2) for name in ("query", "k", "v"))
    cache = KvCache(keys.shape[0], *keys.shape[2:], device=device)
    for chunk in np.s_[:34, 34:35, 35:36, 36:]:
        cache.append(keys[:, chunk], values[:, chunk])
    out = cache.attend(queries)

    qwens = [
        (tensors[f"{name}_scale"] * (tensors[f"{name}_codes"] - tensors[f"{name}_zero"].astype(np.float64)))
        for name in "kv"
    ]
    for s in range(len(keys)):
        ours, theirs = cache.dequantize(s), [x[s].swapaxes(0, 1) for x in qwens]
        assert relative_error(out[s], oracle.attention(queries[s], *ours)) < TOLERANCE[np.float16]
        for found, other, exact in zip(ours, theirs, (keys[s], values[s]), strict=True):
            exact = exact.astype(np.float64)
            assert relative_error(found, exact) < relative_error(other, exact)
        exact = oracle.attention(queries[s], keys[s], values[s])
        assert relative_error(out[s], exact) < relative_error(oracle.attention(queries[s], *theirs), exact)
