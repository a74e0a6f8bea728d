"""SVDQuant against plain W4A4, on layers of a trained model and the inputs that they get there."""

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import svdq

CALIBRATION = """The harbour was quiet before dawn. A few boats had already left, and the others waited for
the tide. On the quay a woman mended a net while her son counted the crates: twelve of herring, five of crab,
and one that nobody wanted to open. Prices had doubled since 2019, she said, but so had the cost of fuel.
To sort a list in Python, call sorted(items), which returns a new list and leaves the old one as it was.
Water boils at a lower temperature on a mountain, because the air above it presses down less. Why, then, does
pasta take longer to cook there? It is the heat that softens it, and not the bubbles."""
HELD_OUT = """The committee met on Tuesday to discuss the new library. Three members wanted it built beside
the school; two preferred the old station, which has stood empty for years. "We can't afford both," said the
chair. A triangle whose sides are 3, 4 and 5 has a right angle, as builders have long known."""
QUERIES, DOWN = LAYERS = ("model.layers.3.self_attn.q_proj", "model.layers.3.mlp.down_proj")


@pytest.fixture(scope="module")
def traced(real_model):
    """For each layer: its weight, and its inputs for both texts."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    del model.model.layers[4:]
    found = {name: [model.get_submodule(name).weight.detach().numpy()] for name in LAYERS}
    for name, arrays in found.items():
        # The first token's row is the same in kind for any text, and so large that it would hide the others.
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, arrays=arrays: arrays.append(inputs[0][0, 1:].numpy().copy())
        )
    with torch.no_grad():
        for text in (CALIBRATION, HELD_OUT):
            model.model(**tokenizer(text, return_tensors="pt"), use_cache=False)
    return found


def errors_of(weight, samples, x):
    """Of plain W4A4, and of rank 32 without and with samples, on inputs that were not among them."""
    layers = (
        svdq.quantize_weights(weight, activations="int4"),
        svdq.quantize_layer(weight, rank=32, activations="int4"),
        svdq.quantize_layer(weight, None, samples, rank=32, activations="int4"),
    )
    errors = [relative_error(layer(x), x @ weight.T) for layer in layers]
    print("plain {:.3f}, rank 32 {:.3f}, smoothed {:.3f}".format(*errors))
    return errors


def test_rank_32_halves_the_error_where_some_channels_are_always_large(traced):
    weight, samples, x = traced[QUERIES]
    sizes = np.linalg.norm(x, axis=0)
    assert sizes.max() > 20 * np.median(sizes)
    plain, unsmoothed, smoothed = errors_of(weight, samples, x)
    assert smoothed < unsmoothed < plain
    assert smoothed < plain / 2


def test_smoothing_is_left_out_where_outliers_wander(traced):
    plain, unsmoothed, smoothed = errors_of(*traced[DOWN])
    assert smoothed <= unsmoothed < plain
