"""Real vLLM on the CPU. Importing it takes long, so one process runs every model, in one test."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import packers

if importlib.util.find_spec("vllm") is None:
    pytest.skip("could not import 'vllm': `make .venv/vllm` installs it", allow_module_level=True)

from twin_models import dense_model
from vllm_models import PROJECTIONS, PROMPT, change_tensors, floats, integers, write_model
from vllm_on_cpu import ENVIRONMENT

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
COMPILED = TENSOR | {"enforce_eager": False}
NATIVE = TENSOR | {"model_impl": "vllm"}  # It runs Llama through Transformers' classes by default.
EXACT = {"dtype": "float32", "additional_config": {"halfbyte_activations": "float"}}

AWQ = integers(packers.awq, group_size=64)
ACT_ORDER = integers(packers.gptq, bits=3, shuffled=True)

# The MLPs' 192 and the experts' 64 inputs are cut in the middle of a group or a block.
# Qwen3-MoE has three experts and takes two, so with expert parallelism one rank has fewer than that.
MODELS = {
    "NVFP4, one rank": ("qwen3_moe", floats("compressed nvfp4"), {}),
    "2-bit asymmetric GPTQ, one KV head": ("llama", integers(packers.gptq, bits=2), NATIVE),
    "3-bit act-order GPTQ, quantized head": ("llama", ACT_ORDER, TENSOR),
    "AWQ, dense keys": ("qwen3", AWQ, TENSOR),
    "act-order compressed-tensors, stored fused": (
        "phi3",
        integers(packers.compressed, shuffled=True),
        TENSOR,
    ),
    "FP8 blocks": ("qwen3_moe", floats("fp8 block"), TENSOR),
    "FP8 tensors": ("qwen3_moe", floats("fp8 tensor"), PIPELINE),
    "ModelOpt's NVFP4": ("qwen3_moe", floats("modelopt nvfp4"), EXPERT),
    "MXFP4 with a shared expert": ("qwen2_moe", floats("compressed mxfp4"), TENSOR),
    "act-order experts": ("qwen3_moe", ACT_ORDER, TENSOR),
    "AWQ experts": ("mixtral", AWQ, TENSOR),
    "gpt-oss, divided": ("gpt_oss", floats("gpt-oss"), TENSOR),
    "gpt-oss, dealt out": ("gpt_oss", floats("gpt-oss"), EXPERT),
}
STACKS = {"pattern": r"experts\.\w+_proj$", "num_local_experts": 4}
CHANGES = {
    "2-bit asymmetric GPTQ, one KV head": {"num_key_value_heads": 1},
    "3-bit act-order GPTQ, quantized head": {"pattern": f"{PROJECTIONS}|lm_head"},
    "AWQ, dense keys": {"pattern": r"[^k]_proj\.weight"},
    "MXFP4 with a shared expert": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 128,
    },
    "gpt-oss, divided": STACKS,
    "gpt-oss, dealt out": STACKS,
}


def run_all(folder, runs):
    (folder / "runs.json").write_text(json.dumps(runs, default=str))
    command = [sys.executable, Path(__file__).with_name("vllm_runs.py"), folder]
    own = {"OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    subprocess.run(command, env=os.environ | ENVIRONMENT | own, check=True, timeout=900)
    return json.loads((folder / "results.json").read_text())


def ran_layers(result, options, steps):
    """The names of halfbyte's layers on each rank, all of whose kernels must have run in every step."""
    assert "error" not in result, result["error"]
    assert len(result["ranks"]) == (2 if options else 1)
    for rank in result["ranks"]:
        assert min(min(calls) for calls in rank["layers"].values()) >= steps
        assert rank["compiled"] == (options is COMPILED)
    first, second = ({*rank["layers"]} for rank in (result["ranks"][0], result["ranks"][-1]))
    assert first.isdisjoint(second) if options is PIPELINE else first == second
    return first | second


def check_tokens(tokens, options, result):
    assert len(ran_layers(result, options, len(tokens))) >= 7
    assert result["tokens"] == tokens


def check_logprobs(logprobs, model_type, options, result):
    experts = [name for name in ran_layers(result, options, 1) if name.endswith("routed_experts")]
    assert len(experts) == (0 if model_type in ("llama", "qwen3", "phi3") else 2)
    np.testing.assert_allclose(result["logprobs"], logprobs, atol=1e-3)


def check_entry(key, expected, result):
    assert expected in result[key]


def fixture_runs(fixtures, folder):
    """With the default types and activations."""
    for source in sorted((fixtures / "llm/models").iterdir()):
        # vLLM would take the expected values for weights.
        model = shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("expected.*"))
        expected = load_file(source / "expected.safetensors")
        prompt, tokens = expected["greedy_prompt"][0].tolist(), expected["greedy_tokens"][0].tolist()
        modes = {"tensor": TENSOR, "pipeline": PIPELINE}
        for mode, options in (modes | {"compiled": COMPILED} if "awq" in source.name else modes).items():
            run = {"folder": model, "prompt": prompt, "new_tokens": len(tokens), "options": options}
            yield f"{source.name}, {mode}", run, partial(check_tokens, tokens, options)


def format_runs(folder):
    for number, (name, (model_type, make, options)) in enumerate(MODELS.items()):
        logprobs = write_model(folder / str(number), model_type, make, **CHANGES.get(name, {}))
        run = {"folder": folder / str(number), "prompt": PROMPT[0].tolist(), "options": options | EXACT}
        yield name, run, partial(check_logprobs, logprobs, model_type, options)


def other_runs(folder):
    def run(name, **more):
        return {"folder": folder / name, "prompt": [1, 2], "options": {}, **more}

    dense_model().save_pretrained(folder / "dense")
    for name in ("whole", "incomplete"):
        write_model(folder / name, "llama", AWQ)
    change_tensors(folder / "incomplete", lambda all: {key: all[key] for key in all if "1.mlp.up" not in key})

    yield "not asked for", run("whole", prompt=[]), partial(check_entry, "method", "awq")
    yield "reloading", run("whole", reloads=True), partial(check_entry, "error", "a second time")
    yield "dense", run("dense"), partial(check_entry, "error", "expected a quantized checkpoint")
    yield "incomplete", run("incomplete"), partial(check_entry, "error", "gate_up_proj: some of its weights")


def test_models(request, tmp_path, subtests):
    cases = [*other_runs(tmp_path), *format_runs(tmp_path)]
    with subtests.test("the fixtures"):  # It skips without them.
        cases += fixture_runs(request.getfixturevalue("fixtures"), tmp_path)
    results = run_all(tmp_path, {name: run for name, run, _ in cases})
    for name, _, check in cases:
        with subtests.test(name):
            check(results[name])
