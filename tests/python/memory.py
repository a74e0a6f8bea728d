"""Counts, poisons and exhausts the memory that halfbyte allocates in this process, and in no other."""

import ctypes
import gc
import mmap
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import pytest

_M_PERTURB = -6
_RELEASE_THRESHOLD, USED_NOW, USED_MOST = 4, 7, 8  # Of CUmemPool_attribute.
_OUT_OF_MEMORY = 2


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", c_size_t * 10),)


class _PoolProperties(ctypes.Structure):
    _fields_ = (
        ("types_and_location", ctypes.c_int * 4),
        ("security", c_void_p),
        ("max_bytes", c_size_t),
        ("reserved", ctypes.c_char * 56),
    )


def _glibc():
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2") or hasattr(library, "__asan_init"):
        pytest.skip("needs the allocator of glibc 2.33")
    library.mallinfo2.restype = _MallocInfo
    return library


@cache
def _driver():
    try:
        driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    except OSError:
        pytest.skip("needs CUDA's driver")
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def _cuda(name, *arguments):
    status = getattr(_driver(), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def _current_pool():
    pool = c_void_p()
    _cuda("cuDeviceGetMemPool", byref(pool), 0)
    return pool


def gpu_bytes(attribute=USED_NOW):
    """Of the stream-ordered pool, which has all of halfbyte's memory but large caches, and none of PyTorch's."""
    used = c_uint64()
    _cuda("cuCtxSynchronize")
    _cuda("cuMemPoolGetAttribute", _current_pool(), attribute, byref(used))
    return used.value


@contextmanager
def _own_pool(max_bytes=0):
    """Stands in for the usual pool, and keeps what is freed."""
    usual, pool = _current_pool(), c_void_p()
    _cuda("cuMemPoolCreate", byref(pool), byref(_PoolProperties((1, 0, 1, 0), None, max_bytes)))
    _cuda("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    _cuda("cuDeviceSetMemPool", 0, pool)
    try:
        yield
    finally:
        _cuda("cuCtxSynchronize")
        _cuda("cuDeviceSetMemPool", 0, usual)
        _cuda("cuMemPoolDestroy", pool)  # It lasts until its memory has been freed.


def _allocate(size, owner):
    """The address, or None if the pool is full."""
    address = c_uint64()
    status = _driver().cuMemAllocFromPoolAsync(byref(address), c_size_t(size), _current_pool(), None)
    if status == _OUT_OF_MEMORY:
        return None
    assert status == 0, f"cuMemAllocFromPoolAsync gave {status}"
    owner.callback(_cuda, "cuMemFreeAsync", address, None)
    return address


@contextmanager
def gpu_memory_left(room):
    """halfbyte can allocate only about `room` more bytes."""
    limit = 2**26
    with _own_pool(limit), ExitStack() as ballast:
        with ExitStack() as spared:
            assert not room or _allocate(room, spared)
            taken = 0
            for size in (2**power for power in range(24, -1, -4)):
                while _allocate(size, ballast):
                    taken += size
                    assert taken <= 16 * limit, "the driver does not limit the pool"
        _cuda("cuCtxSynchronize")
        yield


@contextmanager
def poisoned(device):
    """What halfbyte allocates starts as NaNs: the host's heap, or the first 64 MB on a GPU."""
    if device == "cuda":
        with _own_pool():
            with ExitStack() as blocks:
                for size in [2**18] * 128 + [2**25]:
                    _cuda(
                        "cuMemsetD8Async", _allocate(size, blocks), ctypes.c_ubyte(0xFF), c_size_t(size), None
                    )
            _cuda("cuCtxSynchronize")
            yield
        return
    _glibc().mallopt(_M_PERTURB, 0x100)  # New blocks get the complement of the low byte.
    try:
        yield
    finally:
        _glibc().mallopt(_M_PERTURB, 0)


def _in_use(device):
    gc.collect()
    counts = _glibc().mallinfo2().counts  # 0, 4 and 7: the heap, mapped blocks, and the blocks in the heap.
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    return {
        "gpu": gpu_bytes() if device == "cuda" else 0,
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "heap": counts[4] + counts[7],
        "mapped": address_space - counts[0] - counts[4] if device == "cpu" else 0,  # Not by malloc.
    }


def assert_no_leak(device, cycle):
    """A leak shows in every eight cycles, while the caches of malloc and of libraries fill up and stop."""
    # The smallest matrix has 8 kB, and halfbyte maps no less than 2 MiB at a time.
    limits = {"gpu": 1, "files": 1, "heap": 8 * 2048, "mapped": 8 * 2**21}
    gc.freeze()  # Other tests' garbage stays, and collecting is quick.
    try:
        cycle()
        for _ in range(5):
            before = _in_use(device)
            for _ in range(8):
                cycle()
            grown = {name: amount - before[name] for name, amount in _in_use(device).items()}
            if all(grown[name] < limit for name, limit in limits.items()):
                return
    finally:
        gc.unfreeze()
    pytest.fail(f"eight cycles left {grown}")
