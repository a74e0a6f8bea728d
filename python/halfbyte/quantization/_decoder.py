"""From a decoder's folder to a quantized or converted one."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.saving import copy_side_files, save_json, save_weights
from halfbyte._formats.writers import WRITERS, GptqWriter
from halfbyte._models.options import Progress
from halfbyte._models.source import DecoderSource
from halfbyte._output import PathLike, new_folder
from halfbyte._text.pieces import Encode
from halfbyte._text.tokenizer import Tokenizer, has_vocabulary
from halfbyte.quantization._recipe import FEWEST_CALIBRATION_TOKENS, Choices, Recipe
from halfbyte.quantization._samples import Text, spread_windows, tokenize

_Tensors = Iterator[tuple[str, NDArray[Any]]]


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
        self._format = format
        self._device = device
        source.plan()  # A wrong shape in the last block should not show only after hours.
        self._checkpoint, self._config = source.checkpoint, source.config
        if key := self._checkpoint.cache_key:
            raise UnsupportedError(f"{self._checkpoint.folder}: converting would lose its {key}")
        if source.has_stacks:
            raise UnsupportedError(
                f"{source.path}: stacked experts have no quantized form that other programs read; "
                "round them while loading, with the option weights"
            )
        if source.is_multimodal or self._config.embedding != _core.DecoderConfig().embedding:
            raise UnsupportedError(
                f"{source.path}: a multimodal checkpoint cannot be written; round its text model while "
                "loading, with the option weights"
            )
        if not self._checkpoint.describe(self._config.embedding).format.dense:
            raise UnsupportedError(f"{source.path}: a quantized embedding cannot be converted")
        if source.mixtures and sample is not None:
            raise UnsupportedError(
                "calibration: a mixture of experts cannot be calibrated; use the method rtn"
            )
        shards = {tensor.file for tensor in self._checkpoint.tensors.values() if tensor.file}
        self._inputs: list[PathLike] = [self._checkpoint.folder, *shards]  # Shards may lie in subfolders.
        if isinstance(choices.calibration, os.PathLike):
            self._inputs.append(choices.calibration)

        self._embedding, *linears = (part.name for part in source.projections)
        self._biases = {f"{part.name}.bias" for part in source.projections if part.has_bias}
        self._dtype = self._checkpoint.describe(self._embedding).format.dense_dtype
        formats = {module: self._checkpoint.describe(module).format for module in linears}
        self._recipe: Recipe | None = None
        if all(stored.dense for stored in formats.values()):
            kept = {self._config.head, *source.never_rounded}
            blocks = {module: stored for module, stored in formats.items() if module not in kept}
            widths = {stored.in_features for stored in blocks.values()}
            self._recipe = Recipe(choices, format, widths, self._config.max_context)
            formats.update({module: self._recipe.applied_to(stored) for module, stored in blocks.items()})
        else:
            self._check_conversion(choices)
        self._quantized = {module: stored for module, stored in formats.items() if not stored.dense}
        with naming(f"cannot write {format}"):
            self._writer = WRITERS[format](formats, self._dtype)
        if isinstance(self._writer, GptqWriter) and not self._recipe and self._has_zero_of_0():
            self._writer.version = _core.GptqVersion.v2
        self._windows: list[list[int]] = []
        if sample is not None and self._recipe:
            self._check_can_calibrate(self._recipe)
            self._windows = self._calibration_windows(sample, self._recipe)

    def __str__(self) -> str:
        if not self._recipe:
            return f"converting to {self._format}"
        text = f"{self._recipe}, as {self._format}"
        if self._windows:
            text += (
                f"; calibrating on {len(self._windows)} x {len(self._windows[0])} tokens on {self._device}"
            )
        return text

    def run(self, output: PathLike, force: bool, progress: Progress | None) -> None:
        with new_folder(output, force, self._inputs, self._size_bytes()) as folder:
            self._writer.warn(output)
            copy_side_files(self._checkpoint.folder, folder)
            self._save_configs(folder)
            save_weights(folder, self._tensors(progress or (lambda done, total: None)))

    def _check_conversion(self, choices: Choices) -> None:
        folder = self._checkpoint.folder
        for name in choices.given():
            raise ArgumentError(
                f"{name}: {folder} is already quantized, so it can only be converted as it is"
            )
        for name in self._checkpoint.tensors:
            if name.endswith((".k_scale", ".v_scale")):
                raise UnsupportedError(f"{folder}: converting would lose its kv_cache_scheme ({name})")

    def _check_can_calibrate(self, recipe: Recipe) -> None:
        try:
            self._quantizer(recipe, np.zeros((1, 1, self._config.hidden_size), np.float32))
        except UnsupportedError as error:
            raise UnsupportedError(f"calibration: {error}; use the method rtn") from None

    def _has_zero_of_0(self) -> bool:
        return any(
            _core.has_zero_of_0(self._stored_matrix(module))
            for module, stored in self._quantized.items()
            if stored.zero_kind == _core.ZeroKind.integer
        )

    def _stored_matrix(self, module: str) -> _core.QuantizedMatrix:
        matrix = self._checkpoint.weights(module).matrix
        assert isinstance(matrix, _core.QuantizedMatrix)
        return matrix

    def _calibration_windows(self, sample: Text | list[Any], recipe: Recipe) -> list[list[int]]:
        folder, wanted = self._checkpoint.folder, recipe.calibration_tokens
        if not isinstance(sample, list) and not has_vocabulary(folder):
            raise ArgumentError(
                f"calibration: {folder} has no tokenizer.json, so it takes token ids, not text"
            )
        encode: Encode = Tokenizer(folder).encode if not isinstance(sample, list) else lambda text: []
        places = max(1, wanted // recipe.context)
        tokens = tokenize("calibration", sample, encode, self._config.vocabulary_size, wanted, places)
        if len(tokens.ids) < FEWEST_CALIBRATION_TOKENS:
            raise ArgumentError(
                f"calibration: expected at least {FEWEST_CALIBRATION_TOKENS} tokens, found {len(tokens.ids)}"
            )
        windows = spread_windows(tokens, recipe.context, wanted)
        count, widest = sum(map(len, windows)), max(stored.in_features for stored in self._quantized.values())
        if recipe.method == "gptq" and count < widest:
            message = f"calibration: {count} tokens are too few for GPTQ to judge a layer of {widest} inputs"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return windows

    def _copied_names(self) -> list[str]:
        """The tensors that are not part of a quantized matrix."""
        return [
            name
            for name in self._checkpoint.tensors
            if name.rpartition(".")[0] not in self._quantized or name.endswith(".bias")
        ]

    def _size_bytes(self) -> int:
        copied = (self._checkpoint.tensors[name] for name in self._copied_names())
        size = sum(int(np.prod(tensor.shape)) * (4 if "32" in tensor.dtype else 2) for tensor in copied)
        for stored in self._quantized.values():
            size += stored.out_features * (
                stored.in_features * stored.bits // 8 + 2 * stored.in_features // stored.group_size
            )
        return size

    def _save_configs(self, folder: Path) -> None:
        config = {key: value for key, value in self._checkpoint.config.items() if key != "compression_config"}
        written = self._writer.config()
        written |= {
            key: value for key, value in self._checkpoint.unknown_settings.items() if key not in written
        }
        save_json(folder / "config.json", {**config, "quantization_config": written})
        if self._writer.side_file:
            save_json(folder / self._writer.side_file, written)

    def _tensors(self, progress: Progress) -> _Tensors:
        changed: dict[str, list[float]] = {}
        for module, matrix in self._matrices(progress, changed):
            with naming(f"cannot write {self._format}: {module}"):
                arrays = self._writer.tensors(module, matrix)
            yield from ((f"{module}.{name}", array) for name, array in arrays.items())
        for name in self._copied_names():
            tensor = self._checkpoint.tensor(name)
            if name in changed:
                yield name, np.array(changed[name], np.float32).astype(tensor.dtype)
            elif not self._is_stray_bias(name, tensor):
                yield name, tensor

    def _is_stray_bias(self, name: str, tensor: NDArray[Any]) -> bool:
        """Older GPTQ writers give every layer a bias of zeros, which other readers may have no place for."""
        return name.endswith(".bias") and name not in self._biases and not tensor.any()

    def _matrices(
        self, progress: Progress, changed: dict[str, list[float]]
    ) -> Iterator[tuple[str, _core.QuantizedMatrix]]:
        """Adds to `changed` the vectors that took AWQ's factors."""
        sizes = {
            module: stored.out_features * stored.in_features for module, stored in self._quantized.items()
        }
        done, total, recipe = 0, sum(sizes.values()), self._recipe

        def report(more: int = 0) -> None:
            progress(done + more, total)

        report()
        if recipe and self._windows:
            rows = self._checkpoint.tensor(f"{self._embedding}.weight")[np.array(self._windows)]
            quantizer = self._quantizer(recipe, rows)
            del rows
            for _ in range(self._config.layers):
                with naming(self._checkpoint.folder):
                    block = quantizer.quantize_next_block(self._read, report)
                changed.update(block.vectors)
                yield from block.matrices.items()
                done += sum(sizes[module] for module in block.matrices)
                del block
                report()
        else:
            for module, size in sizes.items():
                yield module, self._rounded(module, recipe) if recipe else self._stored_matrix(module)
                done += size
                report()

    def _read(self, name: str) -> NDArray[Any] | None:
        tensor = self._checkpoint.tensors.get(name)
        with naming(name):
            return tensor.read() if tensor else None

    def _rounded(self, module: str, recipe: Recipe) -> _core.QuantizedMatrix:
        weight = self._checkpoint.weights(module).matrix
        return recipe.rounded(f"{self._checkpoint.folder}: {module}", weight, self._dtype)

    def _quantizer(self, recipe: Recipe, rows: NDArray[Any]) -> _core.DecoderQuantizer:
        """`rows` are the embeddings of the calibration tokens."""
        method, rule = _core.CalibratedMethod[recipe.method], recipe.rule(self._dtype)
        return _core.DecoderQuantizer(self._config, method, rule, recipe.act_order, self._device, rows)
