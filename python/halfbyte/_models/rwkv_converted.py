"""Recognizes the RWKV-7 files of web-rwkv and Ai00.

Their converters keep BlinkDL's names, write float16 safetensors, and swap the last two axes of the low-rank
matrices and of a tuned state. A state's heads are square, so only the file can tell which way they lie.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from halfbyte._errors import UnsupportedError
from halfbyte._formats.pth import is_pth
from halfbyte._formats.tensors import StoredTensor, read_metadata
from halfbyte._models.rwkv_layouts import LOW_RANK, TUNED_STATE, Place

_SUFFIXES = (".st", ".state")

_Tensors = Mapping[str, StoredTensor]


def oriented(places: dict[str, Place], tensors: _Tensors, path: Path) -> dict[str, Place]:
    """The places of a model's tensors, with those that a converter has transposed marked so."""
    if places["blocks.0.att.w1"].transposed:  # Another layout.
        return places
    converted = path.is_file() and _could_be_converted(path, tensors) and _is_marked(path)
    width = tensors[places["emb.weight"].name].shape[-1:]
    firsts = (tensors[places[f"blocks.0.att.{branch}1"].name].shape for branch in "wag")
    telling = next((shape for shape in firsts if shape != width * 2), None)
    branches = converted if telling is None else telling[1:] == width
    # Early converters transposed the state alone.
    turned = (*LOW_RANK, TUNED_STATE) if branches else (TUNED_STATE,) if converted else ()
    return {name: replace(place, transposed=name.endswith(turned)) for name, place in places.items()}


def is_state_transposed(path: Path, tensors: _Tensors) -> bool:
    """For a file that holds a tuned state and nothing else."""
    if not _could_be_converted(path, tensors):
        return False
    if not _is_marked(path):
        raise UnsupportedError(
            "a tuned state in float16 safetensors may be transposed, as web-rwkv and Ai00 store it; if it is "
            "theirs, end its name in .state, and otherwise save it as .pth or in float32"
        )
    return True


def _could_be_converted(path: Path, tensors: _Tensors) -> bool:
    return all(tensor.dtype == "float16" for tensor in tensors.values()) and not is_pth(path)


def _is_marked(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES or "rwkv_version" in read_metadata(path)
