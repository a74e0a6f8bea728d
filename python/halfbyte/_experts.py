"""A mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from halfbyte import _core
from halfbyte._arguments import choice, float_type, optional_string, positive_float32, whole_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte._errors import ArgumentError
from halfbyte._formats.loose import read_method
from halfbyte._linear import OnDevice
from halfbyte._models.expert_tensors import ExpertTensors

_Array = TypeVar("_Array")


@dataclass(frozen=True)
class Activation:
    """How an expert joins its gate and up projections: the arguments `activation` and `limit`."""

    name: str = "swiglu"
    limit: float | None = None

    def gating(self) -> _core.Gating:
        limit = 7.0 if self.limit is None else positive_float32("limit", self.limit)
        gatings = {
            "swiglu": _core.Gating(),
            "geglu_tanh": _core.Gating.gelu(),
            "clamped_swiglu": _core.Gating.clamped(limit),
        }
        gating = choice("activation", self.name, gatings)
        if self.limit is not None and self.name != "clamped_swiglu":
            raise ArgumentError(f"limit: expected None with {self.name}, which does not clamp, found {limit}")
        return gating


SWIGLU = Activation()


@dataclass(frozen=True)
class ExpertsOptions:
    """The arguments of `Experts.from_checkpoint` that say how the experts run."""

    top_k: int
    activations: str
    normalize: bool = True
    dtype: _core.DType = _core.DType.bfloat16
    batch_invariant: bool = False
    activation: Activation = SWIGLU

    def __post_init__(self) -> None:
        resolve_activations(self.activations)
        self.activation.gating()  # Checks it.

    @classmethod
    def parse(
        cls,
        top_k: int,
        activations: str,
        normalize: bool,
        dtype: object,
        batch_invariant: bool,
        activation: str,
        limit: float | None,
    ) -> "ExpertsOptions":
        top_k, joining = whole_number("top_k", top_k, 1), Activation(activation, limit)
        return cls(top_k, activations, bool(normalize), float_type(dtype), bool(batch_invariant), joining)

    def config(self, experts: int) -> _core.ExpertsConfig:
        return _core.ExpertsConfig(experts, self.top_k, self.normalize, self.dtype, self.activation.gating())

    def linear(self, device: object) -> _core.LinearOptions:
        return _core.LinearOptions(
            resolve_device(device), resolve_activations(self.activations), self.batch_invariant
        )


class Experts(OnDevice[_core.Experts]):
    """Routes each token to `top_k` gated experts and adds up their outputs. Make one with `from_checkpoint`.

    A layer never changes, and may be called from several threads and streams at once.
    """

    def __init__(self, packed: _core.Experts) -> None:
        if not isinstance(packed, _core.Experts):
            raise ArgumentError("an Experts layer is made by Experts.from_checkpoint")
        super().__init__(packed)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Any],
        quantization_config: Mapping[str, Any] | None = None,
        device: object = "cpu",
        activations: str = "auto",
        *,
        top_k: int,
        normalize: bool = True,
        dtype: object = "bfloat16",
        name: str | None = None,
        batch_invariant: bool = False,
        activation: str = "swiglu",
        limit: float | None = None,
    ) -> "Experts":
        """Packs one block's router and experts, dense or in any format that `Linear` reads.

        Args:
            tensors: The block's arrays under their on-disk names, without its prefix: `gate.weight`,
                `experts.0.up_proj.qweight` and so on. None is kept, and an unknown one is refused.
            quantization_config: The checkpoint's config, if any of them is quantized.
            device: "cpu", "cuda", "cuda:N" or "auto".
            activations: As for `Linear`.
            top_k: The experts that each token takes.
            normalize: Their weights are a softmax over their own logits, or else over all experts' logits.
            dtype: A GPU converts dense weights to this type, which `x` must then have.
            name: The block's full name, for configs with rules for single modules.
            batch_invariant: Makes the bits of each output row independent of the other rows of the call.
            activation: "swiglu", Gemma's "geglu_tanh" or gpt-oss's "clamped_swiglu".
            limit: Where "clamped_swiglu" clamps; by default 7.
        """
        options = ExpertsOptions.parse(
            top_k, activations, normalize, dtype, batch_invariant, activation, limit
        )
        linear = options.linear(device)
        method = None if quantization_config is None else read_method(quantization_config)
        block = ExpertTensors(tensors, method, optional_string("name", name), activation)
        return cls(_core.Experts(options.config(block.experts), block.read, block.has_shared, linear))

    def __call__(
        self, x: _Array, experts: object = None, weights: object = None, *, stream: object = None
    ) -> _Array:
        """Maps [..., hidden_size] to the same shape, library, type and device. `stream` is as for `Linear`.

        `experts` (int32 or int64) and `weights` (floats), both [..., top_k], take the place of the router. A
        negative number stands for no expert.
        """
        if (experts is None) != (weights is None):
            raise ArgumentError("experts and weights: expected both or neither, found one")
        with Call(x, stream) as call:
            return cast(_Array, self._packed.run(call, x, experts, weights)[0])

    @property
    def experts(self) -> int:
        """Their number, without a shared one."""
        return self._packed.config.experts

    @property
    def top_k(self) -> int:
        return self._packed.config.top_k

    @property
    def hidden_size(self) -> int:
        return self._packed.hidden_size

    def __repr__(self) -> str:
        sizes = f"experts={self.experts}, top_k={self.top_k}, hidden_size={self.hidden_size}"
        return f"Experts({sizes}, device={self.device!r})"
