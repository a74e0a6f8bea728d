"""Attention and the quantized page format in NumPy, written from their descriptions. Arrays are
[tokens, heads, head_size]."""

import numpy as np

PAGE_TOKENS = 64


def frequencies_of(head_size, base=1e6):
    return (base ** (-np.arange(0, head_size, 2) / head_size)).astype(np.float32)


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)


def rotate(x, frequencies, first=0):
    x = np.asarray(x, np.float64)
    if frequencies is None:
        return x
    angles = np.arange(first, first + len(x), dtype=np.float32)[:, None, None] * frequencies
    low, high, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    turned = (low + 1j * high) * np.exp(1j * angles.astype(np.float64))
    return np.concatenate([turned.real, turned.imag, rest], axis=-1)


def attention(queries, keys, values, frequencies=None, *, scale=None, window=None, soft_cap=None, sinks=None):
    """The queries are the last tokens. The keys are already rotated."""
    first = len(keys) - len(queries)
    group = queries.shape[1] // keys.shape[1]
    keys, values = (
        np.repeat(np.asarray(x, np.float64), group, axis=1).swapaxes(0, 1) for x in (keys, values)
    )
    scores = rotate(queries, frequencies, first).swapaxes(0, 1) @ keys.swapaxes(1, 2)
    scores *= scale or keys.shape[-1] ** -0.5
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    ages = np.arange(first, keys.shape[1])[:, None] - np.arange(keys.shape[1])
    scores = np.where((ages >= 0) & (ages < (window or np.inf)), scores, -np.inf)
    largest = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += np.exp(np.reshape(sinks, (-1, 1, 1)) - largest)
    return (weights / total @ values).swapaxes(0, 1)


def round_rows(x, bits):
    """The quantized rows, and each one's step."""
    x = np.asarray(x, np.float64)
    middle = 2 ** (bits - 1)
    smallest, largest = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
    scale = -np.where(largest >= -smallest, largest, smallest) / middle
    steps = np.divide(x, scale, out=np.zeros_like(x), where=scale != 0)
    return np.clip(np.rint(steps), -middle, middle - 1) * scale, np.abs(scale)


def hadamard(head_size):
    half = head_size // 2
    block = min(half & -half, 64)
    two = np.array([[1.0, 1], [1, -1]])
    inner = np.ones((1, 1))
    while len(inner) < block:
        inner = np.kron(two, inner)
    return np.kron(two, np.kron(np.eye(half // block), inner)) / np.sqrt(2 * block)


def round_keys(keys, bits, frequencies):
    """The keys as a cache holds them."""
    keys = np.asarray(keys, np.float64)
    firsts = keys[np.arange(len(keys)) // PAGE_TOKENS * PAGE_TOKENS]
    sizes = sum(half**2 for half in np.split(firsts, 2, axis=-1))
    ranked = np.sort(sizes, axis=-1)
    large = (sizes > 16 * ranked[..., sizes.shape[-1] // 2, None]) & (sizes >= ranked[..., -8, None])
    offsets = firsts * np.tile(large, 2)
    matrix = hadamard(keys.shape[-1])
    rounded, _ = round_rows(rotate(keys - offsets, frequencies) @ matrix, bits)
    return rounded @ matrix + rotate(offsets, frequencies)
