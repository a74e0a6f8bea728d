"""A layer and what follows it: in one kernel, or in steps where a LoRA beside the layer comes between."""

import torch
from torch.nn import functional

from halfbyte.diffusers._side_loras import has_side_loras
from halfbyte.torch import SvdqLinear

HEAD_SIZE = 128
LINEAR_HEAD_SIZE = 32
EPSILON = 1e-6


def rotated_heads(
    layer: SvdqLinear, x: torch.Tensor, norms: tuple[torch.nn.Module, torch.nn.Module], rotary: torch.Tensor
) -> torch.Tensor:
    """As `halfbyte.svdq.RotatedHeads`, with the weights of the norms of Q and K."""
    if not has_side_loras(layer):
        return layer.rotated_heads(x, norms[0].weight, norms[1].weight, rotary, EPSILON)
    *heads, values = layer(x).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(-3)
    sines, cosines = rotary[:, None].unbind(-1)
    rotated = []
    for head, norm in zip(heads, norms, strict=True):
        normed = functional.rms_norm(head.float(), (HEAD_SIZE,), norm.weight.float(), EPSILON)
        even, odd = normed[..., 0::2], normed[..., 1::2]
        pairs = torch.stack((even * cosines - odd * sines, even * sines + odd * cosines), dim=-1)
        rotated.append(pairs.flatten(-2).to(x.dtype))
    return torch.stack((*rotated, values), dim=-3).flatten(-3)


def linear_attention(layer: SvdqLinear, x: torch.Tensor) -> torch.Tensor:
    """As `halfbyte.svdq.LinearAttention`, for [batch, tokens, width]."""
    if not has_side_loras(layer):
        return layer.linear_attention(x, EPSILON)
    heads = layer(x).float().unflatten(-1, (-1, LINEAR_HEAD_SIZE)).transpose(1, 2)
    count = heads.shape[1] // 3
    queries, keys, values = heads[:, :count].relu(), heads[:, count::2].relu(), heads[:, count + 1 :: 2]
    weights = queries @ keys.sum(2)[..., None] + EPSILON
    return (queries @ (keys.mT @ values) / weights).transpose(1, 2).flatten(2).to(x.dtype)


def mlp(first: SvdqLinear, second: SvdqLinear, x: torch.Tensor) -> torch.Tensor:
    if has_side_loras(first) or has_side_loras(second):
        return second(functional.gelu(first(x), approximate="tanh"))
    return first.mlp(x, second)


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
