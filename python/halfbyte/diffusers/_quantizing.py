"""From a dense FLUX.1 transformer to a Nunchaku file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

from halfbyte import _core
from halfbyte._arguments import whole_number
from halfbyte._arrays import to_numpy
from halfbyte._errors import ArgumentError, UnsupportedError, blame
from halfbyte._formats.method import Arrays
from halfbyte._formats.nunchaku import write_modulation, write_svdq
from halfbyte._formats.saving import save_tensors
from halfbyte._formats.tensors import read_metadata
from halfbyte._output import FileKind, PathLike, new_file
from halfbyte.diffusers._flux import MODEL_CLASS, check_config, norm_names, quantized_layers
from halfbyte.diffusers._layers import Layer, bias_offset, interleaved
from halfbyte.diffusers._samples import collect_inputs
from halfbyte.svdq._weights import svdq_options, svdquant

State = Mapping[str, torch.Tensor]

_INT4 = {"dtype": "int4", "scale_dtype": None, "group_size": 64}


def quantize_transformer(
    transformer: Any,
    output: PathLike,
    calibrate: Callable[[], object] | None = None,
    *,
    rank: int = 32,
    smoothing: float | None = None,
    samples: int = 512,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes a dense `FluxTransformer2DModel` as a Nunchaku INT4 file. The model is not changed.

    Args:
        output: The new safetensors file. It appears only when it is complete.
        calibrate: Runs the model on typical inputs, such as by calling its pipeline on a few prompts. Without
            it nothing is smoothed.
        rank: Of each layer's low-rank branch.
        smoothing: As for `halfbyte.svdq.quantize_layer`.
        samples: The input rows to keep for each layer, drawn evenly from all that it sees.
        force: Replaces an earlier result at `output`.
        progress: Is called with the number of layers done so far, and their total.
    """
    state = _dense_state(transformer)
    config = check_config(json.loads(transformer.to_json_string()))
    config.pop("_name_or_path", None)
    dtype = torch.float16 if transformer.dtype == torch.float16 else torch.bfloat16
    options = {shifted: svdq_options("int4", rank, shifted, smoothing, dtype) for shifted in (False, True)}
    samples = whole_number("samples", samples, 1)
    if not callable(calibrate) and (calibrate is not None or smoothing is not None):
        raise ArgumentError(f"calibrate: expected a function that runs the model, found {calibrate!r}")
    layers = list(quantized_layers(config))
    size = sum(layer.out_features * layer.in_features for layer in layers) * 9 // 16

    with new_file(
        output, FileKind("result of quantize_transformer", _is_result), force, size_bytes=size
    ) as path:
        inputs = _calibrated(transformer, layers, calibrate, samples) if calibrate else {}
        names = {name: name for name in state if "transformer_blocks." not in name} | norm_names(config)
        tensors = {name: to_numpy(name, state[source].to(dtype)) for name, source in names.items()}
        for done, layer in enumerate(layers):
            if progress:
                progress(done, len(layers))
            packed = _quantized(layer, state, inputs.get(layer.sources[0]), options[layer.shifted], dtype)
            tensors |= {f"{layer.name}.{name}": tensor for name, tensor in packed.items()}
        method = {"method": "svdquant", "weight": _INT4, "activation": _INT4, "rank": -(-rank // 16) * 16}
        header = {"config": config, "comfy_config": {}, "quantization_config": method}
        save_tensors(
            path, tensors, {"model_class": MODEL_CLASS} | {k: json.dumps(v) for k, v in header.items()}
        )
    if progress:
        progress(len(layers), len(layers))


def _is_result(path: Path) -> bool:
    """Nunchaku's own converter writes no `format`."""
    header = read_metadata(path)
    return (header.get("model_class"), header.get("format")) == (MODEL_CLASS, "pt")


def _dense_state(transformer: Any) -> State:
    """Adapters or another quantizer's layers would be left out of the file, so they are refused."""
    if type(transformer) is not FluxTransformer2DModel:
        raise UnsupportedError(
            f"a {type(transformer).__name__} cannot be quantized, only a FluxTransformer2DModel"
        )
    state: State = transformer.state_dict()
    with torch.device("meta"):
        stock = FluxTransformer2DModel.from_config(transformer.config).state_dict()
    for name in sorted(state.keys() | stock.keys()):
        if name not in state or name not in stock or state[name].shape != stock[name].shape:
            raise ArgumentError(f"transformer: expected the stock layers, found a difference in {name}")
        if (
            state[name].is_meta
            or not state[name].is_floating_point()
            or not state[name].float().isfinite().all()
        ):
            raise ArgumentError(f"transformer: expected finite floats, found other values or none in {name}")
    return state


def _calibrated(
    transformer: Any, layers: list[Layer], calibrate: Callable[[], object], samples: int
) -> State:
    names = sorted({layer.sources[0] for layer in layers if not layer.chunks})
    inputs = collect_inputs(transformer, names, calibrate, samples)
    if idle := [name for name in names if name not in inputs]:
        raise ArgumentError(f"calibrate: expected it to run this transformer, but {idle[0]} saw no input")
    return inputs


def _quantized(
    layer: Layer, state: State, inputs: torch.Tensor | None, options: _core.SvdqOptions, dtype: torch.dtype
) -> Arrays:
    weight = torch.cat([state[f"{source}.weight"][:, layer.inputs].cpu() for source in layer.sources])
    bias = torch.cat([state[f"{source}.bias"].cpu() for source in layer.sources]).float()
    with blame(ArgumentError, f"{layer.name}: "):
        if layer.chunks:
            rule = _core.GridRule(4, 64, symmetric=False, bfloat16_scales=dtype == torch.bfloat16)
            matrix = _core.round_to_nearest(to_numpy("weight", interleaved(weight, layer.chunks)), rule)
            stored_bias = to_numpy("bias", (interleaved(bias, layer.chunks) + bias_offset(layer)).to(dtype))
            return write_modulation(matrix, stored_bias.dtype.name) | {"bias": stored_bias}
        # Of two layers that share a source, the later has the bias.
        owns_bias = layer.inputs.stop == state[f"{layer.sources[0]}.weight"].shape[1]
        rows = None if inputs is None else inputs[:, layer.inputs]
        return write_svdq(svdquant(weight, bias if owns_bias else None, rows, options))
