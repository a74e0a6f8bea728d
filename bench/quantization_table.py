"""Quantizes a dense model in several ways, and prints what each cost as rows of a Markdown table."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import halfbyte
from halfbyte._formats import Checkpoint
from halfbyte._formats.saving import copy_side_files, save_json, save_weights
from halfbyte._models.hub import find_folder
from halfbyte.quantization import perplexity, quantize

RECIPES: dict[str, dict[str, Any]] = {
    "--method rtn": {"method": "rtn"},
    "--method gptq": {"method": "gptq"},
    "--method awq": {"method": "awq"},
    "default": {},
    "--format fp8": {"format": "fp8"},
    "--bits 8": {"bits": 8},
}


def write_dense_twin(file: Path, source: Path, folder: Path) -> None:
    """The source with the weights of a GGUF file, so that both are scored by the same code."""
    import gguf

    config = json.loads((source / "config.json").read_text())
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    def values(name: str) -> Any:
        return gguf.dequantize(stored[name].data, stored[name].tensor_type).astype(np.float16)

    def weight(name: str) -> Any:
        if name.endswith("input_linear.weight"):
            block = name.split(".")[2]
            return np.concatenate(
                [values(f"blk.{block}.ffn_{part}_exps.weight") for part in ("gate", "up")], 1
            )
        found = values(names.get_name(name, [".weight"]))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp puts the two channels that turn together side by side.
            pairs = config["hidden_size"] // config["num_attention_heads"] // 2
            return found.reshape(-1, pairs, 2, found.shape[1]).swapaxes(1, 2).reshape(found.shape)
        return found

    tensors = [
        name for name in Checkpoint(source).tensors if name != "lm_head.weight" or "output.weight" in stored
    ]
    copy_side_files(source, folder)
    save_json(folder / "config.json", config)
    save_weights(folder, ((name, weight(name)) for name in tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a folder or a Hugging Face Hub id")
    add("text", type=Path, help="a text file to score")
    add("--only", nargs="*", default=RECIPES, metavar="WORD", help="the recipes whose names end so")
    add("--max-size", help="also quantizes within this size")
    add("--gguf", type=Path, help="also scores this file of llama.cpp, which needs the package gguf")
    add("--device", default="auto", help="for quantizing; scoring is on the CPU")
    add("--calibration-tokens", type=int)
    add("--context", type=int, default=512)
    add("--max-tokens", type=int, default=1024)
    arguments = parser.parse_args()

    source = find_folder(arguments.model, None, check=lambda path: None)
    dense = halfbyte.load(source, "cpu", activations="float")

    def show(name: str, folder: str, size_bytes: int, seconds: str) -> None:
        model = halfbyte.load(folder, "cpu", activations="float")
        result = perplexity(
            model, arguments.text, dense, context=arguments.context, max_tokens=arguments.max_tokens
        )
        assert result.reference_perplexity is not None
        change = result.perplexity / result.reference_perplexity - 1
        print(
            f"| {name} | {size_bytes / 1e6:.1f} MB | {result.kl_divergence:.3f} "
            f"| {result.top1_agreement:.1%} | {change:+.1%} | {seconds} |",
            flush=True,
        )

    recipes = {name: options for name, options in RECIPES.items() if name.endswith(tuple(arguments.only))}
    if arguments.max_size:
        recipes[f"--max-size {arguments.max_size}"] = {"max_size": arguments.max_size}
    print("| Weights | Size | KL divergence | Top-1 agreement | Perplexity | Time |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, options in recipes.items():
        calibrated = options.get("method") != "rtn" and not options.keys() & {"format", "bits"}
        tokens = arguments.calibration_tokens if calibrated else None
        with tempfile.TemporaryDirectory() as folder:
            started, cpu_started = time.perf_counter(), time.process_time()
            report = quantize(source, folder, device=arguments.device, calibration_tokens=tokens, **options)
            seconds = (
                f"{time.perf_counter() - started:.0f} s, {time.process_time() - cpu_started:.0f} s of CPU"
            )
            show(name, folder, report.size_bytes, seconds)
    if arguments.gguf:
        with tempfile.TemporaryDirectory() as folder:
            write_dense_twin(arguments.gguf, source, Path(folder))
            show(arguments.gguf.name, folder, arguments.gguf.stat().st_size, "")


if __name__ == "__main__":
    main()
