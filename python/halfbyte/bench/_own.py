"""Measures halfbyte itself. These functions run in a worker, which keeps what they have built."""

from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

from halfbyte import _core
from halfbyte._devices import resolve_activations
from halfbyte._formats.method import checked_bits
from halfbyte._models.config import decoder_config
from halfbyte.bench import _rwkv_model
from halfbyte.bench._cases import Decoder, Matrix, ModelCase
from halfbyte.bench._image_step import StepCase
from halfbyte.bench._published import Published


@dataclass(frozen=True)
class Target:
    device: str
    rotation_bytes: int = 260_000_000  # Timed calls run through copies of the weights that pass this.


def _format(matrix: Matrix) -> _core.WeightFormat:
    if matrix.float_codes:
        element = "e2m1" if matrix.bits == 4 else "e4m3"
    else:
        element = "float16" if matrix.bits == 16 else f"int{checked_bits(matrix.bits)}"
    return _core.WeightFormat(
        matrix.out_features,
        matrix.in_features,
        _core.Element[element],
        matrix.group_size,
        _core.ZeroKind.integer if matrix.zero_points else _core.ZeroKind.symmetric,
        ordered_columns=matrix.in_features if matrix.act_order else 0,
        fp8_inputs=matrix.fp8_inputs,
    )


@lru_cache(maxsize=4)  # One block.
def _bench(target: Target, matrix: Matrix) -> _core.LinearBench:
    options = _core.LinearOptions(_core.Device(target.device), resolve_activations(matrix.activations))
    return _core.LinearBench(_format(matrix), options, target.rotation_bytes)


@lru_cache(maxsize=4)
def _read_us(target: Target, matrix: Matrix) -> float:
    device = _core.Device(target.device)
    return 1e6 * _core.streaming_read_seconds(device, matrix.bytes, target.rotation_bytes)


def prepare(target: Target, matrix: Matrix, rows: int) -> tuple[dict[str, Any], list[str]]:
    """Builds a matrix. Returns what is known before it is timed, and the kernels that can run `rows` rows."""
    bench = _bench(target, matrix)
    facts = {
        "packed_bytes": bench.bytes,
        "copies": bench.copies,
        "kernel": bench.kernel(rows),
        "baselines": {"read": _read_us(target, matrix)},
    }
    return facts, bench.kernels(rows)


def time_product(target: Target, matrix: Matrix, rows: int, dtype: str, kernel: str) -> dict[str, float]:
    result = _bench(target, matrix).measure(rows, _core.DType[dtype], kernel)
    return {"us": 1e6 * result.seconds, "error": result.error}


def _measure_decoder(
    target: Target, decoder: Decoder, problem: _core.ModelProblem, activations: str
) -> _core.ModelMeasurement:
    config, options = _core.DecoderConfig(), _core.ModelOptions()
    for name, size in asdict(decoder).items():
        setattr(config, name, size)
    options.device = _core.Device(target.device)
    options.activations = resolve_activations(activations)
    block_format = _format(decoder.block()[0])
    return _core.measure_decoder(config, options, _core.BlockFormats(block_format, block_format), problem)


def _measure_published(
    target: Target, model: Published, problem: _core.ModelProblem
) -> _core.ModelMeasurement:
    config, options = decoder_config(model.config), _core.ModelOptions()
    options.device = _core.Device(target.device)
    if options.device.is_cuda:
        options.dtype = _core.DType.bfloat16
    experts = others = Matrix("block", config.hidden_size, config.hidden_size)
    if model.mxfp4_experts:
        experts, others = replace(experts, group_size=32, float_codes=True), replace(others, bits=16)
    formats = _core.BlockFormats(_format(experts), _format(others))
    return _core.measure_decoder(config, options, formats, problem)


def time_step(target: Target, case: StepCase) -> dict[str, Any]:
    """Gives the case's record, or else why it is `skipped`."""
    try:
        import torch

        from halfbyte.bench import _flux_models
    except ImportError as error:
        return {"skipped": f"{error.name or 'diffusers'} is not installed"}
    if target.device != "cpu" and not torch.cuda.is_available():
        return {"skipped": "the installed PyTorch cannot use a GPU"}
    try:
        with torch.no_grad():
            return _flux_models.measure(case, target.device, target.rotation_bytes)
    finally:
        torch.cuda.empty_cache()  # The worker's later cases allocate without PyTorch.


def time_model(target: Target, case: ModelCase) -> dict[str, float]:
    problem, sparsity = _core.ModelProblem(case.sequences, case.context, case.prefill, case.top_p), {}
    if isinstance(case.model, Decoder):
        result = _measure_decoder(target, case.model, problem, case.activations)
    elif isinstance(case.model, Published):
        result = _measure_published(target, case.model, problem)
    else:
        bench = _rwkv_model.build(target.device, case.model)
        result = bench.measure(problem)
        sparsity["nonzero_share"] = bench.nonzero_share()

    counted = result.weight_bytes + result.buffer_bytes
    # The host's free memory moves with the file cache and with other programs, so it says nothing.
    taken = result.taken_bytes - result.cache_bytes if _core.Device(target.device).is_cuda else 0
    return {
        "value": case.sequences * (case.context if case.prefill else 1) / result.seconds,
        "step_ms": 1e3 * result.seconds,
        "model_bytes": max(counted, taken),
        "weight_bytes": result.weight_bytes,
        "buffer_bytes": result.buffer_bytes,
        "cache_bytes": result.cache_bytes,
        **sparsity,
    }
