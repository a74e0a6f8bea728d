"""What the commands that take a model share: their options, loading, and showing an answer."""

import argparse
import time
from collections.abc import Sequence
from typing import Any, cast

import halfbyte
from halfbyte._cli import terminal
from halfbyte._generation.sampling import SamplingOptions


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, an RWKV-7 file, or a Hugging Face Hub id")
    add = parser.add_argument_group("loading").add_argument
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="of the activations")
    add("--weights", choices=["int8", "int4"], help="round a dense checkpoint while loading")
    add("--head", choices=["int8", "int4"], help="round a dense output head while loading")
    add("--kv-cache", choices=["int8", "int4"], help="quantize the cached keys and values")
    add("--state-dtype", choices=["float32", "float16"], help="of an RWKV-7 model's state")
    add("--vocabulary", metavar="FILE", help="the World vocabulary of an RWKV-7 model")
    add(
        "--activations",
        choices=["auto", "float", "int8", "fp8"],
        default="auto",
        help="float never quantizes them; fp8 speeds up prompts on Hopper",
    )
    add("--max-context", type=int, metavar="N", help="lower the limit on the length of a sequence")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--batch-invariant", action="store_true", help="use kernels whose bits do not depend on the batch")


def add_sampling_arguments(parser: argparse.ArgumentParser, max_tokens: int | None) -> None:
    add = parser.add_argument_group("generating").add_argument
    limit = max_tokens or "no limit"
    add("--max-tokens", type=int, default=max_tokens, metavar="N", help=f"new tokens (default: {limit})")
    add("--temperature", type=float, metavar="T", help="0 is greedy; a conversation has the model's default")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that reach P")
    add("--min-p", type=float, metavar="P", help="sample from tokens at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="divide the logits of tokens seen before")
    add("--presence-penalty", type=float, metavar="X", help="lower each generated token's logit")
    add("--frequency-penalty", type=float, metavar="X", help="and by this much for each time")
    add("--penalty-decay", type=float, metavar="X", help="multiply those counts at every step")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--stop", action="append", default=[], metavar="TEXT", help="end at this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the end-of-sequence token")
    add("--system", metavar="TEXT", help="the system message of the conversation")
    add("--think", action=argparse.BooleanOptionalAction, help="have a reasoning model reason, or not")
    add("--state", metavar="FILE", help="start an RWKV-7 model from a saved or a tuned state")


def sampling_options(model: halfbyte.Model, arguments: argparse.Namespace) -> SamplingOptions:
    """Only those that were given, so that the model's defaults hold for the others."""
    names = SamplingOptions.__annotations__
    given = {name: value for name, value in vars(arguments).items() if name in names and value is not None}
    state = None if arguments.state is None else model.load_state(arguments.state)
    return cast(SamplingOptions, {**given, "state": state})


def load_model(arguments: argparse.Namespace, **options: Any) -> halfbyte.Model:
    """`options` are further keywords of `load`."""
    started = time.perf_counter()
    with terminal.progress_bar("Loading") as progress:
        model = halfbyte.load(
            arguments.model,
            device=arguments.device,
            dtype=arguments.dtype,
            weights=arguments.weights,
            head=arguments.head,
            state_dtype=arguments.state_dtype,
            vocabulary=arguments.vocabulary,
            kv_cache=arguments.kv_cache,
            activations=arguments.activations,
            max_context=arguments.max_context,
            revision=arguments.revision,
            batch_invariant=arguments.batch_invariant,
            progress=progress,
            **options,
        )
    seconds = time.perf_counter() - started
    terminal.note(
        f"Loaded {arguments.model} on {model.device}: {terminal.size_text(model.nbytes)} in {seconds:.1f} s"
    )
    return model


def start_reply(
    model: halfbyte.Model,
    turns: Sequence[dict[str, str]],
    arguments: argparse.Namespace,
    options: SamplingOptions,
) -> halfbyte.Stream[str]:
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    variables = None if arguments.think is None else {"enable_thinking": arguments.think}
    return model.stream_chat(
        [*system, *turns],
        arguments.max_tokens,
        arguments.temperature,
        template_variables=variables,
        **options,
    )


def show(stream: halfbyte.Stream[str]) -> str:
    """Prints the text as it comes and then the speed, and returns the text."""
    started = time.perf_counter()
    first: tuple[float, int] | None = None
    pieces = []
    try:
        for piece in stream:
            first = first or (time.perf_counter(), stream.generated_tokens)
            pieces.append(piece)
            terminal.write(piece)
    finally:
        ended = time.perf_counter()
        stream.close()
        if pieces or stream.finish_reason:
            terminal.write("\n")

    first_time, first_tokens = first or (ended, stream.generated_tokens)
    summary = f"{stream.prompt_tokens} prompt tokens in {first_time - started:.2f} s"
    summary += f", {stream.generated_tokens} new tokens"
    if stream.generated_tokens > first_tokens:
        summary += f" at {(stream.generated_tokens - first_tokens) / (ended - first_time):.1f} tokens/s"
    if stream.finish_reason == "length":
        summary += " (cut short by --max-tokens or the context)"
    terminal.note(summary)
    return "".join(pieces)
