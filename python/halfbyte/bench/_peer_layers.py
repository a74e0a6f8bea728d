"""Each peer's product on random weights, checked against PyTorch's float32 one and timed as ours is."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any

import torch

from halfbyte import _core
from halfbyte._errors import Error
from halfbyte.bench._cases import LinearCase, Matrix
from halfbyte.bench._own import Target

Layer = Callable[[torch.Tensor], torch.Tensor]

# It shows that a peer was called rightly. Some of them add partial sums in 16 bits.
_TOLERANCE = 1e-2


class Weights:
    """Random symmetric weights on the GPU. `config` and `tensors` describe them to Humming."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, device: str) -> None:
        self.matrix, self.dtype = matrix, dtype
        self.config: dict[str, Any]
        n, k, levels = matrix.out_features, matrix.in_features, 2**matrix.bits
        self.codes = torch.randint(levels, (n, k), dtype=torch.uint8, device=device)
        sizes = 0.5 + torch.rand(n, k // matrix.group_size, device=device)
        if not matrix.float_codes:
            values, self.scales = (
                self.codes.float() - levels // 2,
                (sizes * (12 / k) ** 0.5 / levels).to(dtype),
            )
            self.config = {"dtype": f"int{matrix.bits}", "group_size": matrix.group_size}
            self.tensors = {"weight": self._packed().view(torch.int32), "weight_scale": self.scales}
        elif matrix.bits == 8:
            values, self.scales = self._fp8(sizes[:: matrix.group_size] * k**-0.5)
        else:
            values, self.scales = self._fp4(sizes, k**-0.5 / 3)
        self.exact = (values.view(n, -1, matrix.group_size) * self.scales.float().unsqueeze(-1)).view(n, k)

    def _packed(self) -> torch.Tensor:
        codes = self.codes
        return (codes if self.matrix.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).contiguous()

    def _fp8(self, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values of the codes, and the scale of each group."""
        block = self.matrix.group_size
        weight = (self.codes.float() - 127.5).to(torch.float8_e4m3fn)
        scales = (sizes / 74).to(self.dtype).float()  # Humming keeps them in 16 bits.
        self.config = {"quant_method": "fp8", "weight_block_size": [block, block]}
        self.tensors = {"weight": weight, "weight_scale_inv": scales}
        return weight.float(), scales.repeat_interleave(block, 0)

    def _fp4(self, sizes: torch.Tensor, unit: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The values of the codes, and the scale of each group."""
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=sizes.device)
        values = torch.cat([magnitudes, -magnitudes])[self.codes.int()]
        if self.matrix.group_size == 32:
            exponents = (sizes * unit).log2().round()
            self.config = {"quant_method": "mxfp4"}
            self.tensors = {"weight": self._packed(), "weight_scale": (exponents + 127).to(torch.uint8)}
            return values, exponents.exp2()
        scales, shared = (128 * sizes).to(torch.float8_e4m3fn), sizes.new_full((1,), unit / 128)
        self.config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        self.tensors = {"weight": self._packed(), "weight_scale": scales, "weight_scale_2": shared}
        return values, scales.float() * shared


def _cublas(weights: Weights) -> Layer:
    dense = weights.exact.to(weights.dtype, copy=True)
    return lambda x: torch.nn.functional.linear(x, dense)


def _torch_int4(weights: Weights) -> Layer:
    pairs = weights.codes[:, ::2] << 4 | weights.codes[:, 1::2]
    packed = torch._convert_weight_to_int4pack(pairs.contiguous(), 8)
    scales = weights.scales.t()
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()
    group_size = weights.matrix.group_size
    return lambda x: torch._weight_int4pack_mm(x, packed, group_size, scales_and_offsets)


def _humming_layer(weights: Weights) -> Any:
    from humming.layer import HummingLayer

    matrix, codes = weights.matrix, weights.codes
    layer = HummingLayer(
        shape_n=matrix.out_features,
        shape_k=matrix.in_features,
        weight_config=weights.config,
        torch_dtype=weights.dtype,
    ).to(codes.device)
    layer.load_from_tensors(weights.tensors)
    layer.transform()
    return layer


# For each matrix, the lines of Humming's own table of tiles that the run needs. Given no table, it would
# choose the same kernels, but compile those for every other number of rows first.
_humming_tables: dict[Matrix, str] = {}


def _humming(weights: Weights) -> Layer:
    layer, table = _humming_layer(weights), _humming_tables[weights.matrix]
    return lambda x: layer(x, tuning_config=table)


def _compile_humming(target: Target, cases: Sequence[LinearCase]) -> None:
    from humming.kernel.humming import HummingKernel
    from humming.tune import get_heuristics_config

    sizes = defaultdict(list)
    for case in cases:
        for matrix in case.matrices:
            sizes[matrix, case.dtype].append(case.rows)
    device = torch.device(target.device)
    with ThreadPoolExecutor() as pool:
        jobs = []
        for (matrix, dtype), wanted in sizes.items():
            config = _humming_layer(Weights(matrix, getattr(torch, dtype), target.device)).humming_config
            lines = get_heuristics_config(config, device=device)
            table = json.dumps([line for line in lines if any(line[0] < rows <= line[1] for rows in wanted)])
            _humming_tables[matrix] = table
            jobs.append(pool.submit(HummingKernel.prepare_kernels, config.to_str(), None, table, device))
        for job in jobs:
            job.result()


_LAYERS: dict[str, Callable[[Weights], Layer]] = {
    "cublas": _cublas,
    "torch-int4": _torch_int4,
    "humming": _humming,
}


def prepare(name: str, target: Target, cases: Sequence[LinearCase]) -> None:
    """Everything after this runs on a stream that can be captured."""
    torch.cuda.set_device(_core.Device(target.device).index)
    torch.cuda.set_stream(_stream())
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if name == "humming":
        _compile_humming(target, cases)


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@lru_cache(maxsize=4)  # One block.
def _copies(name: str, target: Target, matrix: Matrix, dtype: torch.dtype) -> tuple[Weights, list[Layer]]:
    weights = Weights(matrix, dtype, target.device)
    size = 2 * weights.codes.numel() if name == "cublas" else matrix.bytes
    return weights, [_LAYERS[name](weights) for _ in range(_core.copies_to_pass(size, target.rotation_bytes))]


def checked_seconds(name: str, target: Target, matrix: Matrix, rows: int, dtype_name: str) -> float:
    dtype = torch.bfloat16 if name == "torch-int4" else getattr(torch, dtype_name)  # It takes nothing else.
    weights, layers = _copies(name, target, matrix, dtype)
    x = torch.randn(rows, matrix.in_features, dtype=dtype, device=target.device)

    sample = sorted({*range(0, rows, rows // 11 + 1), rows - 1})
    check_result(layers[0](x)[sample], x[sample].float() @ weights.exact.t())
    return seconds_per_call(target.device, [partial(layer, x) for layer in layers])


def check_result(found: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((found.float() - expected).norm() / expected.norm())
    if not error <= _TOLERANCE:
        raise Error(f"wrong result: expected a relative error of at most {_TOLERANCE}, found {error:.3g}")


def seconds_per_call(device: str, calls: Sequence[Callable[[], object]]) -> float:
    """Times the calls as one graph."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return _core.median_seconds(_core.Device(device), _stream().cuda_stream, graph.replay) / len(calls)
