"""What a quantized KV cache costs a model in perplexity, and how far it moves its predictions."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import halfbyte


def log_probabilities(model: halfbyte.Model, window: list[int]) -> NDArray[np.float32]:
    """Of the token after each but the last."""
    logits = model.logits(window[:-1])
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face Hub id")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()

    models = {
        width or "float": halfbyte.load(
            arguments.model, arguments.device, kv_cache=width, activations="float"
        )
        for width in (None, "int8", "int4")
    }
    tokens = models["float"].encode(arguments.text.read_text("utf-8"))
    needed = arguments.context * arguments.windows
    if len(tokens) < needed:
        parser.error(f"text: expected at least {needed} tokens, found {len(tokens)}")

    # For each token: its loss, the divergence, and whether the likeliest token is the float cache's.
    figures: dict[str, list[NDArray[np.float32]]] = {name: [] for name in models}
    for start in range(0, needed, arguments.context):
        window = tokens[start : start + arguments.context]
        exact = log_probabilities(models["float"], window)
        for name, model in models.items():
            found = exact if name == "float" else log_probabilities(model, window)
            loss = -found[np.arange(len(found)), window[1:]]
            divergence = np.einsum("tv,tv->t", np.exp(exact), exact - found)
            figures[name].append(np.stack([loss, divergence, found.argmax(1) == exact.argmax(1)]))

    means = {name: np.hstack(parts).mean(1, dtype=np.float64) for name, parts in figures.items()}
    print("| Cache | Perplexity | Change | KL divergence | Same likeliest token |")
    print("| --- | --- | --- | --- | --- |")
    for name, (loss, divergence, same) in means.items():
        change = np.expm1(loss - means["float"][0])
        print(f"| {name} | {np.exp(loss):.3f} | {change:+.2%} | {divergence:.1e} | {same:.1%} |")


if __name__ == "__main__":
    main()
