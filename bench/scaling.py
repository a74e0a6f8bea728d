"""Time and memory of models with random weights, at ten times each size of their work."""

import argparse
import http.client
import json
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from safetensors.numpy import save_file

import halfbyte
from halfbyte._serve.server import Server
from halfbyte._text.library import config_class

WIDTH, INNER, RANK, VOCABULARY = 256, 768, 32, 1024
EXPERT_INNER, TOP_K = 64, 2
DECODE_STEPS = 32
COLUMNS = ("Load, s", "Prefill, s", "Decode step, ms", "`nbytes`, MB", "Host peak, MB")
SERVER_COLUMNS = ("CPU time, s", "`nbytes`, MB", "Host peak, MB")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Job:
    prompt: int
    batch: int
    layers: int
    experts: int = 0
    clients: int = 0
    reply: int = DECODE_STEPS


def write_weights(path: Path, outer: Shapes, prefix: str, block: Shapes, layers: int) -> None:
    """All blocks get the same weights."""
    rng = np.random.default_rng(0)
    tensors, shared = (
        {name: rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float16) for name, shape in shapes.items()}
        for shapes in (outer, block)
    )
    tensors |= {f"{prefix}.{i}.{name}": values for i in range(layers) for name, values in shared.items()}
    save_file(tensors, path)


def write_decoder(folder: Path, job: Job) -> Path:
    config: dict[str, object] = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": job.layers,
        "num_attention_heads": WIDTH // 64,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2**20,
    }
    if job.experts:
        config |= {"model_type": "mixtral", "intermediate_size": EXPERT_INNER}
        config |= {"num_local_experts": job.experts, "num_experts_per_tok": TOP_K}
    (folder / "config.json").write_text(json.dumps(config))
    outer: Shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    outer["model.norm.weight"] = (WIDTH,)
    block: Shapes = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    block |= {f"self_attn.{name}_proj.weight": (64 if name in "kv" else WIDTH, WIDTH) for name in "qkvo"}
    if job.experts:
        block["block_sparse_moe.gate.weight"] = (job.experts, WIDTH)
        for expert in (f"block_sparse_moe.experts.{number}" for number in range(job.experts)):
            block |= {f"{expert}.{name}.weight": (EXPERT_INNER, WIDTH) for name in ("w1", "w3")}
            block[f"{expert}.w2.weight"] = (WIDTH, EXPERT_INNER)
    else:
        block |= {f"mlp.{name}_proj.weight": (INNER, WIDTH) for name in ("gate", "up")}
        block["mlp.down_proj.weight"] = (WIDTH, INNER)
    write_weights(folder / "model.safetensors", outer, "model.layers", block, job.layers)
    return folder


def write_rwkv(folder: Path, job: Job) -> Path:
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
    write_weights(folder / "model.safetensors", outer, "blocks", block, job.layers)
    return folder / "model.safetensors"


def peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path: Path, device: str, job: Job, rounds: int) -> list[float]:
    """The figures of `COLUMNS`. On the CPU, times are those of the process, which others cannot stretch."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    halfbyte.KvCache(1, 1, 64, device=device).reserve(1)  # Starts the device.
    config_class("mixtral")  # Imports Transformers, which is the same at every size.
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (job.batch, job.prompt))
    idle_bytes, start = peak_host_bytes(), clock()
    model = halfbyte.load(path, device, weights="int8", max_batch=job.batch, reuse_prefixes=False)
    load = clock() - start

    prefill, decode = [], []
    for _ in range(rounds):
        start = clock()
        # A mask keeps each sequence from running ahead of its reader.
        streams = [
            model.stream(p, 2 + job.reply, ignore_eos=True, token_mask=lambda _: None) for p in prompts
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


def measure_server(path: Path, device: str, job: Job, rounds: int) -> list[float]:
    """The figures of `SERVER_COLUMNS`, for clients that all stream at once. Their own time is left out."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    model = halfbyte.load(path, device, weights="int8", reuse_prefixes=False)
    server = Server(model, "model", "127.0.0.1", 0, None, ())
    threading.Thread(target=server.run).start()
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (job.clients, job.prompt))
    idle_bytes, seconds = peak_host_bytes(), []
    try:
        for _ in range(rounds):
            start = time.process_time() - time.thread_time()
            clients = [http.client.HTTPConnection(urlsplit(server.url).netloc) for _ in prompts]
            for client, prompt in zip(clients, prompts, strict=True):
                body = {"prompt": prompt.tolist(), "max_tokens": job.reply, "stream": True}
                text = json.dumps(body)
                client.request("POST", "/v1/completions", text, {"Content-Length": str(len(text) + 1)})
            for client in clients:  # Their last bytes, so that none is answered before all are there.
                client.send(b" ")
            for client in clients:
                if not (answer := client.getresponse().read()).endswith(b"data: [DONE]\n\n"):
                    raise RuntimeError(f"the server answered {answer[-200:]!r}")
                client.close()
            seconds.append(time.process_time() - time.thread_time() - start)
    finally:
        server.stop()
    return [min(seconds), model.nbytes / 1e6, (peak_host_bytes() - idle_bytes) / 1e6]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that each has its own peak of memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["halfbyte._serve", "transformers.models.llama.configuration_llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def print_head(columns: Sequence[str]) -> None:
    print(f"| Model | Job | {' | '.join(columns)} |\n{'| --- ' * (2 + len(columns))}|")


def print_rows(name: str, usual: Job, sizes: Sequence[str], figures_of: Callable[[Job], list[float]]) -> None:
    base = figures_of(usual)
    print(f"| {name} | usual | {' | '.join(f'{figure:.3g}' for figure in base)} |", flush=True)
    for size in sizes:
        figures = figures_of(replace(usual, **{size: 10 * getattr(usual, size)}))
        cells = [f"x{new / old:.1f}" if old else "" for new, old in zip(figures, base, strict=True)]
        print(f"| {name} | {size} x10 | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompt", type=int, default=512, help="the usual number of tokens")
    parser.add_argument("--batch", type=int, help="the usual number of prompts: 1 on the CPU, 16 on a GPU")
    parser.add_argument("--layers", type=int, default=24, help="the usual number of layers")
    parser.add_argument("--experts", type=int, default=8, help="the usual number in a block of the mixture")
    parser.add_argument("--clients", type=int, default=100, help="the usual number, of up to 102")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = parser.parse_args()
    usual = Job(
        arguments.prompt, arguments.batch or (1 if arguments.device == "cpu" else 16), arguments.layers
    )
    if (
        min(usual.prompt, usual.batch, usual.layers, arguments.experts, arguments.clients, arguments.rounds)
        < 1
    ):
        parser.error("expected numbers of at least 1")

    def figures(write: Callable[..., Path], method: Callable[..., list[float]], job: Job) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            path = in_new_process(write, Path(folder), job)
            return list(in_new_process(method, path, arguments.device, job, arguments.rounds))

    print_head(COLUMNS)
    for name, write in (("Decoder", write_decoder), ("RWKV-7", write_rwkv)):
        print_rows(name, usual, ["prompt", "batch", "layers"], partial(figures, write, measure))
    mixture = replace(usual, experts=arguments.experts)
    print_rows("Mixture", mixture, ["experts"], partial(figures, write_decoder, measure))

    # With one layer and short prompts, the server's own work shows.
    print()
    print_head(SERVER_COLUMNS)
    served = replace(usual, prompt=max(usual.prompt // 8, 1), layers=1, clients=arguments.clients)
    print_rows(
        "Server", served, ["clients", "prompt", "reply"], partial(figures, write_decoder, measure_server)
    )


if __name__ == "__main__":
    main()
