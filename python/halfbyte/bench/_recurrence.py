"""The cases of a delta rule over one prompt, from the projections to the gated and normalized heads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from halfbyte import _core


@dataclass(frozen=True)
class DeltaCase:
    """RWKV-7 in float16 with heads of 64; or with `key_heads`, Gated DeltaNet in bfloat16 with 128."""

    name: str
    tokens: int
    heads: int
    key_heads: int = 0
    peers: tuple[str, ...] = ("fla",)

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        where = _core.Device(device)
        if self.key_heads:
            result = _core.measure_delta_net(where, self.tokens, self.key_heads, self.heads)
        else:
            result = _core.measure_state_update(where, self.tokens, self.heads)
        return {"value": 1e6 * result.seconds, "tokens": self.tokens, "error": result.error}


def gpu_cases() -> Iterator[DeltaCase]:
    yield DeltaCase("delta.rwkv7.1x4096", 4096, heads=64)
    yield DeltaCase("delta.deltanet.1x4096", 4096, heads=48, key_heads=16)
