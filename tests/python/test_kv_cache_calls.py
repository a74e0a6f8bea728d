"""How a KvCache is called: array libraries, streams, graphs and wrong arguments."""

import numpy as np
import pytest

import halfbyte
from halfbyte import KvCache
from kv_oracle import frequencies_of
from test_kv_cache import assert_same, normal, stored
from test_linear import Foreign

only_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def torch_on(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


def new_cache(device, **options):
    return KvCache(2, 2, 64, rope_frequencies=frequencies_of(64), device=device, **options)


def test_views(device):
    fused = normal(0, 2, 5, 8, 64)
    parts = fused[:, :, :4], fused[:, :, 4:6], fused[:, :, 6:]
    expected = new_cache(device).append_and_attend(*(part.copy() for part in parts))
    for view in (
        lambda x: x,
        lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x.reshape(10, -1, 64),
    ):
        found = new_cache(device).append_and_attend(*map(view, parts))
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)


def test_no_tokens(device):
    cache, nothing = new_cache(device), normal(0, 2, 0, 2, 64)
    assert cache.append_and_attend(nothing, nothing, nothing).shape == nothing.shape
    assert cache.lengths == [0, 0]
    assert cache.dequantize(1)[0].shape == (0, 2, 64)


def test_other_dlpack_arrays(device):
    fused = normal(0, 2, 5, 6, 64)
    parts = np.split(fused, 3, axis=2)
    expected = new_cache(device).append_and_attend(*parts)
    cache = new_cache(device)
    cache.append(Foreign(parts[1]), Foreign(parts[2]))
    reference = new_cache(device)
    reference.append(*parts[1:])
    assert_same(stored(cache), stored(reference))
    np.testing.assert_array_equal(
        np.from_dlpack(new_cache(device).append_and_attend(*map(Foreign, parts))), expected
    )
    for view in (parts[0][:, :3], fused[:, :, ::3]):
        with pytest.raises(halfbyte.ArgumentError, match=r"^queries: expected evenly spaced"):
            cache.attend(Foreign(view))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pytorch(device, dtype):
    torch = torch_on(device)
    parts = normal(0, 3, 2, 2, 5, 64).astype(dtype).swapaxes(2, 3)
    tensors = torch.from_numpy(parts.astype(np.float32)).to(device, getattr(torch, dtype))
    out = new_cache(device, dtype=tensors.dtype).append_and_attend(*tensors)
    assert (out.dtype, out.device) == (tensors.dtype, tensors.device)
    expected = new_cache(device, dtype=dtype).append_and_attend(*parts)
    np.testing.assert_array_equal(out.float().cpu().numpy(), expected.astype(np.float32))


@only_gpu
def test_cupy(device):
    cupy = pytest.importorskip("cupy")
    parts = normal(0, 3, 2, 5, 2, 64)
    out = new_cache(device).append_and_attend(*cupy.asarray(parts))
    np.testing.assert_array_equal(out.get(), new_cache(device).append_and_attend(*parts))


@only_gpu
def test_calls_follow_a_stream_and_do_not_wait(device):
    torch = torch_on(device)
    steps = normal(0, 70, 3, 2, 1, 2, 64)
    eager, queued = new_cache(device), new_cache(device)
    for cache in (eager, queued):
        cache.reserve(70)
    expected = [eager.append_and_attend(*step) for step in steps]

    source, stream = torch.from_numpy(steps).cuda(), torch.cuda.Stream()
    late = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm = [queued.append_and_attend(*step) for step in late]  # Fills PyTorch's pool for this stream.
        del warm
        queued.crop(0)
        torch.cuda._sleep(1_000_000_000)
        late.copy_(source)
    found = [queued.append_and_attend(*step, stream=stream) for step in late]
    assert not stream.query()
    stream.synchronize()
    assert_same([out.cpu().numpy() for out in found], expected)


@only_gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_graph_decodes(device, tokens):
    torch = torch_on(device)
    eager, replayed = new_cache(device), new_cache(device)
    for cache in (eager, replayed):
        cache.reserve(128)
        cache.append(*normal(0, 2, 70, 2, 64), [60, 10])
    inputs = torch.zeros(3, 2, tokens, 2, 64, dtype=torch.float16, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = replayed.append_and_attend(*inputs)
    assert replayed.lengths == [60, 10]

    for step in range(8):
        parts = normal(step, *inputs.shape)
        inputs.copy_(torch.from_numpy(parts))
        replayed.advance(tokens)
        graph.replay()
        np.testing.assert_array_equal(out.cpu().numpy(), eager.append_and_attend(*parts))
        if step == 5:
            eager.select([0, 0])
            replayed.select([0, 0])
    with pytest.raises(halfbyte.OutOfMemoryError, match="after a capture"):
        replayed.advance(100)
    assert_same(stored(replayed), stored(eager))


X = normal(0, 2, 3, 2, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.append(X, X[:, :2]), r"values: expected shape \[6, 128\], found \[4, 128\]"),
        (lambda c: c.append(X[:1], X[:1]), r"keys: expected shape \[2, "),
        (lambda c: c.append(X.reshape(2, 3, 4, 32), X), r"keys: expected shape .* found \[2, 3, 4, 32\]"),
        (lambda c: c.append(X[0, 0], X[0, 0]), r"keys: expected shape .* found \[2, 64\]"),
        (lambda c: c.append(X, X.astype(np.float64)), "values: expected float16, found float64"),
        (lambda c: c.append(X, None), "values: expected a NumPy or DLPack array, found NoneType"),
        (lambda c: c.append(None, None), "keys: expected a NumPy or DLPack array"),
        (lambda c: c.append(X[0], X[0]), "counts: .* 3 tokens do not divide among 2"),
        (lambda c: c.append(X[0], X[0], []), "counts: expected one for each"),
        (lambda c: c.append(X[0], X[0], [3]), "counts: expected one for each of 2 sequences, found 1"),
        (lambda c: c.append(X[0], X[0], [2, 2]), "counts: expected a sum of 3 tokens, found 4"),
        (lambda c: c.append(X[0], X[0], [4, -1]), "counts: expected a whole number"),
        (lambda c: c.append(X, X, [3, 3]), r"keys: expected shape .* found \[2, 3, 2, 64\]"),
        (lambda c: c.append(X, X, stream="main"), "stream: expected"),
        (lambda c: c.attend(X[:, :, :1]), "queries: expected a multiple of 2 heads"),
        (lambda c: c.attend(X.reshape(6, 2, 64), [2, 4]), "queries: expected at most 3 for sequence 1"),
        (lambda c: c.append_and_attend(X[:, :2], X, X), r"keys: expected shape \[4, 128\]"),
        (lambda c: c.select([0, 2]), "indices: expected 0 to 1, found 2"),
        (lambda c: c.select([]), "the number of indices: expected 1 to"),
        (lambda c: c.select(np.array([True, False])), "indices: expected a whole number"),
        (lambda c: c.crop(-1), "lengths: expected a whole number"),
        (lambda c: c.crop([1]), "lengths: expected one for each of 2"),
        (lambda c: c.reserve(2**31 - 1), "length: expected 0 to"),
        (lambda c: c.advance(0), "tokens: expected"),
        (lambda c: c.dequantize(2), "sequence: expected"),
    ],
)
def test_a_wrong_call_changes_nothing(device, call, message):
    cache = new_cache(device)
    cache.append(X, X)
    before = stored(cache)
    with pytest.raises(halfbyte.ArgumentError, match=f"^{message}"):
        call(cache)
    assert_same(stored(cache), before)


@pytest.mark.parametrize(
    "option",
    [
        {"sequences": 0},
        {"sequences": 2**31 - 1},
        {"kv_heads": 1.5},
        {"key_bits": 3},
        {"value_bits": 32},
        {"dtype": np.int8},
        {"device": "tpu"},
        {"rope_frequencies": []},
        {"rope_frequencies": [1.0] * 64},
        {"rope_frequencies": [np.nan] * 32},
        {"max_bytes": 0},
        *({name: value} for name in ("scale", "soft_cap") for value in (0, -1, np.nan, 1e-60, 1e60, "1")),
        *({"window": value} for value in (0, -1, 1.5, 2**31)),
        *({"sinks": value} for value in ([], 1.0, [0, np.nan], [0, np.inf], [[0, 0]])),
    ],
    ids=str,
)
def test_wrong_options(device, option):
    with pytest.raises(halfbyte.ArgumentError, match=f"^{next(iter(option))}: expected"):
        KvCache(**{"sequences": 1, "kv_heads": 2, "head_size": 64, "device": device} | option)


def test_an_unsupported_head_size_is_refused(device):
    with pytest.raises(halfbyte.UnsupportedError, match=r"^head_size: "):
        KvCache(1, 2, 80 if device == "cuda" else 81, device=device)
