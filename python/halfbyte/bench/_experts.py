"""The cases of one layer of experts, from the router to the combined output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from halfbyte import _core


@dataclass(frozen=True)
class ExpertsCase:
    """By default Qwen3-30B-A3B's, in symmetric int4 with groups of 128."""

    name: str
    tokens: int
    experts: int = 128
    top_k: int = 8
    hidden_size: int = 2048
    intermediate_size: int = 768
    dtype: str = "bfloat16"
    peers: tuple[str, ...] = ("humming",)

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        where = _core.Device(device)
        config = _core.ExpertsConfig(self.experts, self.top_k, True, _core.DType[self.dtype])
        gate = _core.WeightFormat(self.intermediate_size, self.hidden_size, _core.Element.int4, 128)
        options = _core.LinearOptions(where, _core.Activations.automatic)
        result = _core.measure_experts(config, gate, options, self.tokens, rotation_bytes)
        return {
            "value": 1e6 * result.seconds,
            "error": result.error,
            "copies": result.copies,
            "baselines": {
                "read": 1e6 * _core.streaming_read_seconds(where, result.read_bytes, rotation_bytes)
            },
        }


def gpu_cases() -> Iterator[ExpertsCase]:
    for tokens in (1, 16, 64, 256, 4096):
        yield ExpertsCase(f"moe.int4.m{tokens}", tokens)
