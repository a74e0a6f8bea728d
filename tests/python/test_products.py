"""halfbyte.quantized_matmul, and Qwen-1's entry points against their formulas."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
from accuracy import TOLERANCE, relative_error
from halfbyte import ArgumentError
from halfbyte.bench._vecquant import VecquantCase
from halfbyte.compat import qwen

only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)

SCORES = "vecquant8matmul_batched_faster_old"
OUTPUT = "vecquant8matmul_batched_column_compression_faster_old"
GPTQ = "vecquant8matmul"


def pack(fields, bits, axis, dtype):
    """Lowest field first. Spare fields have every bit set, so that reading one shows."""
    count = 8 * np.dtype(dtype).itemsize // bits
    fields = np.moveaxis(fields, axis, -1)
    spare = np.full((*fields.shape[:-1], -fields.shape[-1] % count), 2**bits - 1)
    fields = np.concatenate([fields, spare], -1)
    words = sum(fields[..., i::count] << (bits * i) for i in range(count))
    return np.ascontiguousarray(np.moveaxis(words, -1, axis).astype(dtype))


def problem(name, m, k, n, dtype=np.float32, packed_zeros=False):
    """The arguments of a function, worked out from its name alone, and what `mul` must become."""
    rng = np.random.default_rng([m, k, n])
    bits, per_row = int(name[8]), "column_compression" in name
    words = not name.endswith(("old", "faster"))
    lead = () if name == GPTQ else (2, 3)
    table = (3, n) if name == GPTQ else (*lead, k if per_row else n)
    vec, mul = (rng.standard_normal((*lead, m, size)).astype(dtype) for size in (k, n))
    q = rng.integers(0, 2**bits, (*lead, k, n))
    scales = rng.uniform(-0.05, 0.05, table).astype(dtype)
    z = rng.integers(0, 2**bits, table) if words else rng.uniform(0, 2**bits, table).astype(dtype)
    z.flat[0] = 2**bits - 1  # Adding 1 to it must not wrap.
    zeros = z.astype(np.int32) if words else z
    if packed_zeros or name == GPTQ:
        zeros, z = pack(z, bits, -1, np.int32), z + (bits == 8)
    mat = pack(q, bits, -1 if words and per_row else -2, np.int32 if words else np.uint8)
    arguments = [vec, mat, mul, scales, zeros]

    s, z = scales.astype(np.float64), z.astype(np.float64)
    if name == GPTQ:
        g_idx = rng.integers(0, 3, k).astype(np.int32)
        arguments.append(g_idx)
        weight = s[g_idx] * (q - z[g_idx])
    elif per_row:
        weight = s[..., :, None] * (q - z[..., :, None])
    else:
        weight = s[..., None, :] * (q - z[..., None, :])
    return arguments, mul.astype(np.float64) + vec.astype(np.float64) @ weight


@pytest.fixture(params=["cpu-numpy", "cpu-torch", "cuda-torch", "cuda-cupy"])
def send(request):
    """Takes NumPy arrays to a library and a device."""
    device, name = request.param.split("-")
    if device == "cuda" and halfbyte._core.cuda_device_count() == 0:
        pytest.skip("no GPU")
    library = pytest.importorskip(name)
    if name != "torch":
        return lambda arrays: [library.array(array) for array in arrays]
    if device == "cuda" and not library.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return lambda arrays: [library.tensor(array, device=device) for array in arrays]


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def fetch(array):
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get() if hasattr(array, "get") else array


def assert_adds(name, arguments, expected):
    assert getattr(qwen, name)(*arguments) is None
    found = fetch(arguments[2])
    tolerance = TOLERANCE["float16" if found.dtype == np.float16 else "float32"]
    assert relative_error(found, expected) < tolerance
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


def test_there_are_thirteen_functions():
    assert len(set(qwen.__all__)) == 13
    assert [getattr(qwen, name).__name__ for name in qwen.__all__] == qwen.__all__


@pytest.mark.parametrize("name", qwen.__all__)
def test_formula_at_any_shape_and_type(send, name):
    for shape in ((2, 1, 1), (1, 5, 7), (5, 37, 64), (3, 131, 129), (4, 256, 128), (2, 1029, 19)):
        for dtype in (np.float16, np.float32, np.float64):
            arguments, expected = problem(name, *shape, dtype)
            assert_adds(name, send(arguments), expected)


@pytest.mark.parametrize("name", ["vecquant8matmul_batched", "vecquant4matmul_batched"])
def test_packed_zeros_gain_one_only_with_eight_bits(send, name):
    for n in (2, 29, 64):
        arguments, expected = problem(name, 3, 21, n, packed_zeros=True)
        assert_adds(name, send(arguments), expected)


def test_a_cache_quantized_by_qwen(send, fixtures):
    """Its scales and zeros have a last axis of size 1, and its length is odd."""
    cache = load_file(fixtures / "llm/kv/qwen_kv_f16.safetensors")
    keys = np.ascontiguousarray(cache["k_codes"].swapaxes(-1, -2))
    for name, vec, mat, part, expected in (
        (SCORES, cache["query"], keys, "k", cache["expected_scores"]),
        (OUTPUT, cache["probs"], cache["v_codes"], "v", cache["expected_out"]),
    ):
        for dtype in (np.float16, np.float32):
            arguments = [
                vec,
                mat,
                np.zeros(expected.shape, dtype),
                cache[f"{part}_scale"],
                cache[f"{part}_zero"],
            ]
            assert_adds(name, send(arguments), expected)


def test_empty_arrays(send):
    vec, mat, mul, scales, zeros = send(problem(OUTPUT, 2, 5, 8)[0])
    before = fetch(mul).copy()
    getattr(qwen, OUTPUT)(vec[..., :0], mat[:, :, :0], mul, scales[..., :0], zeros[..., :0])
    getattr(qwen, OUTPUT)(vec[:, :, :0], mat, mul[:, :, :0], scales, zeros)
    assert np.array_equal(fetch(mul), before)


@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        (SCORES, 0, lambda a: a[0], r"vec: expected 4 axes, found shape \[3, 2, 10\]"),
        (SCORES, 0, lambda a: a.tolist(), "vec: expected a NumPy, PyTorch or CuPy array, found list"),
        (SCORES, 0, lambda a: a.astype(np.int32), "vec: expected float16 or .*, found int32"),
        (SCORES, 1, lambda a: a.astype(np.int32), "mat: expected uint8, found int32"),
        (SCORES, 1, lambda a: a[..., :9, :], r"mat: expected shape \[2, 3, 10, 12\], found \[2, 3, 9, 12\]"),
        (SCORES, 1, np.asfortranarray, "mat: expected a contiguous tensor"),
        (SCORES, 2, lambda a: a[:1], r"mul: expected shape \[2, 3, 2, 12\], found \[1, 3, 2, 12\]"),
        (SCORES, 2, lambda a: np.broadcast_to(a, a.shape), "mul: expected a writable"),
        (SCORES, 3, lambda a: a[..., :10], r"scales: expected shape \[2, 3, 12\], found \[2, 3, 10\]"),
        (SCORES, 4, lambda a: a[..., :3], r"zeros: expected shape \[2, 3, 12\], found \[2, 3, 3\]"),
        (OUTPUT, 4, lambda a: a.astype(np.int32), "zeros: expected float16 or .*, found int32"),
        (GPTQ, 3, lambda a: a[:0], "scales: expected 2 axes and at least one group"),
        (GPTQ, 4, lambda a: a[:2], r"zeros: expected shape \[3, 3\], found \[2, 3\]"),
        (GPTQ, 4, lambda a: a.astype(np.float32), "zeros: expected int32, found float32"),
        (GPTQ, 5, lambda a: None, r"g_idx: expected shape \[10\], found \[\]"),
        (GPTQ, 5, lambda a: a.astype(np.int64), "g_idx: expected int32, found int64"),
        (GPTQ, 5, lambda a: a * 0 + 3, "g_idx: expected 0 to 2, found 3"),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(name, index, spoil, message):
    arguments, expected = problem(name, 2, 10, 12)
    with pytest.raises(ArgumentError, match=f"^{message}"):
        getattr(qwen, name)(*arguments[:index], spoil(arguments[index]), *arguments[index + 1 :])
    assert_adds(name, arguments, expected)


def test_mul_may_not_be_an_input():
    (vec, mat, _, scales, zeros), _ = problem(SCORES, 2, 8, 8)
    with pytest.raises(ArgumentError, match=r"^mul: expected memory of its own, found an overlap with vec"):
        getattr(qwen, SCORES)(vec, mat, vec, scales, zeros)


def test_the_operator_overwrites_by_default(send):
    """Also a layout that Qwen-1 lacks: nibbles along N in bytes, with a batch of groups."""
    rng = np.random.default_rng(0)
    x, scales = rng.standard_normal((3, 2, 17), np.float32), rng.standard_normal((3, 4, 11), np.float32)
    q, zeros = rng.integers(0, 16, (3, 17, 11)), rng.integers(-9, 9, (3, 4, 11), np.int32)
    groups = rng.integers(0, 4, 17, np.int32)
    *inputs, g_idx, out = send(
        [x, pack(q, 4, -1, np.uint8), scales, zeros, groups, np.full((3, 2, 11), np.nan, np.float32)]
    )
    options = {"scales_per": "group", "bits": 4, "g_idx": g_idx, "zero_offset": -2}
    assert halfbyte.quantized_matmul(*inputs, out=out, **options) is out
    expected = x @ (scales[:, groups] * (q - zeros[:, groups] + 2))
    assert relative_error(fetch(out), expected) < TOLERANCE["float32"]


def test_codes_beyond_two_gigabytes(device, request):
    """Only the last matrix is written to, so the host never commits the rest."""
    library = request.getfixturevalue("torch") if device == "cuda" else np
    place = {"device": device} if device == "cuda" else {}
    codes = library.zeros((257, 2048, 4096), dtype=library.uint8, **place)
    codes[-1] = 3
    x, out, table = (
        library.ones(shape, dtype=library.float32, **place)
        for shape in ((257, 1, 2048), (257, 1, 4096), (257, 4096))
    )
    found = fetch(halfbyte.quantized_matmul(x, codes, table, table, out=out, scales_per="column"))
    assert (found[:-1] == -2048).all()
    assert (found[-1] == 2 * 2048).all()


def test_bfloat16():
    arguments, expected = problem(OUTPUT, 3, 37, 21, ml_dtypes.bfloat16)
    getattr(qwen, OUTPUT)(*arguments)
    assert relative_error(arguments[2], expected) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits: expected 8 or 4, found 2"),
        ({"bits": "8"}, "bits: expected a whole number"),
        ({"scales_per": "token"}, "scales_per: expected column or row or group, found 'token'"),
        ({"packed_along": 0}, "packed_along: expected n or k, found 0"),
        ({"packed_zeros": True}, "zeros: expected int32, found float32"),
        ({"g_idx": np.zeros(10, np.int32)}, "g_idx: expected none without groups"),
        ({"out": np.zeros((2, 3, 2, 12))}, "out: expected float32 or float16 or bfloat16, found float64"),
        ({"out": np.zeros((2, 3, 2, 12), ">f4")}, "out: expected a writable"),
        ({"stream": "main"}, "stream: expected a CUDA stream"),
    ],
)
def test_wrong_options(options, message):
    (vec, mat, mul, scales, zeros), _ = problem(SCORES, 2, 10, 12)
    with pytest.raises(ArgumentError, match=f"^{message}"):
        halfbyte.quantized_matmul(vec, mat, scales, zeros, **{"out": mul, "scales_per": "column"} | options)


def test_the_benchmark_case(device):
    record = VecquantCase("small", sequences=2, context=77).measure(device, 500_000)
    assert 0 < record["error"] < 1e-3
    assert record["value"] == pytest.approx(record["scores_us"] + record["output_us"])
    assert min(record["scores_us"], record["output_us"], record["baselines"]["read"]) > 0


def test_torch_is_not_imported():
    code = "import sys, halfbyte.compat.qwen; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@only_cuda
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_graph_captures_the_current_stream(torch, dtype):
    arguments, expected = problem(OUTPUT, 4, 77, 128, dtype)
    values, captured = ([torch.tensor(array, device="cuda") for array in arguments] for _ in range(2))
    getattr(qwen, OUTPUT)(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(qwen, OUTPUT)(*captured)
    captured[2].copy_(values[2])
    graph.replay()
    assert_adds(OUTPUT, values, expected)
    assert torch.equal(captured[2], values[2])


@only_cuda
def test_arrays_on_two_devices_are_refused(torch):
    arguments = [torch.tensor(array, device="cuda") for array in problem(SCORES, 2, 8, 8)[0]]
    arguments[3] = arguments[3].cpu()
    with pytest.raises(ArgumentError, match=r"^scales: expected a tensor on cuda:0, found one on cpu"):
        getattr(qwen, SCORES)(*arguments)
