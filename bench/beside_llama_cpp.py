"""Times a Llama-style model in llama.cpp at Q4_0 and in halfbyte at 4 bits, in turns, on the CPU.

It needs `pip install gguf`, and llama.cpp's llama-bench and llama-quantize. OMP_NUM_THREADS sets the threads
of both engines.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import halfbyte
from halfbyte._models.families import open_source
from halfbyte._models.options import model_options
from halfbyte._models.source import DecoderSource

RANDOM = "random-1b"
THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


class Speed(NamedTuple):
    """In tokens per second."""

    prefill: float
    decode: float


def write_random_model(folder: Path) -> None:
    """The shapes of Llama-3.2-1B."""
    vocabulary, hidden, inner, blocks, keys = 128256, 2048, 8192, 16, 512
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    generator = np.random.default_rng(0)
    pool = generator.normal(0, 0.02, 1_000_003).astype(np.float16)  # Drawing a billion would take long.

    def matrix(shape: tuple[int, int]) -> NDArray[np.float16]:
        return np.resize(generator.permutation(pool), shape)

    ones = np.ones(hidden, np.float16)
    tensors = {"model.embed_tokens": matrix((vocabulary, hidden)), "model.norm": ones}
    for block in range(blocks):
        tensors |= {f"model.layers.{block}.{name}": matrix(shape) for name, shape in shapes.items()}
        tensors |= {f"model.layers.{block}.{name}_layernorm": ones for name in ("input", "post_attention")}
    folder.mkdir(exist_ok=True)
    save_file({f"{name}.weight": values for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(source: DecoderSource, path: Path) -> None:
    """Good for timing only: there is no tokenizer, and query and key rows keep Transformers' order."""
    config = source.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary_size)
    writer.add_context_length(config.max_context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.query_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in source.checkpoint.tensors:
        if theirs := names.get_name(name, try_suffixes=(".weight", ".bias")):
            values = source.checkpoint.tensor(name)
            writer.add_tensor(theirs, values.astype("float32" if values.ndim == 1 else "float16", copy=False))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    try:
        result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{result.stderr[-2000:]}\n{command[0]} failed with status {result.returncode}")
    return result.stdout


def quantized_gguf(source: DecoderSource, programs: Path, path: Path) -> Path:
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            dense, quantized = Path(folder, "dense.gguf"), Path(folder, "quantized.gguf")
            write_gguf(source, dense)
            run(programs / "llama-quantize", dense, quantized, "Q4_0", THREADS)
            quantized.rename(path)
    return path


def llama_bench(programs: Path, path: Path, prompt: int, new: int, flash: bool) -> dict[str, Any]:
    """One test, after llama-bench's own warm-up."""
    options = f"-p {prompt} -n {new} -t {THREADS} -fa {flash:d} -ngl 0 -r 1 -o json"
    result: dict[str, Any] = json.loads(run(programs / "llama-bench", "-m", path, *options.split()))[0]
    return result


class LlamaCpp:
    """It runs each test with flash attention if a first try is faster that way."""

    def __init__(self, programs: Path, path: Path, prompt: int, new: int) -> None:
        self.tests = []
        for sizes in ((prompt, 0), (0, new)):
            tries = {flash: llama_bench(programs, path, *sizes, flash) for flash in (False, True)}
            self.tests.append((programs, path, *sizes, tries[True]["avg_ts"] > tries[False]["avg_ts"]))
        self.name = f"llama.cpp in {programs}"
        self.bits = 8 * tries[False]["model_size"] / tries[False]["model_n_params"]

    def time(self) -> Speed:
        return Speed(*(llama_bench(*test)["avg_ts"] for test in self.tests))


class Halfbyte:
    name = "halfbyte"

    def __init__(self, source: DecoderSource, head: str, prompt: int, new: int) -> None:
        self.model = halfbyte.load(
            source.checkpoint.folder, "cpu", weights="int4", head=head, reuse_prefixes=False
        )
        self.prompt = np.random.default_rng(0).integers(0, self.model.vocabulary_size, prompt).tolist()
        self.new = new
        weights = sum(layer.format.out_features * layer.format.in_features for layer in source.plan())
        self.bits = 8 * self.model.nbytes / weights
        self.time()

    def time(self) -> Speed:
        """As in llama-bench, decoding starts from an empty context. Unlike there, it includes sampling."""
        prefill = len(self.prompt) / self._seconds(self.prompt, 1)
        return Speed(prefill, self.new / self._seconds(self.prompt[:1], self.new))

    def _seconds(self, prompt: list[int], new: int) -> float:
        started = time.perf_counter()
        self.model.generate(prompt, new, ignore_eos=True)
        return time.perf_counter() - started


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(arguments: argparse.Namespace, work: Path) -> None:
    model = arguments.model
    if model == RANDOM:
        model = work / RANDOM
        if not (model / "config.json").exists():
            write_random_model(model)
    source = open_source(model, None, model_options("cpu", None, "int4", None, "auto"), None)
    kind = source.checkpoint.config["model_type"] if isinstance(source, DecoderSource) else "rwkv7"
    if not isinstance(source, DecoderSource) or kind != "llama":
        sys.exit(f"{model}: expected the model type llama, found {kind}")
    path = quantized_gguf(source, arguments.llama[0], work / f"{arguments.model.replace('/', '--')}.gguf")
    sizes = (arguments.prompt_tokens, arguments.new_tokens)
    engines: list[Halfbyte | LlamaCpp] = [Halfbyte(source, arguments.head, *sizes)]
    engines += [LlamaCpp(programs, path, *sizes) for programs in arguments.llama]
    rounds = [[engine.time() for engine in engines] for _ in range(arguments.rounds)]

    print(f"{arguments.model} on {THREADS} threads: tokens/s, median (range) of {arguments.rounds} rounds\n")
    print(f"| Engine | Bits a weight | Prefill {sizes[0]} | Our ratio | Decode {sizes[1]} | Our ratio |")
    print("| --- " * 6 + "|")
    for index, engine in enumerate(engines):
        cells = [engine.name, f"{engine.bits:.2f}"]
        for test in range(len(Speed._fields)):
            cells.append(spread([speeds[index][test] for speeds in rounds], 1))
            cells.append(
                spread([speeds[0][test] / speeds[index][test] for speeds in rounds], 2) if index else ""
            )
        print(f"| {' | '.join(cells)} |")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a dense model's folder or Hub id, or {RANDOM} for the shapes of Llama-3.2-1B")
    add("llama", type=Path, nargs="+", help="the folder of llama.cpp's programs, for each build to time")
    add("--head", choices=["int8", "int4"], default="int8", help="halfbyte's head (default: %(default)s)")
    add("--prompt-tokens", type=positive, default=512, metavar="N")
    add("--new-tokens", type=positive, default=128, metavar="N")
    add("--rounds", type=positive, default=5, metavar="N")
    add("--keep", type=Path, metavar="DIR", help="keep the converted files here, and reuse them")
    arguments = parser.parse_args()
    try:
        if arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, arguments.keep or Path(folder))
    except (halfbyte.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
