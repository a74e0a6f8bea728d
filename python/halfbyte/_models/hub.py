"""The folder or file of a model that is named by a path or by a Hugging Face Hub id."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from halfbyte.errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte.formats import read_json

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:pth|safetensors))", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 10

_SIDE_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "rwkv_vocab_v20230424.txt",
)


def find_file(source: object, revision: str | None) -> Path | None:
    """Downloads one file that is named as OWNER/REPOSITORY/FILE, unless there is a local folder OWNER."""
    named = _HUB_FILE.fullmatch(source) if isinstance(source, str) else None
    if not named or Path(named[0].partition("/")[0]).exists():
        return None
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(named[1], named[2], revision=revision))
    except Exception as error:
        raise CheckpointError(f"{source}: no such file here, and {_reason(error)}") from None


def find_folder(
    source: str | os.PathLike[str], revision: str | None, check: Callable[[Path], object]
) -> Path:
    """Downloads what is needed and not yet cached. `check` may refuse `config.json` before the rest."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ArgumentError(f"model: expected a folder or a Hub id, found {source!r}")
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not Path(source).exists():
        return _from_hub(source, revision, check)
    if revision is not None:
        raise ArgumentError(f"revision: only a Hub id has one, and {os.fspath(source)!r} is a local path")
    return Path(os.path.expanduser(source))  # noqa: PTH111, as Path.expanduser raises for an unknown user


def _from_hub(repo: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    # Imported here, as it takes longer than loading a small local model.
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        listing = hub.model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except errors.HFValidationError:
        raise CheckpointError(f"{repo}: no such folder, and not a valid Hub id") from None
    except Exception as error:  # The HTTP library, and so its errors, differ between releases of the client.
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        raise CheckpointError(f"{repo}: no such folder or cached model, and {_reason(error)}") from None

    def download(name: str, at: str | None) -> Path:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=at))
        except Exception as error:
            raise CheckpointError(f"{repo}: cannot download {name}: {_reason(error)}") from None

    files = {file.rfilename for file in listing.siblings or []}
    if "config.json" not in files:
        if models := sorted(name for name in files if name.endswith(".pth")):
            raise ArgumentError(
                f"model: name one .pth file of the {len(models)} there, such as {repo}/{models[0]}"
            )
        raise UnsupportedError(f"{repo}: no config.json, so it is not a Transformers checkpoint")
    config = download("config.json", revision)
    check(config)
    commit = config.parent.name
    for name in _SIDE_FILES:
        if name in files:
            download(name, commit)
    for name in _weight_files(repo, files, lambda index: download(index, commit)):
        download(name, commit)
    return config.parent


def _weight_files(repo: str, files: set[str], download: Callable[[str], Path]) -> list[str]:
    """Repositories often hold the weights twice, in shards and as one consolidated file."""
    if "model.safetensors" in files:
        return ["model.safetensors"]
    if "model.safetensors.index.json" in files:
        shards = read_json(download("model.safetensors.index.json")).get("weight_map")
        return sorted(files & set(map(str, shards.values()))) if isinstance(shards, dict) else []
    # AutoGPTQ names its files after the bits and the group size.
    others = [
        name
        for name in files
        if "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))
    ]
    if not others:
        raise UnsupportedError(f"{repo}: no safetensors weights, and other kinds are not supported")
    return sorted(others)


def _reason(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids asking the Hub"
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated: accept its terms on the Hub, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the repository on the Hub has no such file"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such model (for a private one, run `hf auth login`)"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with status {error.response.status_code}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    detail = (str(error).splitlines() or [type(error).__name__])[0]
    return f"the Hub cannot be reached ({detail})"
