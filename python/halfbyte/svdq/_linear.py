"""A linear layer whose activations are quantized too."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._arguments import HALF_TYPES, choice, float_type, real_number, real_numbers, whole_number
from halfbyte._arrays import to_numpy
from halfbyte._calls import Call
from halfbyte._devices import COMPUTE_TYPES, svdq_layer_options
from halfbyte._errors import ArgumentError
from halfbyte._formats.nunchaku import SvdqTensors, known_shift, read_svdq, write_svdq
from halfbyte._linear import Layer
from halfbyte.svdq._codes import CODE_TYPES, ActivationCodes
from halfbyte.svdq._stages import AdaptiveNorm, GatedResidual, LinearAttention, RotatedHeads, norm_fields

_NONLINEARITIES = {name: _core.Nonlinearity[name] for name in ("gelu", "silu", "glu")}


@dataclass(frozen=True, eq=False)
class Requantization:
    """Quantizes the outputs as the input of `layer`, so that the call returns `ActivationCodes`.

    Attributes:
        y: A contiguous array to fill with the outputs themselves.
    """

    layer: "SvdqLinear"
    _: KW_ONLY
    y: Any = None


class SvdqLinear(Layer[_core.SvdqLinear]):
    """An SVDQuant (INT4 or NVFP4, with a low-rank branch) or W8A8 layer. Make one with `from_checkpoint`.

    A layer never changes, and may be called from several threads and streams at once. The methods named
    `with_...` and `without_...` return a new layer that shares this one's quantized weights.
    """

    def __init__(self, packed: _core.SvdqLinear) -> None:
        if not isinstance(packed, _core.SvdqLinear):
            raise ArgumentError("an SvdqLinear is made by SvdqLinear.from_checkpoint")
        super().__init__(packed)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Any],
        in_features: int,
        out_features: int,
        shifted: bool | None = None,
        device: object = "cpu",
        activations: str = "auto",
        *,
        dtype: object = None,
        kernel: str | None = None,
    ) -> "SvdqLinear":
        """Packs one layer of a Nunchaku checkpoint.

        Args:
            tensors: The layer's arrays under their on-disk names (`qweight`, `wscales`, ...), without the
                module's prefix. Other entries are ignored, and none is kept.
            in_features, out_features: The true sizes, which the file pads.
            shifted: Whether the layer follows a GELU. No file records it, so an INT4 layer requires it,
                unless `tensors` is what `to_checkpoint` returned.
            device: "cpu", "cuda", "cuda:N" or "auto".
            activations: "fp8", "int4", "int8", "float", or "auto" for the fastest of them on the device.
            dtype: float16 or bfloat16, in place of the file's type. A GPU takes inputs of this type.
            kernel: A name as `kernel` returns it, to use instead of the automatic choice.
        """
        options = svdq_layer_options(device, activations, kernel)
        sizes = whole_number("out_features", out_features, 1), whole_number("in_features", in_features, 1)
        if not isinstance(shifted, bool | np.bool_ | None):
            raise ArgumentError(f"shifted: expected True or False, found {shifted!r}")
        shifted = known_shift(tensors, shifted)
        weights = read_svdq(tensors, *sizes, shifted is None or bool(shifted))
        if dtype is not None:
            weights.dtype = float_type(dtype, HALF_TYPES)
        packed = _core.SvdqLinear(weights, options)
        if shifted is None and packed.shifted:  # Only INT4 layers take the shift.
            raise ArgumentError(
                "shifted: an INT4 layer needs True if it follows a GELU, as mlp_fc2 does, and else False"
            )
        return cls(packed)

    def __call__(
        self,
        x: Any,
        *,
        norm: AdaptiveNorm | None = None,
        nonlinearity: str | None = None,
        stage: Requantization | RotatedHeads | LinearAttention | GatedResidual | None = None,
        dtype: object = None,
        stream: object = None,
    ) -> Any:
        """Maps [..., in_features] to [..., out_features]. Arrays and streams are as for `Linear`.

        Args:
            x: An array, or `ActivationCodes` from `quantize`.
            norm: What happens to `x` first.
            nonlinearity: "gelu" (the tanh form), "silu", or "glu", which is `y[0::2] * gelu(y[1::2])`.
            stage: What follows the nonlinearity, in the same kernel.
            dtype: The result's type. By default it is that of `x`, and for codes the layer's.
        """
        function = _core.Nonlinearity.none
        if nonlinearity is not None:
            function = choice("nonlinearity", nonlinearity, _NONLINEARITIES)
        fields = None if stage is None else _stage_fields(stage)
        if dtype is not None and isinstance(stage, Requantization):
            raise ArgumentError(f"dtype: expected None, as the result is codes, found {dtype!r}")
        y = stage.y if isinstance(stage, Requantization | RotatedHeads) else None
        if dtype is not None and y is not None:
            raise ArgumentError(f"dtype: expected None, as the result is the stage's y, found {dtype!r}")
        result_type = None if dtype is None else float_type(dtype)
        codes = None
        if isinstance(x, ActivationCodes):
            x, codes = x.codes, (choice("type", x.type, CODE_TYPES), x.codes, x.scales, x.low_rank)
        with Call(x, stream) as call:
            results = self._packed.run(call, x, codes, norm_fields(norm), function, fields, y, result_type)
        if isinstance(stage, Requantization):
            return stage.layer._codes(results)
        return results[0] if y is None else y

    def quantize(self, x: Any, *, stream: object = None) -> ActivationCodes:
        """The first half of a call: smooths, quantizes and projects `x` as this layer does."""
        with Call(x, stream) as call:
            return self._codes(self._packed.quantize(call, x))

    def with_lora(self, name: str, down: Any, up: Any, strength: float = 1.0) -> "SvdqLinear":
        """Adds `strength * up @ down`, from `down` [rank, in_features] and `up` [out_features, rank]."""
        matrices = to_numpy("down", down), to_numpy("up", up)
        return SvdqLinear(self._packed.with_lora(_name(name), *matrices, real_number("strength", strength)))

    def with_lora_strength(self, name: str, strength: float) -> "SvdqLinear":
        """Touches no device memory. At 0 the results have the bits that they have without the LoRA."""
        return SvdqLinear(self._packed.with_lora_strength(_name(name), real_number("strength", strength)))

    def without_lora(self, name: str) -> "SvdqLinear":
        return SvdqLinear(self._packed.without_lora(_name(name)))

    def with_rank_scales(self, scales: Iterable[float]) -> "SvdqLinear":
        """Replaces `rank_scales`."""
        return SvdqLinear(self._packed.with_rank_scales(real_numbers("scales", scales)))

    def dequantize(self) -> NDArray[np.float32]:
        """The weights [out_features, in_features] of the dense layer that "float" activations give."""
        return self._dense()[0]

    def dense_bias(self) -> NDArray[np.float32]:
        """The bias that goes with `dequantize()`. That of a shifted layer is not the stored one."""
        return self._dense()[1]

    def to_checkpoint(self) -> dict[str, NDArray[Any]]:
        """An INT4 layer's tensors as Nunchaku stores them, with any LoRAs as further ranks."""
        tensors = SvdqTensors(write_svdq(self._packed.weights()))
        tensors.shifted = self.shifted
        return tensors

    @property
    def rank(self) -> int:
        """Of the low-rank branch, with its padding and the LoRAs."""
        return self._packed.rank

    @property
    def rank_scales(self) -> tuple[float, ...]:
        """What each 16 ranks are multiplied by: at first 1, and for a LoRA its strength."""
        return tuple(self._packed.rank_scales)

    @property
    def loras(self) -> dict[str, float]:
        """The strength of each LoRA."""
        return dict(self._packed.loras)

    @property
    def weight_type(self) -> str:
        """One of "int4", "e2m1" (NVFP4) and "int8"."""
        return self._packed.weight_type.name

    @property
    def shifted(self) -> bool:
        return self._packed.shifted

    @property
    def dtype(self) -> str:
        return self._packed.dtype.name

    @property
    def activations(self) -> str:
        """The compute type in use; never "auto"."""
        return next(name for name, known in COMPUTE_TYPES.items() if known == self._packed.activations)

    def __repr__(self) -> str:
        names = ("in_features", "out_features", "rank", "weight_type", "activations", "device")
        return f"SvdqLinear({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _codes(self, arrays: list[Any]) -> ActivationCodes:
        return ActivationCodes(self._packed.input_type.name, *arrays)

    def _dense(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        weight = np.empty((self.out_features, self.in_features), np.float32)
        bias = np.empty(self.out_features, np.float32)
        self._packed.dequantize(weight, bias)
        return weight, bias


def _stage_fields(stage: object) -> Any:
    """In the order of the compiled library's structs."""
    if isinstance(stage, RotatedHeads):
        epsilon = real_number("epsilon", stage.epsilon)
        return stage.query_norm_weight, stage.key_norm_weight, epsilon, stage.rotary, stage.pool
    if isinstance(stage, LinearAttention):
        tokens = None if stage.tokens is None else whole_number("tokens", stage.tokens, 1)
        return tokens, real_number("epsilon", stage.epsilon), stage.sums
    if isinstance(stage, GatedResidual):
        return stage
    if not isinstance(stage, Requantization):
        raise ArgumentError(f"stage: expected a stage of halfbyte.svdq, found {type(stage).__name__}")
    if not isinstance(stage.layer, SvdqLinear):
        raise ArgumentError(f"layer: expected an SvdqLinear, found {type(stage.layer).__name__}")
    return stage.layer._packed


def _name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise ArgumentError(f"name: expected a printable string, found {name!r}")
    return name
