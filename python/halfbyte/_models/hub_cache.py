"""Finds what earlier downloads left whole in the Hugging Face cache."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from halfbyte._errors import CheckpointError
from halfbyte._formats import read_json

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHARD = re.compile(r"-of-\d+\.")


def whole_snapshot(repo: str, revision: str | None, is_whole: Callable[[Path], bool]) -> Path | None:
    """That of the revision. Failing that, the latest one, unless the cache knows other branches or tags.

    The Hub's client points a branch at a new snapshot as soon as it asks for one file, whichever program
    asks. So the files may be whole only in the snapshot that the branch has left.
    """
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    revision = revision or "main"
    with suppress(OSError, ValueError):
        if _COMMIT.fullmatch(revision):
            return next(filter(is_whole, home.glob(f"snapshots/{revision}")), None)
        own = home / "snapshots" / (home / "refs" / revision).read_text()
        refs = [ref for ref in (home / "refs").rglob("[!.]*") if ref.is_file()]
        left = list(home.glob("snapshots/*")) if len(refs) == 1 else []
        left.sort(key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
        return next(filter(is_whole, [own, *left]), None)
    return None


def holds_model(snapshot: Path) -> bool:
    """The weights are downloaded last, so the other files are there if they are."""
    if not (snapshot / "config.json").exists():
        return False
    if (snapshot / "model.safetensors").exists():
        return True
    if index := next(snapshot.glob("*.safetensors.index.json"), None):
        with suppress(CheckpointError):
            return all((snapshot / name).exists() for name in shard_names(index))
        return False
    return any(path.exists() and not _SHARD.search(path.name) for path in snapshot.glob("*.safetensors"))


def shard_names(index: Path) -> set[str]:
    shards = read_json(index).get("weight_map")
    return set(map(str, shards.values())) if isinstance(shards, dict) else set()
