"""From a decoder's folder to a quantized or converted one."""

import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.saving import copy_side_files, save_config, save_json, save_weights
from halfbyte._formats.writers import WRITERS, GptqWriter, Writer
from halfbyte._models.options import Progress
from halfbyte._models.source import DecoderSource
from halfbyte._models.text_model import OTHER_PARTS
from halfbyte._output import PathLike, new_folder
from halfbyte.quantization._blockwise import is_dense
from halfbyte.quantization._budget import Unit, copied_bytes, stored_bytes
from halfbyte.quantization._mixtral import as_mixtral, has_mixtral_form
from halfbyte.quantization._recipe import Choices
from halfbyte.quantization._report import Report, weight_bytes
from halfbyte.quantization._rounding import Matrices, Rounding
from halfbyte.quantization._samples import Text

_Tensors = Iterator[tuple[str, NDArray[Any]]]


# Transformers reads these models' experts only as stacks, and would give them random weights otherwise.
_ONLY_STACKED = ("gemma4", "gpt_oss", "granitemoe")
_REFUSAL = "none, as Transformers cannot read this model's quantized experts; halfbyte.transformers can"


class DecoderJob:
    """`sample` is `choices.calibration`, once it has been read."""

    def __init__(
        self,
        source: DecoderSource,
        format: str,
        choices: Choices,
        sample: Text | list[Any] | None,
        device: _core.Device,
    ) -> None:
        source.plan()  # A wrong shape in the last block should not show only after hours.
        self._original, self._format = source, format
        dense = is_dense(source)
        self._source = source = as_mixtral(source) if dense and has_mixtral_form(source) else source
        self._checkpoint, self._config = source.checkpoint, source.config
        if key := self._checkpoint.cache_key:
            raise UnsupportedError(f"{self._checkpoint.folder}: converting would lose its {key}")
        if source.is_multimodal and not dense:
            raise UnsupportedError(f"{source.path}: a quantized multimodal checkpoint cannot be converted")
        if not self._checkpoint.describe(self._config.embedding).format.dense:
            raise UnsupportedError(f"{source.path}: a quantized embedding cannot be converted")
        shards = {tensor.file for tensor in self._checkpoint.tensors.values() if tensor.file}
        self._inputs: list[PathLike] = [self._checkpoint.folder, *shards]  # Shards may lie in subfolders.
        if isinstance(choices.calibration, os.PathLike):
            self._inputs.append(choices.calibration)

        embedding, *linears = (part.name for part in source.projections)
        self._biases = {f"{part.name}.bias" for part in source.projections if part.has_bias}
        self._stored = {module: self._checkpoint.describe(module).format for module in linears}
        embedding_format = self._checkpoint.describe(embedding).format
        self._dtype = embedding_format.dense_dtype
        self._rounding: Rounding | None = None
        if dense:
            if source.mixtures and format == "compressed-tensors" and choices.symmetric is None:
                choices = replace(choices, symmetric=True)  # Transformers reads no zero points of experts.
            self._rounding = Rounding(
                source,
                format,
                choices,
                sample,
                device,
                dense={**self._stored, embedding: embedding_format},
                units=self._units(),
                head=embedding if self._config.tied_head else self._config.head,
                embedding=embedding,
                dtype=self._dtype,
                copied_bytes=self._copied_bytes,
                original=self._original,
            )
        else:
            self._check_conversion(choices)
        self._only_stacked = bool(source.mixtures) and source.model_type.startswith(_ONLY_STACKED)
        self._new_writer()

    def __str__(self) -> str:
        if not self._rounding:
            return f"converting to {self._format}"
        form = "" if self._source is self._original else " in the form of a Mixtral"
        return self._rounding.description(self._format + form)

    def run(self, output: PathLike, force: bool, progress: Progress) -> Report:
        rounding, writer = self._rounding, self._new_writer()
        if isinstance(writer, GptqWriter) and not rounding and self._has_zero_of_0():
            writer.version = _core.GptqVersion.v2
        with new_folder(output, force, self._inputs, self._size_bytes()) as folder:
            if not (mixes := rounding and rounding.recipe.max_size):
                writer.warn(output)
            for caveat in self._caveats():
                warnings.warn(f"{output}: {caveat}", RuntimeWarning, stacklevel=3)
            copy_side_files(self._checkpoint.folder, folder)
            if rounding:
                rounding.begin(progress)
                writer = self._new_writer()
            if mixes:  # Only now are the schemes known.
                writer.warn(output)
            self._save_configs(folder, writer)
            matrices = rounding.matrices() if rounding else self._converted(progress)
            save_weights(folder, self._tensors(matrices, writer))
            return rounding.report(folder) if rounding else Report(weight_bytes(folder))

    def _units(self) -> list[Unit]:
        """The joined layers of the blocks. All the experts of a block are one."""
        units: dict[str, list[str]] = {}
        for group in _core.decoder_modules(self._config).groups[1:]:
            names = [part.name for part in group.parts]
            if not group.is_router and names != [self._config.head]:
                units.setdefault(names[0].partition(".experts.")[0], []).extend(names)
        return [tuple(names) for names in units.values()]

    def _quantized(self) -> dict[str, _core.WeightFormat]:
        if self._rounding:
            return self._rounding.formats()
        return {module: stored for module, stored in self._stored.items() if not stored.dense}

    def _new_writer(self) -> Writer:
        found = map(OTHER_PARTS.match, self._checkpoint.tensors if self._source.is_multimodal else ())
        others = sorted({part[2] for part in found if part})
        with naming(f"cannot write {self._format}"):
            return WRITERS[self._format](self._stored | self._quantized(), self._dtype, others)

    def _caveats(self) -> Iterator[str]:
        if self._only_stacked:
            skips = self._source.model_type == "gpt_oss"
            yield (
                "Transformers cannot read this model's quantized experts, so the config makes it refuse "
                "them; halfbyte.transformers loads them"
                + ("; vLLM runs without them, unless it has halfbyte's plugin" if skips else "")
            )
        if self._config.embedding in self._quantized():
            yield "Transformers refuses a quantized embedding, and vLLM one that is also the head"

    def _check_conversion(self, choices: Choices) -> None:
        folder = self._checkpoint.folder
        for name in choices.given():
            raise ArgumentError(
                f"{name}: {folder} is already quantized, so it can only be converted as it is"
            )
        for name in self._checkpoint.tensors:
            if name.endswith((".k_scale", ".v_scale")):
                raise UnsupportedError(f"{folder}: converting would lose its kv_cache_scheme ({name})")

    def _has_zero_of_0(self) -> bool:
        return any(
            _core.has_zero_of_0(self._stored_matrix(module))
            for module, stored in self._quantized().items()
            if stored.zero_kind == _core.ZeroKind.integer
        )

    def _stored_matrix(self, module: str) -> _core.QuantizedMatrix:
        matrix = self._checkpoint.weights(module).matrix
        assert isinstance(matrix, _core.QuantizedMatrix)
        return matrix

    def _copied_names(self, quantized: Collection[str]) -> list[str]:
        """The tensors that are not part of a quantized matrix, or a second copy of a tied one."""
        if self._config.tied_head and self._config.embedding in quantized:
            quantized = {*quantized, self._config.head}
        return [
            name
            for name in self._checkpoint.tensors
            if name.rpartition(".")[0] not in quantized or name.endswith(".bias")
        ]

    def _copied_bytes(self, quantized: Collection[str]) -> int:
        return copied_bytes(self._checkpoint, self._copied_names(quantized))

    def _size_bytes(self) -> int:
        if self._rounding:
            return self._rounding.size_bytes
        quantized = self._quantized()
        codes = sum(stored_bytes(module, stored, self._dtype) for module, stored in quantized.items())
        return codes + self._copied_bytes(quantized)

    def _save_configs(self, folder: Path, writer: Writer) -> None:
        written = writer.config()
        written |= {
            key: value for key, value in self._checkpoint.unknown_settings.items() if key not in written
        }
        save_config(folder, self._checkpoint.config, written, _REFUSAL if self._only_stacked else None)
        if writer.side_file:
            save_json(folder / writer.side_file, written)

    def _tensors(self, matrices: Matrices, writer: Writer) -> _Tensors:
        for module, matrix in matrices:
            with naming(f"cannot write {self._format}: {module}"):
                arrays = writer.tensors(module, matrix)
            yield from ((f"{module}.{name}", array) for name, array in arrays.items())
        changed = self._rounding.changed if self._rounding else {}
        for name in self._copied_names(self._quantized()):
            tensor = self._checkpoint.tensor(name)
            if name in changed:
                yield name, np.array(changed[name], np.float32).astype(tensor.dtype)
            elif not self._is_stray_bias(name, tensor):
                yield name, tensor

    def _is_stray_bias(self, name: str, tensor: NDArray[Any]) -> bool:
        """Older GPTQ writers give every layer a bias of zeros, which other readers may have no place for."""
        return name.removesuffix(".bias") in self._stored and name not in self._biases and not tensor.any()

    def _converted(self, progress: Progress) -> Matrices:
        sizes = {
            module: stored.out_features * stored.in_features for module, stored in self._quantized().items()
        }
        done, total = 0, sum(sizes.values())
        progress(done, total)
        for module, size in sizes.items():
            yield module, self._stored_matrix(module)
            done += size
            progress(done, total)
