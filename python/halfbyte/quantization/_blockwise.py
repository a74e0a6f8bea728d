"""A model's weights for the C++ classes that take tokens through it one block at a time."""

from collections.abc import Callable, Sequence

from halfbyte import _core
from halfbyte._formats.files import naming
from halfbyte._models.families import Source, open_source
from halfbyte._models.options import model_options
from halfbyte._models.rwkv_source import RwkvSource
from halfbyte._models.source import DecoderSource
from halfbyte._output import PathLike

Reader = Callable[[str], object]
Windows = Sequence[Sequence[int]]
"""Sequences of tokens, all of one length."""


def open_as_stored(path_or_hub_id: PathLike, revision: str | None = None) -> Source:
    return open_source(path_or_hub_id, revision, model_options("cpu", None, None, None, "float"), None)


def is_dense(source: DecoderSource) -> bool:
    return all(source.checkpoint.describe(part.name).format.dense for part in source.projections)


def reader(source: Source) -> Reader:
    """Gives each weight as often as it is asked for."""
    if isinstance(source, RwkvSource):
        return lambda name: source.read(name) if name in source.places else None
    checkpoint, matrices = (
        source.checkpoint,
        {f"{part.name}.weight": part.name for part in source.projections},
    )

    def read(name: str) -> object:
        if name in matrices:
            return checkpoint.weights(matrices[name]).matrix
        with naming(name):
            return checkpoint.tensors[name].read() if name in checkpoint.tensors else None

    return read


def flattened(windows: Windows) -> tuple[list[int], int]:
    """All tokens, and the length of a sequence."""
    return [token for window in windows for token in window], len(windows[0])


def blockwise(source: Source, device: _core.Device, windows: Windows) -> _core.Blockwise:
    return _core.Blockwise(source.config, device, *flattened(windows), reader(source))
