"""From an RWKV-7 checkpoint to a quantized folder, in the layout of flash-linear-attention."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _model_files
from halfbyte._errors import UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.saving import copy_side_files, save_json, save_weights
from halfbyte._formats.writers import WRITERS
from halfbyte._models import rwkv_layouts
from halfbyte._models.options import Progress
from halfbyte._models.rwkv_source import FINGERPRINT_KEY, RwkvSource
from halfbyte._output import PathLike, new_folder
from halfbyte.quantization._recipe import Choices, Recipe


class RwkvJob:
    """Rounds the six large matrices of each block, as `load(weights=...)` does. The rest is copied."""

    def __init__(self, source: RwkvSource, format: str, choices: Choices) -> None:
        if choices.calibration is not None or choices.method in ("gptq", "awq"):
            raise UnsupportedError("method: RWKV-7 is quantized by rtn only, without calibration")
        self._source, self._format = source, format
        stored = {
            name: source.describe(name).format for name in source.places if rwkv_layouts.is_matrix(name)
        }
        if not all(matrix.dense for matrix in stored.values()):
            raise UnsupportedError(f"{source.path}: is already quantized; start from the dense RWKV-7 model")
        self._dtype = stored["head.weight"].dense_dtype
        blocks = {name: matrix for name, matrix in stored.items() if name != "head.weight"}
        widths = {matrix.in_features for matrix in blocks.values()}
        self._recipe = Recipe(choices, format, widths, source.config.max_context)
        self._rounded = {name: self._recipe.applied_to(matrix) for name, matrix in blocks.items()}

        # To other readers the low-rank matrices are linear layers too, so the config must exclude them.
        low_rank = [name for name in source.places if name.endswith(rwkv_layouts.LOW_RANK)]
        formats = stored | self._rounded | dict.fromkeys(low_rank, stored["head.weight"])
        with naming(f"cannot write {format}"):
            self._writer = WRITERS[format](
                {rwkv_layouts.fla_place(name).module: matrix for name, matrix in formats.items()}, self._dtype
            )

    def __str__(self) -> str:
        return f"{self._recipe}, as {self._format}"

    def run(self, output: PathLike, force: bool, progress: Progress | None) -> None:
        source = self._source
        sizes = {name: math.prod(source.shape(name)) for name in source.places}
        bits = sum(
            size * (self._recipe.bits if name in self._rounded else 16) for name, size in sizes.items()
        )
        with new_folder(output, force, [source.path, source.folder], bits // 8) as folder:
            self._writer.warn(output)
            self._copy_side_files(folder)
            save_weights(folder, self._tensors(sizes, progress or (lambda done, total: None)))
            quantization = self._writer.config()
            config = {
                **rwkv_layouts.fla_config(source.config, self._dtype),
                "quantization_config": quantization,
            }
            save_json(folder / "config.json", {**config, FINGERPRINT_KEY: source.fingerprint()})
            if self._writer.side_file:
                save_json(folder / self._writer.side_file, quantization)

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

    def _tensors(self, sizes: dict[str, int], progress: Progress) -> Iterator[tuple[str, NDArray[Any]]]:
        done, total = 0, sum(sizes.values())
        for name, size in sizes.items():
            progress(done, total)
            done += size
            place, values = rwkv_layouts.fla_place(name), self._source.read(name)
            assert isinstance(values, np.ndarray)
            if name not in self._rounded:
                yield place.name, rwkv_layouts.as_in_fla(name, values)
                continue
            stored = f"{self._source.path}: {self._source.places[name].module}"
            matrix = self._recipe.rounded(stored, values, self._dtype)
            with naming(f"cannot write {self._format}: {place.module}"):
                arrays = self._writer.tensors(place.module, matrix)
            yield from ((f"{place.module}.{part}", array) for part, array in arrays.items())
        progress(total, total)
