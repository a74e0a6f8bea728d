"""From a dense gpt-oss to the layout in which it is published: experts in MXFP4, and all else as it is.

Transformers and vLLM read no other quantized gpt-oss.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError, blame
from halfbyte._formats import Checkpoint
from halfbyte._formats.files import naming
from halfbyte._formats.saving import copy_side_files, save_config, save_weights
from halfbyte._models.families import Source
from halfbyte._models.options import Progress
from halfbyte._models.source import DecoderSource
from halfbyte._output import PathLike, new_folder
from halfbyte.quantization import _report
from halfbyte.quantization._blockwise import is_dense
from halfbyte.quantization._budget import copied_bytes
from halfbyte.quantization._recipe import Choices

_GROUP_SIZE = 32
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_DENSE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def takes_mxfp4(source: Source) -> bool:
    return (
        isinstance(source, DecoderSource)
        and source.model_type == "gpt_oss"
        and source.has_stacks
        and is_dense(source)
    )


class Mxfp4Job:
    def __init__(self, source: Source, choices: Choices, device: _core.Device) -> None:
        if not isinstance(source, DecoderSource) or not takes_mxfp4(source):
            raise UnsupportedError("format: mxfp4 is only for a dense gpt-oss with stacked experts")
        for name in choices.beyond_plain_rounding():
            raise ArgumentError(
                f"{name}: gpt-oss's format mxfp4 is plain rounding, and has no options; "
                "compressed-tensors has, but only halfbyte reads a gpt-oss in that"
            )
        source.plan()
        self._source, self._device = source, device
        self._stored = Checkpoint(source.path)  # With its experts still in stacks.
        self._stacks = {name: each for name, each in self._stored.tensors.items() if name.endswith(_STACKS)}
        for name, stack in self._stacks.items():
            if stack.shape[1] % _GROUP_SIZE:
                raise UnsupportedError(
                    f"{name}: mxfp4 needs whole groups of {_GROUP_SIZE} inputs, found {stack.shape[1]}"
                )
        self._weights = sum(math.prod(stack.shape) for stack in self._stacks.values())
        self._copied = [name for name in self._stored.tensors if name not in self._stacks]
        self._size_bytes = self._weights // 2 + self._weights // _GROUP_SIZE
        self._size_bytes += copied_bytes(self._stored, self._copied)

    def __str__(self) -> str:
        return "rtn, the experts in 4-bit floats, as mxfp4"

    def run(self, output: PathLike, force: bool, progress: Progress) -> _report.Report:
        source, half = self._source, self._weights // 2
        shards = {tensor.file for tensor in self._stored.tensors.values() if tensor.file}
        with new_folder(output, force, [source.path, *shards], self._size_bytes) as folder:
            progress(0, self._weights)
            copy_side_files(source.path, folder)
            quantization = {"quant_method": "mxfp4", "modules_to_not_convert": _DENSE}
            save_config(folder, source.checkpoint.config, quantization)
            # Rounding and the report each get half of the progress.
            save_weights(folder, self._tensors(lambda done, total: progress(done // 2, total)))
            report = _report.measure(
                source,
                folder,
                self._device,
                lambda done, total: progress(half + half * done // total, 2 * half),
            )
            progress(self._weights, self._weights)
            return report

    def _tensors(self, progress: Progress) -> Iterator[tuple[str, NDArray[Any]]]:
        done = 0
        for name, stack in self._stacks.items():
            experts, inputs, outputs = stack.shape
            scales = np.empty((experts, outputs, inputs // _GROUP_SIZE), np.uint8)
            blocks = np.empty((*scales.shape, _GROUP_SIZE // 2), np.uint8)
            for number in range(experts):
                with naming(f"{stack.file}: {name}"):
                    weight = np.ascontiguousarray(stack.row(number).read().T)
                with blame(CheckpointError, f"{stack.file}: {name}, expert {number}: "):
                    _core.round_to_mxfp4(weight, blocks[number], scales[number])
                done += weight.size
                progress(done, self._weights)
            yield f"{name}_blocks", blocks
            yield f"{name}_scales", scales
        yield from ((name, self._stored.tensor(name)) for name in self._copied)
