"""What every operator keeps, on both devices."""

import gc
import random
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halfbyte
from accuracy import DTYPES
from halfbyte import _arrays, rwkv_ops
from operators import Case, each_operator, get

only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)

GUARD_BYTES = 256


def cases(device, build):
    """For each family of kernels a row count, with sizes and options of its own."""
    for rows, dtype in ((2, "float16"), (7, "bfloat16"), (33, "float16"), (131, "bfloat16")):
        case = Case(device, dtype, rows, random.Random(rows).choice)
        operator = build(case)
        yield case, operator, operator.inputs(case)


def result_bytes(results):
    return [get(result).tobytes() for result in results]


def among_nans(case, array, before, after, step=1):
    """A view of `array` on the device, with NaNs around its rows and between its columns."""
    rows, width = array.shape
    columns = slice(before, before + step * width, step)
    whole = np.full((rows + 2, columns.stop + after), np.nan, array.dtype)
    whole[1:-1, columns] = array
    return case.put(whole)[1:-1, columns]


@each_operator()
@given(data=st.data())
def test_any_shape_type_and_option_gives_the_formula(device, build, data):
    def pick(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    dtype = pick(list(DTYPES) if device == "cpu" else ["float16", "bfloat16"])
    case = Case(device, dtype, pick([1, 0, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 127, 129, 257]), pick)
    operator = build(case)
    inputs = operator.inputs(case)
    placed = [case.put(x) for x in inputs]
    operator.check(inputs, operator.run(*placed))
    assert result_bytes(placed) == [x.tobytes() for x in inputs]


@each_operator("matmul")  # It refuses views.
def test_views_are_read_without_what_lies_between(device, build):
    for case, operator, inputs in cases(device, build):
        unit = operator.alignment
        for before, after, step in ((8, 64, 1), (unit, 2 * unit, 1), (0, 0, 2)):
            # Each input has a stride of its own.
            views = [among_nans(case, x, before, after + 8 * i, step) for i, x in enumerate(inputs)]
            operator.check(inputs, operator.run(*views))


@each_operator()
def test_the_bits_repeat_whatever_new_memory_holds_and_none_beside_it_is_written(device, build, monkeypatch):
    """Results and workspaces start as NaNs, large numbers or zeros, with more of the same on both sides."""
    guards = []

    def filled(self, like, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(DTYPES.get(dtype, dtype)).itemsize
        memory = case.put(np.full(size + 2 * GUARD_BYTES, byte, np.uint8))
        guards.extend((memory[:GUARD_BYTES], memory[-GUARD_BYTES:]))
        return memory[GUARD_BYTES:-GUARD_BYTES].view(getattr(case.torch, dtype, dtype)).reshape(shape)

    for case, operator, inputs in cases(device, build):
        placed = [case.put(x) for x in inputs]
        expected = result_bytes(operator.run(*placed))
        with monkeypatch.context() as patch:
            library = type(_arrays.library_of(placed[0]))
            patch.setattr(library, "empty", filled)
            for byte in (0xFF, 0x7B, 0) * 3:
                assert result_bytes(operator.run(*placed)) == expected
                assert set(b"".join(result_bytes(guards))) == {byte}
                guards.clear()


@pytest.mark.filterwarnings("ignore:invalid value")
@each_operator("linear-attention")  # Each of its rows depends on all.
def test_a_nan_shows_in_its_row_and_in_none_before(device, build):
    for case, operator, inputs in cases(device, build):
        clean = operator.values(operator.run(*map(case.put, inputs)))[0]
        inputs[0][-1, 0] = np.nan
        found = operator.values(operator.run(*map(case.put, inputs)))[0]
        np.testing.assert_array_equal(found[:-1], clean[:-1])
        assert not np.isfinite(found[-1]).all()


@each_operator()
def test_zeros_and_tiny_inputs_give_finite_results(device, build):
    for case, operator, inputs in cases(device, build):
        for scale in (0, 1e-30, 1e-38) if case.dtype == "bfloat16" else (0, 1e-7):
            small = [case.put((x.astype(np.float32) * scale).astype(x.dtype)) for x in inputs]
            assert all(np.isfinite(values).all() for values in operator.values(operator.run(*small)))


@pytest.mark.parametrize("rows", [1, 8, 200])
def test_sums_are_wider_than_float16(device, rows):
    """Half way, each sum is 2**17. The C++ suite does the same to every kernel of the two kinds of layer."""
    case = Case(device, "float16", rows, None)
    signs = np.tile(np.repeat(np.float16([1, -1]), 128), (64, 1))
    x, root = (case.put(np.full((rows, 256), value, np.float16)) for value in (1024, 32))
    ones, zeros, out = (
        case.put(np.full(*given, np.float16)) for given in ((64, 1), (256, 0), ((rows, 64), 1))
    )
    sums = [
        *rwkv_ops.products([rwkv_ops.Product(x, case.put(signs))]),
        *rwkv_ops.products([rwkv_ops.Product(x, case.put(signs.T))], order="in_out"),
        rwkv_ops.ChannelMix(signs, device)(root),
        halfbyte.quantized_matmul(
            x, case.put(np.uint8(signs.T + 1)), ones, ones, out=out, scales_per="column"
        ),
    ]
    assert not any(get(y).any() for y in sums)

    alternating = np.tile(signs[0], (rows, 1))
    found = rwkv_ops.layer_norm(case.put(1024 * alternating), zeros + 1, zeros)
    np.testing.assert_array_equal(get(found), alternating)

    cache, values = halfbyte.KvCache(1, 1, 64, device=device), np.full((256, 1, 64), 1024, np.float16)
    cache.append(values, values)
    np.testing.assert_allclose(cache.attend(0 * values[:rows]), 1024, rtol=case.tolerance)


@contextmanager
def capture(torch):
    """`torch.cuda.graph`, without its slow emptying of caches."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()), ExitStack() as ending:
        gc.disable()  # Freeing another test's layer would wait for the device, which a capture forbids.
        ending.callback(gc.enable)
        graph.capture_begin()
        ending.callback(graph.capture_end)
        yield graph


@only_cuda
@each_operator("attention")  # A cache has its own rules for graphs, and its own test.
def test_a_graph_replays_on_new_inputs(device, build):
    for case, operator, inputs in cases(device, build):
        placed = [case.put(x) for x in inputs]
        with capture(case.torch) as graph:
            results = operator.run(*placed)
        for _ in range(2):
            for x, new in zip(placed, operator.inputs(case), strict=True):
                x.copy_(case.put(new))
            graph.replay()
            assert result_bytes(results) == result_bytes(operator.run(*placed))
        del graph  # PyTorch cannot free one during the next capture.
