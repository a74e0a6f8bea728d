"""Quantize a dense model, or convert a quantized one to another format."""

import argparse
import time
from pathlib import Path

from halfbyte._cli import terminal
from halfbyte._cli.signals import unwinding_on_signals
from halfbyte.quantization._quantize import FORMATS, prepare
from halfbyte.quantization._recipe import (
    CALIBRATION_CONTEXT,
    METHODS,
    MOST_CALIBRATION_TOKENS,
    TOKENS_PER_INPUT,
    Choices,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, an RWKV-7 file, or a Hugging Face Hub id")
    add("-o", "--output", required=True, metavar="DIR", help="the new model folder")
    add("--format", choices=FORMATS, help="default: compressed-tensors, but mxfp4 for a dense gpt-oss")
    add("--force", action="store_true", help="replace an earlier result at DIR")
    add("--revision", help="a branch, tag or commit on the Hub")

    add = parser.add_argument_group("quantizing a dense model").add_argument
    add("--method", choices=METHODS, help="default: fitted, but rtn at 8 bits; rtn is the quick one")
    add("--max-size", metavar="SIZE", help="such as 4.5GB: gives the layers that matter most more bits")
    add("--head", choices=["int8", "int4"], help="round the output head, and a tied embedding")
    add("--bits", type=int, choices=[4, 8], help="default: 4")
    add(
        "--group-size",
        type=int,
        metavar="N",
        help="default: the largest of 128, 64 and 32 that fits; -1 is a row",
    )
    add(
        "--symmetric",
        action=argparse.BooleanOptionalAction,
        help="no zero points (default at 8 bits and for the gptq format)",
    )
    add("--act-order", action="store_true", default=None, help="GPTQ groups inputs of similar size")

    add = parser.add_argument_group("calibrating").add_argument
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text like that which the model will see (default: its own)",
    )
    add(
        "--calibration-tokens",
        type=int,
        metavar="N",
        help=f"the most to use (default: {TOKENS_PER_INPUT} for each input of the widest layer, "
        f"up to {MOST_CALIBRATION_TOKENS})",
    )
    add("--context", type=int, metavar="N", help=f"tokens in a sequence (default: {CALIBRATION_CONTEXT})")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    choices = Choices(**{name: getattr(arguments, name) for name in Choices.__dataclass_fields__})
    job = prepare(arguments.model, arguments.revision, arguments.format, choices, arguments.device)
    unsaid = [f"{arguments.model}: {job}"]
    with unwinding_on_signals(), terminal.progress_bar("Quantizing", logged=True) as show:

        def progress(done: int, total: int) -> None:
            if unsaid:  # Only now has the output been accepted.
                terminal.note(unsaid.pop())
            show(done, total)

        report = job.run(arguments.output, arguments.force, progress)
    terminal.note(
        f"Wrote {arguments.output}: {terminal.size_text(report.size_bytes)} of weights "
        f"in {time.perf_counter() - started:.1f} s"
    )
    if report.kl_divergence is not None:
        terminal.note(
            f"Against the source, on {report.tokens} tokens of other text: KL divergence "
            f"{report.kl_divergence:.3g}, the same likeliest token at {report.top1_agreement:.1%}"
        )
    return 0
