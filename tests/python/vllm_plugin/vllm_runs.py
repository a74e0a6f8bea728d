"""`vllm_runs.py FOLDER` gives vLLM one model after another, from FOLDER/runs.json, and writes results.json.

Importing vLLM takes far longer than any run. So workers are forked, after the first runs have imported it.
"""

import collections
import gc
import json
import multiprocessing
import pickle
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import torch
import vllm
import vllm_on_cpu
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.executor import multiproc_executor

from halfbyte.torch._experts import PackedExperts
from halfbyte.torch._linear import PackedLinear
from halfbyte.vllm._shards import ExpertsShard, LinearShard

OPTIONS = {
    "quantization": "halfbyte",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 2**23,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}

calls = collections.Counter()


def count_calls(kind):
    run = kind.run

    def counted(packed, *arguments):
        calls[packed] += 1
        return run(packed, *arguments)

    kind.run = counted


def report(model):
    """In a worker: how often each of a layer's kernels has run, and whether the model was traced."""
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, LinearShard | ExpertsShard):
            parts = module._packed.layers if isinstance(module, LinearShard) else [module._packed]
            layers[name.removesuffix(".halfbyte")] = [
                calls[part] for part in parts if not torch.is_tensor(part)
            ]
    return {"layers": layers, "compiled": torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0}


def run(folder, prompt, options, new_tokens=1, reloads=False):
    if not prompt:
        return {"method": vllm.config.ModelConfig(folder, skip_tokenizer_init=True).quantization}
    options = OPTIONS | options
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        # Even an eager model has small functions for which it would compile C++.
        stack.enter_context(
            torch.compiler.set_stance("force_eager" if options["enforce_eager"] else "default")
        )
        model = vllm.LLM(folder, **options)
        stack.callback(model.llm_engine.engine_core.shutdown)
        pickle.dumps(model.llm_engine.vllm_config.quant_config)  # As for a worker that is not forked.
        if reloads:
            model.collective_rpc("reload_weights")
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, prompt_logprobs=0
        )
        (result,) = model.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        found = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        return {
            "tokens": list(result.outputs[0].token_ids),
            "logprobs": [each[token].logprob for token, each in found],
            "ranks": model.apply_model(report),
        }


def main(folder):
    vllm_on_cpu.register()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    count_calls(PackedLinear)
    count_calls(PackedExperts)
    gc.disable()
    gc.collect = lambda *generation: 0  # vLLM asks for several full collections in each run.
    results = {}
    for name, arguments in json.loads((folder / "runs.json").read_text()).items():
        print(f"=== {name}", flush=True)
        try:
            results[name] = run(**arguments)
        except Exception as error:
            traceback.print_exc()
            results[name] = {"error": f"{type(error).__name__}: {error}"}
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
