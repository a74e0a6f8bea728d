"""Qwen-Image as Nunchaku's files hold it: diffusers' own blocks, with fused attention and MLPs."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import QwenImageTransformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn import functional

from halfbyte._errors import UnsupportedError
from halfbyte.diffusers._architecture import Architecture, Config, with_rotated_heads, with_sizes
from halfbyte.diffusers._building import without_weights
from halfbyte.diffusers._layers import Layer, in_blocks, modulation
from halfbyte.diffusers._stages import HEAD_SIZE, mlp, rotated_heads
from halfbyte.diffusers._transformer import SvdqTransformer

_SIZES = {
    "num_layers": 60,
    "num_attention_heads": 24,
    "attention_head_dim": HEAD_SIZE,
    "in_channels": 64,
    "joint_attention_dim": 3584,
    "patch_size": 2,
}
_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "add_qkv_proj": ("add_q_proj", "add_k_proj", "add_v_proj")}


class SvdqQwenImageTransformer(SvdqTransformer, QwenImageTransformer2DModel):
    _cp_plan = None  # `JointAttention` does not gather the tokens of other ranks.


class Modulation(torch.nn.Sequential):
    """Gives what the block expects: six chunks one after another, and scales without their 1."""

    def forward(self, temb: torch.Tensor) -> torch.Tensor:
        shifts, scales, gates = super().forward(temb).unflatten(-1, (-1, 2, 3)).movedim(-3, -1).unbind(-2)
        return torch.stack((shifts, scales - 1, gates), dim=-2).flatten(-3)


class Mlp(torch.nn.Module):
    def __init__(self, net: torch.nn.ModuleList) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return mlp(self.net[0].proj, self.net[2], x)


class JointAttention:
    """An attention processor."""

    _attention_backend = None  # The model's `set_attention_backend` sets it.

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_mask: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if attention_mask is not None:
            raise UnsupportedError("attention_mask: Qwen-Image takes only an encoder_hidden_states_mask")
        text, image, mask = encoder_hidden_states, hidden_states, encoder_hidden_states_mask
        image_rotary, text_rotary = (torch.view_as_real(turns).flip(-1) for turns in image_rotary_emb)
        text_qkv = rotated_heads(attn.add_qkv_proj, text, (attn.norm_added_q, attn.norm_added_k), text_rotary)
        image_qkv = rotated_heads(attn.to_qkv, image, (attn.norm_q, attn.norm_k), image_rotary)
        heads = torch.cat((text_qkv, image_qkv), dim=1).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        if mask is not None:
            mask = functional.pad(mask, (0, image.shape[1]), value=True)[:, None, None]
        attended = dispatch_attention_fn(*heads, attn_mask=mask, backend=self._attention_backend).flatten(2)
        text, image = attended.split([text.shape[1], image.shape[1]], dim=1)
        return attn.to_out[0](image), attn.to_add_out(text)


def _layers(config: Config) -> Iterator[Layer]:
    width = config["num_attention_heads"] * HEAD_SIZE

    def plain(name: str, outputs: int, inputs: int, shifted: bool = False) -> Layer:
        return Layer(name, (name,), outputs, inputs, shifted=shifted)

    layers = [plain(f"attn.{name}", width, width) for name in ("to_out.0", "to_add_out")]
    for name, parts in _FUSED.items():
        layers.append(Layer(f"attn.{name}", tuple(f"attn.{part}" for part in parts), 3 * width, width))
    for stream in ("img", "txt"):
        layers += [
            modulation(f"{stream}_mod.1", width, 6),
            plain(f"{stream}_mlp.net.0.proj", 4 * width, width),
            plain(f"{stream}_mlp.net.2", width, 4 * width, shifted=True),
        ]
    return in_blocks("transformer_blocks", config["num_layers"], layers)


def _skeleton(config: Config) -> SvdqTransformer:
    model = without_weights(SvdqQwenImageTransformer, config)
    for block in model.transformer_blocks:
        block.img_mod, block.txt_mod = Modulation(*block.img_mod), Modulation(*block.txt_mod)
        block.img_mlp, block.txt_mlp = Mlp(block.img_mlp.net), Mlp(block.txt_mlp.net)
        block.attn.set_processor(JointAttention())
        for parts in _FUSED.values():
            for part in parts:
                delattr(block.attn, part)
    return model


QWEN_IMAGE = Architecture(
    "Qwen-Image",
    ("NunchakuQwenImageTransformer2DModel", "QwenImageTransformer2DModel"),
    {"num_layers": "transformer_blocks"},
    lambda config: with_rotated_heads(with_sizes(config, _SIZES)),
    _layers,
    _skeleton,
)
