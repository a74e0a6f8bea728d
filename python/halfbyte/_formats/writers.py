"""Quantized matrices as the tensors and the `quantization_config` of each format."""

import re
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from halfbyte import _core
from halfbyte._errors import UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.method import Arrays

_HEAD = "lm_head"
_EMBEDDING = "embed_tokens"

Formats = Mapping[str, _core.WeightFormat]


@dataclass(frozen=True)
class _Scheme:
    """What a config says about a set of layers."""

    bits: int
    group_size: int
    symmetric: bool
    act_order: bool


class Writer(ABC):
    """For one model. Making it refuses what the format cannot hold, as far as `formats` can tell.

    `formats` has every linear layer by its module's name, the dense ones too, and any quantized embedding.
    `dtype` is the model's. `others` names the parts that are kept beside the text model, such as "visual".
    """

    packing: ClassVar[_core.WrittenPacking]

    side_file: ClassVar[str | None] = None
    """Where some readers look for the config instead."""

    def __init__(self, formats: Formats, dtype: _core.DType, others: Sequence[str] = ()) -> None:
        if others and self.packing != _core.WrittenPacking.compressed_tensors:
            raise UnsupportedError("a multimodal checkpoint can be written only as compressed-tensors or fp8")
        quantized = {module: stored for module, stored in formats.items() if not stored.dense}
        for module, stored in quantized.items():
            with naming(module):
                self._check_layer(module, stored)
        self._dtype = dtype
        self._dense = [module for module in formats if module not in quantized and module != _HEAD]
        if others:
            # A reader that takes only the text model gives its blocks another prefix.
            self._dense = [
                rf"re:.*\.layers\.{re.escape(inner)}$" if (inner := name.partition(".layers.")[2]) else name
                for name in self._dense
            ]
            self._dense += [rf"re:(.*\.)?{part}\..*" for part in others]
        self._schemes = _schemes(quantized)
        self._usual = Counter(self._schemes.values()).most_common(1)[0][0]

    @abstractmethod
    def tensors(self, module: str, matrix: _core.QuantizedMatrix) -> Arrays:
        """By their names within the module."""

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    def warn(self, output: object) -> None:
        """If other readers may refuse the result."""
        if caveat := self._caveat():
            warnings.warn(f"{output}: {caveat}", RuntimeWarning, stacklevel=4)

    def _caveat(self) -> str | None:
        return None

    def _check_layer(self, module: str, stored: _core.WeightFormat) -> None:
        if module.endswith(_EMBEDDING) and self.packing != _core.WrittenPacking.compressed_tensors:
            raise UnsupportedError("this format has no quantized embedding, which a tied head is too")
        _core.check_writable(stored, self.packing)


class AwqWriter(Writer):
    packing = _core.WrittenPacking.awq_gemm

    def __init__(self, formats: Formats, dtype: _core.DType, others: Sequence[str] = ()) -> None:
        super().__init__(formats, dtype, others)
        for module, scheme in self._schemes.items():
            if scheme.group_size != self._usual.group_size:
                raise UnsupportedError(
                    f"{module}: this format has one group size, and the layer has {scheme.group_size} "
                    f"where others have {self._usual.group_size}"
                )

    def tensors(self, module: str, matrix: _core.QuantizedMatrix) -> Arrays:
        return _arrays(_core.write_awq(matrix))

    def config(self) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self._usual.group_size,
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": self._dense or None,
        }

    def _check_layer(self, module: str, stored: _core.WeightFormat) -> None:
        if module == _HEAD:
            raise UnsupportedError("this format has no quantized head")
        super()._check_layer(module, stored)


class GptqWriter(Writer):
    packing = _core.WrittenPacking.gptq
    side_file = "quantize_config.json"

    version = _core.GptqVersion.v1
    """To be set to v2, before the first layer is written, if any has a zero point of 0."""

    def tensors(self, module: str, matrix: _core.QuantizedMatrix) -> Arrays:
        return _arrays(_core.write_gptq(matrix, self.version))

    def config(self) -> dict[str, Any]:
        def entries(scheme: _Scheme) -> dict[str, Any]:
            sizes = {"bits": scheme.bits, "group_size": scheme.group_size}
            return {**sizes, "sym": scheme.symmetric, "desc_act": scheme.act_order}

        dynamic: dict[str, Any] = {f"-:{re.escape(module)}$": {} for module in self._dense}
        for module, scheme in self._schemes.items():
            if scheme != self._usual:
                dynamic[f"+:{re.escape(module)}$"] = entries(scheme)
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if self.version == _core.GptqVersion.v1 else "gptq_v2",
            **entries(self._usual),
            "lm_head": _HEAD in self._schemes,
            **({"dynamic": dynamic} if dynamic else {}),
            "meta": {"quantizer": [f"halfbyte:{_core.VERSION}"]},
        }

    def _caveat(self) -> str | None:
        if self.version == _core.GptqVersion.v2:
            return "written as gptq_v2, since a zero point is 0; engines that know only v1 would misread it"
        if any(scheme.act_order for scheme in self._schemes.values()):
            return "recent releases of vLLM refuse act-order groups"
        if not all(scheme.symmetric for scheme in self._schemes.values()):
            return "vLLM and some other engines refuse GPTQ files that are not symmetric"
        return None


class CompressedWriter(Writer):
    packing = _core.WrittenPacking.compressed_tensors

    def tensors(self, module: str, matrix: _core.QuantizedMatrix) -> Arrays:
        scheme = self._schemes[module]
        return _arrays(_core.write_compressed(matrix, self._dtype, not scheme.symmetric, scheme.act_order))

    def config(self) -> dict[str, Any]:
        targets = {self._usual: ["Linear"]}
        for module, scheme in self._schemes.items():
            # To vLLM a head is no Linear.
            if scheme != self._usual or module.endswith((_HEAD, _EMBEDDING)):
                targets.setdefault(scheme, []).append(module)
        groups = [{"targets": names, "weights": self._weights(scheme)} for scheme, names in targets.items()]
        return _compressed_config(
            "pack-quantized", groups, self._dense + ([] if _HEAD in self._schemes else [_HEAD])
        )

    def _caveat(self) -> str | None:
        if any(scheme.act_order for scheme in self._schemes.values()):
            return "recent releases of Transformers and vLLM refuse act-order groups in this format"
        experts = {scheme for module, scheme in self._schemes.items() if ".experts." in module}
        if not all(scheme.symmetric for scheme in experts):
            return "Transformers refuses experts with zero points in this format"
        if experts - {self._usual}:
            return "Transformers cannot read experts whose bits or groups differ"
        return None

    def _check_layer(self, module: str, stored: _core.WeightFormat) -> None:
        super()._check_layer(module, stored)
        if stored.in_features % stored.group_size and stored.in_features > stored.group_size:
            raise UnsupportedError(
                f"this format needs whole groups of {stored.group_size} inputs, "
                f"and the layer has {stored.in_features}"
            )

    @staticmethod
    def _weights(scheme: _Scheme) -> dict[str, Any]:
        grouped = scheme.group_size != -1
        return {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.symmetric,
            "strategy": "group" if grouped else "channel",
            "group_size": scheme.group_size if grouped else None,
            "actorder": "group" if scheme.act_order else None,
            "dynamic": False,
        }


class Fp8Writer(Writer):
    """The scheme FP8_DYNAMIC of compressed-tensors."""

    packing = _core.WrittenPacking.compressed_tensors

    def tensors(self, module: str, matrix: _core.QuantizedMatrix) -> Arrays:
        arrays = _arrays(_core.write_compressed_fp8(matrix, self._dtype))
        return {**arrays, "weight": arrays["weight"].view(ml_dtypes.float8_e4m3fn)}

    def config(self) -> dict[str, Any]:
        numbers = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": {**numbers, "strategy": "channel", "dynamic": False},
            "input_activations": {**numbers, "strategy": "token", "dynamic": True},
        }
        return _compressed_config("float-quantized", [group], [*self._dense, _HEAD])

    def _check_layer(self, module: str, stored: _core.WeightFormat) -> None:
        if stored.element != _core.Element.e4m3 or stored.group_size < stored.in_features or module == _HEAD:
            raise UnsupportedError("this format has only FP8 blocks with one scale a row")
        if not stored.fp8_inputs:
            raise UnsupportedError("this format would round the layer's inputs, which are not rounded now")


WRITERS: dict[str, type[Writer]] = {
    "awq": AwqWriter,
    "gptq": GptqWriter,
    "compressed-tensors": CompressedWriter,
    "fp8": Fp8Writer,
}


def _compressed_config(layout: str, groups: list[dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "version": "0.18.0",  # The release whose packing this is.
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }


def _schemes(formats: Formats) -> dict[str, _Scheme]:
    """As few as can be: layers with the same bits and groups share the most general scheme among them."""
    sizes = {stored.group_size for stored in formats.values() if stored.group_size < stored.in_features}
    kinds: dict[tuple[int, int], list[str]] = {}
    for module, stored in formats.items():
        fits = stored.group_size in sizes and stored.group_size <= stored.in_features
        kinds.setdefault((stored.bits, stored.group_size if fits else -1), []).append(module)
    schemes = {}
    for (bits, group_size), modules in kinds.items():
        symmetric = all(formats[module].zero_kind == _core.ZeroKind.symmetric for module in modules)
        act_order = any(formats[module].ordered_columns for module in modules)
        schemes.update(dict.fromkeys(modules, _Scheme(bits, group_size, symmetric, act_order)))
    return schemes


def _arrays(written: Mapping[str, Any]) -> Arrays:
    arrays = {name: np.from_dlpack(tensor) for name, tensor in written.items()}
    return {
        name: array.view(ml_dtypes.bfloat16) if array.dtype == np.int16 else array
        for name, array in arrays.items()
    }
