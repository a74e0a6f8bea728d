"""`halfbyte.torch.SvdqLinear` and its operators."""

import pickle

import pytest

from accuracy import relative_error
from halfbyte import ArgumentError, DeviceError, UnsupportedError
from svdq_layers import gelu, normal, random_heads, random_plain, rotated, stored, wide

torch = pytest.importorskip("torch")

from halfbyte.torch import SvdqLinear, _module  # noqa: E402

FIRST, SECOND = random_plain(384, 100, dtype="float16"), random_plain(24, 384, shifted=True, dtype="float16")
HEADS = random_heads(1)


class Endings(torch.nn.Module):
    def __init__(self, device, route):
        super().__init__()
        self.first, self.second = (
            SvdqLinear.from_checkpoint(stored(plain), **plain.sizes(), device=device, activations=route)
            for plain in (FIRST, SECOND)
        )
        self.heads = [torch.from_numpy(array).to(device) for array in HEADS]

    def forward(self, x):
        layer = self.first
        return layer(x), layer(x, "glu"), layer.rotated_heads(x, *self.heads), layer.mlp(x, self.second)


def inputs(rows, device, seed=1):
    return torch.from_numpy(normal(rows, 100, dtype="float16", seed=seed)).to(device)


def assert_equal(found, expected):
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def test_results(device):
    x = inputs(5, device)
    z = FIRST(x.cpu().numpy())
    expected = z, z[:, 0::2] * gelu(z[:, 1::2]), rotated(z, *HEADS), SECOND(gelu(z))
    for y, exact in zip(Endings(device, "float")(x), expected, strict=True):
        assert relative_error(y.cpu().numpy(), exact) < 3e-3


def test_nvfp4_scales_are_kept_as_float8():
    plain = random_plain(kind="nvfp4")
    layer = SvdqLinear.from_checkpoint(stored(plain), **plain.sizes())
    assert layer.state_dict()["wscales"].dtype == torch.float8_e4m3fn
    assert relative_error(layer.layer.dequantize(), plain.weight()) < 2e-7


def test_compiled_code_follows_the_rows_and_the_loras(device):
    model = Endings(device, "auto")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (1, 33):
        x = inputs(rows, device)
        assert_equal(compiled(x), model(x))
    before = compiled(x)
    model.first.load_lora("style", normal(4, 100), normal(384, 4))
    assert not torch.equal(compiled(x)[0], before[0])
    assert_equal(compiled(x), model(x))


def changes(model):
    """Makes one after another. Each gives other results than the one before."""
    layer = model.first
    yield
    for seed in (1, 2):  # The second may get the memory of the first.
        yield layer.load_lora("style", normal(4, 100, scale=0.1, seed=seed), normal(384, 4))
        yield layer.set_lora_strength("style", 0.5)
        yield layer.set_lora_strength("style", -1)
        yield layer.unload_lora("style")
    yield model.second.load_lora("style", normal(4, 384, scale=0.1), normal(24, 4))
    for _ in range(3):
        yield layer.load_state_dict(layer.state_dict() | {"bias": layer.state_dict()["bias"] + 1})


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_compiled_cuda_graphs_follow_loras_and_new_weights(device):
    model, x = Endings(device, "auto"), inputs(33, device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    last = torch.zeros(())
    with torch.no_grad():
        for _ in changes(model):
            expected = model(x)
            assert not torch.equal(expected[-1].cpu(), last)
            last = expected[-1].cpu()
            for _ in range(3):  # A warm-up, the capture and a replay.
                torch.compiler.cudagraph_mark_step_begin()
                assert_equal(compiled(x), expected)
            assert model.first._entry.captured


def test_a_copy_of_a_handle_is_not_captured(monkeypatch):
    handle = (model := Endings("cpu", "auto")).second.handle.clone()
    assert _module.packed_of(handle) is _module.packed_of(model.second.handle)
    monkeypatch.setattr(_module, "is_capturing", lambda tensor: True)
    with pytest.raises(UnsupportedError, match="reduce-overhead"):
        _module.packed_of(handle)


def test_the_address_of_a_captured_handle_never_stands_for_other_weights(monkeypatch):
    model, x = Endings("cpu", "auto"), inputs(3, "cpu")
    handle = model.second.handle
    model.second.load_lora("early", normal(4, 384, scale=0.1), normal(24, 4))
    assert model.second.handle is handle

    monkeypatch.setattr(_module, "is_capturing", lambda tensor: True)
    addresses = []
    for _ in changes(model):
        model(x)
        addresses.append((model.first.handle.data_ptr(), model.second.handle.data_ptr()))
    assert len(set(addresses)) == len(addresses)


def test_an_int4_layer_must_be_told_of_its_shift():
    with pytest.raises(ArgumentError, match="shifted: an INT4 layer needs"):
        SvdqLinear.from_checkpoint(stored(SECOND), 384, 24)


def test_opcheck(device):
    model, x = Endings(device, "auto"), inputs(3, device)
    first, operators = model.first.handle, torch.ops.halfbyte
    torch.library.opcheck(operators.svdq_linear, (x, first, 384, "glu"))
    torch.library.opcheck(operators.svdq_qkv, (x, first, 384, *model.heads, 1e-6))
    torch.library.opcheck(operators.svdq_linear_attention, (x, first, 384, 1e-6))
    torch.library.opcheck(operators.svdq_mlp, (x, model.second.handle, 24, first))
    residual, norm = x[:, :24].clone(), (x[:1].clone(), x[1:2].clone(), 0.5)
    torch.library.opcheck(operators.svdq_qkv, (x, first, 384, *model.heads, 1e-6, *norm))
    torch.library.opcheck(operators.svdq_mlp, (x, model.second.handle, 24, first, residual, -residual, *norm))
    z = model.first(x)
    torch.library.opcheck(operators.svdq_gated_residual, (x, first, 384, z, -z[:1]))
    with pytest.raises(ArgumentError, match="handle: expected that of an SvdqLinear with 5 outputs"):
        operators.svdq_linear(x, first, 5, None)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("route", ["auto", "int4", "float"])
def test_cuda_graph(device, route):
    model, x = Endings(device, route), inputs(33, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = model(x)
    x.copy_(inputs(33, device, seed=2))
    graph.replay()
    assert_equal(results, model(x))


def test_loras_move_with_the_layer_and_stay_out_of_its_state(device):
    layer = Endings("cpu", "float").first
    down, up = normal(4, 100, scale=0.1), normal(384, 4)
    layer.load_lora("style", down, up)
    layer.set_lora_strength("style", 0.5)
    assert layer.state_dict().keys() == stored(FIRST).keys()
    with pytest.raises(DeviceError, match="meta device"):
        layer.to("meta").unload_lora("style")

    moved = pickle.loads(pickle.dumps(layer)).to(device)
    x = inputs(5, device)
    expected = FIRST(x.cpu().numpy()) + 0.5 * wide(x.cpu()) @ (wide(up) @ wide(down)).T
    assert relative_error(moved(x).cpu().numpy(), expected) < 3e-3
    moved.unload_lora("style")
    assert torch.equal(moved(x), Endings(device, "float").first(x))
