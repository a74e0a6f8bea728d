"""FLUX.1's blocks over fused layers. Their modules have the names that Nunchaku's files give them.

They are called as diffusers' own are, but `image_rotary_emb` is the table of `RotaryTable`.
"""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._stages import EPSILON, HEAD_SIZE, finite, mlp, modulated, rotated_heads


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
        text_norms, image_norms = (self.norm_added_q, self.norm_added_k), (self.norm_q, self.norm_k)
        text_qkv = rotated_heads(
            self.qkv_proj_context, modulated(text, *text_mod[:2]), text_norms, text_rotary
        )
        image_qkv = rotated_heads(self.qkv_proj, modulated(image, *image_mod[:2]), image_norms, image_rotary)
        attended = _attend(torch.cat((text_qkv, image_qkv), dim=1), joint_attention_kwargs).split(
            tokens, dim=1
        )
        text = torch.addcmul(text, text_mod[2], self.out_proj_context(attended[0]))
        image = torch.addcmul(image, image_mod[2], self.out_proj(attended[1]))

        text_mlp = mlp(self.mlp_context_fc1, self.mlp_context_fc2, modulated(text, *text_mod[3:5]))
        image_mlp = mlp(self.mlp_fc1, self.mlp_fc2, modulated(image, *image_mod[3:5]))
        return finite(torch.addcmul(text, text_mod[5], text_mlp)), torch.addcmul(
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
        normed = modulated(x, shift, scale)
        qkv = rotated_heads(self.qkv_proj, normed, (self.norm_q, self.norm_k), image_rotary_emb)
        update = self.out_proj(_attend(qkv, joint_attention_kwargs)) + mlp(self.mlp_fc1, self.mlp_fc2, normed)
        x = finite(torch.addcmul(x, gate, update))
        text_tokens = encoder_hidden_states.shape[1]
        return x[:, :text_tokens], x[:, text_tokens:]


def _head_norm() -> torch.nn.Module:
    """Only holds the weight, which the QKV layer's kernel applies."""
    return torch.nn.RMSNorm(HEAD_SIZE, EPSILON)


def _attend(qkv: torch.Tensor, options: dict[str, Any] | None) -> torch.Tensor:
    options = options or {}
    if others := [name for name in options if name != "attention_mask"]:
        raise UnsupportedError(f"joint_attention_kwargs: {', '.join(others)} is not supported")
    heads = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
    return dispatch_attention_fn(*heads, attn_mask=options.get("attention_mask")).flatten(2)
