"""The functions of `awq_v2_ext`, and when they pack their weights."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
import packers
from accuracy import TOLERANCE, relative_error

torch = pytest.importorskip("torch")
from halfbyte.compat import awq  # noqa: E402


def make_weights(device="cpu", outputs=24, inputs=256, group_size=128, seed=0):
    """Returns qweight, scales and offsets, and the dense matrix that they hold."""
    layer = packers.random_layer(outputs, inputs, group_size=group_size, seed=seed)
    tensors, _ = packers.awq(layer, "gemv_fast")
    scales, offsets = (tensors[name].T.astype(np.float64)[:, layer.groups] for name in ("scales", "qzeros"))
    weights = [torch.from_numpy(tensors[name]).to(device) for name in ("qweight", "scales", "qzeros")]
    return weights, layer.codes * scales + offsets


def assert_product(y, x, weight):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert relative_error(y.cpu().numpy(), x.cpu().double().numpy() @ weight.T) < TOLERANCE["float16"]


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], awq._pack
    monkeypatch.setattr(awq, "_pack", lambda *arguments: calls.append(1) or pack(*arguments))
    return calls


@pytest.fixture
def frozen(monkeypatch):
    monkeypatch.setattr(awq, "_frozen", False)
    awq.freeze()
    yield
    awq.forget()


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("inputs", [384, 1152])
def test_both_functions_are_right_at_any_shape(device, group_size, inputs):
    weights, dense = make_weights(device, 24, inputs, group_size)
    for rows in (1, 9, 33):
        x = torch.randn(rows, 1, inputs).to(device, torch.float16)
        assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)
        assert_product(awq.gemv_forward_cuda_decode(x, *weights, rows, 24, inputs, group_size), x, dense)


def test_a_layer_from_the_upstream_packer(fixtures, device):
    stored = load_file(fixtures / "llm/layers/awq_gemv_fast_g128.safetensors")
    x, *weights = (torch.from_numpy(stored[name]).to(device) for name in ("x", "qweight", "scales", "qzeros"))
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, stored["expected_weight"])


def test_weights_are_packed_once_and_again_when_they_change(device, packings):
    weights, dense = make_weights(device)
    x = torch.randn(2, 256).to(device, torch.float16)
    awq.gemm_forward_cuda_prefill(x, *weights)
    awq.gemv_forward_cuda_decode(x, *[tensor.data for tensor in weights], 2, 24, 256, 128)
    assert len(packings) == 1

    weights[1] *= 2
    weights[2] *= 2
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, 2 * dense)
    others, dense = make_weights(device, seed=1)
    for tensor, other in zip(weights, others, strict=True):
        tensor.data = other
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)
    assert len(packings) == 3


def test_packed_weights_go_with_their_tensors():
    awq.forget()
    x = torch.randn(2, 256).half()
    for seed in range(4):  # Later tensors tend to get the addresses of earlier ones.
        weights, dense = make_weights(seed=seed)
        assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)
        assert len(awq._repacked) == 1
        del weights
        assert not awq._repacked


@pytest.mark.parametrize("inference", [True, False], ids=["inference_mode", "data"])
def test_writes_that_pytorch_does_not_count(device, packings, inference):
    with torch.inference_mode(inference):
        (weights, dense), (others, changed) = make_weights(device), make_weights(device, seed=1)
        x = torch.randn(2, 256).to(device, torch.float16)
        for _ in range(2):
            assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)
        for tensor, other in zip(weights, others, strict=True):
            tensor.data.copy_(other)
        assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, changed)
        weights[0].copy_(weights[0].roll(2, 0))  # Only the codes, and not their sum.
        expected = awq.gemm_forward_cuda_prefill(x, *[tensor.clone() for tensor in weights])
        assert torch.equal(awq.gemm_forward_cuda_prefill(x, *weights), expected)
    assert len(packings) == 4


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_compiled_cuda_graphs_follow_the_weights(device):
    weights, dense = make_weights(device)
    x = torch.randn(2, 256).to(device, torch.float16)
    for tensor in weights:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(lambda x: awq.gemm_forward_cuda_prefill(-x, *weights), mode="reduce-overhead")
    for sign in (-1, 1):
        for _ in range(3):
            assert_product(compiled(x), x, sign * dense)
        weights[1].neg_()
        weights[2].neg_()


def test_the_functions_can_be_compiled(device, packings):
    weights, dense = make_weights(device)
    compiled = torch.compile(awq.gemv_forward_cuda_decode, fullgraph=True, backend="aot_eager")
    for rows in (1, 33):
        x = torch.randn(rows, 256).to(device, torch.float16)
        assert_product(compiled(x, *weights, rows, 24, 256, 128), x, dense)
    assert len(packings) == 1
    torch.library.opcheck(torch.ops.halfbyte.awq_linear, (x, *weights, 128))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cuda_graph_replays_on_new_inputs(device, frozen):
    weights, dense = make_weights(device)
    x = torch.randn(2, 256).to(device, torch.float16)
    awq.gemm_forward_cuda_prefill(x, *weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = awq.gemm_forward_cuda_prefill(x, *weights)
    x.neg_()
    graph.replay()
    assert_product(y, x, dense)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_capture_is_refused_unless_the_weights_are_frozen(device):
    weights, dense = make_weights(device)
    x = torch.randn(2, 256).to(device, torch.float16)
    awq.gemm_forward_cuda_prefill(x, *weights)
    with (
        pytest.raises(halfbyte.UnsupportedError, match=r"freeze\(\)"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        awq.gemm_forward_cuda_prefill(-x, *weights)
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)


def test_frozen_weights_have_no_copies_and_follow_counted_writes(device, frozen, packings):
    weights, dense = make_weights(device)
    x = torch.randn(2, 256).to(device, torch.float16)
    for _ in range(2):
        assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)
        awq.freeze()  # A graph may hold what is packed, so a second call keeps it.
    assert len(packings) == 1
    assert [entry.copies for entry in awq._repacked.values()] == [[]]
    for tensor in weights[1:]:
        tensor.neg_()
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, -dense)
    for tensor in weights[1:]:
        tensor.data.neg_()
    awq.forget()
    assert_product(awq.gemm_forward_cuda_prefill(x, *weights), x, dense)


def test_wrong_arguments_are_named():
    (qweight, scales, offsets), _ = make_weights()
    x = torch.randn(2, 256).half()
    for arguments, message in [
        ((x, qweight, scales, offsets, 2, 24, 128, 128), r"m, n, k: expected \(2, 24, 256\)"),
        ((x, qweight, scales, offsets, 2, 24, 256, 0), "group_size: "),
        ((x, qweight, scales, offsets[:, :8], 2, 24, 256, 128), "offsets: expected shape"),
        ((x, qweight.int(), scales, offsets, 2, 24, 256, 128), "qweight: expected int16"),
        ((x, qweight, scales[0], offsets, 2, 24, 256, 128), "scales: expected a matrix"),
        ((x, None, scales, offsets, 2, 24, 256, 128), "qweight: expected a tensor"),
        ((x[:, :64], qweight, scales, offsets, 2, 24, 256, 128), r"x: expected shape \[..., 256\]"),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            awq.gemv_forward_cuda_decode(*arguments)
