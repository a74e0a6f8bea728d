"""Tells which family a model belongs to."""

import os
from pathlib import Path

from halfbyte import _core
from halfbyte._errors import ArgumentError
from halfbyte._formats import read_json
from halfbyte._formats.files import naming
from halfbyte._models import rwkv_layouts
from halfbyte._models.config import decoder_config
from halfbyte._models.hub import find_file, find_folder
from halfbyte._models.rwkv_source import RwkvSource
from halfbyte._models.source import DecoderSource

Source = DecoderSource | RwkvSource


def open_source(
    path_or_hub_id: str | os.PathLike[str],
    revision: str | None,
    options: _core.ModelOptions,
    max_context: int | None,
    vocabulary: str | os.PathLike[str] | None = None,
) -> Source:
    path = find_file(path_or_hub_id, revision) or find_folder(path_or_hub_id, revision, check=_is_rwkv)
    if path.is_dir() and not (path / "config.json").exists():
        path = _only_pth(path) or path
    if _is_rwkv(path / "config.json") if path.is_dir() else _is_tensor_file(path):
        # A folder in the Hub's cache is named after a commit.
        name = str(path_or_hub_id) if path.parent.name == "snapshots" else path.absolute().name
        return RwkvSource(path, name, options, max_context, vocabulary)
    if vocabulary is not None:
        raise ArgumentError("vocabulary: only an RWKV-7 model takes one; others have a tokenizer.json")
    return DecoderSource(path, options, max_context)


def _is_rwkv(config_path: Path) -> bool:
    """Refuses a config that no family runs."""
    config = read_json(config_path)
    is_rwkv = str(config.get("model_type")).lower() == "rwkv7"
    with naming(config_path):
        (rwkv_layouts.check_config if is_rwkv else decoder_config)(config)
    return is_rwkv


def _is_tensor_file(path: Path) -> bool:
    return path.suffix in (".pth", ".pt", ".safetensors", ".st") or (
        path.is_file() and path.suffix != ".json"
    )


def _only_pth(folder: Path) -> Path | None:
    files = sorted(folder.glob("model.pth")) or sorted(folder.glob("*.pth"))
    if len(files) > 1:
        raise ArgumentError(f"model: {folder} has several .pth files; name one, such as {files[0]}")
    return files[0] if files else None
