"""Models and layers on a GPU that the same program's PyTorch captures graphs on, or waits for."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import tiny_rwkv
from tiny_models import random_ids, tiny_config, write_model

import halfbyte
from packers import gptq, random_layer

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

PROMPTS = [random_ids(3 + 11 * index, seed=index) for index in range(20)]


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


@pytest.fixture(params=["decoder", "rwkv"])
def load(request, tmp_path, device):
    path = tmp_path
    if request.param == "rwkv":
        path = tiny_rwkv.write_pth(path / "model.pth", tiny_rwkv.random_tensors())
    else:
        write_model(path, tiny_config())
    return lambda: halfbyte.load(path, device, batch_invariant=True)


def new_layer(device):
    return halfbyte.Linear.from_checkpoint(*gptq(random_layer()), device=device)


@contextmanager
def on_another_thread(work):
    """Repeats it for as long as the block lasts."""
    ended = threading.Event()

    def repeat():
        work()
        while not ended.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            ended.set()
        repeating.result()


def assert_new_models_generate(load, expected):
    """Each batch size is a new graph."""
    for _ in range(3):
        model = load()
        for count in (1, 2, 3, 4, 7, 12, 20):
            assert model.generate(PROMPTS[:count], 8, ignore_eos=True) == expected[:count]


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("thread", ["same", "another"])
def test_dropping_anything_leaves_a_capture_whole(torch, load, device, thread, mode):
    dropped = [
        new_layer(device),
        load(),
        load().stream([1], 200),
        halfbyte.KvCache(1, 32, 128, device=device),
    ]
    dropped[1].generate(PROMPTS, 4)
    dropped[3].reserve(8192)  # So large that it is mapped.
    list(dropped[2])
    x = torch.zeros(8, device=device)
    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode=mode):
        x += 1
        if thread == "same":
            dropped.clear()
        else:
            pool.submit(dropped.clear).result()
        x *= 2
    for expected in (2, 6):
        graph.replay()
        assert x.tolist() == [expected] * 8


def test_waiting_for_the_device_on_another_thread_fails_no_request(torch, load):
    expected = load().generate(PROMPTS, 8, ignore_eos=True)
    with on_another_thread(torch.cuda.synchronize):
        assert_new_models_generate(load, expected)


def test_freeing_layers_on_another_thread_fails_no_request(load, device):
    expected = load().generate(PROMPTS, 8, ignore_eos=True)
    with on_another_thread(lambda: new_layer(device)):
        assert_new_models_generate(load, expected)
