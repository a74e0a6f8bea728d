"""Every operator gives its memory back, reads none that it has not written, and outlives a lack of it."""

import random

import pytest

import halfbyte
from memory import assert_no_leak, gpu_bytes, gpu_memory_left, poisoned
from operators import Case, each_operator

WITHOUT_WEIGHTS = ("quantize", "matmul", "add", "layer-norm", "token-shift", "products", "update-state")


def build_and_check(device, build, rows=33):
    case = Case(device, "float16", rows, random.Random(rows).choice)
    operator = build(case)
    inputs = operator.inputs(case)
    operator.check(inputs, operator.run(*map(case.put, inputs)))


@each_operator()
def test_making_running_and_dropping_leaks_nothing(device, build):
    assert_no_leak(device, lambda: build_and_check(device, build))


@each_operator()
def test_padding_and_scratch_memory_may_start_as_nans(device, build):
    with poisoned(device):
        for rows in (1, 33):
            build_and_check(device, build, rows)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@each_operator(*WITHOUT_WEIGHTS)
def test_a_full_gpu_is_an_error_and_the_next_try_works(device, build):
    with gpu_memory_left(0):
        before = gpu_bytes()
        with pytest.raises(halfbyte.OutOfMemoryError, match="out of GPU memory"):
            build_and_check(device, build)
        assert gpu_bytes() == before
    build_and_check(device, build)
