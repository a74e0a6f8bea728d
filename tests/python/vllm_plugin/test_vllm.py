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
    pytest.skip("could not import 'vllm': see .ci/vllm.txt", allow_module_level=True)
pytest.importorskip("peft")

from twin_models import dense_model
from vllm_models import (
    PROJECTIONS,
    PROMPT,
    floats,
    integers,
    remove_tensors,
    write_default_output,
    write_model,
)
from vllm_on_cpu import ENVIRONMENT

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
COMPILED = TENSOR | {"enforce_eager": False}
NATIVE = TENSOR | {"model_impl": "vllm"}  # It runs Llama through Transformers' classes by default.
EXACT = {"dtype": "float32", "additional_config": {"halfbyte_activations": "float"}}
STOCK = {
    "quantization": None,
    "dtype": "float16",
    "kernel_config": {"enable_jit_warmup": False, "moe_backend": "emulation"},
}

AWQ = integers(packers.awq, group_size=64)
ACT_ORDER = integers(packers.gptq, bits=3, shuffled=True)
TWO_BITS = integers(packers.gptq, bits=2)

STACKS = r"experts\.\w+_proj$"
QWEN2_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 64,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}


def case(model_type, make, options=TENSOR, **changes):
    return model_type, make, options, changes


# The MLPs' 192 and the experts' 64 inputs are cut in the middle of a group or a block.
# Qwen3-MoE has three experts and takes two, so with expert parallelism one rank has fewer than that.
MODELS = {
    "NVFP4, one rank": case("qwen3_moe", floats("compressed nvfp4"), {}),
    "2-bit asymmetric GPTQ, one KV head": case("llama", TWO_BITS, NATIVE, num_key_value_heads=1),
    "3-bit act-order GPTQ, quantized head": case("llama", ACT_ORDER, pattern=f"{PROJECTIONS}|lm_head"),
    "AWQ, dense keys": case("qwen3", AWQ, pattern=r"[^k]_proj\.weight"),
    "AWQ, LoRA": case("qwen3", AWQ, TENSOR | {"enable_lora": True}, lora=True),
    "act-order compressed-tensors, stored fused": case("phi3", integers(packers.compressed, shuffled=True)),
    "FP8 blocks, routers too": case("qwen3_moe", floats("fp8 block"), pattern=r"(_proj|gate)\.weight"),
    "FP8 tensors": case("qwen3_moe", floats("fp8 tensor"), PIPELINE),
    "FP8 stacks, GELU": case("gemma4_text", floats("fp8 block"), pattern=f"{PROJECTIONS}|{STACKS}", **GEMMA4),
    "ModelOpt's NVFP4": case("qwen3_moe", floats("modelopt nvfp4"), EXPERT),
    "MXFP4, shared expert": case("qwen2_moe", floats("compressed mxfp4"), **QWEN2_MOE),
    "act-order experts": case("qwen3_moe", ACT_ORDER),
    "AWQ experts": case("qwen3_moe", AWQ),
    "rules for single modules": case("mixtral", TWO_BITS, eight_bits=r".*(k_proj|moe\.experts\.1\.w2)"),
    "gpt-oss, divided": case("gpt_oss", floats("gpt-oss"), pattern=STACKS, num_local_experts=4),
    "gpt-oss, dealt out": case("gpt_oss", floats("gpt-oss"), EXPERT, pattern=STACKS, num_local_experts=4),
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


def check_output(logprobs, stock, result):
    """vLLM's own layers compute in float16."""
    assert "error" not in result, result["error"]
    assert bool(result["ranks"][0]["layers"]) != stock
    np.testing.assert_allclose(result["logprobs"], logprobs, atol=2e-2 if stock else 1e-3)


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
    for number, (name, (model_type, make, options, changes)) in enumerate(MODELS.items()):
        logprobs = write_model(folder / str(number), model_type, make, **changes)
        run = {"folder": folder / str(number), "prompt": PROMPT[0].tolist(), "options": options | EXACT}
        yield name, run, partial(check_logprobs, logprobs, model_type, options)


def output_runs(folder):
    """What `halfbyte quantize` writes by default. Without AMX, vLLM has no MXFP4 kernel of its own."""
    models = {"llama": {}, "granitemoe": {}, "gemma4_text": GEMMA4, "gpt_oss": {}}
    for model_type, changes in models.items():
        logprobs = write_default_output(folder / model_type, model_type, **changes)
        for mode, options in {
            "plugin": EXACT,
            **({} if model_type == "gpt_oss" else {"stock": STOCK}),
        }.items():
            run = {"folder": folder / model_type, "prompt": PROMPT[0].tolist(), "options": options}
            yield f"quantized {model_type}, {mode}", run, partial(check_output, logprobs, options is STOCK)


def other_runs(folder):
    def run(name, **more):
        return {"folder": folder / name, "prompt": [1, 2], "options": {}, **more}

    dense_model().save_pretrained(folder / "dense")
    for name in ("whole", "incomplete"):
        write_model(folder / name, "llama", AWQ)
    write_model(folder / "embedding", "qwen3", AWQ, pattern="embed_tokens")
    remove_tensors(folder / "incomplete", "1.mlp.up_proj")

    yield "not asked for", run("whole", prompt=[]), partial(check_entry, "method", "awq")
    yield "reloading", run("whole", reloads=True), partial(check_entry, "error", "a second time")
    yield "dense", run("dense"), partial(check_entry, "error", "expected a quantized checkpoint")
    yield "embedding", run("embedding"), partial(check_entry, "error", "a quantized embedding is not")
    yield (
        "dummy",
        run("whole", options={"load_format": "dummy"}),
        partial(check_entry, "error", "are missing"),
    )
    yield "incomplete", run("incomplete"), partial(check_entry, "error", "gate_up_proj: some of its weights")


def test_models(request, tmp_path, subtests):
    cases = [*other_runs(tmp_path), *output_runs(tmp_path), *format_runs(tmp_path)]
    with subtests.test("the fixtures"):  # It skips without them.
        cases += fixture_runs(request.getfixturevalue("fixtures"), tmp_path)
    results = run_all(tmp_path, {name: run for name, run, _ in cases})
    for name, _, check in cases:
        with subtests.test(name):
            check(results[name])
