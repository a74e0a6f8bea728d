"""What a quantized KV cache costs a model in perplexity, and how far it moves its predictions."""

import argparse
from pathlib import Path

import halfbyte
from halfbyte.quantization._perplexity import score_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face Hub id")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()

    widths = ("int8", "int4")
    exact, *models = (
        halfbyte.load(arguments.model, arguments.device, kv_cache=width, activations="float")
        for width in (None, *widths)
    )
    results = score_models(
        models, arguments.text, exact, arguments.context, arguments.context * arguments.windows
    )
    unquantized = results[0].reference_perplexity
    assert unquantized is not None
    print("| Cache | Perplexity | Change | KL divergence | Same likeliest token |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| float | {unquantized:.3f} | | | |")
    for width, result in zip(widths, results, strict=True):
        print(
            f"| {width} | {result.perplexity:.3f} | {result.perplexity / unquantized - 1:+.2%} "
            f"| {result.kl_divergence:.1e} | {result.top1_agreement:.1%} |"
        )


if __name__ == "__main__":
    main()
