"""SVDQuant and W8A8 layers, as operators and as a module."""

from collections.abc import Mapping
from typing import Any

import torch

from halfbyte import svdq
from halfbyte._arguments import check_mapping, whole_number
from halfbyte._errors import ArgumentError
from halfbyte._formats.nunchaku import LAYER_NAMES, known_shift
from halfbyte.torch._library import define, needs_dispatcher
from halfbyte.torch._module import (
    PackedModule,
    Tensors,
    check_device,
    check_tensor,
    fake_output,
    host_copy,
    packed_of,
    torch_device,
)


def _layer_of(handle: torch.Tensor, x: torch.Tensor, out_features: int | None = None) -> svdq.SvdqLinear:
    layer = packed_of(handle)
    if not isinstance(layer, svdq.SvdqLinear) or out_features not in (None, layer.out_features):
        raise ArgumentError(
            f"handle: expected that of an SvdqLinear with {out_features} outputs, found another"
        )
    check_device(x, handle)
    return layer


def _linear(x: torch.Tensor, handle: torch.Tensor, out_features: int, nonlinearity: str | None) -> Any:
    return _layer_of(handle, x, out_features)(x, nonlinearity=nonlinearity)


def _norm(scale: Any = None, shift: Any = None, *epsilon: float) -> svdq.AdaptiveNorm | None:
    """From an operator's last arguments, of which the dispatcher drops those that have their defaults."""
    return None if scale is None and shift is None else svdq.AdaptiveNorm(scale, shift, *epsilon)


def _qkv(x: torch.Tensor, handle: torch.Tensor, out_features: int, *others: Any, y: Any = None) -> Any:
    tensors, epsilon, norm = others[:3], others[3], others[4:]
    stage = svdq.RotatedHeads(*(tensor.contiguous() for tensor in tensors), epsilon=epsilon, y=y)
    return _layer_of(handle, x, out_features)(x, norm=_norm(*norm), stage=stage)


def _gated_residual(x: torch.Tensor, handle: torch.Tensor, out_features: int, *stage: torch.Tensor) -> Any:
    return _layer_of(handle, x, out_features)(x, stage=svdq.GatedResidual(*stage))


def _attention(x: torch.Tensor, handle: torch.Tensor, out_features: int, epsilon: float) -> Any:
    return _layer_of(handle, x, out_features)(x, stage=svdq.LinearAttention(epsilon=epsilon))


def _mlp(
    x: torch.Tensor,
    handle: torch.Tensor,
    out_features: int,
    first: torch.Tensor,
    residual: Any = None,
    gate: Any = None,
    *norm: Any,
) -> Any:
    mlp = svdq.SvdqMlp(_layer_of(first, x), _layer_of(handle, x, out_features))
    stage = None if residual is None and gate is None else svdq.GatedResidual(residual, gate)
    return mlp(x, norm=_norm(*norm), stage=stage)


def _fields(name: str, value: Any, kind: type[tuple[Any, ...]]) -> tuple[Any, ...]:
    if value is not None and not isinstance(value, kind):
        raise ArgumentError(f"{name}: expected a halfbyte.svdq.{kind.__name__}, found {type(value).__name__}")
    return () if value is None else tuple(value)


def _fake_linear(x: torch.Tensor, handle: torch.Tensor, out_features: int, nonlinearity: str | None) -> Any:
    return fake_output(x, handle, out_features // 2 if nonlinearity == "glu" else out_features)


def _fake_attention(x: torch.Tensor, handle: torch.Tensor, out_features: int, epsilon: float) -> Any:
    return fake_output(x, handle, out_features // 3)


_LAYER = "Tensor x, Tensor handle, int out_features"
_HEADS = "Tensor query_norm_weight, Tensor key_norm_weight, Tensor rotary, float epsilon"
_NORM = "Tensor? scale=None, Tensor? shift=None, float norm_epsilon=1e-06"
_OPTIONAL_RESIDUAL = "Tensor? residual=None, Tensor? gate=None"
_LINEAR = define(f"svdq_linear({_LAYER}, str? nonlinearity) -> Tensor", _linear, _fake_linear)
_QKV = define(f"svdq_qkv({_LAYER}, {_HEADS}, {_NORM}) -> Tensor", _qkv, fake_output)
_ATTENTION = define(f"svdq_linear_attention({_LAYER}, float epsilon) -> Tensor", _attention, _fake_attention)
_MLP = define(
    f"svdq_mlp({_LAYER}, Tensor first_handle, {_OPTIONAL_RESIDUAL}, {_NORM}) -> Tensor", _mlp, fake_output
)
_GATED_RESIDUAL = define(
    f"svdq_gated_residual({_LAYER}, Tensor residual, Tensor gate) -> Tensor", _gated_residual, fake_output
)


class SvdqLinear(PackedModule):
    """`halfbyte.SvdqLinear` in place of `torch.nn.Linear`. Make one with `from_checkpoint`.

    Its state is the checkpoint's tensors, under their on-disk names. LoRAs move and are pickled with it, but
    are no part of `state_dict()`.
    """

    def __init__(
        self, tensors: Tensors, in_features: int, out_features: int, options: dict[str, Any]
    ) -> None:
        """A layer on the meta device, which keeps `tensors` themselves."""
        super().__init__(tensors)
        self.in_features = whole_number("in_features", in_features, 1)
        self.out_features = whole_number("out_features", out_features, 1)
        self._options = options
        self._loras: dict[str, tuple[torch.Tensor, torch.Tensor, float]] = {}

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
    ) -> "SvdqLinear":
        """As `halfbyte.SvdqLinear.from_checkpoint`, but the layer keeps its tensors on the host."""
        check_mapping("tensors", tensors)
        target = torch_device(device)
        kept = {
            name: host_copy(name, torch.tensor([value]) if isinstance(value, float) else value)
            for name, value in tensors.items()
            if name in (*LAYER_NAMES, "wzeros") and value is not None
        }
        options = {"shifted": known_shift(tensors, shifted), "activations": activations, "dtype": dtype}
        layer = cls(kept, in_features, out_features, options)
        layer._place(target)
        return layer

    def forward(self, x: torch.Tensor, nonlinearity: str | None = None) -> torch.Tensor:
        run = _LINEAR if self._needs_operator(x) else _linear
        return run(x, self.handle, self.out_features, nonlinearity)

    def rotated_heads(
        self,
        x: torch.Tensor,
        query_norm_weight: torch.Tensor,
        key_norm_weight: torch.Tensor,
        rotary: torch.Tensor,
        epsilon: float = 1e-6,
        *,
        norm: svdq.AdaptiveNorm | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The layer with the stage `halfbyte.svdq.RotatedHeads`, into `out` if that is given."""
        heads = query_norm_weight.float(), key_norm_weight.float(), rotary, epsilon
        arguments: tuple[Any, ...] = (
            x,
            self.handle,
            self.out_features,
            *heads,
            *_fields("norm", norm, svdq.AdaptiveNorm),
        )
        shape = (*getattr(x, "shape", ())[:-1], self.out_features)
        if out is not None and out.shape != shape:
            raise ArgumentError(f"out: expected shape {list(shape)}, found {list(out.shape)}")
        if self._needs_operator(x):
            y = _QKV(*arguments)
        elif out is None or out.is_contiguous():
            return _qkv(*arguments, y=out)
        else:
            y = _qkv(*arguments)
        return y if out is None else out.copy_(y)

    def gated_residual(self, x: torch.Tensor, residual: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        """The layer with the stage `halfbyte.svdq.GatedResidual`."""
        run = _GATED_RESIDUAL if self._needs_operator(x) or needs_dispatcher(residual) else _gated_residual
        return run(x, self.handle, self.out_features, residual, gate)

    def linear_attention(self, x: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
        """The layer with the stage `halfbyte.svdq.LinearAttention`, over the last axis but one."""
        run = _ATTENTION if self._needs_operator(x) else _attention
        return run(x, self.handle, self.out_features, epsilon)

    def mlp(
        self,
        x: torch.Tensor,
        second: "SvdqLinear",
        *,
        norm: svdq.AdaptiveNorm | None = None,
        stage: svdq.GatedResidual | None = None,
    ) -> torch.Tensor:
        """`second(gelu(self(x)))`, as `halfbyte.svdq.SvdqMlp` runs it."""
        if not isinstance(second, SvdqLinear):
            raise ArgumentError(f"second: expected an SvdqLinear, found {type(second).__name__}")
        run = _MLP if self._needs_operator(x) else _mlp
        residual = _fields("stage", stage, svdq.GatedResidual) or (None, None)
        return run(
            x,
            second.handle,
            second.out_features,
            self.handle,
            *residual,
            *_fields("norm", norm, svdq.AdaptiveNorm),
        )

    def load_lora(self, name: str, down: Any, up: Any, strength: float = 1.0) -> None:
        """Adds `strength * up @ down`, from `down` [rank, in_features] and `up` [out_features, rank]."""
        matrices = host_copy("down", down), host_copy("up", up)
        self._swap(self.layer.with_lora(name, *matrices, strength))
        self._loras = {**self._loras, name: (*matrices, strength)}

    def set_lora_strength(self, name: str, strength: float) -> None:
        self._swap(self.layer.with_lora_strength(name, strength))
        self._loras = {**self._loras, name: (*self._loras[name][:2], strength)}

    def unload_lora(self, name: str) -> None:
        self._swap(self.layer.without_lora(name))
        self._loras = {other: lora for other, lora in self._loras.items() if other != name}

    @property
    def layer(self) -> svdq.SvdqLinear:
        """The packed layer as it is now, with its other epilogues, `dequantize`, `kernel` and `nbytes`."""
        layer: svdq.SvdqLinear = self._placed()
        return layer

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _needs_operator(self, x: object) -> bool:
        check_tensor(x)
        return needs_dispatcher(x) or self._packed is None

    def _pack(self, tensors: Tensors, device: torch.device) -> svdq.SvdqLinear:
        sizes = self.in_features, self.out_features
        layer = svdq.SvdqLinear.from_checkpoint(tensors, *sizes, device=device, **self._options)
        for name, lora in self._loras.items():
            layer = layer.with_lora(name, *lora)
        return layer
