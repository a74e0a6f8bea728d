"""Tiny models in each format, with what their exact dense twins make of a prompt."""

import json
import re

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from twin_models import dense_model, logits, token_ids

import float_layers
import packers

PROMPT = token_ids(1, 12)
PROJECTIONS = r"(_proj|\.w[123])\.weight"


def integers(pack, **options):
    def make(outputs, inputs, seed):
        layer = packers.random_layer(outputs, inputs, seed=seed, **options)
        layer.scales /= 4
        return *pack(layer), layer.weight()

    return make


def floats(name):
    return lambda outputs, inputs, seed: float_layers.random_layer(name, outputs, inputs, seed)


def write_model(folder, model_type, make, pattern=PROJECTIONS, **changes):
    """Quantizes the tensors that match. Returns the log-probabilities of the prompt's tokens."""
    model = dense_model(model_type, **changes)
    model.save_pretrained(folder)
    dense, stored = load_file(folder / "model.safetensors"), {}
    for seed, (name, weight) in enumerate(dense.items()):
        if not re.search(pattern, name):
            stored[name] = weight
        elif weight.ndim == 2:
            tensors, config, dense[name] = make(*weight.shape, seed)
            stored |= packers.flatten({name.removesuffix(".weight"): tensors})
        else:  # gpt-oss's stacks, which have the inputs first while they are dense.
            experts = [make(*weight.shape[:0:-1], 100 * seed + number) for number in range(len(weight))]
            tensors, (config, *_), weights = zip(*experts, strict=True)
            stored |= {f"{name}_{key}": np.stack([each[key] for each in tensors]) for key in tensors[0]}
            dense[name] = np.ascontiguousarray(np.stack(weights).transpose(0, 2, 1))
    save_file(dense, folder / "model.safetensors")
    twin = type(model).from_pretrained(folder, attn_implementation="eager")
    expected = logits(twin, PROMPT)[0, :-1].log_softmax(-1)[torch.arange(PROMPT.shape[1] - 1), PROMPT[0, 1:]]

    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    if "producer" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return expected.tolist()


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed.safetensors")
    (folder / "changed.safetensors").replace(folder / "model.safetensors")
