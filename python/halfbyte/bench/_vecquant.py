"""The case of the two GEMMs that Qwen-1 makes with its quantized cache."""

from dataclasses import dataclass
from typing import Any

from halfbyte import _core


@dataclass(frozen=True)
class VecquantCase:
    name: str
    sequences: int
    context: int
    heads: int = 8
    rows: int = 4
    head_size: int = 128
    peers: tuple[str, ...] = ()

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        where, batch = _core.Device(device), self.sequences * self.heads
        scores, output = (
            _core.measure_vecquant(where, _core.VecquantProblem(batch, self.rows, *sizes), rotation_bytes)
            for sizes in ((self.head_size, self.context, False), (self.context, self.head_size, True))
        )
        read = _core.streaming_read_seconds(where, batch * self.context * self.head_size, rotation_bytes)
        return {
            "value": 1e6 * (scores.seconds + output.seconds),
            "scores_us": 1e6 * scores.seconds,
            "output_us": 1e6 * output.seconds,
            "error": max(scores.error, output.error),
            "baselines": {"read": 2e6 * read},
        }


GPU_CASE = VecquantCase("vecquant.b32x4096", 32, 4096)
CPU_CASE = VecquantCase("cpu.vecquant.b1x4096", 1, 4096)
