"""The case of the two products that Qwen-1 makes with its quantized cache."""

from dataclasses import dataclass
from typing import Any

from halfbyte import _core
from halfbyte.bench.operator_case import OperatorCase


@dataclass(frozen=True)
class VecquantCase(OperatorCase):
    name: str
    sequences: int
    context: int
    heads: int = 8
    rows: int = 4
    head_size: int = 128

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        where, batch = _core.Device(device), self.sequences * self.heads
        scores, scores_error = _core.measure_vecquant(
            where, rotation_bytes, batch, self.rows, self.head_size, self.context, scales_per_row=False
        )
        output, output_error = _core.measure_vecquant(
            where, rotation_bytes, batch, self.rows, self.context, self.head_size, scales_per_row=True
        )
        read = _core.streaming_read_seconds(where, batch * self.context * self.head_size, rotation_bytes)
        return {
            "value": 1e6 * (scores + output),
            "scores_us": 1e6 * scores,
            "output_us": 1e6 * output,
            "error": max(scores_error, output_error),
            "baselines": {"read": 2e6 * read},
        }


GPU_CASE = VecquantCase("vecquant.b32x4096", 32, 4096)
CPU_CASE = VecquantCase("cpu.vecquant.b1x4096", 1, 4096)
