"""The cases of attention over a KV cache."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from halfbyte import _core


@dataclass(frozen=True)
class Step:
    """The sizes of one decode step, whose `context` counts the new token; or of whole prompts."""

    sequences: int
    context: int
    query_heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    prompt: bool = False

    @property
    def prompt_operations(self) -> int:
        """Of both GEMMs, in the causal half."""
        return 2 * self.sequences * self.query_heads * self.head_size * self.context**2

    @property
    def fp16_bytes(self) -> int:
        """The size of the keys and values in 16 bits."""
        return 2 * 2 * self.sequences * self.context * self.kv_heads * self.head_size


@dataclass(frozen=True)
class AttentionCase:
    name: str
    step: Step
    bits: int
    dtype: str = "float16"
    key_bias: float = 0.0  # On four channels of each head.
    peers: tuple[str, ...] = ()

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        where, sizes = _core.Device(device), asdict(self.step)
        problem = _core.AttentionProblem(
            **sizes, bits=self.bits, dtype=_core.DType[self.dtype], key_bias=self.key_bias
        )
        result = _core.measure_attention(where, problem, rotation_bytes)
        facts = {
            "value": 1e6 * result.seconds,
            **sizes,
            "bits": self.bits,
            "dtype": self.dtype,
            "error": result.error,
            "copies": result.copies,
            "cache_bytes": result.cache_bytes,
            "size_over_fp16": result.cache_bytes / self.step.fp16_bytes,
        }
        if self.step.prompt:
            return facts | {"tflops": self.step.prompt_operations / result.seconds / 1e12}
        read = _core.streaming_read_seconds(where, result.cache_bytes, rotation_bytes)
        return facts | {"baselines": {"read": 1e6 * read}}


def gpu_cases() -> Iterator[AttentionCase]:
    peers = ("cudnn", "flash")
    batch = Step(32, 4096)
    for step in (batch, Step(1, 32768)):
        for bits in (16, 8, 4):
            yield AttentionCase(f"kv{bits}.b{step.sequences}x{step.context}", step, bits, peers=peers)
    for bits in (8, 4):
        yield AttentionCase(f"kv{bits}.b32x4096.outliers", batch, bits, key_bias=300, peers=peers)

    long_prompt = Step(1, 16384, prompt=True)
    yield AttentionCase("kv16.prefill.4x4096", Step(4, 4096, prompt=True), 16, peers=peers)
    for bits in (16, 8, 4):
        yield AttentionCase(f"kv{bits}.prefill.1x16384", long_prompt, bits, peers=peers)
    yield AttentionCase("kv8.prefill.1x16384.outliers", long_prompt, 8, key_bias=300, peers=peers)


def cpu_cases() -> Iterator[AttentionCase]:
    for bits in (32, 8, 4):
        yield AttentionCase(f"cpu.kv{bits}.b1x4096", Step(1, 4096), bits, "float32")
