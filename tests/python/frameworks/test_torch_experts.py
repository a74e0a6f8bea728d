"""halfbyte.torch.Experts as a module and as an operator."""

import copy
import pickle

import numpy as np
import pytest

import halfbyte
import packers

torch = pytest.importorskip("torch")
from halfbyte.torch import Experts, Linear  # noqa: E402

SHAPES = {"gate_proj": (64, 128), "up_proj": (64, 128), "down_proj": (128, 64)}


def block(seed=0):
    tensors = {"gate.weight": np.random.default_rng(seed).normal(0, 0.1, (4, 128)).astype(np.float16)}
    for index, (number, part) in enumerate((number, part) for number in range(4) for part in SHAPES):
        stored, config = packers.gptq(packers.random_layer(*SHAPES[part], seed=100 * seed + index))
        tensors |= packers.flatten({f"experts.{number}.{part}": stored})
    return tensors, config


def make(kind, device, seed=0, **options):
    return kind.from_checkpoint(*block(seed), device, "float", top_k=2, dtype="float16", **options)


def inputs(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, 3, 128, generator=generator).half()
    weights, experts = torch.rand(2, 3, 4, generator=generator).topk(2)
    return x.to(device), experts.to(device), weights.to(device)


def test_it_gives_what_the_operator_gives(device):
    layer, plain, (x, *routing) = make(Experts, device), make(halfbyte.Experts, device), inputs(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for call in (layer, compiled):
        assert torch.equal(call(x), plain(x))
        assert torch.equal(call(x, *routing), plain(x, *routing))
    assert (layer.experts, layer.top_k, layer.hidden_size, layer.nbytes) == (4, 2, 128, plain.nbytes)
    torch.library.opcheck(torch.ops.halfbyte.experts, (x, layer.handle, *routing))


def test_it_is_copied_moved_and_reloaded(device):
    layer, other, x = make(Experts, "meta").to(device), make(Experts, device, seed=1), inputs(device)[0]
    np.testing.assert_equal({name: t.numpy() for name, t in layer.state_dict().items()}, block()[0])
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))
    assert not torch.equal(layer(x), other(x))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


def test_it_keeps_its_activation(device):
    options, x = {"activation": "clamped_swiglu", "limit": 0.5}, inputs(device)[0]
    layer = pickle.loads(pickle.dumps(make(Experts, "meta", **options))).to(device)
    assert torch.equal(layer(x), make(halfbyte.Experts, device, **options)(x))
    assert not torch.equal(layer(x), make(Experts, device)(x))
    with pytest.raises(halfbyte.ArgumentError, match="activation: expected"):
        make(Experts, "meta", activation="relu")


def test_wrong_calls_are_named():
    layer, (x, experts, weights) = make(Experts, "cpu"), inputs("cpu")
    for arguments, message in [
        ((x, experts), "both or neither"),
        ((x, experts.numpy(), weights), "experts: expected a tensor, found ndarray"),
        ((x, experts.to("meta"), weights), "experts: expected a tensor on cpu, found one on meta"),
        ((x, experts + 3, weights), "experts: expected numbers below 4"),
        ((x[..., :64],), "x: expected"),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            layer(*arguments)
    linear = Linear.from_checkpoint(*packers.gptq(packers.random_layer()))
    with pytest.raises(halfbyte.ArgumentError, match="handle: expected that of an Experts layer"):
        torch.ops.halfbyte.experts(x, linear.handle, None, None)
    with pytest.raises(halfbyte.UnsupportedError, match="no backward pass"):
        layer(x, experts, weights.requires_grad_()).sum().backward()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_graph_is_replayed_with_another_routing(device):
    layer, arguments = make(Experts, device), inputs(device)
    layer(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*arguments)
    for argument, values in zip(arguments, inputs(device, seed=1), strict=True):
        argument.copy_(values)
    graph.replay()
    assert torch.equal(y, layer(*arguments))
