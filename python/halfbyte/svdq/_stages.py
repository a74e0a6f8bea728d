"""The attention stages that a fused QKV layer can end with."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class RotatedHeads:
    """The outputs are Q, K and V in equal thirds. Each head of 128 in Q and K gets an RMS norm, then RoPE.

    Attributes:
        query_norm_weight: float32 [128].
        key_norm_weight: float32 [128].
        rotary: float32 [P, 64, 2]: the sine and the cosine that turn channels 2i and 2i + 1. Row m takes
            entry m % P, so one table serves a batch.
        pool: An array to fill, float32 [ceil(rows / 128), 2 * out_features / 3]: the mean of each 128 rows of
            the finished Q and K.
    """

    query_norm_weight: Any
    key_norm_weight: Any
    rotary: Any
    _: KW_ONLY
    epsilon: float = 1e-6
    pool: Any = None


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearAttention:
    """ReLU linear attention (LiteLA) with heads of 32, which leaves a third of the columns.

    The first third of the outputs is Q. In the rest, each head's K is followed by its V.

    Attributes:
        tokens: The rows of one batch item; by default the size of the input's last axis but one.
        sums: An array to fill, float32 [batch, heads, 33, 32]: the sums over the tokens of V, and of a row of
            ones, times relu(K).
    """

    tokens: int | None = None
    epsilon: float = 1e-6
    sums: Any = None
