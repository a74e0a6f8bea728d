"""The plugin's layers without vLLM, but as it runs them: compiled for any rows, and in CUDA graphs."""

import copy
import gc
import weakref

import pytest

import float_layers
import halfbyte
import packers
from accuracy import TOLERANCE
from halfbyte import _core
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte._experts import ExpertsOptions
from halfbyte._formats import read_layer

torch = pytest.importorskip("torch")
from halfbyte.torch._linear import Shard  # noqa: E402
from halfbyte.torch._module import torch_device  # noqa: E402
from halfbyte.vllm._shards import ExpertsShard, LinearShard  # noqa: E402

INTEGERS = {
    "awq": (packers.awq, {"group_size": 128}),
    "act-order": (packers.gptq, {"group_size": 128, "shuffled": True}),
    "2-bit": (packers.gptq, {"bits": 2}),
    "3-bit": (packers.gptq, {"bits": 3, "group_size": 64}),
    "8-bit": (packers.compressed, {"bits": 8, "group_size": 128, "symmetric": True}),
}
FORMATS = [*INTEGERS, "fp8 block", "compressed mxfp4", "modelopt nvfp4"]

# Llama-8B on one of four ranks: each part's outputs, all inputs, and the rank's. The CPU takes a 16th.
LAYERS = {
    "qkv": ((1024, 256, 256), 4096, 4096),
    "o": ((4096,), 4096, 1024),
    "gate_up": ((3584, 3584), 4096, 4096),
    "down": ((4096,), 14336, 3584),
}


def random_layer(name, outputs, inputs, seed):
    """As halfbyte reads it, and its exact values."""
    if name in INTEGERS:
        pack, options = INTEGERS[name]
        layer = packers.random_layer(outputs, inputs, seed=seed, **options)
        layer.scales /= 16
        tensors, config, weight = *pack(layer), layer.weight()
    else:
        tensors, config, weight = float_layers.random_layer(name, outputs, inputs, seed)
    return read_layer(tensors, config, None), torch.from_numpy(weight)


def linear_shard(matrices, outputs, device):
    options = _core.LinearOptions(resolve_device(device), resolve_activations("float"))
    return LinearShard(matrices, outputs, torch.bfloat16, torch_device(device), options)


def compiled(layer, device):
    torch.compiler.reset()
    return torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )


def check(call, make_inputs, expected, device, tolerance):
    """A graph is captured with other inputs than those it is checked on."""
    for rows in (1, 7, 40) if device == "cpu" else (1, 4, 16, 64, 512):
        inputs = make_inputs(rows)
        found = call(*inputs)
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                found = call(*inputs)
            for tensor, values in zip(inputs, make_inputs(rows), strict=True):
                tensor.copy_(values)
            graph.replay()
        exact = expected(*inputs)
        assert found.shape == exact.shape
        assert (found - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("layer", LAYERS)
def test_linear_shards(device, layer):
    scale = 16 if device == "cpu" else 1
    parts, (inputs, own) = LAYERS[layer][0], (size // scale for size in LAYERS[layer][1:])
    unit = 64 if device == "cpu" else 256  # A part repeats a matrix of so many rows, which is quick to make.
    call = compiled(lambda shard, x: shard(x), device)
    for name in FORMATS:
        matrices, exact = [], []
        for seed, outputs in enumerate(parts):
            weights, values = random_layer(name, unit, inputs, seed)
            weights = Shard("inputs", inputs - own, own).cut(weights) if own < inputs else weights
            repeats = -(-outputs // scale // unit)
            matrices += [weights.matrix] * repeats
            exact += [values[:, -own:]] * repeats
        exact = torch.cat(exact).to(device)
        shard = linear_shard(matrices, len(exact), device)
        assert len(shard.kernels()) == (len(parts) if name == "act-order" else 1)
        check(
            lambda x, shard=shard: call(shard, x),
            lambda rows: [torch.randn(rows, own, device=device).bfloat16()],
            lambda x, exact=exact: x.float() @ exact.T,
            device,
            TOLERANCE["bfloat16"],
        )


@pytest.mark.parametrize(
    ("numbers", "ranks"), [(range(16), 4), (range(1, 16, 2), 1), (range(4, 6), 1)], ids=str
)
def test_expert_shards(device, numbers, ranks):
    """Qwen3-30B-A3B's sizes, with each expert divided or with some of the experts."""
    hidden, inner = (256, 256) if device == "cpu" else (2048, 768)
    own, call = inner // ranks, compiled(lambda shard, *inputs: shard(*inputs), device)
    for name in ("awq", "act-order", "fp8 block", "compressed mxfp4", "modelopt nvfp4"):
        first, second = (
            [random_layer(name, *shape, seed) for seed in range(3)]
            for shape in [(inner, hidden), (hidden, inner)]
        )

        def layers(number, first=first, second=second):
            return first[number % 3], first[number // 3 % 3], second[(number + number // 9) % 3]

        def read(number, layers=layers):
            gate, up, down = (weights for weights, _ in layers(number))
            rows, columns = Shard("outputs", inner - own, own), Shard("inputs", inner - own, own)
            return {"gate_proj": rows.cut(gate), "up_proj": rows.cut(up), "down_proj": columns.cut(down)}

        def make_inputs(rows):
            weights, experts = torch.rand(rows, 17, device=device).topk(8)
            return torch.randn(rows, hidden, device=device).bfloat16(), experts.int() - 1, weights

        def expected(x, experts, weights, layers=layers):
            total, x = 0, x.float()
            for number in numbers:
                gate, up, down = (values.to(device) for _, values in layers(number))
                y = (torch.nn.functional.silu(x @ gate[-own:].T) * (x @ up[-own:].T)) @ down[:, -own:].T
                total = total + y * (weights * (experts == number)).sum(-1, keepdim=True)
            return total

        shard = ExpertsShard(numbers, 16, read, ExpertsOptions(8, "float"), torch_device(device))
        # The inner values and the experts' outputs are rounded too.
        tolerance = 2 * TOLERANCE["bfloat16"]
        check(lambda *inputs, shard=shard: call(shard, *inputs), make_inputs, expected, device, tolerance)


def test_dense_parts_and_padding(device):
    weights, values = random_layer("awq", 64, 256, 0)
    shard = linear_shard([weights.matrix, values.numpy()[:24], weights.matrix], 160, device)
    exact = torch.cat((values, values[:24], values, torch.zeros(8, 256))).to(device)
    assert shard.kernels()[1] == "dense"
    check(
        compiled(shard, device),
        lambda rows: [torch.randn(rows, 256, device=device).bfloat16()],
        lambda x: x.float() @ exact.T,
        device,
        TOLERANCE["bfloat16"],
    )


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_the_buffers_are_the_only_copy_of_the_weights(device, kind):
    inputs = [torch.randn(3, 256, device=device).bfloat16()]
    if kind == "linear":
        shard = linear_shard([random_layer("awq", 256, 256, 0)[0].matrix], 256, device)
    else:
        parts = ("gate_proj", "up_proj", "down_proj")

        def read(number):
            return {part: random_layer("awq", 256, 256, number)[0] for part in parts}

        shard = ExpertsShard(range(2), 2, read, ExpertsOptions(1, "float"), torch_device(device))
        inputs += [torch.ones(3, 1, dtype=torch.int32, device=device), torch.ones(3, 1, device=device)]
    blocks = [block for name, block in shard.named_buffers() if name.startswith("packed")]
    weights = 256 * 256 * (1 if kind == "linear" else 6)
    assert 0.5 * weights < sum(block.nbytes for block in blocks) < 0.7 * weights
    assert not shard.state_dict()

    # As vLLM's sleep mode does.
    before, saved = shard(*inputs), [block.clone() for block in blocks]
    torch._foreach_zero_(blocks)
    assert before.any()
    assert not shard(*inputs).any()
    torch._foreach_copy_(blocks, saved)
    assert torch.equal(shard(*inputs), before)

    with pytest.raises(halfbyte.UnsupportedError, match="cannot be moved or copied"):
        copy.deepcopy(shard)
    alive = [*map(weakref.ref, blocks)]
    del shard, blocks
    gc.collect()
    assert not any(block() is not None for block in alive)
