"""Tiny models in each format, with what their exact dense twins make of a prompt."""

import json
import re

import numpy as np
import peft
import torch
from safetensors.numpy import load_file, save_file
from twin_models import dense_model, logits, token_ids

import float_layers
import halfbyte
import packers
from halfbyte.quantization import quantize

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


def write_model(folder, model_type, make, pattern=PROJECTIONS, eight_bits=None, lora=False, **changes):
    """Quantizes the tensors that match. Returns the log-probabilities of the prompt's tokens.

    A rule in GPTQ's config gives `eight_bits` to the modules that match that.
    """
    model = dense_model(model_type, **changes)
    model.save_pretrained(folder)
    dense, stored = load_file(folder / "model.safetensors"), {}
    for seed, (name, weight) in enumerate(dense.items()):
        if not re.search(pattern, name):
            stored[name] = weight
        elif weight.ndim == 2:
            own = integers(packers.gptq, bits=8) if eight_bits and re.match(eight_bits, name) else make
            tensors, config, dense[name] = own(*weight.shape, seed)
            stored |= packers.flatten({name.removesuffix(".weight"): tensors})
        else:  # All experts. gpt-oss has the inputs first while they are dense.
            axes = (0, 2, 1) if model_type == "gpt_oss" else (0, 1, 2)
            experts = [make(*each.shape, 100 * seed + n) for n, each in enumerate(weight.transpose(axes))]
            tensors, (config, *_), weights = zip(*experts, strict=True)
            for member in tensors[0]:
                stored[f"{name}_{member}".replace("_weight", "")] = np.stack(
                    [each[member] for each in tensors]
                )
            dense[name] = np.ascontiguousarray(np.stack(weights).transpose(axes))
    if eight_bits:
        config = make(32, 128, 0)[1] | {"dynamic": {f"+:{eight_bits}": {"bits": 8}}}
    save_file(dense, folder / "model.safetensors")
    twin = type(model).from_pretrained(folder, attn_implementation="eager")
    twin = write_lora(folder / "lora", twin) if lora else twin
    expected = prompt_logprobs(logits(twin, PROMPT)[0])

    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    if "producer" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return expected.tolist()


def write_default_output(folder, model_type, **changes):
    """Of `halfbyte quantize`. Returns halfbyte's log-probabilities of the prompt's tokens."""
    dense = folder.with_suffix(".dense")
    dense_model(model_type, **changes).bfloat16().save_pretrained(dense)
    few = {} if model_type == "gpt_oss" else {"calibration_tokens": 256, "context": 64}
    quantize(dense, folder, device="cpu", **few)
    found = halfbyte.load(folder, "cpu", activations="float").logits(PROMPT[0].tolist())
    return prompt_logprobs(torch.from_numpy(found)).tolist()


def prompt_logprobs(logits):
    return logits[:-1].log_softmax(-1)[torch.arange(PROMPT.shape[1] - 1), PROMPT[0, 1:]]


def remove_tensors(folder, part):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({name: tensors[name] for name in tensors if part not in name}, folder / "model.safetensors")


def write_lora(folder, model):
    """Returns the model with that adapter."""
    targets = ["q_proj", "v_proj", "down_proj"]
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(folder)
    return tuned.eval()
