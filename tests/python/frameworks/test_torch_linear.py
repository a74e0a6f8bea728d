"""halfbyte.torch.Linear as a module and as an operator."""

import copy
import io
import subprocess
import sys
import weakref

import pytest

import halfbyte
import packers
from accuracy import INT8_TOLERANCE, TOLERANCE, each_route, relative_error

torch = pytest.importorskip("torch")
from halfbyte.torch import Linear  # noqa: E402

only_on_a_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def make_layer(device="cpu", activations="float", seed=0, shuffled=False):
    """Returns a module with a bias, and its exact product."""
    stored = packers.random_layer(256, 256, shuffled=shuffled, seed=seed)
    tensors, config = packers.gptq(stored)
    weight, bias = torch.from_numpy(stored.weight()).double(), torch.linspace(-1, 1, 256).half()
    layer = Linear.from_checkpoint({**tensors, "bias": bias, "note": "no array"}, config, device, activations)
    return layer, lambda x: x.cpu().double() @ weight.T + bias.double()


def inputs(*shape, device="cpu", dtype=torch.float16):
    return torch.randn(*shape, 256, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def error(found, expected):
    return relative_error(found.detach().cpu().double().numpy(), expected.numpy())


@each_route
@pytest.mark.parametrize("shuffled", [False, True])
def test_any_shape_and_stride_gives_the_product(device, activations, dtype, shuffled):
    layer, exact = make_layer(device, activations, shuffled=shuffled)
    x = inputs(4, 10, device=device, dtype=getattr(torch, dtype))
    wide = torch.cat([x[0], x[1]], dim=1)
    for view in (x, x[0, 0], x[:, 0], x.transpose(0, 1), wide[:, 256:], wide[:, ::2], x[0, :1].expand(3, -1)):
        y = layer(view)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        assert error(y, exact(view)) < (INT8_TOLERANCE if activations == "int8" else TOLERANCE[dtype])
    assert layer(x[:, :0]).shape == (4, 0, 256)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 255), r"x: expected shape \[..., 256\], found \[2, 255\]"),
        (torch.tensor(1.0), r"x: expected shape \[..., 256\], found \[\]"),
        (torch.ones(2, 256, dtype=torch.float64), "x: expected float32 or .* on cpu, found float64"),
        (torch.ones(2, 256, device="meta"), "x: expected a tensor on cpu, found one on meta"),
        ([1.0] * 256, "x: expected a tensor, found list"),
    ],
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(halfbyte.ArgumentError, match=message):
        make_layer()[0](x)


def test_a_wrong_handle_is_refused():
    layer, _ = make_layer()
    with pytest.raises(halfbyte.ArgumentError, match="Linear with 7 outputs"):
        torch.ops.halfbyte.linear(inputs(1), layer.handle, 7)
    handle = layer.handle
    del layer
    for stale in (handle, torch.ones(3)):
        with pytest.raises(halfbyte.ArgumentError, match="handle: expected that of a layer"):
            torch.ops.halfbyte.linear(inputs(1), stale, 256)


def test_the_operator_passes_opcheck(device):
    layer, _ = make_layer(device)
    for x in (inputs(1, device=device), inputs(3, 5, device=device).transpose(0, 1)):
        torch.library.opcheck(torch.ops.halfbyte.linear, (x, layer.handle, 256))


def test_one_compiled_graph_serves_every_layer_and_row_count(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda layer, x: layer(x) * 2, fullgraph=True, backend=counter)
    for seed in range(3):
        layer, _ = make_layer(device, seed=seed)
        for rows in (1, 33, 7):
            x = inputs(rows, device=device)
            assert torch.equal(compiled(layer, x), layer(x) * 2)
    assert counter.frame_count == 2  # One row, and any number.


def test_inductor_compiles_the_module(device):
    layer, _ = make_layer(device)
    model = torch.nn.Sequential(layer, layer)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    for rows in (1, 33, 33, 33):
        x = inputs(rows, device=device)
        assert torch.equal(compiled(x), model(x))


def test_tracers_of_real_tensors_see_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, _ = make_layer()
    traced = make_fx(layer)(inputs(2))
    x = inputs(2) + 1
    assert torch.equal(traced(x), layer(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_is_an_error(compiled):
    layer, exact = make_layer()
    x = inputs(2, dtype=torch.float32).requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert error(y, exact(x.detach())) < TOLERANCE["float32"]
    with pytest.raises(halfbyte.UnsupportedError, match="no backward pass"):
        y.sum().backward()


@only_on_a_gpu
@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("through_operator", [False, True])
def test_a_cuda_graph_replays_on_new_inputs(device, rows, through_operator):
    layer, _ = make_layer(device, shuffled=True)
    x = inputs(rows, device=device)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.ops.halfbyte.linear(x, layer.handle, 256) if through_operator else layer(x)
    x.neg_()
    graph.replay()
    assert torch.equal(y, layer(x))


@only_on_a_gpu
def test_a_layer_runs_on_its_own_gpu(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, exact = make_layer("cuda:1")
    x = inputs(1, device="cuda:1")
    with torch.cuda.device(0):
        y = layer(x)
        assert torch.cuda.current_device() == 0
    assert error(y, exact(x)) < TOLERANCE["float16"]


def test_a_layer_follows_its_model_to_a_device(device):
    layer, exact = make_layer("meta")
    model = torch.nn.Sequential(layer).half()
    assert (layer.device.type, layer.nbytes) == ("meta", 0)
    assert model(inputs(3, device="meta")).shape == (3, 256)
    with pytest.raises(halfbyte.ArgumentError, match="expected a tensor on meta, found one on cpu"):
        model(inputs(3))
    for target in (device, "cpu", device):
        model.to(target, torch.bfloat16)
        x = inputs(3, device=target)
        assert layer.device.type == layer.handle.device.type == target
        assert error(model(x), exact(x)) < TOLERANCE["float16"]
    assert layer.state_dict()["scales"].dtype == torch.float16
    assert layer.nbytes >= 256 * 128
    assert layer.kernel(3)


def test_the_state_is_the_checkpoint(device):
    (first, exact), (second, _) = make_layer(device), make_layer(device, seed=1)
    state = torch.nn.Sequential(first).state_dict()
    assert sorted(state) == ["0.bias", "0.g_idx", "0.qweight", "0.qzeros", "0.scales"]
    torch.nn.Sequential(second).load_state_dict(state)
    x = inputs(3, device=device)
    assert error(second(x), exact(x)) < TOLERANCE["float16"]
    assert torch.equal(second.dequantize(), first.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("scales"), "Missing key.*scales"),
        (lambda state: state.update(other=torch.ones(1)), "Unexpected key.*other"),
        (lambda state: state.update(scales=torch.ones(2, 2)), r"scales: expected shape \[8, 256\]"),
        (lambda state: state.update(scales=torch.full((8, 256), torch.nan)), "scales: .*finite"),
    ],
)
def test_a_wrong_state_leaves_the_layer_as_it_was(change, message):
    layer, _ = make_layer()
    before, state = layer.dequantize(), layer.state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer.to("meta").to("cpu").dequantize(), before)


def test_later_changes_to_the_arrays_do_not_reach_the_layer():
    stored = packers.random_layer()
    tensors, config = packers.awq(stored)
    layer = Linear.from_checkpoint(tensors, config, "meta")
    tensors["qweight"][:] = 0
    assert torch.equal(layer.to("cpu").dequantize(), torch.from_numpy(stored.weight()))


def test_copies_outlive_the_layer_and_deletion_frees_it(device):
    layer, _ = make_layer(device)
    x = inputs(3, device=device)
    expected = layer(x)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    copies = copy.copy(layer), copy.deepcopy(layer), torch.load(file, weights_only=False)
    assert torch.equal(torch.ops.halfbyte.linear(x, layer.handle, 256), expected)
    memory = weakref.ref(layer._entry)
    del layer
    assert memory() is None
    for other in copies:
        assert torch.equal(other(x), expected)
        assert torch.equal(torch.ops.halfbyte.linear(x, other.handle, 256), expected)


def test_quantized_matmul_is_an_operator(device):
    x, out = torch.randn(3, 16, device=device), torch.ones(3, 8, device=device)
    codes = torch.randint(0, 256, (16, 8), dtype=torch.uint8, device=device)
    scales, zeros = torch.rand(2, 8, device=device)
    options = {"scales_per": "column", "accumulate": True}
    torch.library.opcheck(torch.ops.halfbyte.quantized_matmul, (x, codes, scales, zeros, out), options)

    def product(out):
        torch.ops.halfbyte.quantized_matmul(x, codes, scales, zeros, out, **options)
        return out

    found = torch.compile(product, fullgraph=True, backend="aot_eager")(torch.ones_like(out))
    assert error(found, (1 + x @ (scales * (codes - zeros))).cpu()) < TOLERANCE["float32"]


def test_importing_halfbyte_imports_no_framework():
    program = "import sys, halfbyte, halfbyte._cli; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
