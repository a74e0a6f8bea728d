"""A KvCache with any options, through any history of appends, forks and cuts, against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import kv_oracle as oracle
from accuracy import DTYPES
from halfbyte import KvCache
from kv_oracle import PAGE_TOKENS, frequencies_of, relative_error
from test_kv_cache import TOLERANCE, normal

COUNTS = st.sampled_from([0, 1, 1, 1, 2, 5, 31, 63, 64, 65, 150])


class History:
    """A cache, beside each sequence's exact keys and values."""

    def __init__(self, device, data):
        def pick(*options):
            return data.draw(st.sampled_from(options))

        self.dtype = DTYPES[pick("float16", "bfloat16")]
        self.size = pick(64, 96, 128, 256, 512, *([34, 80, 200] if device == "cpu" else []))
        self.kv_heads = pick(1, 2, 3)
        self.heads = self.kv_heads * pick(1, 2, 3, 7, 8, 17)
        self.bits = pick(4, 8, 16), pick(4, 8, 16)
        turned = pick(0, 4, 32, self.size)
        self.frequencies = frequencies_of(turned) if turned else None
        sinks = np.resize([3.0, -np.inf, 0, 6], self.heads).tolist()
        self.options = {
            "scale": pick(None, 0.01, 1.5 * self.size**-0.5),
            "window": pick(None, None, 1, 2, 40, 63, 64, 65, 129),
            "soft_cap": pick(None, 0.5, 50),
            "sinks": pick(None, sinks),
        }
        self.exact = [np.empty((2, 0, self.kv_heads, self.size), self.dtype)] * pick(1, 2, 5)
        self.shortest = [0] * len(self.exact)  # What a window allows each to be cut back to.
        self.cache = KvCache(
            len(self.exact),
            self.kv_heads,
            self.size,
            key_bits=self.bits[0],
            value_bits=self.bits[1],
            dtype=np.dtype(self.dtype).name,
            device=device,
            rope_frequencies=self.frequencies,
            batch_invariant=pick(False, True),
            **self.options,
        )

    def append(self, seed, counts, fused):
        parts = normal(seed, sum(counts), self.heads + 2 * self.kv_heads, self.size, dtype=self.dtype)
        queries, keys, values = np.split(parts, [self.heads, self.heads + self.kv_heads], axis=1)
        if fused:
            out = self.cache.append_and_attend(queries, keys, values, counts)
        else:
            self.cache.append(keys, values, counts)
            out = self.cache.attend(queries, counts)
        for s, end in enumerate(np.cumsum(counts)):
            rows = slice(end - counts[s], end)
            self.shortest[s] = self.exact[s].shape[1] if self.options["window"] else 0
            self.exact[s] = np.concatenate([self.exact[s], np.stack([keys[rows], values[rows]])], axis=1)
            if counts[s]:
                self._check(s, queries[rows], out[rows])

    def crop(self, lengths):
        lengths = [
            length and max(length, least) for length, least in zip(lengths, self.shortest, strict=True)
        ]
        self.cache.crop(lengths)
        self.exact = [exact[:, :length] for exact, length in zip(self.exact, lengths, strict=True)]

    def select(self, indices):
        self.cache.select(indices)
        self.exact, self.shortest = ([old[i] for i in indices] for old in (self.exact, self.shortest))

    def _check(self, s, queries, out):
        """What is stored is near what was appended, and each token's output follows from what is stored."""
        held, (keys, values) = self.cache.dequantize(s), self.exact[s]
        oldest = max(len(keys) - len(queries) - (self.options["window"] or len(keys)) + 1, 0)
        kept = slice(oldest // PAGE_TOKENS * PAGE_TOKENS, None)
        exact = oracle.rotate(keys, self.frequencies), values.astype(np.float64)
        for found, expected, bits in zip(held, exact, self.bits, strict=True):
            # A step is the largest of a row, which is below five deviations, over half of the codes.
            bound = max(5 * 2.0**-bits, TOLERANCE[self.dtype])
            assert max(map(relative_error, found[kept], expected[kept])) < bound
        expected = oracle.attention(queries, *held, self.frequencies, **self.options)
        assert relative_error(out, expected) < TOLERANCE[self.dtype]
        # Beside a sink, a token's error may be that of one score, which nothing averages.
        assert max(map(relative_error, out, expected)) < 2 * TOLERANCE[self.dtype]


@settings(max_examples=2 * settings.default.max_examples)
@given(data=st.data())
def test_any_options_and_history(device, data):
    history = History(device, data)

    def for_each_sequence(numbers):
        return data.draw(st.lists(numbers, min_size=len(history.exact), max_size=len(history.exact)))

    for seed in range(4):
        decodes = seed > 0 and data.draw(st.booleans())
        history.append(seed, for_each_sequence(st.just(1) if decodes else COUNTS), data.draw(st.booleans()))
        if data.draw(st.booleans()):
            history.select(
                data.draw(st.lists(st.integers(0, len(history.exact) - 1), min_size=1, max_size=4))
            )
        if data.draw(st.booleans()):
            history.crop(for_each_sequence(st.sampled_from([0, 1, 30, 63, 64, 65, 128, 1000])))
        assert history.cache.lengths == [exact.shape[1] for exact in history.exact]
