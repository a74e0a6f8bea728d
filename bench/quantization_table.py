"""Quantizes a dense model by each method, and prints what each cost as a Markdown table."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import halfbyte
from halfbyte._models.hub import find_folder
from halfbyte.quantization import quantize
from halfbyte.quantization._perplexity import score_models

RECIPES: dict[str, dict[str, Any]] = {
    "8 bits, `rtn`": {"method": "rtn", "bits": 8},
    "4 bits, `rtn`": {"method": "rtn"},
    "4 bits, `awq`": {"method": "awq"},
    "4 bits, `gptq`": {"method": "gptq"},
    "4 bits, `gptq --act-order`": {"method": "gptq", "act_order": True},
}


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face Hub id")
    parser.add_argument("calibration", type=Path, help="a text file to calibrate on")
    parser.add_argument("text", type=Path, help="another to score")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--max-tokens", type=int, default=8192)
    arguments = parser.parse_args()

    source = find_folder(arguments.model, None, check=lambda path: None)
    sample = {"calibration": arguments.calibration, "calibration_tokens": arguments.calibration_tokens}
    models, sizes, seconds = [], [], []
    for options in RECIPES.values():
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            calibration = {} if options["method"] == "rtn" else sample
            quantize(source, folder, device=arguments.device, **options, **calibration)
            seconds.append(time.process_time() - started)
            sizes.append(megabytes(Path(folder)))
            models.append(halfbyte.load(folder, arguments.device, activations="float"))
    dense = halfbyte.load(source, arguments.device, activations="float")
    results = score_models(models, arguments.text, dense, None, arguments.max_tokens)

    exact = results[0].reference_perplexity
    assert exact is not None
    print("| Weights | Size | Perplexity | Change | KL divergence | Top-1 agreement | CPU time |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    print(f"| Dense | {megabytes(source):.0f} MB | {exact:.3f} | | | | |")
    for name, size, taken, result in zip(RECIPES, sizes, seconds, results, strict=True):
        print(
            f"| {name} | {size:.0f} MB | {result.perplexity:.3f} | {result.perplexity / exact - 1:+.2%} "
            f"| {result.kl_divergence:.3g} | {result.top1_agreement:.1%} | {taken:.0f} s |"
        )


if __name__ == "__main__":
    main()
