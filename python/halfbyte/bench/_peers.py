"""The other libraries that are timed. Only the functions that run in a peer's worker import them."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.bench._attention import AttentionCase
from halfbyte.bench._cases import LinearCase, Matrix, OperatorCase
from halfbyte.bench._experts import ExpertsCase
from halfbyte.bench._image_step import StepCase
from halfbyte.bench._own import Target
from halfbyte.bench._recurrence import DeltaCase
from halfbyte.bench._svdq import SvdqCase


@dataclass(frozen=True)
class Peer:
    label: str
    module: str = "torch"
    package: str = "torch"
    patience: int = 1  # Multiplies its time limit.


PEERS = {
    "cublas": Peer("cuBLAS fp16"),
    "torch-int4": Peer("PyTorch int4"),
    "humming": Peer("Humming", "humming", "humming-kernels"),
    "cudnn": Peer("cuDNN fp16"),
    "flash": Peer("FlashAttention-2 fp16"),
    "fla": Peer("fla-core", "fla", "fla-core", patience=4),  # Its first call compiles and tunes many kernels.
    "cublas-bf16": Peer("cuBLAS bf16"),
    "cublas-int8": Peer("cuBLAS int8"),
    "cublas-fp8": Peer("cuBLAS FP8"),
    "diffusers": Peer("diffusers bf16, compiled", "diffusers", "diffusers", patience=4),
    "torch-ending": Peer("PyTorch's epilogue"),
}

# Large and square, so that its time gives the rate of the tensor cores.
PEAK = LinearCase("peak", (Matrix("square", 8192, 8192),), rows=8192, dtype="bfloat16")


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(PEERS[name].module) is not None


def load(name: str) -> dict[str, str] | None:
    """Imports a peer, without touching the GPU. Returns its versions, or None if PyTorch has no GPU."""
    import torch

    if not torch.cuda.is_available():
        return None
    module = importlib.import_module(PEERS[name].module)
    return {
        "torch": str(torch.__version__),
        "torch_cuda": str(torch.version.cuda),
        PEERS[name].package: str(module.__version__),
    }


def prepare(name: str, target: Target, cases: Sequence[LinearCase]) -> None:
    from halfbyte.bench import _peer_layers

    _peer_layers.prepare(name, target, cases)


def time_product(name: str, target: Target, matrix: Matrix, rows: int, dtype: str) -> float:
    """Microseconds."""
    from halfbyte.bench import _peer_layers

    return 1e6 * _peer_layers.checked_seconds(name, target, matrix, rows, dtype)


def time_operator(name: str, target: Target, case: OperatorCase) -> float:
    """In the case's unit."""
    if isinstance(case, StepCase):
        from halfbyte.bench import _peer_flux

        return _peer_flux.checked_milliseconds(target.device, case)
    from halfbyte.bench import _peer_attention, _peer_experts, _peer_recurrence, _peer_svdq

    if isinstance(case, AttentionCase):
        return 1e6 * _peer_attention.checked_seconds(name, target.device, target.rotation_bytes, case.step)
    if isinstance(case, ExpertsCase):
        return 1e6 * _peer_experts.checked_seconds(target, case)
    if isinstance(case, DeltaCase):
        return 1e6 * _peer_recurrence.checked_seconds(target.device, case)
    assert isinstance(case, SvdqCase)
    return 1e6 * sum(_peer_svdq.seconds(name, target, case, gemm) for gemm in case.gemms)
