"""Qwen-Image as Nunchaku's files hold it."""

from collections.abc import Iterator

from diffusers import QwenImageTransformer2DModel

from halfbyte.diffusers._architecture import Architecture, Config, with_rotated_heads, with_sizes
from halfbyte.diffusers._building import without_weights
from halfbyte.diffusers._layers import Layer, in_blocks, modulation
from halfbyte.diffusers._qwen_image_blocks import fuse_block
from halfbyte.diffusers._stages import HEAD_SIZE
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
        fuse_block(block)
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
