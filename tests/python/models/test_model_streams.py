"""Streams in `with` blocks, in asyncio and among threads, and streams that nobody reads."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_rwkv
from tiny_models import random_ids, random_tensors, tiny_config, write_model, write_reciting_model

import halfbyte

ENDLESS = {"max_tokens": 10**9, "ignore_eos": True}
PROMPTS = [random_ids(1 + 3 * index, seed=index) for index in range(40)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    write_model(folder, tiny_config(max_position_embeddings=2**20))
    return folder


@pytest.fixture(scope="module", params=["decoder", "rwkv"])
def load(request, folder, tmp_path_factory, device):
    path = folder
    if request.param == "rwkv":
        path = tiny_rwkv.write_pth(tmp_path_factory.mktemp("rwkv") / "model.pth", tiny_rwkv.random_tensors())
    return lambda **options: halfbyte.load(path, device, batch_invariant=True, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_becomes_idle(model):
    wait_until(lambda: model.stats().running + model.stats().waiting == 0)
    assert model.stats().held_pages == 0


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


async def read(stream):
    return [piece async for piece in stream]


def slow_stream(load):
    """A model, and a stream whose first token is many steps away."""
    model = load(prefill_chunk=1)
    stream = model.stream([1] * 100000, 4)
    wait_until(lambda: model.stats().steps > 0)
    return model, stream


def test_other_tasks_run_between_pieces_that_are_already_waiting(load):
    model = load()
    stream = model.stream([1], 20, ignore_eos=True)
    wait_until(lambda: model.stats().generated_tokens == 20)

    async def race():
        reading = asyncio.ensure_future(read(stream))
        await asyncio.sleep(0)
        return reading.done(), len(await reading)

    assert run(race()) == (False, 20)


def test_leaving_a_with_block_ends_the_request(load):
    model = load()
    with pytest.raises(ZeroDivisionError), model.stream([1], **ENDLESS) as stream:
        next(stream) / 0
    assert (list(stream), stream.generated_tokens, stream.finish_reason) == ([], 1, None)
    assert_becomes_idle(model)

    async def read_one():
        async with model.stream([1], **ENDLESS) as stream:
            await anext(stream)
        return stream, await read(stream)

    stream, rest = run(read_one())
    assert (rest, stream.generated_tokens) == ([], 1)
    assert_becomes_idle(model)


def test_many_tasks_read_their_streams_on_one_thread(load):
    model = load(max_batch=16)
    expected = [model.generate(prompt, 10, ignore_eos=True) for prompt in PROMPTS]
    threads = threading.active_count()

    async def read_all():
        found = await asyncio.gather(*(read(model.stream(one, 10, ignore_eos=True)) for one in PROMPTS))
        assert threading.active_count() <= threads
        return found

    for _ in range(2):  # Each run has an event loop of its own.
        assert run(read_all()) == expected


def test_awaited_text_is_the_same_text(tmp_path, device):
    model = halfbyte.load(write_reciting_model(tmp_path, "Hi,녕 wörld!"), device)
    stream = model.stream("?", stop="rl")
    assert (run(read(stream)), stream.finish_reason) == (list("Hi,녕 wö"), "stop")
    assert run(read(model.stream("?", 0))) == []


def test_an_error_reaches_the_task_that_waits(tmp_path, device):
    tensors = random_tensors(tiny_config())
    tensors["model.embed_tokens.weight"][7] = np.nan
    write_model(tmp_path, tiny_config(), tensors)
    with pytest.raises(halfbyte.Error, match="not finite"):
        run(read(halfbyte.load(tmp_path, device, prefill_chunk=1).stream([1] * 200 + [7])))


def test_a_cancelled_wait_loses_no_token(load):
    model, prompt = load(prefill_chunk=1, reuse_prefixes=False), random_ids(400)

    async def read_impatiently(stream):
        tokens, cancelled = [], 0
        while not stream.finish_reason:
            waiting = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            cancelled += waiting.cancel()
            await asyncio.wait([waiting])
            tokens += [] if waiting.cancelled() else [waiting.result()]
        return tokens, cancelled

    tokens, cancelled = run(read_impatiently(model.stream(prompt, 20, ignore_eos=True)))
    assert cancelled > 0
    assert tokens == model.generate(prompt, 20, ignore_eos=True)


def test_cancelling_a_task_ends_the_request_of_its_with_block(load):
    model, stream = slow_stream(load)

    async def serve():
        async with stream:
            await read(stream)

    async def cancel():
        task = asyncio.create_task(serve())
        await asyncio.sleep(0.01)
        with pytest.raises(halfbyte.ArgumentError, match="only one task at a time"):
            await anext(stream)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert run(cancel())
    assert_becomes_idle(model)
    assert model.stats().generated_tokens == 0


@pytest.mark.parametrize("reader", [list, lambda stream: run(read(stream))], ids=["thread", "task"])
def test_closing_from_another_thread_wakes_the_reader(load, reader):
    model, stream = slow_stream(load)
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(reader, stream)
        time.sleep(0.05)
        assert not pieces.done()
        stream.close()
        assert pieces.result(60) == []
    assert stream.finish_reason is None
    assert_becomes_idle(model)


def test_unread_streams_rest_give_way_and_resume(load):
    model = load(max_batch=2)
    expected = [model.generate([token], 200, ignore_eos=True) for token in range(3)]
    before = model.stats().generated_tokens
    unread = [model.stream([token], **ENDLESS) for token in range(2)]
    assert run(read(model.stream([2], 200, ignore_eos=True))) == expected[2]
    assert model.stats().preemptions > 0
    assert model.stats().generated_tokens - before <= 200 + 2 * 65  # A GPU is one step further.
    assert [[next(stream) for _ in range(200)] for stream in unread] == expected[:2]


def test_a_prompt_that_can_never_fit_is_refused_at_once_and_a_huge_max_tokens_holds_up_nobody(folder, device):
    model = halfbyte.load(folder, device, max_cache_tokens=448)
    running = [model.stream([token], **ENDLESS) for token in range(2)]
    with pytest.raises(halfbyte.OutOfMemoryError, match=r"449 tokens .* max_cache_tokens"):
        model.stream([1] * 449)
    assert len(model.generate([1], 1)) == 1
    assert (model.stats().running, model.stats().preemptions) == (len(running), 0)


def test_dropping_waiting_streams_takes_time_in_proportion(folder):
    model = halfbyte.load(folder, "cpu", max_batch=1, prefill_chunk=2)

    def seconds(count):
        with model.stream([1] * 100000):  # It keeps the others waiting.
            streams = [model.stream([1, 2, 3], 4) for _ in range(count)]
            wait_until(lambda: model.stats().waiting == count)
            started = time.process_time()
            streams.clear()
        assert_becomes_idle(model)
        return time.process_time() - started

    assert seconds(20000) < 35 * seconds(2000)


def in_a_long_step(folder):
    """A model, and the stream whose prompt it is reading in one step."""
    model = halfbyte.load(folder, "cpu", prefill_chunk=2**20)
    stream = model.stream([1] * 12000, 1)
    time.sleep(0.02)
    return model, stream


def test_starting_and_ending_requests_waits_for_no_step(folder):
    model, stream = in_a_long_step(folder)
    model.stream([1]).close()
    model.stream([2])
    stream.close()
    assert model.nbytes > 0
    assert model.stats().steps == 0


@pytest.mark.parametrize("wait", ["next", "generate", "logits", "drop-model", "drop-stream"])
def test_other_threads_run_while_one_waits_for_a_step(folder, wait):
    held = list(in_a_long_step(folder))
    waits = {
        "next": lambda: next(held[1]),
        "generate": lambda: held[0].generate([1], 1),
        "logits": lambda: held[0].logits([1]),
        "drop-model": held.clear,  # A list drops its items from the last to the first.
        "drop-stream": lambda: held.reverse() or held.clear(),
    }
    ticks = [time.monotonic()]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(waits[wait])
        while not waiting.done():
            time.sleep(0.001)
            ticks.append(time.monotonic())
        waiting.result()
    assert len(ticks) > 10
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2
