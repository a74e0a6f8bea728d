"""The folder or file of a model that is named by a path or by a Hugging Face Hub id."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte._arguments import optional_string
from halfbyte._errors import ArgumentError, CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats.config import CONFIG_FILES
from halfbyte._model_files import is_side_file
from halfbyte._models.hub_cache import holds_model, shard_names, whole_snapshot

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_FILE = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:pth|safetensors|st|state))", re.ASCII
)
_LISTING_TIMEOUT_SECONDS = 10
_BUSY_STATUSES = (429, 500, 502, 503, 504)


class _DownloadError(CheckpointError):
    pass


def find_file(source: object, revision: str | None) -> Path | None:
    """Downloads one file that is named as OWNER/REPOSITORY/FILE, unless there is a local folder OWNER."""
    named = _HUB_FILE.fullmatch(source) if isinstance(source, str) else None
    if not named or Path(named[0].partition("/")[0]).exists():
        return None
    import huggingface_hub as hub
    from huggingface_hub import errors

    repo, name, revision = named[1], named[2], optional_string("revision", revision)
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision))
    except Exception as error:
        cached = whole_snapshot(repo, revision, lambda snapshot: (snapshot / name).is_file())
        if not cached or isinstance(error, errors.RemoteEntryNotFoundError | errors.RevisionNotFoundError):
            raise CheckpointError(f"{source}: no such file here, and {_reason(error)}") from None
        return _instead(cached, f"{source}: {_reason(error)}") / name


def find_folder(
    source: str | os.PathLike[str], revision: str | None, check: Callable[[Path], object]
) -> Path:
    """Downloads what is needed and not yet cached. `check` may refuse `config.json` before the rest."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ArgumentError(f"model: expected a folder or a Hub id, found {source!r}")
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not Path(source).exists():
        return _from_hub(source, optional_string("revision", revision), check)
    if revision is not None:
        raise ArgumentError(f"revision: only a Hub id has one, and {os.fspath(source)!r} is a local path")
    return Path(os.path.expanduser(source))  # noqa: PTH111, as Path.expanduser raises for an unknown user


def _from_hub(repo: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    # Imported here, as it takes longer than loading a small local model.
    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = whole_snapshot(repo, revision, holds_model)
    try:
        listing = _listing(repo, revision, patient=not cached)
    except errors.HFValidationError:
        raise CheckpointError(f"{repo}: no such folder, and not a valid Hub id") from None
    except Exception as error:  # The HTTP library, and so its errors, differ between releases of the client.
        if not cached:
            raise CheckpointError(
                f"{repo}: no such folder or whole cached model, and {_reason(error)}"
            ) from None
        if hub.try_to_load_from_cache(repo, "config.json", revision=revision) == str(cached / "config.json"):
            return cached
        return _instead(cached, f"{repo}: its last update is incomplete, and {_reason(error)}")
    try:
        return _download(repo, revision, listing, check)
    except _DownloadError as error:
        if not cached:
            raise CheckpointError(str(error)) from None
        return _instead(cached, str(error))


def _instead(cached: Path, cause: str) -> Path:
    warnings.warn(f"{cause}; using the cached commit {cached.name[:12]}", CheckpointWarning, stacklevel=3)
    return cached


def _listing(repo: str, revision: str | None, patient: bool) -> "ModelInfo":
    """The client waits for a busy Hub when it downloads, but not when it lists."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return hub.model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except errors.HfHubHTTPError as error:
        if not patient or error.response.status_code not in _BUSY_STATUSES:
            raise
        url = str([*error.response.history, error.response][0].url)  # The token must not follow a redirect.
    utils: Any = hub.utils  # It does not declare its exports.
    response = utils.http_backoff(
        "GET",
        url,
        retry_on_status_codes=_BUSY_STATUSES,
        headers=utils.build_hf_headers(),
        timeout=_LISTING_TIMEOUT_SECONDS,
    )
    utils.hf_raise_for_status(response)
    return hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]


def _download(repo: str, revision: str | None, listing: "ModelInfo", check: Callable[[Path], object]) -> Path:
    """By the commit, so that the cache's branch leaves its old snapshot only when the new one is whole."""
    import huggingface_hub as hub

    def download(name: str, at: str | None = listing.sha or revision) -> Path:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=at))
        except Exception as error:
            raise _DownloadError(f"{repo}: cannot download {name}: {_reason(error)}") from None

    files = {file.rfilename for file in listing.siblings or []}
    if "config.json" not in files:
        if models := sorted(name for name in files if name.endswith(".pth")):
            raise ArgumentError(
                f"model: name one .pth file of the {len(models)} there, such as {repo}/{models[0]}"
            )
        raise UnsupportedError(f"{repo}: no config.json, so it is not a Transformers checkpoint")
    config = download("config.json")
    check(config)
    for name in sorted(files):
        if name in CONFIG_FILES or is_side_file(name):
            download(name)
    for name in _weight_files(repo, files, download):
        download(name)
    with suppress(_DownloadError):
        download("config.json", revision)  # Moves the branch.
    return config.parent


def _weight_files(repo: str, files: set[str], download: Callable[[str], Path]) -> list[str]:
    """Repositories often hold the weights twice, in shards and as one consolidated file."""
    if "model.safetensors" in files:
        return ["model.safetensors"]
    if "model.safetensors.index.json" in files:
        return sorted(files & shard_names(download("model.safetensors.index.json")))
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
