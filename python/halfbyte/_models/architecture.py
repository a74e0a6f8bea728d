"""What each file in `architectures/` provides, and the parts that they build a block from."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from halfbyte import _core
from halfbyte._models.config_keys import Keys
from halfbyte._models.rope import read_rope


@dataclass(frozen=True)
class Block:
    """One of a decoder's blocks. `name` begins the names of its tensors, as "model.layers.0" does."""

    decoder: _core.DecoderConfig
    index: int
    name: str
    layer_type: str | None  # From `layer_types`.
    modules: Container[str]  # Those that the checkpoint has. Without a checkpoint there are none.

    def plain(self) -> _core.LayerSpec:
        """A Llama's, without biases."""
        spec = self.decoder.layer_spec(self.index)
        attention, mlp = spec.attention, spec.mlp
        spec.attention_norm = f"{self.name}.input_layernorm"
        spec.mlp_norm = f"{self.name}.post_attention_layernorm"
        for linear in (attention.query, attention.key, attention.value, attention.output, *projections(mlp)):
            linear.name = self.name + linear.name.removeprefix(f"model.layers.{self.index}")
        return spec

    def is_of_type(self, layer_type: str, by_default: bool) -> bool:
        return by_default if self.layer_type is None else self.layer_type == layer_type

    def window(self, keys: Keys, by_default: bool) -> int:
        """`by_default` is whether it slides where the config has no `layer_types`. 0 is no window."""
        if not self.is_of_type("sliding_attention", by_default):
            return 0
        keys = keys.with_defaults("sliding_window")
        return keys.size("sliding_window") if "sliding_window" in keys.values else 0


@dataclass(frozen=True)
class Architecture:
    class_stem: str  # Its classes in Transformers begin with this.
    layer_spec: Callable[[Keys, Block], _core.LayerSpec]

    adjust: Callable[[Keys, _core.DecoderConfig], None] | None = None
    """Sets what is the same for all blocks."""

    rope: Callable[[Keys], _core.RopeConfig] = read_rope
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")

    own_keys: tuple[str, ...] = ()
    """Those that it applies, of the keys that other architectures refuse."""

    fixed_values: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Keys that it runs with only these values, or null."""

    defaulted: tuple[str, ...] = ()
    """More keys that have Transformers' default where they are absent."""

    overflows_float16: bool = False

    multimodal: bool = False
    """Its model type with "_text" is the decoder, and without that a model that holds the decoder."""


def projections(mlp: _core.MlpSpec) -> tuple[_core.LinearSpec, ...]:
    return mlp.gate, mlp.up, mlp.down


def bias_attention(attention: _core.AttentionSpec, keys: Keys) -> None:
    for linear in (attention.query, attention.key, attention.value, attention.output):
        linear.bias = keys.flag("attention_bias")


def normalize_heads(attention: _core.AttentionSpec, block: Block) -> None:
    attention.query_norm = f"{block.name}.self_attn.q_norm"
    attention.key_norm = f"{block.name}.self_attn.k_norm"
