"""Offsets past 2**31 elements, in every operator. On a GPU each test takes up to 25 GB, one at a time."""

import fcntl
import mmap
import random

import numpy as np
import pytest

from accuracy import DTYPES, relative_error
from halfbyte import KvCache, rwkv_ops
from operators import Case, each_operator, get
from test_rwkv_ops import PARAMETERS, TOKENS

only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture
def new_case(device, tmp_path_factory):
    """The workers of a parallel run take turns, and give the memory back."""
    torch = Case(device, "float16", 0, None).torch
    with (tmp_path_factory.getbasetemp().parent / "large-offsets.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if torch and torch.cuda.mem_get_info()[0] < 25e9:
            pytest.skip("needs 25 GB on the GPU")
        yield lambda rows: Case(device, "float16", rows, random.Random(rows).choice)
        if torch:
            torch.cuda.empty_cache()


def untouched(case, *shape):
    """On the host it takes memory only where it is used."""
    if case.torch:
        return case.torch.empty(shape, dtype=case.torch.float16, device=case.device)
    return np.frombuffer(mmap.mmap(-1, 2 * int(np.prod(shape))), DTYPES["float16"]).reshape(shape)


@each_operator("matmul")  # It refuses views.
def test_rows_that_lie_far_apart(new_case, build):
    for rows in (3, 131):
        case = new_case(rows)
        operator = build(case)
        inputs = operator.inputs(case)
        memory, views = untouched(case, rows, (2**31 // (rows - 1) // 64 + 1) * 64), []
        for index, x in enumerate(inputs):
            views.append(memory[:, 4096 * index :][:, : x.shape[1]])
            views[-1][:] = case.put(x)
        operator.check(inputs, operator.run(*views))


@only_cuda
@each_operator(
    "attention", "linear-attention", "token-shift", "update-state"
)  # Their rows are not independent.
def test_many_rows(new_case, build):
    case = new_case(128)
    case.pick, case.width = (lambda options: options[0]), (lambda multiple=1: 1024)
    operator = build(case)
    inputs = operator.inputs(case)
    results = operator.run(*(case.put(x).repeat(2**31 // x.size + 2, 1) for x in inputs))
    for rows in (slice(0, 128), slice(-128, None)):
        operator.check(inputs, [result[rows] for result in results])


def test_states_in_a_far_slot(new_case):
    case = new_case(5)
    x, vector = (case.put(case.normal(*shape)) for shape in ((5, 128), (128,)))
    arrays = dict.fromkeys(TOKENS, x) | dict.fromkeys(PARAMETERS, case.put(case.normal(128, dtype="float32")))
    for shape, run in (
        ((2, 64, 64), lambda state, batch: rwkv_ops.update_state(state, **arrays, batch=batch)),
        (
            (128,),
            lambda state, batch: rwkv_ops.token_shift(x, vector, vector, state, [vector], batch=batch)[1][0],
        ),
    ):
        near = case.put(case.normal(1, *shape))
        far = untouched(case, 2**31 // int(np.prod(shape)) + 2, *shape)
        far[-1:] = near
        last = rwkv_ops.Batch(slots=case.put(np.int32([len(far) - 1])))
        np.testing.assert_array_equal(get(run(far, last)), get(run(near, None)))
        np.testing.assert_array_equal(get(far[-1:]), get(near))


@only_cuda
@pytest.mark.parametrize("bits", [16, 8])
def test_pages_and_tokens_beyond_a_long_sequence(new_case, bits):
    case, between = new_case(70), 2**31 // (32 * 128) + 64
    x = untouched(case, 70 + between + 70, 32, 128).zero_()
    x[:70] = x[-70:] = case.put(case.normal(70, 32, 128))
    cache = KvCache(3, 32, 128, key_bits=bits, value_bits=bits, device=case.device)
    cache.append(x, x, [70, between, 70])
    assert relative_error(cache.dequantize(2)[1], get(x[-70:])) < 3 * 2.0**-8
    for count in (1, 70):
        first, last = get(cache.attend(x[70 - count : 70].repeat(2, 1, 1), [count, 0, count])).reshape(2, -1)
        assert relative_error(last, first) < case.tolerance
