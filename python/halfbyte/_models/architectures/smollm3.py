"""SmolLM3: a Llama in which some blocks have no rope. Only those may slide."""

from halfbyte import _core
from halfbyte._errors import CheckpointError
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import llama
from halfbyte._models.config_keys import Keys


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = llama.layer_spec(keys, block)
    turns = _has_rope(keys, block)
    spec.attention.window = block.window(keys, keys.flag("use_sliding_window") and not turns)
    if not turns:
        spec.attention.rope = _core.RopeConfig()
        spec.attention.rope.fraction = 0
    return spec


def _has_rope(keys: Keys, block: Block) -> bool:
    if "no_rope_layers" not in keys.values:
        return (block.index + 1) % keys.size("no_rope_layer_interval", 4) != 0
    flags, layers = keys.integers("no_rope_layers"), block.decoder.layers
    if len(flags) < layers:
        raise CheckpointError(f"no_rope_layers: expected one for each of {layers} layers, found {len(flags)}")
    return flags[block.index] != 0  # Despite the key's name.


ARCHITECTURE = Architecture("SmolLM3", layer_spec, own_keys=("no_rope_layers",))
