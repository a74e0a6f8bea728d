"""The layers of FP8, NVFP4 and MXFP4 checkpoints, which several methods share."""

from dataclasses import dataclass
from typing import ClassVar

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.method import Arrays, Parsed, Scheme
from halfbyte._formats.settings import brief
from halfbyte._formats.tensors import E4M3, E8M0

Block = tuple[int, int]
"""The rows and columns that share a scale. -1 spans the axis."""

PER_TENSOR: Block = (-1, -1)
PER_CHANNEL: Block = (1, -1)

# They say how to round inputs for a low-bit GEMM. None is folded into the weights, and halfbyte needs none.
_INPUT_NAMES = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
_COMMON_NAMES = (*_INPUT_NAMES, "weight_zero_point", "weight_g_idx")

_FLOATS = ("float32", "bfloat16", "float16")


class FloatScheme(Scheme):
    takes_bytes = True


@dataclass(frozen=True)
class Fp8Scheme(FloatScheme):
    packed_name = "weight"
    side_names = ("weight_scale", "weight_scale_inv", *_COMMON_NAMES)
    bits = 8

    writer: str
    block: Block | None
    """None if the config does not say."""
    fp8_inputs: bool = True

    @property
    def layout(self) -> str:
        blocks = (
            f" in blocks of {self.block[0]} x {self.block[1]}" if self.block and self.block[0] > 1 else ""
        )
        return f"{self.writer} FP8".lstrip() + blocks

    def parse(self, arrays: Arrays) -> Parsed:
        if "weight_scale" in arrays and "weight_scale_inv" in arrays:
            raise CheckpointError("expected weight_scale or weight_scale_inv, found both")
        scale = "weight_scale_inv" if "weight_scale_inv" in arrays else "weight_scale"
        read = _checked(arrays, {"weight": (E4M3,), scale: (*_FLOATS, E8M0, "uint8")})
        block = self.block or _block_of(read["weight"].shape, read[scale].shape)
        return _core.parse_fp8({**read}, *block, self.fp8_inputs)


@dataclass(frozen=True)
class Nvfp4Scheme(FloatScheme):
    """As compressed-tensors stores it."""

    packed_name: ClassVar[str] = "weight_packed"
    side_names: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_global_scale", *_COMMON_NAMES)
    bits = 4

    @property
    def layout(self) -> str:
        return "compressed-tensors NVFP4"

    def parse(self, arrays: Arrays) -> Parsed:
        scale, tensor_scale = self.side_names[:2]
        types = {self.packed_name: ("uint8",), scale: (E4M3, "uint8"), tensor_scale: _FLOATS}
        return _core.parse_nvfp4({**_checked(arrays, types)})


@dataclass(frozen=True)
class ModelOptNvfp4Scheme(Nvfp4Scheme):
    packed_name = "weight"
    side_names = ("weight_scale", "weight_scale_2", *_COMMON_NAMES)

    @property
    def layout(self) -> str:
        return "ModelOpt NVFP4"


@dataclass(frozen=True)
class Mxfp4Scheme(FloatScheme):
    """As compressed-tensors stores it."""

    packed_name: ClassVar[str] = "weight_packed"
    side_names: ClassVar[tuple[str, ...]] = ("weight_scale", *_COMMON_NAMES)
    bits = 4

    @property
    def layout(self) -> str:
        return "compressed-tensors MXFP4"

    def parse(self, arrays: Arrays) -> Parsed:
        types = {self.packed_name: ("uint8",), self.side_names[0]: (E8M0, "uint8")}
        return _core.parse_mxfp4({**_checked(arrays, types)})


@dataclass(frozen=True)
class GptOssScheme(Mxfp4Scheme):
    """One expert's slice of `<name>_blocks` and `<name>_scales`."""

    packed_name = "blocks"
    side_names = ("scales",)

    @property
    def layout(self) -> str:
        return "gpt-oss MXFP4"


def parse_block(key: str, value: object) -> Block:
    """From a list of two sizes, or a string such as "128x128"."""
    sizes = value.split("x") if isinstance(value, str) else value
    if isinstance(sizes, list | tuple) and len(sizes) == 2:
        rows, columns = (str(size).strip().removesuffix(".0") for size in sizes)
        if all(size.isdecimal() and len(size) < 10 and int(size) > 0 for size in (rows, columns)):
            return int(rows), int(columns)
    raise CheckpointError(f"{key}: expected two positive sizes, found {brief(value)}")


def _block_of(weight: tuple[int, ...], scale: tuple[int, ...]) -> Block:
    """Without a size in the config, vLLM means one scale in all, and Transformers blocks of 128."""
    if scale == (1,):
        return PER_TENSOR
    return PER_CHANNEL if scale in (weight[:1], (weight[0], 1)) else (128, 128)


def _checked(arrays: Arrays, types: dict[str, tuple[str, ...]]) -> Arrays:
    """The tensors that `types` names, with 8-bit floats as their bytes."""
    if "weight_g_idx" in arrays:
        raise UnsupportedError("weight_g_idx: act-order is not supported with float weights")
    if "weight_zero_point" in arrays and arrays["weight_zero_point"].astype("float32").any():
        raise UnsupportedError("weight_zero_point: zero points are not supported with float weights")
    for name, allowed in types.items():
        if name not in arrays:
            raise CheckpointError(f"{name}: this tensor is missing")
        if arrays[name].dtype.name not in allowed:
            raise CheckpointError(f"{name}: expected {' or '.join(allowed)}, found {arrays[name].dtype.name}")
    return {
        name: arrays[name].view("uint8") if arrays[name].itemsize == 1 else arrays[name] for name in types
    }
