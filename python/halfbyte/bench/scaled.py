"""The cases of SVDQuant and W8A8 layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from halfbyte import _core
from halfbyte.bench.operator_case import OperatorCase
from halfbyte.svdq._options import ROUTES


@dataclass(frozen=True)
class Product:
    name: str
    out_features: int
    in_features: int
    shifted: bool = False


@dataclass(frozen=True)
class Route:
    name: str
    weights: str
    activations: str
    rank: int


@dataclass(frozen=True)
class ScaledCase(OperatorCase):
    """The sum of some products in bf16, each with the same ending."""

    name: str
    route: Route
    products: tuple[Product, ...]
    rows: int
    ending: str = "none"
    batch: int = 1
    peers: tuple[str, ...] = ()
    rotate: bool = True  # False if arithmetic takes so long that it does not matter where the weights are.

    def measure(self, device: str, rotation_bytes: int) -> dict[str, Any]:
        results = {
            product.name: _core.measure_scaled(
                _core.Device(device),
                rotation_bytes if self.rotate else 0,
                out_features=product.out_features,
                in_features=product.in_features,
                weights=_core.CodeType[self.route.weights],
                rank=self.route.rank,
                shifted=product.shifted and self.route.weights == "int4",
                activations=ROUTES[self.route.activations],
                rows=self.rows,
                batch=self.batch,
                ending=_core.ScaledEnding[self.ending],
            )
            for product in self.products
        }
        baselines = {}
        if self.ending != "none":
            baselines["plain"] = 1e6 * sum(result.plain_seconds for result in results.values())
        if self.ending == "requantization":
            baselines["unfused"] = 1e6 * sum(result.unfused_seconds for result in results.values())
        weights = sum(product.out_features * product.in_features for product in self.products)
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

    def time_peer(self, name: str, device: str, rotation_bytes: int) -> float:
        from halfbyte.bench import peer_scaled

        return 1e6 * sum(
            peer_scaled.seconds(name, device, rotation_bytes, self, product) for product in self.products
        )


_QKV = Product("qkv", 9216, 3072)
_FC1 = Product("fc1", 12288, 3072)
FLUX = (_QKV, Product("out", 3072, 3072), _FC1, Product("fc2", 3072, 12288, shifted=True))
_SANA_QKV = Product("qkv", 6720, 2240)

W8A8 = Route("w8a8", "int8", "int8", rank=0)


def svdq(activations: str) -> Route:
    return Route(f"svdq.{activations}", "int4", activations, rank=32)


def gpu_cases() -> Iterator[ScaledCase]:
    rows = 4608
    for route in (svdq("fp8"), svdq("int4"), svdq("float")):
        yield ScaledCase(f"{route.name}.flux", route, FLUX, rows, peers=("cublas-bf16",))
    yield ScaledCase("w8a8.flux", W8A8, FLUX, rows, peers=("cublas-bf16", "cublas-int8"))

    yield ScaledCase("svdq.int4.requantization", svdq("int4"), (_FC1,), rows, "requantization")
    peers = ("torch-ending",)
    for route, ending, product in (
        (svdq("fp8"), "gelu", _FC1),
        (svdq("fp8"), "rotated_heads", _QKV),
        (W8A8, "silu", _FC1),
        (W8A8, "glu", _FC1),
    ):
        yield ScaledCase(f"{route.name}.{ending}", route, (product,), rows, ending, peers=peers)
    for route in (svdq("fp8"), W8A8):
        ending = "linear_attention"
        yield ScaledCase(f"{route.name}.{ending}", route, (_SANA_QKV,), 2048, ending, batch=2, peers=peers)


def cpu_cases() -> Iterator[ScaledCase]:
    rows = 256
    for route in (svdq("int8"), svdq("int4"), svdq("float"), W8A8):
        yield ScaledCase(f"cpu.{route.name}.flux", route, FLUX, rows, rotate=False)
    for route, ending, product in (
        (svdq("int4"), "requantization", _FC1),
        (svdq("int8"), "rotated_heads", _QKV),
        (svdq("int8"), "linear_attention", _SANA_QKV),
    ):
        yield ScaledCase(f"cpu.{route.name}.{ending}", route, (product,), rows, ending, rotate=False)
