"""Time and memory of models with random weights, at ten times the prompt length, batch or layer count."""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import halfbyte
from halfbyte._text.library import config_class

WIDTH, INNER, RANK, VOCABULARY = 256, 768, 32, 1024
DECODE_STEPS = 32
COLUMNS = ("Load, s", "Prefill, s", "Decode step, ms", "`nbytes`, MB", "Host peak, MB")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Job:
    prompt: int
    batch: int
    layers: int


def write_weights(path: Path, outer: Shapes, prefix: str, block: Shapes, layers: int) -> None:
    """All blocks get the same weights."""
    rng = np.random.default_rng(0)
    tensors, shared = (
        {name: rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float16) for name, shape in shapes.items()}
        for shapes in (outer, block)
    )
    tensors |= {f"{prefix}.{i}.{name}": values for i in range(layers) for name, values in shared.items()}
    save_file(tensors, path)


def write_decoder(folder: Path, layers: int) -> Path:
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": WIDTH // 64,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2**20,
    }
    (folder / "config.json").write_text(json.dumps(config))
    outer: Shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    outer["model.norm.weight"] = (WIDTH,)
    block: Shapes = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    block |= {f"self_attn.{name}_proj.weight": (64 if name in "kv" else WIDTH, WIDTH) for name in "qkvo"}
    block |= {f"mlp.{name}_proj.weight": (INNER, WIDTH) for name in ("gate", "up")}
    block["mlp.down_proj.weight"] = (WIDTH, INNER)
    write_weights(folder / "model.safetensors", outer, "model.layers", block, layers)
    return folder


def write_rwkv(folder: Path, layers: int) -> Path:
    def norms(*names: str) -> Shapes:
        return {f"{name}.{part}": (WIDTH,) for name in names for part in ("weight", "bias")}

    outer = norms("blocks.0.ln0", "ln_out") | dict.fromkeys(
        ("emb.weight", "head.weight"), (VOCABULARY, WIDTH)
    )
    block = norms("ln1", "ln2", "att.ln_x")
    block |= {
        f"att.{name}": (WIDTH,) for name in ("w0", "a0", "v0", "k_k", "k_a", *(f"x_{m}" for m in "rwkvag"))
    }
    block |= {f"att.{name}.weight": (WIDTH, WIDTH) for name in ("receptance", "key", "value", "output")}
    for branch in "wavg":
        block |= {f"att.{branch}1": (WIDTH, RANK), f"att.{branch}2": (RANK, WIDTH)}
    block |= {"att.r_k": (WIDTH // 64, 64), "ffn.x_k": (WIDTH,)}
    block |= {"ffn.key.weight": (INNER, WIDTH), "ffn.value.weight": (WIDTH, INNER)}
    write_weights(folder / "model.safetensors", outer, "blocks", block, layers)
    return folder / "model.safetensors"


def peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path: Path, device: str, job: Job, rounds: int) -> list[float]:
    """The figures of `COLUMNS`. On the CPU, times are those of the process, which others cannot stretch."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    halfbyte.KvCache(1, 1, 64, device=device).reserve(1)  # Starts the device.
    config_class("llama")  # Imports Transformers, which is the same at every size.
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (job.batch, job.prompt))
    idle_bytes, start = peak_host_bytes(), clock()
    model = halfbyte.load(path, device, weights="int8", max_batch=job.batch, reuse_prefixes=False)
    load = clock() - start

    prefill, decode = [], []
    for _ in range(rounds):
        start = clock()
        # A mask keeps each sequence from running ahead of its reader.
        streams = [
            model.stream(p, 2 + DECODE_STEPS, ignore_eos=True, token_mask=lambda _: None) for p in prompts
        ]
        for stream in streams:
            next(stream)
        prefill.append(clock() - start)
        together = zip(*streams, strict=True)
        next(together)
        start = clock()
        steps = len(list(together))
        decode.append((clock() - start) / steps)
    return [load, min(prefill), 1e3 * min(decode), model.nbytes / 1e6, (peak_host_bytes() - idle_bytes) / 1e6]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that each has its own peak of memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["halfbyte"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompt", type=int, default=512, help="the usual number of tokens")
    parser.add_argument("--batch", type=int, help="the usual number of prompts: 1 on the CPU, 16 on a GPU")
    parser.add_argument("--layers", type=int, default=24, help="the usual number of layers")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = parser.parse_args()
    usual = Job(
        arguments.prompt, arguments.batch or (1 if arguments.device == "cpu" else 16), arguments.layers
    )
    if min(usual.prompt, usual.batch, usual.layers, arguments.rounds) < 1:
        parser.error("expected numbers of at least 1")

    print(f"| Model | Job | {' | '.join(COLUMNS)} |\n{'| --- ' * (2 + len(COLUMNS))}|")
    for family, write in (("Decoder", write_decoder), ("RWKV-7", write_rwkv)):
        base: list[float] = []
        for larger in (None, "prompt", "batch", "layers"):
            job = replace(usual, **{larger: 10 * getattr(usual, larger)}) if larger else usual
            with tempfile.TemporaryDirectory() as folder:
                path = in_new_process(write, Path(folder), job.layers)
                figures = in_new_process(measure, path, arguments.device, job, arguments.rounds)
            if larger:
                cells = [f"x{new / old:.1f}" if old else "" for new, old in zip(figures, base, strict=True)]
            else:
                base, cells = figures, [f"{figure:.3g}" for figure in figures]
            print(
                f"| {family} | {f'{larger} x10' if larger else 'usual'} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
