"""Programs that end or fork while they hold halfbyte's objects, or while other threads use them."""

import os
import subprocess
import sys

import pytest
import tiny_rwkv

SERVER = """
import threading, halfbyte
def serve(cache):
    threading.Event().wait()
threading.Thread(target=serve, args=[halfbyte.KvCache(1, 1, 64, device="cpu")], daemon=True).start()
"""


@pytest.mark.parametrize("development", [False, True])
def test_living_objects_are_reported_only_in_development_mode(monkeypatch, development):
    monkeypatch.setenv("PYTHONDEVMODE", "1" if development else "")
    result = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True, check=True)
    if development:
        assert "halfbyte._core.KvCache" in result.stderr
    else:
        assert result.stderr == ""


BUSY = """
import os, sys, threading, time
import numpy as np
import halfbyte

path = sys.argv[1]
model = halfbyte.load(path, "cpu")
cache = halfbyte.KvCache(1, 1, 64, device="cpu")
rows = np.ones((1, 300, 1, 64), np.float16)

def generate():
    return model.generate([1, 2, 3] * 20, 30, ignore_eos=True)

def score():
    return model.logits([1, 2, 3] * 100).tobytes()

def load():
    slow = lambda done, total: sum(range(20000))
    return halfbyte.load(path, "cpu", weights="int8", progress=slow).generate([1, 2, 3] * 20, 2)

def attend():
    cache.append_and_attend(rows, rows, rows)
    cache.crop([0])

def repeat(work):
    while True:
        work()

def keep_busy():
    for work in (generate, score, load, attend):
        threading.Thread(target=repeat, args=[work], daemon=True).start()
"""

EXIT = """
keep_busy()
time.sleep(float(sys.argv[2]))
"""

FORK = """
wanted = generate(), score(), load()
keep_busy()
for _ in range(6):
    time.sleep(0.01)
    if (child := os.fork()) == 0:
        import signal
        signal.alarm(60)
        cache.lengths
        os._exit((generate(), score(), load()) != wanted)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_busy(program, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", BUSY + program, *map(str, arguments)]
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | threads)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def rwkv_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rwkv") / "model.pth"
    tiny_rwkv.write_pth(path, tiny_rwkv.random_tensors())
    return path


@pytest.mark.parametrize("seconds", [0.05, 0.11, 0.17, 0.3])
def test_a_program_ends_quietly_while_daemon_threads_work(rwkv_file, seconds):
    run_busy(EXIT, rwkv_file, seconds)


def test_a_forked_child_computes_what_its_busy_parent_does(rwkv_file):
    run_busy(FORK, rwkv_file)
