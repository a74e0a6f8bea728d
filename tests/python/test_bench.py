import json
import multiprocessing
import os
import re
import signal
import time
from dataclasses import replace

import pytest
from rich.console import Console

from halfbyte import ArgumentError
from halfbyte._cli import main
from halfbyte._models.config import decoder_config
from halfbyte.bench import _cases as cases
from halfbyte.bench import _chart as chart
from halfbyte.bench import _command as command
from halfbyte.bench import _own as own
from halfbyte.bench import _peers as peers
from halfbyte.bench import _report as report
from halfbyte.bench import _runner as runner
from halfbyte.bench import _tables as tables
from halfbyte.bench._attention import AttentionCase, Step
from halfbyte.bench._cases import Decoder, LinearCase, Matrix, ModelCase
from halfbyte.bench._recurrence import DeltaCase
from halfbyte.bench._rwkv_model import Rwkv, Sizes
from halfbyte.bench._worker import Worker, WorkerError

TINY = Decoder(512, 1024, query_heads=4, kv_heads=2, layers=2, vocabulary_size=1000)
BLOCK = TINY.block()
ROTATION_BYTES = 1_000_000


def measure(chosen, device="cpu", time_limit=120, **settings):
    results = report.new_report(device, ROTATION_BYTES, "abc")
    target = own.Target(device, ROTATION_BYTES)
    runner.run(chosen, runner.Settings(target, time_limit, **settings), results, lambda step: None)
    return results


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command on the CPU with small weights."""
    monkeypatch.setattr(cases, "LLAMA_8B", TINY)
    monkeypatch.setattr(command, "Target", lambda device: own.Target(device, ROTATION_BYTES))

    def run(*arguments):
        status = main(["bench", "--device", "cpu", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def names(*prefixes):
    return [case.name for case in cases.select("cuda", prefixes)]


def test_selection():
    assert names("w4a16.m1") == ["w4a16.m1"]
    assert names("w8a1", "w8a16.m1") == ["w8a16.m1", "w8a16.m16"]
    assert names("variant.g64.m16") == ["w4a16.m16", "variant.g64.m16"]
    assert names("llama8b.prefill") == ["llama8b.prefill.1x2048", "llama8b.prefill.1x32768"]
    assert names("kv8.prefill", "delta.r") == [
        "kv8.prefill.1x16384",
        "kv8.prefill.1x16384.outliers",
        "delta.rwkv7.1x4096",
    ]
    with pytest.raises(ArgumentError, match=r"w4a16, .* found 'cpu'"):
        names("cpu")


@pytest.mark.parametrize(
    ("decoder", "shapes"),
    [
        (cases.LLAMA_8B, [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]),
        (cases.QWEN_7B, [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]),
        (cases.LLAMA_70B, [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]),
    ],
)
def test_shapes(decoder, shapes):
    assert [(matrix.out_features, matrix.in_features) for matrix in decoder.block()] == shapes


def test_bytes_count_codes_scales_and_zeros():
    assert Matrix("", 2, 256).bytes == 2 * (128 + 4)
    assert Matrix("", 2, 256, bits=8, group_size=64, zero_points=True).bytes == 2 * (256 + 8 + 4)


def test_every_kind_of_case(device):
    variants = {"zero_points": True, "group_size": 64, "act_order": True, "bits": 8}
    chosen = [
        LinearCase("plain", BLOCK, 3),
        LinearCase("plain", BLOCK, 100),
        LinearCase("bf16", BLOCK, 3, "bfloat16", headline="plain.m3"),
        *(LinearCase(key, (replace(BLOCK[0], **{key: value}),), 3) for key, value in variants.items()),
        ModelCase("decode", TINY, sequences=3, context=70),
        ModelCase("prefill", TINY, sequences=1, context=70, prefill=True),
    ]
    results = measure(chosen, device)
    assert results["failures"] == {}
    found = results["cases"]
    assert list(found) == [case.name for case in chosen]

    products = found["plain.m3"]["products"].values()
    assert found["plain.m3"]["value"] == pytest.approx(sum(product["us"] for product in products))
    for product in products:
        assert product["copies"] * product["packed_bytes"] > ROTATION_BYTES
        assert 0 < product["error"] < 2e-2
        assert product["baselines"]["read"] > 0
    assert found["bf16.m3"]["over_headline"] == found["bf16.m3"]["value"] / found["plain.m3"]["value"]
    assert found["decode"]["value"] == pytest.approx(3e3 / found["decode"]["step_ms"])
    assert found["prefill"]["value"] == pytest.approx(70e3 / found["prefill"]["step_ms"])
    assert found["decode"]["model_bytes"] >= found["decode"]["weight_bytes"] > 2 * 1000 * 512 * 2


def test_rwkv_cases_are_as_sparse_as_a_trained_model(device):
    sizes = Sizes(3, 256, 1024, decay_rank=16, rate_rank=16, value_rank=8, gate_rank=32, vocabulary_size=500)
    chosen = [ModelCase("decode", Rwkv(sizes), 3, 8), ModelCase("prefill", Rwkv(sizes), 1, 70, prefill=True)]
    results = measure([*chosen, ModelCase("int8", Rwkv(sizes, 8), 1, 8)], device)
    assert results["failures"] == {}
    found = results["cases"]
    assert [case["nonzero_share"] for case in found.values()] == pytest.approx([0.1] * 3, abs=0.02)
    assert found["decode"]["value"] == pytest.approx(3e3 / found["decode"]["step_ms"])
    assert found["int8"]["weight_bytes"] < 0.7 * found["decode"]["weight_bytes"]


def test_attention_cases(device):
    step = Step(sequences=5, context=192, query_heads=8, kv_heads=4, head_size=64)
    chosen = [AttentionCase(f"kv{bits}", step, bits) for bits in (16, 8, 4)]
    chosen += [AttentionCase("outliers", step, 8, key_bias=300), AttentionCase("refused", step, 5)]
    results = measure(chosen, device)
    assert list(results["failures"]) == list(results["incomplete"]) == ["refused"]
    found = results["cases"]
    for case in found.values():
        assert case["copies"] * case["cache_bytes"] > ROTATION_BYTES
        assert 0 < case["error"] < 5e-3
        assert case["value"] > 0
        assert case["baselines"]["read"] > 0
    # A token has two rows of codes, two float32 scales, and a 64th of a page's 128 bytes of offsets.
    assert [case["size_over_fp16"] for case in found.values()] == [1, 138 / 256, 74 / 256, 138 / 256]


def test_prompt_and_delta_rule_cases(device, capsys):
    step = Step(sequences=2, context=150, query_heads=4, kv_heads=2, head_size=64, prompt=True)
    chosen = [AttentionCase(f"kv{bits}", step, bits, key_bias=300 * (bits == 8)) for bits in (16, 8, 4)]
    chosen += [DeltaCase("rwkv7", 70, heads=2), DeltaCase("deltanet", 70, heads=2, key_heads=1)]
    results = measure(chosen, device)
    assert results["failures"] == {}
    found = results["cases"]
    assert [case["value"] > 0 for case in found.values()] == [True] * 5
    assert found["kv8"]["tflops"] == pytest.approx(2 * 4 * 150 * 150 * 2 * 64 / found["kv8"]["value"] / 1e6)

    found["kv8"] |= {"value": 10.0, "tflops": 300.0, "baselines": {"cudnn": 5.0}}
    found["rwkv7"]["baselines"]["fla"] = 12.5
    tables.show(results, Console(width=160))
    shown = capsys.readouterr().out
    assert re.search(r"fla-core.*rwkv7 +[\d.]+ +12\.5 .*TFLOP/s.*kv8 +300\.0 +600\.0", shown, re.DOTALL)


@pytest.mark.parametrize(("model", "layers"), [(cases.GPT_OSS_20B, 24), (cases.QWEN35_27B, 64)])
def test_published_models(device, model, layers):
    assert len(decoder_config(model.config).layer_specs) == layers
    tiny = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
    tiny |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "layer_types": model.config["layer_types"][:4],
    }
    if model.mxfp4_experts:
        tiny |= {"num_local_experts": 4}
    else:
        tiny |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    model = replace(model, config=model.config | tiny)
    for prefill in (False, True):
        found = own.time_model(own.Target(device), ModelCase("tiny", model, 1, 140, prefill))
        assert found["value"] == pytest.approx((140e3 if prefill else 1e3) / found["step_ms"])


def test_a_failing_case_loses_no_other():
    refused = Matrix("refused", 64, 256, bits=5)
    results = measure([LinearCase("bad", (refused, BLOCK[0]), 1), LinearCase("good", BLOCK[:1], 1)])
    assert list(results["failures"]) == ["bad.m1 refused"]
    assert "bits" in results["failures"]["bad.m1 refused"]
    assert list(results["cases"]) == ["good.m1"]
    assert results["incomplete"]["bad.m1"]["products"]["qkv"]["us"] > 0


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def crash_in_one_kernel(target, matrix, rows, dtype, kernel):
    return crash() if kernel == "portable_float" else own.time_product(target, matrix, rows, dtype, kernel)


def test_a_sweep_goes_on_after_a_crash(monkeypatch):
    monkeypatch.setattr(own, "time_product", crash_in_one_kernel)
    results = measure([LinearCase("a", BLOCK[:2], 1)], sweep=True)
    failures = results["failures"]
    assert list(failures) == ["a.m1 qkv portable_float", "a.m1 out portable_float"]
    assert "Killed" in failures["a.m1 qkv portable_float"]
    assert "faulted earlier" in failures["a.m1 out portable_float"]
    for product in results["cases"]["a.m1"]["products"].values():
        assert product["sweep"]["portable_float"] is None
        assert product["sweep"]["portable_int8"] > 0
        assert product["sweep"][product["best"]] == min(filter(None, product["sweep"].values()))


def test_a_worker_outlives_errors_and_is_replaced_after_faults():
    worker = Worker("cpu", lives=2)
    first = worker.call(60, os.getpid)
    with pytest.raises(WorkerError, match=r"^ValueError: invalid literal"):
        worker.call(60, int, "x")
    assert worker.call(60, os.getpid) == first
    with pytest.raises(WorkerError, match=r"no result in 0\.1 s"):
        worker.call(0.1, time.sleep, 60)
    assert worker.call(60, os.getpid) != first
    with pytest.raises(WorkerError, match="Killed"):
        worker.call(60, crash)
    with pytest.raises(WorkerError, match="not run"):
        worker.call(60, os.getpid)
    assert multiprocessing.active_children() == []


def load_any_peer(name):
    return {name: "1.0"}


def prepare_any_peer(name, target, chosen):
    if name == "humming":
        crash()


def time_any_peer(name, target, matrix, rows, dtype):
    if rows == 2:
        raise RuntimeError("two rows\nare too many")
    return 10.0


def time_any_operator(name, target, case):
    return len(name)


def test_an_operator_case_times_its_peers(monkeypatch, capsys):
    monkeypatch.setattr(peers, "is_installed", lambda name: True)
    monkeypatch.setattr(peers, "load", load_any_peer)
    monkeypatch.setattr(peers, "prepare", prepare_any_peer)
    monkeypatch.setattr(peers, "time_operator", time_any_operator)
    results = measure([AttentionCase("a", Step(1, 64), 8, peers=("cudnn",))], peers=("cublas", "cudnn"))
    assert results["cases"]["a"]["baselines"]["cudnn"] == 5
    tables.show(results, Console(width=160))
    assert re.search(r"cuDNN fp16 +size over fp16\n.*\n *a .* 5\.0 +0\.520", capsys.readouterr().out)


def test_peers_fail_alone(monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda name: name != "torch-int4")
    monkeypatch.setattr(peers, "load", load_any_peer)
    monkeypatch.setattr(peers, "prepare", prepare_any_peer)
    monkeypatch.setattr(peers, "time_product", time_any_peer)
    order = ("humming", "torch-int4", "cublas")
    results = measure([LinearCase("a", BLOCK, rows, peers=order) for rows in (2, 3)], peers=order)

    assert results["notes"] == ["PyTorch int4 was not timed: torch is not installed"]
    assert results["failures"] == {
        "humming": "its process ended: Killed",
        "cublas a.m2": "RuntimeError: two rows",
    }
    assert list(results["cases"]["a.m2"]["baselines"]) == ["read"]
    assert results["cases"]["a.m3"]["baselines"]["cublas"] == 40
    assert results["versions"]["cublas"] == "1.0"
    assert results["peak_tflops"] == pytest.approx(2 * 8192**3 / 10e-6 / 1e12)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_pytorch_peers(device):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    chosen = ("cublas", "torch-int4")
    results = measure([LinearCase("a", BLOCK, 3, peers=chosen)], device, peers=chosen)
    assert results["failures"] == {}
    assert set(results["cases"]["a.m3"]["baselines"]) == {"read", *chosen}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("prompt", [False, True])
def test_pytorch_attention_peers(device, prompt):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    chosen = ("cudnn", "flash")
    case = AttentionCase("a", Step(2, 256, prompt=prompt), 8, peers=chosen)
    results = measure([case], device, peers=chosen)
    assert results["failures"] == {}
    assert set(results["cases"]["a"]["baselines"]) == {*chosen, *([] if prompt else ["read"])}


def test_command_saves_shows_and_loads(bench, tmp_path):
    path = tmp_path / "run.json"
    status, shown, _ = bench("--quick", "--sweep", "--json", path, "--commit", "1234")
    assert status == 0
    saved = json.loads(path.read_text())
    assert (saved["commit"], list(saved["cases"])) == ("1234", ["cpu.w4a8.m1", "cpu.w4a8.m16"])
    kernel = saved["cases"]["cpu.w4a8.m1"]["products"]["down"]["kernel"]
    status, loaded, _ = bench("--load", path)
    assert status == 0
    for text in (saved["device"], "cpu.w4a8.m16", "Kernel sweep", kernel):
        assert text in shown
        assert text in loaded


def test_command_runs_a_named_kernel(bench, tmp_path):
    path = tmp_path / "run.json"
    status, shown, _ = bench("cpu.w4a8.m1", "cpu.w4a32.m1", "--kernel", "portable_float", "--json", path)
    assert status == 1  # It is no kernel for int8 activations.
    assert "FAILED cpu.w4a8.m1 qkv and 3 more" in shown
    saved = json.loads(path.read_text())
    assert list(saved["cases"]) == ["cpu.w4a32.m1"]
    assert saved["cases"]["cpu.w4a32.m1"]["products"]["out"]["kernel"] == "portable_float"


def test_an_interrupted_run_keeps_its_results(bench, tmp_path, monkeypatch):
    save = report.save

    def save_and_interrupt(results, path):
        save(results, path)
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "save", save_and_interrupt)
    assert bench("--quick", "--json", tmp_path / "run.json")[0] == 130
    assert list(report.load(tmp_path / "run.json")["cases"]) == ["cpu.w4a8.m1"]
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w4a16"], "expected the start of a cpu case"),
        (["--peers", "marlin"], "--peers: expected"),
        (["--time-limit", "nan"], "--time-limit: expected"),
        (["--json", "missing/run.json"], "folder is missing"),
        (["--json", "."], "regular file"),
        (["--plot", "chart.txt"], "--plot: expected"),
        (["--load", "missing.json"], "cannot be read"),
        (["--load", __file__], "expected a file written by"),
        (["--load", __file__, "--quick"], "measures nothing"),
    ],
)
def test_command_refuses_before_measuring(bench, arguments, message):
    status, shown, errors = bench(*arguments)
    assert (status, shown, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_the_limit_is_the_slower_of_reading_and_arithmetic():
    product = {"out_features": 1000, "in_features": 1000}
    case = {"rows": 1000, "products": {read: product | {"baselines": {"read": read}} for read in (5, 50)}}
    assert chart.limit_us(case, peak_tflops=100) == 20 + 50
    assert chart.limit_us(case, peak_tflops=None) == 55


def test_chart(bench, tmp_path):
    pytest.importorskip("matplotlib")
    assert bench("--quick", "--json", tmp_path / "run.json", "--plot", tmp_path / "fresh.png")[0] == 0
    assert (tmp_path / "fresh.png").read_bytes().startswith(b"\x89PNG")

    results = report.load(tmp_path / "run.json")
    results["cases"]["cpu.w4a8.m1"]["baselines"]["humming"] = 5.0
    report.save(results, tmp_path / "run.json")
    assert bench("--load", tmp_path / "run.json", "--plot", tmp_path / "saved.svg")[0] == 0
    drawn = (tmp_path / "saved.svg").read_text()
    assert [label in drawn for label in ("halfbyte", "Humming", "limit", "cuBLAS")] == [
        True,
        True,
        True,
        False,
    ]
