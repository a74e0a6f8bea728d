"""From a dense model of either family to its quantized matrices."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._formats.files import naming
from halfbyte._models.families import Source
from halfbyte._models.options import Progress
from halfbyte.quantization import _report
from halfbyte.quantization._blockwise import Windows, flattened, reader
from halfbyte.quantization._budget import TRIAL_TOKENS, Budget, Unit, stored_bytes
from halfbyte.quantization._calibration_text import given_windows, own_shape, own_windows
from halfbyte.quantization._recipe import Choices, Recipe
from halfbyte.quantization._samples import Text

Matrices = Iterator[tuple[str, _core.QuantizedMatrix]]

# Rough costs, in units of one token's pass through the model. They only set the pace of the progress.
_WRITING_COST = 1.2
_TRIAL_COST = 6
_CALIBRATION_COSTS = {"fitted": 4, "gptq": 2, "awq": 2, "rtn": 0}
_ROUNDING_COST = 2000


class Rounding:
    """Plans the work when it is made, and refuses what cannot be done.

    Args:
        dense: The format of every matrix, by its module's name.
        units: The modules of the blocks that are to be rounded.
        head: The module that gives the logits.
        embedding: One that a size limit may round too.
        copied_bytes: Gives the size of all tensors but those of the given modules.
        original: The model as it is stored, if `source` is another form of it.
    """

    def __init__(
        self,
        source: Source,
        format: str,
        choices: Choices,
        sample: Text | list[Any] | None,
        device: _core.Device,
        *,
        dense: Mapping[str, _core.WeightFormat],
        units: Sequence[Unit],
        head: str,
        embedding: str | None,
        dtype: _core.DType,
        copied_bytes: Callable[[set[str]], int],
        original: Source | None = None,
    ) -> None:
        self._original = original or source
        self._source, self._device, self._dense, self._dtype = source, device, dense, dtype
        blocks = [module for unit in units for module in unit]
        widths = {dense[module].in_features for module in blocks}
        self.recipe = recipe = Recipe(choices, format, widths, source.config.max_context)
        ends = {head: recipe.head_bits} if recipe.head_bits else {}
        if recipe.max_size and embedding:
            ends.setdefault(embedding, 8)
        self._ends = {module: recipe.scheme_of(bits, dense[module]) for module, bits in ends.items()}
        self._blocks = dict.fromkeys(blocks, recipe.scheme)

        sizes = {module: stored_bytes(module, stored, dtype) for module, stored in self.formats().items()}
        other_bytes = copied_bytes(set(sizes)) + sum(sizes[module] for module in ends)
        self.size_bytes = recipe.max_size or other_bytes + sum(sizes[module] for module in blocks)
        self._budget = None
        if recipe.max_size:
            self._budget = Budget(recipe.max_size, other_bytes, units, dense, recipe.scheme, dtype)

        self._windows: Windows = [] if sample is None else given_windows(source, sample, recipe)
        self._writes_text = sample is None and recipe.method != "rtn"
        self._shape = (len(self._windows), len(self._windows[0])) if self._windows else own_shape(recipe)
        tokens = self._shape[0] * self._shape[1]
        if recipe.method in ("fitted", "gptq") and tokens < max(widths):
            message = (
                f"calibration: {tokens} tokens are too few for GPTQ to judge a layer of {max(widths)} inputs"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._costs = {
            "text": _WRITING_COST * tokens * self._writes_text,
            "trials": _TRIAL_COST * TRIAL_TOKENS * bool(self._budget),
            "rounding": _CALIBRATION_COSTS[recipe.method] * tokens + _ROUNDING_COST,
            "report": 3 * _report.TOKENS,
        }
        self._progress: Progress = lambda done, total: None
        self.changed: dict[str, list[float]] = {}
        """Once `matrices` is exhausted: the vectors that took AWQ's factors."""

    def description(self, format: str) -> str:
        text = f"{self.recipe}, as {format}"
        if self.recipe.method == "rtn":
            return text
        count, length = self._shape
        origin = " of its own" if self._writes_text else ""
        return f"{text}; calibrating on {count} x {length} tokens{origin} on {self._device}"

    def formats(self) -> dict[str, _core.WeightFormat]:
        """Of the matrices that are rounded. Under a size limit they change in `begin`."""
        schemes = self._blocks | self._ends
        return {module: scheme.applied_to(self._dense[module]) for module, scheme in schemes.items()}

    def begin(self, progress: Progress) -> None:
        """All later stages report to `progress` too, as parts of the number of weights."""
        self._progress = progress
        self._stage("text")(0, 1)
        if self._writes_text:
            weights = sum(map(self._elements, self._blocks))
            self._windows = own_windows(
                self._original, weights, self.recipe, self._device, self._stage("text")
            )
        if self._budget:
            with naming(self._source.path):
                self._blocks = self._budget.schemes(
                    self._source, self._windows, self._device, self._stage("trials")
                )

    def matrices(self) -> Matrices:
        progress, read = self._stage("rounding"), reader(self._source)
        done, total = 0, sum(map(self._elements, self._blocks | self._ends))
        # The ends come first, so that a fault in them does not show only after hours.
        for module, scheme in (self._ends if self._windows else self._ends | self._blocks).items():
            place = f"{self._source.path}: {module}"
            yield module, scheme.rounded(place, read(f"{module}.weight"), self._dtype)
            done += self._elements(module)
            progress(done, total)
        if self._windows:
            yield from self._calibrated(lambda weights: progress(done + weights, total))

    def report(self, folder: Path) -> _report.Report:
        report = _report.measure(self._original, folder, self._device, self._stage("report"))
        self._stage("report")(1, 1)
        return report

    def _calibrated(self, progress: Callable[[int], None]) -> Matrices:
        source, read, done = self._source, reader(self._source), 0
        rules = {module: scheme.rule(self._dtype) for module, scheme in self._blocks.items()}
        method, act_order = _core.CalibratedMethod[self.recipe.method], self.recipe.scheme.act_order
        with naming(source.path):
            calibrator = _core.Calibrator(
                source.config, self._device, method, act_order, rules, *flattened(self._windows), read
            )

        def report(more: int = 0) -> None:
            progress(done + more)

        for _ in range(source.config.layers):
            with naming(source.path):
                block = calibrator.quantize_next_block(read, report)
            self.changed.update(block.vectors)
            for module, matrix in block.matrices.items():
                yield module, matrix
                done += self._elements(module)
            del block, matrix
            report()

    def _elements(self, module: str) -> int:
        return self._dense[module].out_features * self._dense[module].in_features

    def _stage(self, name: str) -> Progress:
        costs, weights = list(self._costs.values()), sum(map(self._elements, self._blocks | self._ends))
        before = sum(costs[: list(self._costs).index(name)])

        def report(done: int, total: int) -> None:
            self._progress(
                round((before + self._costs[name] * (done / total)) / sum(costs) * weights), weights
            )

        return report
