"""Measure how well a model predicts a text, and how far it is from another."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import halfbyte
from halfbyte._cli import common, terminal
from halfbyte.quantization import Perplexity, perplexity
from halfbyte.quantization._perplexity import CONTEXT
from halfbyte.quantization._samples import read_sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT", help="a text file")
    add("--against", metavar="MODEL", help="compare with this model, which runs as it is stored")
    add("--context", type=int, metavar="N", help=f"tokens in a window (default: {CONTEXT})")
    add("--max-tokens", type=int, metavar="N", help="read only the first N tokens")
    add("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    text = read_sample("text", arguments.text)  # Before the model, which takes longer to load.
    model = common.load_model(arguments)
    against = None
    if arguments.against is not None:
        revision = arguments.revision if arguments.against == arguments.model else None
        with terminal.progress_bar("Loading") as progress:
            against = halfbyte.load(
                arguments.against,
                model.device,
                arguments.dtype,
                activations="float",
                revision=revision,
                progress=progress,
            )
    with terminal.progress_bar("Scoring", logged=True) as progress:
        result = perplexity(
            model,
            text,
            against,
            context=arguments.context,
            max_tokens=arguments.max_tokens,
            progress=progress,
        )
    terminal.write(json.dumps(asdict(result)) + "\n" if arguments.json else _table(result))
    return 0


def _table(result: Perplexity) -> str:
    rows = {"Tokens": f"{result.tokens}", "Perplexity": f"{result.perplexity:.3f}"}
    if result.reference_perplexity is not None:
        rows["Reference perplexity"] = f"{result.reference_perplexity:.3f}"
        rows["Change"] = f"{result.perplexity / result.reference_perplexity - 1:+.2%}"
        rows["KL divergence"] = f"{result.kl_divergence:.3g}"
        rows["Top-1 agreement"] = f"{result.top1_agreement:.1%}"
    width = max(map(len, rows))
    return "".join(f"{name:{width}}  {value}\n" for name, value in rows.items())
