"""What SVDQuant and W8A8 layers are compared with: cuBLAS, and their epilogues as PyTorch's own operators."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from halfbyte import _core
from halfbyte.bench import _peer_layers
from halfbyte.bench._cases import Matrix
from halfbyte.bench._own import Target
from halfbyte.bench._svdq import Gemm, SvdqCase


def rotated_heads(z: torch.Tensor, norm_weights: torch.Tensor, rotary: torch.Tensor) -> torch.Tensor:
    """The queries and keys of z [batch, tokens, N]. `norm_weights` is [2, 128], `rotary` [tokens, 64, 2]."""
    heads = z.unflatten(-1, (3, -1, 128))[:, :, :2]
    normed = functional.rms_norm(heads, (128,), eps=1e-6) * norm_weights[:, None]
    turns = torch.complex(rotary[..., 1], rotary[..., 0])[:, None, None]
    pairs = torch.view_as_complex(normed.float().unflatten(-1, (64, 2)))
    return torch.view_as_real(pairs * turns).flatten(2).to(z.dtype)


def linear_attention(z: torch.Tensor) -> torch.Tensor:
    """z is [batch, tokens, N]."""
    width = z.shape[-1] // 3
    queries = z[..., :width].unflatten(-1, (-1, 32)).relu()
    keys, values = z[..., width:].unflatten(-1, (-1, 2, 32)).unbind(-2)
    sums = torch.einsum("bthj,bthi->bhji", functional.pad(values, (0, 1), value=1), keys.relu())
    out = torch.einsum("bhji,bthi->bthj", sums, queries)
    return (out[..., :32] / (out[..., 32:] + 1e-6)).flatten(2)


EPILOGUES: dict[str, Callable[..., torch.Tensor]] = {
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "glu": lambda z: z[..., 0::2] * functional.gelu(z[..., 1::2], approximate="tanh"),
    "rotated_heads": rotated_heads,
    "linear_attention": linear_attention,
}


def _epilogue_seconds(device: str, case: SvdqCase, gemm: Gemm) -> float:
    tokens = case.rows // case.batch
    arguments = [torch.randn(case.batch, tokens, gemm.out_features, dtype=torch.bfloat16, device=device)]
    if case.epilogue == "rotated_heads":
        arguments += [arguments[0].new_ones(2, 128), torch.randn(tokens, 64, 2, device=device)]
    call = partial(EPILOGUES[case.epilogue], *arguments)
    call()  # Loads its kernels outside the capture.
    return _peer_layers.seconds_per_call(device, [call])


def _int8_seconds(device: str, rotation_bytes: int, rows: int, gemm: Gemm) -> float:
    """The GEMM alone: nothing is quantized or scaled."""

    def random(count: int) -> torch.Tensor:
        return torch.randint(-127, 128, (count, gemm.in_features), dtype=torch.int8, device=device)

    copies = _core.copies_to_pass(gemm.out_features * gemm.in_features, rotation_bytes)
    x, weights = random(rows), [random(gemm.out_features).t() for _ in range(copies)]
    _peer_layers.check_result(torch._int_mm(x, weights[0])[-8:], x[-8:].float() @ weights[0].float())
    return _peer_layers.seconds_per_call(device, [partial(torch._int_mm, x, weight) for weight in weights])


def _fp8_seconds(device: str, rotation_bytes: int, rows: int, gemm: Gemm) -> float:
    """The GEMM alone, with one scale for each tensor and the tensor cores' own sums, which is its fastest."""

    def random(count: int) -> torch.Tensor:
        return torch.randn(count, gemm.in_features, device=device).to(torch.float8_e4m3fn)

    copies = _core.copies_to_pass(gemm.out_features * gemm.in_features, rotation_bytes)
    x, weights, one = (
        random(rows),
        [random(gemm.out_features).t() for _ in range(copies)],
        torch.ones((), device=device),
    )
    calls = [
        partial(torch._scaled_mm, x, weight, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        for weight in weights
    ]
    _peer_layers.check_result(calls[0]()[-8:], x[-8:].float() @ weights[0].float())
    return _peer_layers.seconds_per_call(device, calls)


def seconds(name: str, target: Target, case: SvdqCase, gemm: Gemm) -> float:
    if name == "torch-ending":
        return _epilogue_seconds(target.device, case, gemm)
    if name == "cublas-fp8":
        return _fp8_seconds(target.device, target.rotation_bytes, case.rows, gemm)
    if name == "cublas-int8":
        return _int8_seconds(target.device, target.rotation_bytes, case.rows, gemm)
    matrix = Matrix(gemm.name, gemm.out_features, gemm.in_features)
    return _peer_layers.checked_seconds("cublas", target, matrix, case.rows, "bfloat16")
