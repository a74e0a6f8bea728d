"""From an RWKV-7 checkpoint to a quantized folder, in the layout of flash-linear-attention."""

import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core, _model_files
from halfbyte._errors import UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.saving import copy_side_files, save_json, save_weights
from halfbyte._formats.writers import WRITERS, Writer
from halfbyte._models import rwkv_layouts
from halfbyte._models.options import Progress
from halfbyte._models.rwkv_source import FINGERPRINT_KEY, RwkvSource
from halfbyte._output import PathLike, new_folder
from halfbyte.quantization._budget import file_bytes
from halfbyte.quantization._recipe import Choices
from halfbyte.quantization._report import Report
from halfbyte.quantization._rounding import Rounding
from halfbyte.quantization._samples import Text


class RwkvJob:
    """Quantizes the six large matrices of each block, which `load` can round. The rest is copied."""

    def __init__(
        self,
        source: RwkvSource,
        format: str,
        choices: Choices,
        sample: Text | list[Any] | None,
        device: _core.Device,
    ) -> None:
        if choices.act_order:
            raise UnsupportedError("act_order: RWKV-7's channel mix runs no act-order groups")
        if format == "fp8":
            raise UnsupportedError("format: RWKV-7's channel mix runs no FP8 weights")
        self._source, self._format = source, format
        self._inputs: list[PathLike] = [source.path, source.folder]
        if isinstance(choices.calibration, os.PathLike):
            self._inputs.append(choices.calibration)
        matrices = [name for name in source.places if rwkv_layouts.is_matrix(name)]
        self._dense = {name.removesuffix(".weight"): source.describe(name).format for name in matrices}
        if not all(matrix.dense for matrix in self._dense.values()):
            raise UnsupportedError(f"{source.path}: is already quantized; start from the dense RWKV-7 model")
        self._dtype = self._dense["head"].dense_dtype
        self._rounding = Rounding(
            source,
            format,
            choices,
            sample,
            device,
            dense=self._dense,
            units=[(module,) for module in self._dense if module != "head"],
            head="head",
            embedding=None,
            dtype=self._dtype,
            copied_bytes=self._copied_bytes,
        )
        self._new_writer()

    def __str__(self) -> str:
        return self._rounding.description(self._format)

    def run(self, output: PathLike, force: bool, progress: Progress) -> Report:
        source = self._source
        with new_folder(output, force, self._inputs, self._rounding.size_bytes) as folder:
            self._new_writer().warn(output)
            self._copy_side_files(folder)
            self._rounding.begin(progress)
            writer = self._new_writer()
            save_weights(folder, self._tensors(writer))
            quantization = writer.config()
            config = {
                **rwkv_layouts.fla_config(source.config, self._dtype),
                "quantization_config": quantization,
            }
            save_json(folder / "config.json", {**config, FINGERPRINT_KEY: source.fingerprint()})
            if writer.side_file:
                save_json(folder / writer.side_file, quantization)
            return self._rounding.report(folder)

    def _new_writer(self) -> Writer:
        formats = {
            f"{module}.weight": own for module, own in (self._dense | self._rounding.formats()).items()
        }
        # To other readers the low-rank matrices are linear layers too, so the config must exclude them.
        low_rank = [name for name in self._source.places if name.endswith(rwkv_layouts.LOW_RANK)]
        formats |= dict.fromkeys(low_rank, self._dense["head"])
        with naming(f"cannot write {self._format}"):
            return WRITERS[self._format](
                {rwkv_layouts.fla_place(name).module: own for name, own in formats.items()}, self._dtype
            )

    def _copied_names(self, quantized: Collection[str]) -> list[str]:
        return [name for name in self._source.places if name.removesuffix(".weight") not in quantized]

    def _copied_bytes(self, quantized: Collection[str]) -> int:
        source = self._source
        return sum(
            file_bytes(
                rwkv_layouts.fla_place(name).name, math.prod(source.shape(name)) * source.item_bytes(name)
            )
            for name in self._copied_names(quantized)
        )

    def _copy_side_files(self, folder: Path) -> None:
        """A single file may lie among the tokenizers of other models, which are left alone."""
        source = self._source
        tokenizer = path.name if (path := source.tokenizer_file()) else None
        if source.path.is_dir() or tokenizer == "tokenizer.json":
            copy_side_files(source.folder, folder)
        else:
            copy_side_files(
                source.folder, folder, lambda name: name == tokenizer or _model_files.is_licence(name)
            )

    def _tensors(self, writer: Writer) -> Iterator[tuple[str, NDArray[Any]]]:
        for module, matrix in self._rounding.matrices():
            stored = rwkv_layouts.fla_place(f"{module}.weight").module
            with naming(f"cannot write {self._format}: {stored}"):
                arrays = writer.tensors(stored, matrix)
            yield from ((f"{stored}.{part}", array) for part, array in arrays.items())
        for name in self._copied_names(self._rounding.formats()):
            values = self._source.read(name)
            assert isinstance(values, np.ndarray)
            yield rwkv_layouts.fla_place(name).name, rwkv_layouts.as_in_fla(name, values)
