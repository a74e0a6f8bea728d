"""A layer and what surrounds it: in its own kernels, or in steps if a LoRA runs beside the layer."""

from typing import NamedTuple

import torch
from torch.nn import functional

from halfbyte.diffusers._side_loras import has_side_loras
from halfbyte.svdq import AdaptiveNorm, GatedResidual
from halfbyte.torch import SvdqLinear

HEAD_SIZE = 128
LINEAR_HEAD_SIZE = 32
EPSILON = 1e-6


class Stream(NamedTuple):
    """Some of the tokens that attend to each other, and what makes their queries, keys and values."""

    x: torch.Tensor
    norm: AdaptiveNorm | None
    layer: SvdqLinear
    head_norms: tuple[torch.nn.Module, torch.nn.Module]
    rotary: torch.Tensor


def joint_heads(*streams: Stream) -> tuple[torch.Tensor, ...]:
    """Q, K and V, each [batch, tokens, heads, 128], with the tokens of one stream after another's."""
    first, tokens = streams[0], [stream.x.shape[1] for stream in streams]
    qkv = first.x.new_empty(len(first.x), sum(tokens), first.layer.out_features)
    for index, stream in enumerate(streams):
        _rotated_heads(stream, qkv.narrow(1, sum(tokens[:index]), tokens[index]))
    heads: tuple[torch.Tensor, ...] = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
    return heads


def _rotated_heads(stream: Stream, out: torch.Tensor) -> None:
    x, norm, layer, head_norms, rotary = stream
    if not has_side_loras(layer):
        layer.rotated_heads(
            x, head_norms[0].weight, head_norms[1].weight, rotary, EPSILON, norm=norm, out=out
        )
        return
    *heads, values = layer(_normed(x, norm)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(-3)
    sines, cosines = rotary[:, None].unbind(-1)
    rotated = []
    for head, head_norm in zip(heads, head_norms, strict=True):
        normed = functional.rms_norm(head.float(), (HEAD_SIZE,), head_norm.weight.float(), EPSILON)
        even, odd = normed[..., 0::2], normed[..., 1::2]
        pairs = torch.stack((even * cosines - odd * sines, even * sines + odd * cosines), dim=-1)
        rotated.append(pairs.flatten(-2).to(x.dtype))
    out.copy_(torch.stack((*rotated, values), dim=-3).flatten(-3))


def linear_attention(layer: SvdqLinear, x: torch.Tensor) -> torch.Tensor:
    """As `halfbyte.svdq.LinearAttention`, for [batch, tokens, width]."""
    if not has_side_loras(layer):
        return layer.linear_attention(x, EPSILON)
    heads = layer(x).float().unflatten(-1, (-1, LINEAR_HEAD_SIZE)).transpose(1, 2)
    count = heads.shape[1] // 3
    queries, keys, values = heads[:, :count].relu(), heads[:, count::2].relu(), heads[:, count + 1 :: 2]
    weights = queries @ keys.sum(2)[..., None] + EPSILON
    return (queries @ (keys.mT @ values) / weights).transpose(1, 2).flatten(2).to(x.dtype)


def gated_residual(layer: SvdqLinear, x: torch.Tensor, stage: GatedResidual | None) -> torch.Tensor:
    if stage is None:
        return layer(x)
    if has_side_loras(layer):
        return torch.addcmul(stage.residual, stage.gate, layer(x))
    return layer.gated_residual(x, stage.residual, stage.gate)


def mlp(
    first: SvdqLinear,
    second: SvdqLinear,
    x: torch.Tensor,
    norm: AdaptiveNorm | None,
    stage: GatedResidual | None,
) -> torch.Tensor:
    if has_side_loras(first) or has_side_loras(second):
        return gated_residual(second, functional.gelu(first(_normed(x, norm)), approximate="tanh"), stage)
    return first.mlp(x, second, norm=norm, stage=stage)


def modulations(values: torch.Tensor, count: int) -> list[tuple[AdaptiveNorm, torch.Tensor]]:
    """The norm and the gate of each of `count` branches, from the outputs of a file's modulation layer.

    That interleaves a shift, a scale that includes its 1, and a gate for each. They become [batch, 1, width].
    """
    parts = values.unflatten(-1, (1, -1, 3 * count)).movedim(-1, 0).contiguous().unbind()
    return [(AdaptiveNorm(parts[i + 1], parts[i], EPSILON), parts[i + 2]) for i in range(0, 3 * count, 3)]


def _normed(x: torch.Tensor, norm: AdaptiveNorm | None) -> torch.Tensor:
    return x if norm is None else modulated(x, norm.shift, norm.scale, norm.epsilon)


def silu(layer: SvdqLinear, x: torch.Tensor) -> torch.Tensor:
    return functional.silu(layer(x)) if has_side_loras(layer) else layer(x, "silu")


def modulated(
    x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor, epsilon: float = EPSILON
) -> torch.Tensor:
    """A layer norm, then `scale` and `shift` of [batch, 1, width]."""
    if x.shape[0] == 1:  # The norm's own weight and bias save a pass over x.
        return functional.layer_norm(x, x.shape[-1:], scale[0, 0], shift[0, 0], epsilon)
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=epsilon), scale)


def finite(x: torch.Tensor) -> torch.Tensor:
    """For the values that diffusers clips, since they outgrow float16."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x
