"""Show a checkpoint's formats, memory and kernels, without loading it."""

import argparse
import re
from collections import Counter, defaultdict

from rich.table import Table

from halfbyte import _core
from halfbyte._cli import common, terminal
from halfbyte._models.families import Source, open_source
from halfbyte._models.options import model_options
from halfbyte._models.rwkv_source import RwkvSource
from halfbyte._models.source import DecoderSource

_IN_BLOCK = re.compile(r"(?:[\w.]*model\.layers|blocks)\.(\d+)\.")
_PAGE_TOKENS = 64
_ZEROS = {
    _core.ZeroKind.symmetric: "symmetric",
    _core.ZeroKind.integer: "zeros",
    _core.ZeroKind.offset: "offsets",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = model_options(
        arguments.device,
        arguments.dtype,
        arguments.weights,
        arguments.kv_cache,
        arguments.activations,
        arguments.head,
        arguments.state_dtype,
    )
    options.batch_invariant = arguments.batch_invariant
    source = open_source(
        arguments.model, arguments.revision, options, arguments.max_context, arguments.vocabulary
    )
    layers = source.plan()
    if isinstance(source, RwkvSource):
        summary = _rwkv_summary(arguments.model, source, layers)
    else:
        summary = _summary(arguments.model, source, layers)
    for label, text in summary.items():
        terminal.write(f"{label:<9}{terminal.printable(text)}\n")
    terminal.write("\n")
    console = terminal.console()
    with console.capture() as table:
        console.print(_table(source, layers))
    print("\n".join(line.rstrip() for line in table.get().splitlines()))
    return 0


def _summary(name: str, source: DecoderSource, layers: list[_core.PlannedLayer]) -> dict[str, str]:
    config = source.config
    mixers = Counter(map(_mixer, config.layer_specs))
    alike = f"{next(iter(mixers))}, " if len(mixers) == 1 else ""
    return {
        "Model": f"{name} ({source.model_type}{', only its text model' if source.is_multimodal else ''})",
        "Shape": f"{config.layers} blocks of width {config.hidden_size}, {alike}"
        f"vocabulary {config.vocabulary_size}",
        **({} if alike else {"Blocks": "; ".join(f"{count} with {kind}" for kind, count in mixers.items())}),
        **_experts(source),
        **_device_and_weights(source, layers),
        **_cache(source),
    }


def _mixer(spec: _core.LayerSpec) -> str:
    if net := spec.delta_net:
        return f"Gated DeltaNet of {net.key_heads} key and {net.value_heads} value heads of {net.value_size}"
    heads = spec.attention
    window = f" in a window of {heads.window}" if heads.window else ""
    return f"{heads.query_heads} query and {heads.kv_heads} KV heads of {heads.head_size}{window}"


def _cache(source: DecoderSource) -> dict[str, str]:
    config, options = source.config, source.options

    def size(length: int) -> int:
        return _core.cache_bytes(config, options, length)

    def per_token(length: int) -> str:
        return terminal.size_text((size(length + _PAGE_TOKENS) - size(length)) // _PAGE_TOKENS)

    windows = (spec.attention.window for spec in config.layer_specs)
    window = max((window for window in windows if window < config.max_context), default=0)
    width = f"int{options.kv_cache_bits}" if options.kv_cache_bits else source.dtype.name
    beyond = f" up to {window} and {per_token(window)} beyond" if window else ""
    whole = f"{terminal.size_text(size(config.max_context))} for the whole context of {config.max_context}"
    state = {"State": f"float32, {terminal.size_text(size(0))} a sequence"} if size(0) else {}
    return {"Cache": f"{width}, {per_token(0)} a token{beyond}, {whole}", **state}


def _experts(source: DecoderSource) -> dict[str, str]:
    if not source.mixtures:
        return {}
    mlp, blocks = source.mixtures[0], len(source.mixtures)
    chosen = f"{mlp.top_k} of {mlp.experts} for each token"
    shared = f", and a shared one of {mlp.shared.intermediate_size}" if mlp.shared.intermediate_size else ""
    return {"Experts": f"{chosen}, of width {mlp.intermediate_size}{shared}, in {blocks} blocks"}


def _rwkv_summary(name: str, source: RwkvSource, layers: list[_core.PlannedLayer]) -> dict[str, str]:
    config, options = source.config, source.options
    ranks = f"w {config.decay_rank}, a {config.rate_rank}, v {config.value_rank}, g {config.gate_rank}"
    others = source.other_weights()
    per_sequence = terminal.size_text(_core.rwkv_state_bytes(config, options))
    return {
        "Model": f"{name} (rwkv7{', with a tuned state' if source.is_tuned else ''})",
        "Shape": f"{config.layers} blocks of width {config.hidden_size}, ranks {ranks}, "
        f"vocabulary {config.vocabulary_size}",
        **_device_and_weights(source, layers, *map(sum, zip(*others.values(), strict=True))),
        "Of these": ", ".join(f"{kind} {terminal.size_text(size)}" for kind, (_, size) in others.items()),
        "State": f"{_core.rwkv_state_dtype(options).name}, {per_sequence} a sequence",
    }


def _device_and_weights(
    source: Source, layers: list[_core.PlannedLayer], other_weights: int = 0, other_bytes: int = 0
) -> dict[str, str]:
    device = source.options.device
    weights = other_weights + sum(layer.format.out_features * layer.format.in_features for layer in layers)
    size = other_bytes + sum(layer.bytes for layer in layers)
    return {
        "Device": f"{device} ({_core.device_name(device)}), {source.dtype.name}",
        "Weights": f"{weights:,} in {terminal.size_text(size)}, {8 * size / weights:.2f} bits each",
    }


def _table(source: Source, layers: list[_core.PlannedLayer]) -> Table:
    """Layers that differ only in their block or their expert share a row."""
    blocks: dict[tuple[str, ...], set[int]] = defaultdict(set)
    sizes: dict[tuple[str, ...], int] = defaultdict(int)
    for layer in layers:
        row = _describe(source, layer)
        sizes[row] += layer.bytes
        if block := _IN_BLOCK.match(layer.parts[0]):
            blocks[row].add(int(block[1]))

    table = Table(box=None, pad_edge=False)
    for title in ("Layer", "Blocks", "N x K", "Format", "Bits"):
        table.add_column(title, overflow="fold")
    table.add_column("Memory", justify="right", no_wrap=True)
    table.add_column("Kernel", no_wrap=True)
    for row, size in sizes.items():
        name, shape, layout, bits, kernel = row
        table.add_row(
            name, _ranges(sorted(blocks[row])), shape, layout, bits, terminal.size_text(size), kernel
        )
    return table


def _describe(source: Source, layer: _core.PlannedLayer) -> tuple[str, ...]:
    """The name, the shape, the format, the bits and the kernel."""
    matrix = layer.format
    if isinstance(source, RwkvSource):
        name = _IN_BLOCK.sub("", layer.parts[0])
        layout = source.describe(f"{layer.parts[0]}.weight").layout
    else:
        name = " + ".join(part.rpartition(".")[2].removesuffix("_proj") for part in layer.parts)
        if ".experts." in layer.parts[0]:
            name = f"experts' {name}"
        elif ".shared_expert." in layer.parts[0]:
            name = f"shared {name}"
        elif any(layer.parts[0] == mlp.router.name for mlp in source.mixtures):
            name = "router"
        layout = source.checkpoint.describe(layer.parts[0]).layout
    kernel = layer.decode_kernel
    if layer.prefill_kernel not in ("", kernel):
        kernel += f"\n{layer.prefill_kernel} ({_core.prefill_chunk(source.options)} rows)"
    if name == "embed_tokens" and isinstance(source, DecoderSource):
        # A GPU looks tokens up in a dense copy of a quantized embedding.
        copied = source.options.device.is_cuda and bool(source.options.head_bits or layout != "dense")
        if not source.config.tied_head or (copied and matrix.dense):
            name, kernel = "embedding", "lookup"
        else:
            name = "head" if copied else "embedding = head"

    if matrix.dense:
        details = ["dense", matrix.dense_dtype.name]
    else:
        details = [
            "rounded at load" if layout == "dense" else layout,
            "per channel" if matrix.group_size >= matrix.in_features else f"group {matrix.group_size}",
            matrix.element.name.upper() if matrix.float_codes else _ZEROS[matrix.zero_kind],
            *(["act-order"] if matrix.ordered_columns else []),
        ]
    bits = str(matrix.bits) + (f", widened to {layer.stored_bits}" if layer.stored_bits > matrix.bits else "")
    shape = f"{matrix.out_features} x {matrix.in_features}"
    return name, shape, ", ".join(details), bits, kernel


def _ranges(numbers: list[int]) -> str:
    """Such as "0-3, 7"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
