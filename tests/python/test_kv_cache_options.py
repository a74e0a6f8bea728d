"""A KvCache with a scale, a window, a soft cap, sinks, partial rope or heads of 512."""

import numpy as np
import pytest

import halfbyte
import kv_oracle as oracle
from halfbyte import KvCache
from kv_oracle import frequencies_of, relative_error
from test_kv_cache import TOLERANCE, assert_same, normal, stored
from test_kv_cache_calls import only_gpu, torch_on

SINKS = [6.0, -np.inf, 2.0, 4.0]
OPTIONS = {
    "scale": {"scale": 0.2},
    "window of 1": {"window": 1},
    "window of 40": {"window": 40},
    "window of 129": {"window": 129},
    "soft cap": {"soft_cap": 1.5},
    "sinks": {"sinks": SINKS},
    "partial rope": {"turned": 16},
    "no rope": {"turned": 0},
    "heads of 512": {"head_size": 512},
    "all": {"scale": 0.1, "window": 100, "soft_cap": 3.0, "sinks": SINKS, "turned": 64, "head_size": 256},
}


class Checked:
    """A cache of 2 KV heads, whose outputs are compared with those of the oracle."""

    def __init__(self, device, sequences=2, bits=8, head_size=64, turned=None, **options):
        self.frequencies = None if turned == 0 else frequencies_of(turned or head_size)
        self.head_size, self.options = head_size, options
        self.cache = KvCache(
            sequences,
            2,
            head_size,
            key_bits=bits,
            value_bits=bits,
            rope_frequencies=self.frequencies,
            device=device,
            **options,
        )

    def inputs(self, seed, tokens):
        return np.split(normal(seed, tokens, 8, self.head_size), [4, 6], axis=1)

    def check(self, out, queries, counts):
        ends = np.cumsum(counts)
        for s in np.flatnonzero(counts):
            rows = slice(ends[s] - counts[s], ends[s])
            held = self.cache.dequantize(s)
            expected = oracle.attention(queries[rows], *held, self.frequencies, **self.options)
            assert relative_error(out[rows], expected) < TOLERANCE[np.float16]

    def step(self, seed, counts):
        queries, keys, values = self.inputs(seed, sum(counts))
        self.check(self.cache.append_and_attend(queries, keys, values, counts), queries, counts)

    def attend(self, counts):
        queries = self.inputs(99, sum(counts))[0]
        self.check(self.cache.attend(queries, counts), queries, counts)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("name", OPTIONS)
def test_prompts_and_decoding(device, name, bits):
    checked = Checked(device, bits=bits, **OPTIONS[name])
    for seed, counts in enumerate([[200, 63], [1, 1], [0, 1], [3, 70]]):
        checked.step(seed, counts)
    checked.attend([3, 70])
    checked.attend([1, 1])


@pytest.mark.parametrize("name", ["window of 40", "sinks", "all"])
def test_a_long_context(device, name):
    """A GPU splits it among blocks, and the sink must count once."""
    checked = Checked(device, 1, **OPTIONS[name])
    checked.cache.append(*checked.inputs(0, 1500)[1:])
    checked.step(1, [1])


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("name", ["partial rope", "heads of 512", "all"])
def test_what_is_stored(device, name, bits):
    checked = Checked(device, 1, bits, **OPTIONS[name])
    _, keys, values = checked.inputs(0, 70)
    checked.cache.append(keys, values)
    exact = oracle.rotate(keys, checked.frequencies), values.astype(np.float64)
    for found, expected in zip(checked.cache.dequantize(0), exact, strict=True):
        assert relative_error(found, expected) < max(3 * 2.0**-bits, 2.0**-11)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "window of 1"])
def test_large_key_channels_cost_no_accuracy(device, name, bits):
    def errors(bias):
        checked = Checked(device, 1, bits, **OPTIONS[name])
        queries, keys, values = checked.inputs(0, 200)
        channels = [0, 9, checked.head_size // 2 + 3, -1]  # Some turn quickly, and some slowly or not at all.
        keys[..., channels] += bias
        queries[..., channels] /= 300  # So the scores stay of a size at which all keys count.
        checked.cache.append(keys, values)
        exact = oracle.rotate(keys, checked.frequencies)
        expected = oracle.attention(queries, exact, values, checked.frequencies, **checked.options)
        return np.array(
            [
                np.sqrt(np.mean((checked.cache.dequantize(0)[0] - exact) ** 2)),
                relative_error(checked.cache.attend(queries), expected),
                relative_error(checked.cache.attend(queries[-1:]), expected[-1:]),
            ]
        )

    plain = errors(0)
    assert plain[0] < 3 * 2.0**-bits
    assert np.all(errors(300) <= 2 * plain)


def test_a_window_gives_its_pages_back(device):
    windowed, whole = Checked(device, window=100), Checked(device)
    sizes = []
    for seed in range(60):
        for checked in (windowed, whole):
            checked.cache.append(*checked.inputs(seed, 2 * 50)[1:])
        sizes.append(windowed.cache.nbytes)
    assert sizes[-1] - sizes[19] <= 2 * 32 * 4  # The tables have an entry for each page that there has been.
    assert sizes[-1] < whole.cache.nbytes * 5 / 47

    first = (2950 - 99) // 64 * 64  # The page where the last append's window starts.
    for found, expected in zip(stored(windowed.cache), stored(whole.cache), strict=True):
        assert not found[:, :first].any()
        np.testing.assert_array_equal(found[:, first:], expected[:, first:])
    windowed.attend([50, 50])


def test_a_window_goes_back_to_the_start_of_the_last_append(device):
    checked = Checked(device, window=65)
    cache = checked.cache
    checked.step(0, [256, 10])
    checked.step(1, [80, 1])
    before = stored(cache)
    with pytest.raises(halfbyte.ArgumentError, match=r"^queries: .* the window has given back"):
        checked.attend([81, 1])
    cache.select([1, 0])
    with pytest.raises(halfbyte.ArgumentError, match=r"^lengths: the window of sequence 1 has given back"):
        cache.crop([5, 255])
    cache.select([1, 0])
    assert_same(stored(cache), before)

    checked.attend([80, 11])
    cache.crop([256, 5])
    assert_same(stored(cache), [before[0][:, :256], before[1][:, :5]])
    checked.step(2, [1, 1])
    cache.crop([0, 6])
    checked.step(3, [70, 1])
    assert cache.lengths == [70, 7]


def test_beams_with_a_window(device):
    windowed, whole = Checked(device, window=70), Checked(device)
    for seed, indices in enumerate([[0, 0, 1], [2, 1, 1], [1], [0, 0, 0, 0], [3, 0], [1, 1]] * 2):
        queries, keys, values = windowed.inputs(seed, 45 * len(whole.cache.lengths))
        out = windowed.cache.append_and_attend(queries, keys, values)
        whole.cache.append(keys, values)
        expected = oracle.attention(queries[:45], *whole.cache.dequantize(0), whole.frequencies, window=70)
        assert relative_error(out[:45], expected) < TOLERANCE[np.float16]
        for checked in (windowed, whole):
            checked.cache.select(indices)


@pytest.mark.parametrize("window", [1, 63, 64, 130])
@pytest.mark.parametrize("tokens", [1, 37, 64])
def test_a_window_stays_within_what_was_reserved(device, window, tokens):
    checked = Checked(device, window=window)
    cache = checked.cache
    cache.append(*checked.inputs(0, 310)[1:], [300, 10])
    cache.reserve(2000)
    reserved = cache.nbytes
    while cache.lengths[0] < 1900:
        cache.advance(tokens)
    checked.step(1, [64, 64])
    assert cache.nbytes == reserved < 0.25 * 2 * 2000 * 2 * 2 * 64


@only_gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_graph_decodes_past_its_window(device, tokens):
    torch = torch_on(device)
    eager, replayed = (Checked(device, **OPTIONS["all"]) for _ in range(2))
    for checked in (eager, replayed):
        checked.cache.reserve(1000)
        checked.step(0, [60, 10])
    inputs = [torch.from_numpy(part.copy()).to(device) for part in eager.inputs(0, 2 * tokens)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = replayed.cache.append_and_attend(*inputs)

    for step in range(500 // tokens):
        parts = eager.inputs(step, 2 * tokens)
        for tensor, part in zip(inputs, parts, strict=True):
            tensor.copy_(torch.from_numpy(part))
        replayed.cache.advance(tokens)
        graph.replay()
        np.testing.assert_array_equal(out.cpu().numpy(), eager.cache.append_and_attend(*parts))
    replayed.check(out.cpu().numpy(), parts[0], [tokens] * 2)
    assert_same(stored(replayed.cache), stored(eager.cache))


def test_queries_need_a_sink_for_each_head(device):
    checked = Checked(device, sinks=[0, 0])
    with pytest.raises(halfbyte.ArgumentError, match=r"^queries: expected 2 heads, one for each sink"):
        checked.step(0, [1, 1])
    assert checked.cache.lengths == [0, 0]


@only_gpu
def test_a_gpu_turns_an_even_number_of_pairs(device):
    with pytest.raises(halfbyte.UnsupportedError, match=r"^rope_frequencies: expected an even number"):
        Checked(device, turned=6)
