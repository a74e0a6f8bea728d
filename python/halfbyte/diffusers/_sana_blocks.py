"""SANA's block over fused layers. Its modules have the names that Nunchaku's files give them."""

import torch
from diffusers.models import attention_processor as processors
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._stages import LINEAR_HEAD_SIZE, finite, linear_attention, modulated, silu

# Perturbed-attention guidance divides the batch into this many parts, of which the last does not attend.
_PERTURBING = {
    processors.PAGCFGSanaLinearAttnProcessor2_0: 3,
    processors.PAGIdentitySanaLinearAttnProcessor2_0: 2,
}


class SelfAttention(processors.Attention):
    """Is an `Attention`, since `SanaPAGPipeline` looks for those. Its processor only says what to compute."""

    def __init__(self, width: int) -> None:
        super().__init__(width, processor=processors.SanaLinearAttnProcessor2_0())
        del self.to_q, self.to_k, self.to_v, self.to_out

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kind = type(self.processor)
        if kind is processors.SanaLinearAttnProcessor2_0:
            heads = linear_attention(self.qkv_proj, x)
        elif kind in _PERTURBING:
            parts = x.chunk(_PERTURBING[kind])
            pairs = self.qkv_proj(parts[-1])[..., self.qkv_proj.out_features // 3 :]
            values = pairs.unflatten(-1, (-1, 2, LINEAR_HEAD_SIZE))[..., 1, :].flatten(-2)
            heads = torch.cat((linear_attention(self.qkv_proj, torch.cat(parts[:-1])), values))
        else:
            raise UnsupportedError(f"the attention processor {kind.__name__} is not supported")
        return finite(self.out_proj(heads[..., : x.shape[-1]]))  # The file pads with whole heads.


class CrossAttention(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.kv_linear = torch.nn.Linear(width, 2 * width)
        self._heads = heads

    def forward(self, x: torch.Tensor, text: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        parts = self.q_linear(x), *self.kv_linear(text).chunk(2, dim=-1)
        heads = (part.unflatten(-1, (self._heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(*heads, None if mask is None else mask[:, None])
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class DepthwiseConvolution(torch.nn.Module):
    """3 x 3, on [batch, height, width, channels]. The file pads the channels to a multiple of 128."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        stored = -(-channels // 128) * 128
        self.weight = torch.nn.Parameter(torch.empty(stored, 3, 3, 1))
        self.bias = torch.nn.Parameter(torch.empty(stored))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels = x.shape[-1]
        weight, bias = self.weight[:channels].movedim(-1, 1), self.bias[:channels]
        return functional.conv2d(x.movedim(-1, 1), weight, bias, padding=1, groups=channels).movedim(1, -1)


class GatedConvolution(torch.nn.Module):
    """Each value channel is followed by its gate, where diffusers has two halves."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.depth_conv = DepthwiseConvolution(2 * hidden)

    def forward(self, x: torch.Tensor, height: int, width: int) -> torch.Tensor:
        pairs = self.depth_conv(silu(self.inverted_conv, x).unflatten(1, (height, width))).flatten(1, 2)
        return self.point_conv(pairs[..., 0::2] * functional.silu(pairs[..., 1::2]))


class SanaBlock(torch.nn.Module):
    """Is called as diffusers' own is, which does not use `attention_mask` either."""

    def __init__(self, width: int, hidden: int, cross_heads: int, epsilon: float) -> None:
        super().__init__()
        self.scale_shift_table = torch.nn.Parameter(torch.empty(6, width))
        self.attn, self.cross_attn = SelfAttention(width), CrossAttention(width, cross_heads)
        self.ff = GatedConvolution(hidden)
        self._epsilon = epsilon

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None,
        encoder_hidden_states: torch.Tensor,
        encoder_attention_mask: torch.Tensor | None,
        timestep: torch.Tensor,
        height: int,
        width: int,
    ) -> torch.Tensor:
        x = hidden_states
        table = self.scale_shift_table + timestep.reshape(len(x), 6, -1)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = table.chunk(6, dim=1)
        x = torch.addcmul(x, gate, self.attn(modulated(x, shift, 1 + scale, self._epsilon)))
        x = x + self.cross_attn(x, encoder_hidden_states, encoder_attention_mask)
        normed = modulated(x, ff_shift, 1 + ff_scale, self._epsilon)
        return torch.addcmul(x, ff_gate, self.ff(normed, height, width))
