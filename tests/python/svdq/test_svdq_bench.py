from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from accuracy import relative_error
from halfbyte import svdq
from halfbyte.bench import _cases as cases
from halfbyte.bench import _report as report
from halfbyte.bench import _svdq
from halfbyte.bench import _tables as tables
from halfbyte.bench._svdq import Gemm


def has_fp8(device):
    return svdq.quantize_weights(np.ones((1, 1), np.float32), device=device).activations == "fp8"


def small(case):
    gemms = tuple(Gemm(gemm.name, 384, 128, gemm.shifted) for gemm in case.gemms[-2:])
    return replace(case, gemms=gemms, rows=12)


@pytest.mark.parametrize("case", [*_svdq.gpu_cases(), *_svdq.cpu_cases()], ids=lambda case: case.name)
def test_every_case_checks_and_times_itself(case, device):
    if device == "cuda" and case.name.startswith("cpu."):
        pytest.skip("a case of the CPU")
    if device == "cuda" and case.scheme.activations == "fp8" and not has_fp8(device):
        pytest.skip("the GPU has no FP8 compute type")
    record = small(case).measure(device, 100_000)
    assert 0 < record["error"] < 2e-2
    assert record["value"] == pytest.approx(sum(layer["us"] for layer in record["layers"].values()))
    assert all(
        layer["us"] > 0 and (layer["copies"] > 1) == case.rotate for layer in record["layers"].values()
    )
    wanted = {"none": [], "requantization": ["plain", "unfused"]}.get(case.epilogue, ["plain"])
    assert [name for name, us in record["baselines"].items() if us > 0] == wanted


def test_the_cases_have_the_shapes_of_flux():
    for case in cases.select("cuda", ["svdq.fp8.flux", "svdq.int4.flux", "w8a8.flux"]):
        shapes = [(gemm.out_features, gemm.in_features) for gemm in case.gemms]
        assert (case.rows, shapes) == (4608, [(9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288)])


def test_an_epilogue_is_shown_beside_the_unfused_work(capsys):
    results = report.new_report("cpu", 1, "abc")
    results["cases"] = {
        "ours": {"unit": "us", "value": 10.0, "baselines": {"plain": 9.0, "unfused": 15.0}},
        "theirs": {"unit": "us", "value": 10.0, "baselines": {"plain": 8.0, "torch-ending": 12.0}},
    }
    tables.show(results, Console(width=100))
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["ours", "10.0", "9.0", "15.0", "1.50x"],
        ["theirs", "10.0", "8.0", "20.0", "2.00x"],
    ]


@pytest.mark.parametrize("epilogue", ["gelu", "silu", "glu", "rotated_heads", "linear_attention"])
def test_the_epilogues_in_pytorch_do_the_same_work(epilogue):
    torch = pytest.importorskip("torch")
    from halfbyte.bench._peer_svdq import EPILOGUES

    random = np.random.default_rng(0)
    weight, x, norms, rotary = (
        random.standard_normal(shape, np.float32) for shape in ((768, 64), (2, 5, 64), (2, 128), (5, 64, 2))
    )
    layer = svdq.quantize_weights(weight / 8)
    arguments = [layer(x)]
    if epilogue == "rotated_heads":
        ours = layer(x, stage=svdq.RotatedHeads(*norms, rotary))[..., :512]
        arguments += [norms, rotary]
    elif epilogue == "linear_attention":
        ours = layer(x, stage=svdq.LinearAttention())
    else:
        ours = layer(x, nonlinearity=epilogue)
    assert relative_error(ours, EPILOGUES[epilogue](*map(torch.from_numpy, arguments)).numpy()) < 1e-5
