"""Writing the files of a model folder."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from halfbyte import _model_files

SHARD_BYTES = 500_000_000

# It names the weights' file for Transformers alone, which quotes a value that is no such name in an error.
_WEIGHTS_KEY = "transformers_weights"


def save_tensors(
    path: Path, tensors: dict[str, NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> None:
    """One safetensors file. A failure of the disk is an OSError."""
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise


def save_weights(folder: Path, tensors: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """As `model.safetensors`, or in shards with an index. Only one shard is in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, NDArray[Any]] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_tensors(folder / f"shard-{len(shards)}", pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
        if pending_bytes >= SHARD_BYTES:
            flush()
            pending_bytes = 0
        del tensor
    if pending:
        flush()

    if len(shards) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for i, names in enumerate(shards):
        file = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"shard-{i}").rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    save_json(folder / "model.safetensors.index.json", index)


def save_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def save_config(
    folder: Path, dense: Mapping[str, Any], quantization: Mapping[str, Any], refusal: str | None = None
) -> None:
    """The `config.json` of a quantized copy. With a `refusal`, Transformers stops with those words."""
    config = {key: value for key, value in dense.items() if key not in ("compression_config", _WEIGHTS_KEY)}
    config["quantization_config"] = quantization
    save_json(folder / "config.json", config | ({_WEIGHTS_KEY: refusal} if refusal else {}))


def copy_side_files(
    source: Path, folder: Path, wanted: Callable[[str], bool] = _model_files.is_side_file
) -> None:
    """The tokenizer, the chat templates, the settings for generation and the licence."""
    for name, path in _model_files.entries(source).items():
        if wanted(name) and path.is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
