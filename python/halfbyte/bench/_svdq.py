"""The cases of SVDQuant and W8A8 layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from halfbyte import _core
from halfbyte._devices import COMPUTE_TYPES


@dataclass(frozen=True)
class Gemm:
    name: str
    out_features: int
    in_features: int
    shifted: bool = False


@dataclass(frozen=True)
class Scheme:
    name: str
    weights: str
    activations: str
    rank: int


@dataclass(frozen=True)
class SvdqCase:
    """The sum of some GEMMs in bf16, each with the same epilogue."""

    name: str
    scheme: Scheme
    gemms: tuple[Gemm, ...]
    rows: int
    epilogue: str = "none"
    batch: int = 1
    peers: tuple[str, ...] = ()
    rotate: bool = True  # False if arithmetic takes so long that it does not matter where the weights are.

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        results = {
            gemm.name: _core.measure_svdq(
                _core.Device(device),
                rotation_bytes if self.rotate else 0,
                out_features=gemm.out_features,
                in_features=gemm.in_features,
                weights=_core.CodeType[self.scheme.weights],
                rank=self.scheme.rank,
                shifted=gemm.shifted and self.scheme.weights == "int4",
                activations=COMPUTE_TYPES[self.scheme.activations],
                rows=self.rows,
                batch=self.batch,
                epilogue=_core.SvdqEpilogue[self.epilogue],
            )
            for gemm in self.gemms
        }
        baselines = {}
        if self.epilogue != "none":
            baselines["plain"] = 1e6 * sum(result.plain_seconds for result in results.values())
        if self.epilogue == "requantization":
            baselines["unfused"] = 1e6 * sum(result.unfused_seconds for result in results.values())
        weights = sum(gemm.out_features * gemm.in_features for gemm in self.gemms)
        return {
            "value": 1e6 * sum(result.seconds for result in results.values()),
            "rows": self.rows,
            "error": max(result.error for result in results.values()),
            "size_over_fp16": sum(result.bytes for result in results.values()) / (2 * weights),
            "layers": {
                name: {
                    "us": 1e6 * result.seconds,
                    "kernel": result.kernel,
                    "workspace_bytes": result.workspace_bytes,
                    "copies": result.copies,
                }
                for name, result in results.items()
            },
            "baselines": baselines,
        }


_QKV = Gemm("qkv", 9216, 3072)
_FC1 = Gemm("fc1", 12288, 3072)
FLUX = (_QKV, Gemm("out", 3072, 3072), _FC1, Gemm("fc2", 3072, 12288, shifted=True))
_SANA_QKV = Gemm("qkv", 6720, 2240)

W8A8 = Scheme("w8a8", "int8", "int8", rank=0)


def svdq(activations: str) -> Scheme:
    return Scheme(f"svdq.{activations}", "int4", activations, rank=32)


def gpu_cases() -> Iterator[SvdqCase]:
    rows = 4608
    yield SvdqCase("svdq.fp8.flux", svdq("fp8"), FLUX, rows, peers=("cublas-bf16", "cublas-fp8"))
    for scheme in (svdq("int4"), svdq("float")):
        yield SvdqCase(f"{scheme.name}.flux", scheme, FLUX, rows, peers=("cublas-bf16",))
    yield SvdqCase("w8a8.flux", W8A8, FLUX, rows, peers=("cublas-bf16", "cublas-int8"))

    yield SvdqCase("svdq.int4.requantization", svdq("int4"), (_FC1,), rows, "requantization")
    peers = ("torch-ending",)
    for scheme, epilogue, gemm in (
        (svdq("fp8"), "gelu", _FC1),
        (svdq("fp8"), "rotated_heads", _QKV),
        (W8A8, "silu", _FC1),
        (W8A8, "glu", _FC1),
    ):
        yield SvdqCase(f"{scheme.name}.{epilogue}", scheme, (gemm,), rows, epilogue, peers=peers)
    for scheme in (svdq("fp8"), W8A8):
        epilogue = "linear_attention"
        yield SvdqCase(
            f"{scheme.name}.{epilogue}", scheme, (_SANA_QKV,), 2048, epilogue, batch=2, peers=peers
        )


def cpu_cases() -> Iterator[SvdqCase]:
    rows = 256
    for scheme in (svdq("int8"), svdq("int4"), svdq("float"), W8A8):
        yield SvdqCase(f"cpu.{scheme.name}.flux", scheme, FLUX, rows, rotate=False)
    for scheme, epilogue, gemm in (
        (svdq("int4"), "requantization", _FC1),
        (svdq("int8"), "rotated_heads", _QKV),
        (svdq("int8"), "linear_attention", _SANA_QKV),
    ):
        yield SvdqCase(f"cpu.{scheme.name}.{epilogue}", scheme, (gemm,), rows, epilogue, rotate=False)
