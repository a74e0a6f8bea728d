"""FLUX.1's blocks over fused layers. Their modules have the names that Nunchaku's files give them.

They are called as diffusers' own are, but `image_rotary_emb` is the table of `RotaryTable`.
"""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._layers import HEAD_SIZE

_EPSILON = 1e-6


class RotaryTable(torch.nn.Module):
    """Gives diffusers' angles as `halfbyte.svdq.RotatedHeads` takes them."""

    def __init__(self, embedding: torch.nn.Module) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        cosines, sines = self.embedding(ids)
        return torch.stack((sines[:, ::2], cosines[:, ::2]), dim=-1).float()


class Modulation(torch.nn.Module):
    """Gives [batch, 1, width] each: a shift, a scale that includes its 1, and a gate, once or twice."""

    def __init__(self, chunks: int) -> None:
        super().__init__()
        self._chunks = chunks

    def forward(self, temb: torch.Tensor) -> Any:
        values = self.linear(functional.silu(temb)).unflatten(-1, (1, -1, self._chunks))
        return values.movedim(-1, 0).contiguous().unbind()


class DoubleBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm1_context = Modulation(6), Modulation(6)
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
        text_mod, image_mod = self.norm1_context(temb), self.norm1(temb)
        text_rotary, image_rotary = image_rotary_emb.split(tokens)
        text_qkv = self.qkv_proj_context.rotated_heads(
            _modulated(text, *text_mod[:2]), self.norm_added_q.weight, self.norm_added_k.weight, text_rotary
        )
        image_qkv = self.qkv_proj.rotated_heads(
            _modulated(image, *image_mod[:2]), self.norm_q.weight, self.norm_k.weight, image_rotary
        )
        attended = _attend(torch.cat((text_qkv, image_qkv), dim=1), joint_attention_kwargs).split(
            tokens, dim=1
        )
        text = torch.addcmul(text, text_mod[2], self.out_proj_context(attended[0]))
        image = torch.addcmul(image, image_mod[2], self.out_proj(attended[1]))

        text_mlp = self.mlp_context_fc1.mlp(_modulated(text, *text_mod[3:5]), self.mlp_context_fc2)
        image_mlp = self.mlp_fc1.mlp(_modulated(image, *image_mod[3:5]), self.mlp_fc2)
        return _finite(torch.addcmul(text, text_mod[5], text_mlp)), torch.addcmul(
            image, image_mod[5], image_mlp
        )


class SingleBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = Modulation(3)
        self.norm_q, self.norm_k = _head_norm(), _head_norm()

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        temb: torch.Tensor,
        image_rotary_emb: torch.Tensor,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.cat((encoder_hidden_states, hidden_states), dim=1)
        shift, scale, gate = self.norm(temb)
        normed = _modulated(x, shift, scale)
        qkv = self.qkv_proj.rotated_heads(normed, self.norm_q.weight, self.norm_k.weight, image_rotary_emb)
        update = self.out_proj(_attend(qkv, joint_attention_kwargs)) + self.mlp_fc1.mlp(normed, self.mlp_fc2)
        x = _finite(torch.addcmul(x, gate, update))
        text_tokens = encoder_hidden_states.shape[1]
        return x[:, :text_tokens], x[:, text_tokens:]


def _head_norm() -> torch.nn.Module:
    """Only holds the weight, which the QKV layer's kernel applies."""
    return torch.nn.RMSNorm(HEAD_SIZE, _EPSILON)


def _modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if x.shape[0] == 1:  # The norm's own weight and bias save a pass over x.
        return functional.layer_norm(x, x.shape[-1:], scale[0, 0], shift[0, 0], _EPSILON)
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=_EPSILON), scale)


def _attend(qkv: torch.Tensor, options: dict[str, Any] | None) -> torch.Tensor:
    options = options or {}
    if others := [name for name in options if name != "attention_mask"]:
        raise UnsupportedError(f"joint_attention_kwargs: {', '.join(others)} is not supported")
    heads = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
    return dispatch_attention_fn(*heads, attn_mask=options.get("attention_mask")).flatten(2)


def _finite(x: torch.Tensor) -> torch.Tensor:
    """The text stream of FLUX.1 outgrows float16."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x
