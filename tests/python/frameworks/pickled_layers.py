"""Layers whose schemes depend on their names. The first release ran this to write the stored pickle."""

import pickle
from pathlib import Path

from halfbyte.torch import Linear
from packers import awq, compressed, compressed_group, gptq, random_layer

STORED = Path(__file__).with_name("first_release.pickle")
NAME = "model.layers.0.mlp.up_proj"


def make_layers():
    layer = random_layer(outputs=8, inputs=64, bits=4, group_size=32)
    tensors, config = gptq(layer)
    rule = {r".*\.up_proj": {"bits": 4}}
    groups = {
        "wide": compressed_group(random_layer(outputs=8, inputs=64, bits=8, group_size=32)),
        "narrow": compressed_group(layer, targets=["re:.*up_proj"]),
    }
    compressed_tensors, compressed_config = compressed(layer)
    checkpoints = {
        "awq": awq(layer),
        "gptq": (tensors, config | {"bits": 8, "dynamic": rule | {"-:.*attn": {}}}),
        "auto-round": (
            tensors,
            {"quant_method": "auto-round", "bits": 8, "group_size": 32, "extra_config": rule},
        ),
        "compressed": (compressed_tensors, compressed_config | {"config_groups": groups}),
    }
    return {name: Linear.from_checkpoint(*checkpoint, name=NAME) for name, checkpoint in checkpoints.items()}


if __name__ == "__main__":
    STORED.write_bytes(pickle.dumps(make_layers()))
