"""FLUX.1's blocks over fused layers. Their modules have the names that Nunchaku's files give them.

They are called as diffusers' own are, but `image_rotary_emb` is the table of `RotaryTable`.
"""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._stages import (
    EPSILON,
    HEAD_SIZE,
    Stream,
    finite,
    gated_residual,
    joint_heads,
    mlp,
    modulations,
)
from halfbyte.svdq import AdaptiveNorm, GatedResidual
from halfbyte.torch._library import needs_dispatcher


class RotaryTable(torch.nn.Module):
    """Gives the angles of diffusers' `FluxPosEmbed` as `halfbyte.svdq.RotatedHeads` takes them.

    It launches a quarter of the kernels, since at the start of a step the GPU waits for the host.
    """

    def __init__(self, embedding: torch.nn.Module) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        options = {"base": self.embedding.theta, "dtype": torch.float64, "device": ids.device}
        parts = [
            positions[:, None] * torch.logspace(0, 2 / size - 1, size // 2, **options)
            for positions, size in zip(ids.unbind(-1), self.embedding.axes_dim, strict=True)
        ]
        angles = torch.cat(parts, dim=-1)
        return torch.stack((angles.sin(), angles.cos()), dim=-1).float()


class Modulation(torch.nn.Module):
    """Gives the norm and the gate of each of a block's branches."""

    def __init__(self, branches: int) -> None:
        super().__init__()
        self._branches = branches

    def forward(self, temb: torch.Tensor) -> list[tuple[AdaptiveNorm, torch.Tensor]]:
        return modulations(self.linear(functional.silu(temb)), self._branches)


class DoubleBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm1_context = Modulation(2), Modulation(2)
        self.norm_q, self.norm_k, self.norm_added_q, self.norm_added_k = (_head_norm() for _ in range(4))

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        temb: torch.Tensor,
        image_rotary_emb: torch.Tensor,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        text, image = encoder_hidden_states, hidden_states
        tokens = [text.shape[1], image.shape[1]]
        (text_norm, text_gate), (text_mlp_norm, text_mlp_gate) = self.norm1_context(temb)
        (image_norm, image_gate), (image_mlp_norm, image_mlp_gate) = self.norm1(temb)
        text_rotary, image_rotary = image_rotary_emb.split(tokens)
        heads = joint_heads(
            Stream(
                text, text_norm, self.qkv_proj_context, (self.norm_added_q, self.norm_added_k), text_rotary
            ),
            Stream(image, image_norm, self.qkv_proj, (self.norm_q, self.norm_k), image_rotary),
        )
        attended = _attend(heads, joint_attention_kwargs).split(tokens, dim=1)
        text = gated_residual(self.out_proj_context, attended[0], GatedResidual(text, text_gate))
        image = gated_residual(self.out_proj, attended[1], GatedResidual(image, image_gate))

        text_layers, image_layers = (self.mlp_context_fc1, self.mlp_context_fc2), (self.mlp_fc1, self.mlp_fc2)
        text = mlp(*text_layers, text, text_mlp_norm, GatedResidual(text, text_mlp_gate))
        image = mlp(*image_layers, image, image_mlp_norm, GatedResidual(image, image_mlp_gate))
        return finite(text), image


class SingleBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = Modulation(1)
        self.norm_q, self.norm_k = _head_norm(), _head_norm()

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        temb: torch.Tensor,
        image_rotary_emb: torch.Tensor,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = _joined(encoder_hidden_states, hidden_states)
        ((norm, gate),) = self.norm(temb)
        heads = joint_heads(Stream(x, norm, self.qkv_proj, (self.norm_q, self.norm_k), image_rotary_emb))
        y = gated_residual(self.out_proj, _attend(heads, joint_attention_kwargs), GatedResidual(x, gate))
        x = finite(mlp(self.mlp_fc1, self.mlp_fc2, x, norm, GatedResidual(y, gate)))
        text_tokens = encoder_hidden_states.shape[1]
        return x[:, :text_tokens], x[:, text_tokens:]


def _head_norm() -> torch.nn.Module:
    """Only holds the weight, which the QKV layer's kernel applies."""
    return torch.nn.RMSNorm(HEAD_SIZE, EPSILON)


def _joined(text: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    """Their concatenation, which needs no copy if they are still the two parts that a single block gave."""
    if needs_dispatcher(text) or needs_dispatcher(image):
        return torch.cat((text, image), dim=1)
    batch, text_tokens, width = text.shape
    tokens = text_tokens + image.shape[1]
    strides = (tokens * width, width, 1)
    adjacent = (
        text.untyped_storage().data_ptr() == image.untyped_storage().data_ptr()
        and image.storage_offset() == text.storage_offset() + text_tokens * width
        and text.stride() == image.stride() == strides
        and image.shape[::2] == (batch, width)
    )
    return text.as_strided((batch, tokens, width), strides) if adjacent else torch.cat((text, image), dim=1)


def _attend(heads: tuple[torch.Tensor, ...], options: dict[str, Any] | None) -> torch.Tensor:
    options = options or {}
    if others := [name for name in options if name != "attention_mask"]:
        raise UnsupportedError(f"joint_attention_kwargs: {', '.join(others)} is not supported")
    return dispatch_attention_fn(*heads, attn_mask=options.get("attention_mask")).flatten(2)
