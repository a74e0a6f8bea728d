"""Calling halfbyte.Linear with the arrays of each library."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import halfbyte
from accuracy import DTYPES, INT8_TOLERANCE, TOLERANCE, each_route, relative_error
from halfbyte import ArgumentError, Linear
from packers import gptq, random_layer

N, K = 72, 512
LAYER = random_layer(N, K, 4, 128, shuffled=True)
BIAS = np.linspace(-4, 4, N).astype(np.float16)
TENSORS, CONFIG = gptq(LAYER)
TENSORS["bias"] = BIAS

only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def inputs(*shape, dtype=np.float16, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_product(y, x, tolerance=TOLERANCE["float16"]):
    assert relative_error(y, x.astype(np.float64) @ LAYER.weight().T + BIAS) < tolerance


@pytest.fixture
def layer(device):
    return Linear.from_checkpoint(TENSORS, CONFIG, device, "float")


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 2, 1, 5), (131,)])
@each_route
def test_any_leading_axes(device, activations, dtype, shape):
    x = inputs(*shape, K, dtype=DTYPES[dtype])
    y = Linear.from_checkpoint(TENSORS, CONFIG, device, activations)(x)
    assert (type(y), y.dtype) == (np.ndarray, x.dtype)
    assert_product(y, x, INT8_TOLERANCE if activations == "int8" else TOLERANCE[dtype])


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_no_rows(layer, shape):
    assert layer(inputs(*shape, K)).shape == (*shape, N)


VIEWS = {
    "row-stride": lambda: inputs(4, K + 64)[:, :K],
    "odd-start": lambda: inputs(4, K + 3)[:, 1:-2],
    "column-stride": lambda: inputs(4, 2 * K)[:, ::2],
    "transposed": lambda: inputs(K, 4).T,
    "reversed": lambda: inputs(4, K)[::-1],
    "broadcast": lambda: np.broadcast_to(inputs(K), (4, K)),
    "uneven-axes": lambda: inputs(3, 4, K)[:, :2],
    "read-only": lambda: np.frombuffer(inputs(K).tobytes(), np.float16),
    "unaligned": lambda: np.frombuffer(b"\0" + inputs(K).tobytes(), np.float16, offset=1),
    "big-endian": lambda: inputs(4, K).astype(">f2"),
    "bfloat16-row-stride": lambda: inputs(4, K + 64, dtype=ml_dtypes.bfloat16)[:, :K],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_equal_copies(layer, view):
    x = VIEWS[view]()
    np.testing.assert_array_equal(layer(x), layer(np.array(x, x.dtype.type, order="C")), strict=True)


def test_row_strided_inputs_are_not_copied(layer, monkeypatch):
    x = inputs(2, 2, K + 64)[..., :K]
    monkeypatch.setattr(type(halfbyte._arrays.library_of(x)), "contiguous", lambda *_: pytest.fail("copied"))
    assert_product(layer(x), x)


@pytest.mark.parametrize(("scales", "dtype"), [("bfloat16", "float16"), ("float16", "bfloat16")])
def test_scales_and_inputs_of_different_types(device, scales, dtype):
    source = random_layer(256, 256, 4, 64, dtype=DTYPES[scales])
    x = inputs(3, 256, dtype=DTYPES[dtype])
    y = Linear.from_checkpoint(*gptq(source), device, "float")(x)
    assert y.dtype == x.dtype
    assert relative_error(y, x.astype(np.float64) @ source.weight().T) < TOLERANCE[dtype]


@pytest.mark.parametrize("scale", [2.0**20, 2.0**-30])
def test_scales_beyond_float16_are_kept(device, scale):
    source = random_layer(dtype=ml_dtypes.bfloat16)
    source.scales[3, 1] = scale
    np.testing.assert_array_equal(Linear.from_checkpoint(*gptq(source), device).dequantize(), source.weight())


def test_batch_invariance(device):
    layer = Linear.from_checkpoint(TENSORS, CONFIG, device, batch_invariant=True)
    x = inputs(257, K)
    for rows in (2, 17, 257):
        np.testing.assert_array_equal(layer(x[:rows])[0], layer(x[0]))


def test_threads(layer):
    batches = [inputs(rows, K, seed=rows) for rows in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(layer, batches), strict=True):
            np.testing.assert_array_equal(y, layer(x))


def test_what_a_layer_tells(layer, device):
    assert (layer.in_features, layer.out_features) == (K, N)
    assert layer.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert N * K // 2 < layer.nbytes < 2 * N * K
    forced = Linear.from_checkpoint(TENSORS, CONFIG, device, "float", kernel=layer.kernel(3))
    assert forced.kernel(3) == layer.kernel(3)
    np.testing.assert_array_equal(forced(inputs(3, K)), layer(inputs(3, K)))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (inputs(2, K - 1), r"x: expected shape \[..., 512\], found \[2, 511\]"),
        (np.array(1, np.float16), r"found \[\]"),
        (inputs(2, K, dtype=np.float64), "x: expected float32 or float16 or bfloat16, found float64"),
        (inputs(2, K, dtype=np.int32), "found int32"),
        ([1.0] * K, "x: expected a NumPy or DLPack array, found list"),
        (None, "found NoneType"),
    ],
)
def test_a_wrong_input_leaves_the_layer_usable(layer, x, message):
    with pytest.raises(ArgumentError, match=message):
        layer(x)
    assert_product(layer(inputs(2, K)), inputs(2, K))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "device: expected auto, cpu, cuda or cuda:N, found 'gpu'"),
        ({"device": "cuda:99"}, halfbyte.DeviceError, "cuda:99 is not available"),
        ({"activations": "half"}, ArgumentError, "activations: expected auto, float, int8 or fp8"),
        ({"activations": "fp8"}, halfbyte.UnsupportedError, "in fp8 only with the Hopper kernels"),
        ({"activations": "int4"}, halfbyte.UnsupportedError, "no int4 compute type"),
        ({"kernel": "fastest"}, ArgumentError, "kernel: .*fastest"),
        ({"name": 3}, ArgumentError, "name: expected a string"),
        ({"tensors": []}, ArgumentError, "tensors: expected a mapping"),
        ({"tensors": {**TENSORS, "scales": "1"}}, ArgumentError, "scales: expected an array, found str"),
        ({"tensors": {"weight": inputs(N, K)}}, ArgumentError, "only a dense weight"),
        ({"quantization_config": None}, ArgumentError, "quantization_config: expected a mapping"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        Linear.from_checkpoint(**{"tensors": TENSORS, "quantization_config": CONFIG, **arguments})
    assert isinstance(raised.value, halfbyte.Error)


def test_no_framework_is_imported():
    code = "import sys, halfbyte; print([name for name in ('torch', 'cupy') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


class Foreign:
    """An array of a library that halfbyte does not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return type("Namespace", (), {"from_dlpack": Foreign})


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_any_dlpack_array(device, shape):
    layer = Linear.from_checkpoint(
        {name: Foreign(array) for name, array in TENSORS.items()}, CONFIG, device, "float"
    )
    y = layer(Foreign(inputs(*shape, K)))
    assert isinstance(y, Foreign)
    assert_product(np.from_dlpack(y), inputs(*shape, K))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch(torch, device, dtype):
    tensors = {name: torch.from_numpy(array).to(device) for name, array in TENSORS.items()}
    layer = Linear.from_checkpoint(tensors, CONFIG, torch.device(device), "float")
    wide = torch.from_numpy(inputs(2, 3, 2 * K)).to(device, getattr(torch, dtype)).requires_grad_()
    for x in (wide[..., :K], wide[0, :, ::2], wide[0, 0, K:]):
        y = layer(x)
        assert (type(y), y.dtype, y.device) == (torch.Tensor, x.dtype, x.device)
        assert_product(y.float().cpu().numpy(), x.detach().float().cpu().numpy(), TOLERANCE[dtype])
    assert layer(wide[:0, :, :K]).shape == (0, 3, N)

    x = wide.detach()[0, :, :K]
    assert torch.equal(torch.from_dlpack(layer(Foreign(x))), layer(x))


def test_torch_bfloat16_scales():
    torch = pytest.importorskip("torch")
    source = random_layer(dtype=ml_dtypes.bfloat16)
    tensors, config = gptq(source)
    tensors["scales"] = torch.from_numpy(source.scales.astype(np.float32)).bfloat16().T
    np.testing.assert_array_equal(Linear.from_checkpoint(tensors, config).dequantize(), source.weight())


@only_cuda
@pytest.mark.parametrize("rows", [1, 16, 300])
def test_torch_graph(layer, torch, rows):
    x = torch.from_numpy(inputs(rows, K)).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for seed in (2, 3):
        x.copy_(torch.from_numpy(inputs(rows, K, seed=seed)))
        graph.replay()
        assert torch.equal(y, layer(x))
        assert_product(y.cpu().numpy(), inputs(rows, K, seed=seed))


@only_cuda
@pytest.mark.parametrize("passed", ["nothing", "object", "handle"])
def test_torch_streams(layer, torch, passed):
    """The input is written late on a side stream, so work on any other stream would read zeros."""
    values, stream = torch.from_numpy(inputs(5, K)).cuda(), torch.cuda.Stream()
    x = torch.zeros_like(values)
    layer(x)  # Loading a kernel may wait for the whole device.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(values)
    with torch.cuda.stream(stream if passed == "nothing" else None):
        y = layer(x, stream={"nothing": None, "object": stream, "handle": stream.cuda_stream}[passed])
    stream.synchronize()
    assert_product(y.cpu().numpy(), inputs(5, K))


@only_cuda
def test_a_gpu_input_to_a_cpu_layer_is_an_error(torch):
    with pytest.raises(ArgumentError, match="x: expected a tensor on cpu, found one on cuda:0"):
        Linear.from_checkpoint(TENSORS, CONFIG)(torch.from_numpy(inputs(2, K)).cuda())


@only_cuda
def test_cupy(device):
    cupy = pytest.importorskip("cupy")
    layer = Linear.from_checkpoint({name: cupy.asarray(a) for name, a in TENSORS.items()}, CONFIG, device)
    wide = inputs(2, 3, K + 64)
    x, stream = cupy.asarray(wide)[..., :K], cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    results = [layer(x), layer(x, stream=stream)]
    with stream:
        results.append(layer(x))
    cupy.cuda.Device().synchronize()
    for y in results:
        assert isinstance(y, cupy.ndarray)
        assert_product(y.get(), wide[..., :K])
    assert layer(cupy.empty((0, K), np.float16)).shape == (0, N)
