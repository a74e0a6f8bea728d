"""The attention stages that a fused QKV layer can end with."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from halfbyte._arguments import real_number, whole_number
from halfbyte._calls import Call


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


def export_heads(call: Call, stage: RotatedHeads) -> tuple[object, object, float, object, object]:
    return (
        call.export("query_norm_weight", stage.query_norm_weight),
        call.export("key_norm_weight", stage.key_norm_weight),
        real_number("epsilon", stage.epsilon),
        call.export("rotary", stage.rotary),
        call.export("pool", stage.pool),
    )


def export_attention(call: Call, stage: LinearAttention) -> tuple[int, float, object]:
    tokens = max((1, *call.shape)[-2], 1) if stage.tokens is None else whole_number("tokens", stage.tokens, 1)
    return tokens, real_number("epsilon", stage.epsilon), call.export("sums", stage.sums)
