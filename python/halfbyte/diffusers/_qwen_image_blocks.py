"""Qwen-Image's block: diffusers' own, with fused attention and MLPs."""

from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_qwenimage as stock
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._stages import Stream, finite, gated_residual, joint_heads, mlp, modulations
from halfbyte.svdq import AdaptiveNorm, GatedResidual


class Modulation(torch.nn.Sequential):
    def forward(self, temb: torch.Tensor) -> torch.Tensor:
        """What diffusers' block expects: six chunks one after another, and scales without their 1."""
        parts = [part for norm, gate in self.branches(temb) for part in (norm.shift, norm.scale - 1, gate)]
        return torch.cat(parts, dim=-1).squeeze(1)

    def branches(self, temb: torch.Tensor) -> list[tuple[AdaptiveNorm, torch.Tensor]]:
        return modulations(super().forward(temb), 2)


class Mlp(torch.nn.Module):
    def __init__(self, net: torch.nn.ModuleList) -> None:
        super().__init__()
        self.net = net

    def forward(
        self, x: torch.Tensor, norm: AdaptiveNorm | None = None, stage: GatedResidual | None = None
    ) -> torch.Tensor:
        return mlp(self.net[0].proj, self.net[2], x, norm, stage)


class JointAttention:
    """An attention processor. `norms`, `stages` and the results have the image first, and then the text."""

    _attention_backend = None  # The model's `set_attention_backend` sets it.

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_mask: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        image_rotary_emb: Any = None,
        norms: tuple[AdaptiveNorm | None, AdaptiveNorm | None] = (None, None),
        stages: tuple[GatedResidual | None, GatedResidual | None] = (None, None),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if attention_mask is not None:
            raise UnsupportedError("attention_mask: Qwen-Image takes only an encoder_hidden_states_mask")
        text, image, mask = encoder_hidden_states, hidden_states, encoder_hidden_states_mask
        image_rotary, text_rotary = (torch.view_as_real(turns).flip(-1) for turns in image_rotary_emb)
        heads = joint_heads(
            Stream(text, norms[1], attn.add_qkv_proj, (attn.norm_added_q, attn.norm_added_k), text_rotary),
            Stream(image, norms[0], attn.to_qkv, (attn.norm_q, attn.norm_k), image_rotary),
        )
        if mask is not None:
            mask = functional.pad(mask, (0, image.shape[1]), value=True)[:, None, None]
        attended = dispatch_attention_fn(*heads, attn_mask=mask, backend=self._attention_backend).flatten(2)
        text, image = attended.split([text.shape[1], image.shape[1]], dim=1)
        return gated_residual(attn.to_out[0], image, stages[0]), gated_residual(
            attn.to_add_out, text, stages[1]
        )


class QwenImageTransformerBlock(stock.QwenImageTransformerBlock):
    """Has the name of its base, by which diffusers finds the blocks to compile or to keep on one device."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_mask: torch.Tensor,
        temb: torch.Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: torch.Tensor | None = None,
    ) -> Any:
        text, image, mask = encoder_hidden_states, hidden_states, encoder_hidden_states_mask
        if self.zero_cond_t:  # Each token then picks one of two modulations, which the kernels cannot do.
            return super().forward(
                image, text, mask, temb, image_rotary_emb, joint_attention_kwargs, modulate_index
            )
        (text_norm, text_gate), (text_mlp_norm, text_mlp_gate) = self.txt_mod.branches(temb)
        (image_norm, image_gate), (image_mlp_norm, image_mlp_gate) = self.img_mod.branches(temb)
        image, text = self.attn(
            hidden_states=image,
            encoder_hidden_states=text,
            encoder_hidden_states_mask=mask,
            image_rotary_emb=image_rotary_emb,
            norms=(image_norm, text_norm),
            stages=(GatedResidual(image, image_gate), GatedResidual(text, text_gate)),
            **(joint_attention_kwargs or {}),
        )
        text = self.txt_mlp(text, text_mlp_norm, GatedResidual(text, text_mlp_gate))
        image = self.img_mlp(image, image_mlp_norm, GatedResidual(image, image_mlp_gate))
        return finite(text), finite(image)


# diffusers' caches, such as `FirstBlockCacheConfig`, look a block up by its exact class.
TransformerBlockRegistry.register(
    QwenImageTransformerBlock,
    TransformerBlockMetadata(return_hidden_states_index=1, return_encoder_hidden_states_index=0),
)


def fuse_block(block: Any) -> None:
    """Changes one of diffusers' blocks in place."""
    block.__class__ = QwenImageTransformerBlock
    block.img_mod, block.txt_mod = Modulation(*block.img_mod), Modulation(*block.txt_mod)
    block.img_mlp, block.txt_mlp = Mlp(block.img_mlp.net), Mlp(block.txt_mlp.net)
    block.attn.set_processor(JointAttention())
