"""The command as a process, which has no PyTorch: its signals, its log, and a soak."""

import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import COMMAND, serving_command, write_random_model

import halfbyte


def test_without_the_extra_the_error_names_it():
    code = f"import sys; sys.modules['uvicorn'] = None; {COMMAND[2]}"
    result = subprocess.run([sys.executable, "-c", code, "serve", "model"], capture_output=True, text=True)
    assert result.stderr == "halfbyte: error: serve needs uvicorn: pip install 'halfbyte[serve]'\n"
    assert result.returncode == 1


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains(tmp_path, number, status):
    log = tmp_path / "log"
    with serving_command(write_random_model(tmp_path, "rwkv"), log) as server:
        endless = server.send("/v1/completions", {"prompt": "a", "max_tokens": 10**8, "ignore_eos": True})
        parameters = {"max_tokens": 500, "stream": True, "stream_options": {"include_usage": True}}
        chunks = server.complete("a secret", extra_body={"ignore_eos": True}, **parameters)
        server.process.send_signal(number)
        assert list(chunks)[-1].usage.completion_tokens == 500

        def listens():
            try:
                return server.fetch("/health")
            except ConnectionError:
                return False

        deadline = time.monotonic() + 30
        while listens():
            assert time.monotonic() < deadline
        assert server.process.poll() is None
        endless.close()
        assert server.process.wait(30) == status
    assert "8 prompt tokens, 500 new tokens" in log.read_text()
    assert "secret" not in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_soak(tmp_path, family):
    path = write_random_model(tmp_path, family)
    alone = halfbyte.load(path, device="cpu", batch_invariant=True, reuse_prefixes=False)
    beginnings = ["".join(random.Random(seed).choices("abc de", k=120)) for seed in range(4)]

    def visit(seed):
        """Returns the check of its reply, if it stays for one."""
        chance = random.Random(seed)
        prompt = chance.choice(beginnings)[: chance.randint(1, 120)] + str(seed % 7)
        messages = [{"role": "user", "content": prompt}]
        options = {"max_tokens": chance.randint(1, 70), "temperature": 0.9, "top_p": 0.9}
        parameters = {**options, "seed": seed, "n": chance.choice([1, 1, 2])}
        kind = chance.choice(["text", "streamed chat", "bad", "leaves"])
        if kind == "bad":
            wrong = chance.choice([{"n": 0}, {"prompt": [10**6]}, {"max_tokens": 2**31}, {"what": 1}])
            assert server.fetch("/v1/completions", {"prompt": prompt, **parameters, **wrong})[0] == 400
            return None
        if kind == "leaves":
            body = {"messages": messages, "n": 2, "max_tokens": 300, "stream": chance.random() < 0.7}
            body |= chance.choice([{"logprobs": True}, {"response_format": {"type": "json_object"}}, {}])
            connection = server.send("/v1/chat/completions", body)
            if body["stream"] and chance.random() < 0.7:
                with connection.getresponse() as response:
                    response.read(chance.randint(1, 3000))
            connection.close()
            return None
        if kind == "text":
            found = [choice.text for choice in server.complete(prompt, **parameters).choices]
            return found, lambda index: alone.generate(prompt, seed=seed + index, **options)
        found = [""] * parameters["n"]
        for chunk in server.chat(messages, stream=True, **parameters):
            found[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        return found, lambda index: alone.chat(messages, seed=seed + index, **options)

    tiny_cache = ["--max-batch", "3"] if family == "rwkv" else ["--max-cache-tokens", "384"]
    options = ["--batch-invariant", "--prefill-chunk", "48", *tiny_cache]
    replies, resident, memory = [], [], []
    with serving_command(path, tmp_path / "log", *options) as server, ThreadPoolExecutor(12) as clients:
        for start in range(0, 400, 100):
            replies += filter(None, clients.map(visit, range(start, start + 100)))
            server.wait_until_idle()
            resident.append(server.metric("process_resident_memory_bytes"))
            memory.append(server.metric("halfbyte_memory_bytes"))
        assert server.metric("halfbyte_cached_tokens_total") > 0
        assert server.metric("halfbyte_preemptions_total") > 0 or family == "rwkv"
        assert server.metric('halfbyte_requests_total{path="/v1/chat/completions",status="499"}') > 20
    assert resident[-1] - resident[1] < 2 * 2**20
    assert memory[-1] == memory[1]
    assert "error" not in (tmp_path / "log").read_text().lower()
    assert len(replies) > 150
    for found, expected in replies:
        assert found == [expected(index) for index in range(len(found))]
