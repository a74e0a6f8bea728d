"""What a layer's kernels can do before and after its GEMM."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from halfbyte._arguments import real_number
from halfbyte._errors import ArgumentError


class AdaptiveNorm(NamedTuple):
    """The layer reads `layer_norm(x) * scale + shift` in place of x.

    `scale` and `shift` are [batch, in_features] or [batch, 1, in_features], of the type of x. The batch items
    have equal shares of the rows.
    """

    scale: Any
    shift: Any
    epsilon: float = 1e-6


class GatedResidual(NamedTuple):
    """The result is `residual + gate * outputs`.

    Both have the result's type. `residual` has its shape too, and `gate` has a row for each batch item, as in
    `AdaptiveNorm`.
    """

    residual: Any
    gate: Any


def norm_fields(norm: object) -> tuple[Any, Any, float] | None:
    if norm is None:
        return None
    if not isinstance(norm, AdaptiveNorm):
        raise ArgumentError(f"norm: expected an AdaptiveNorm, found {type(norm).__name__}")
    return norm.scale, norm.shift, real_number("epsilon", norm.epsilon)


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
        y: An array to fill and return in place of a new one, such as a part of what attention will read.
    """

    query_norm_weight: Any
    key_norm_weight: Any
    rotary: Any
    _: KW_ONLY
    epsilon: float = 1e-6
    pool: Any = None
    y: Any = None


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
