"""The results of a run, in the form in which they are saved."""

import errno
import json
import os
import platform
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._devices import build_summary
from halfbyte._errors import ArgumentError
from halfbyte._output import FileKind, check_file, new_file

Record = dict[str, Any]

_LARGEST_BYTES = 100_000_000


def new_report(device: str, rotation_bytes: int, commit: str | None) -> Record:
    return {
        "device": _core.device_name(_core.Device(device)),
        "commit": commit or _checkout_commit(),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": {
            "halfbyte": _core.VERSION,
            "back_ends": build_summary(),
            **_core.bench_environment(),
            "python": platform.python_version(),
        },
        "method": {"rotation_bytes": rotation_bytes, "replays": _core.REPLAYS},
        "cases": {},
        "incomplete": {},  # Cases without a value, with the products that were measured.
        "failures": {},
        "notes": [],
    }


def all_cases(report: Record) -> Record:
    return {**report["cases"], **report["incomplete"]}


def total(values: Iterable[float | None]) -> float | None:
    """The sum, if no part is missing."""
    parts = list(values)
    return None if None in parts else sum(part or 0 for part in parts)


def _is_report(path: Path) -> bool:
    try:
        return path.stat().st_size <= _LARGEST_BYTES and bool(load(path))
    except ArgumentError:
        return False


RESULTS = FileKind("result of halfbyte bench", _is_report)


def check_writable(path: Path, kind: FileKind) -> None:
    """Raises before anything is measured, and leaves an earlier file as it is."""
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path}: expected the name of a regular file")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ArgumentError(f"{path}: its folder is missing or cannot be written")
    check_file(path, kind, force=True)


@contextmanager
def replacing(path: Path, kind: FileKind) -> Iterator[Path]:
    """Gives the path of a draft, which then replaces an earlier file of this kind."""
    try:
        with new_file(path, kind, force=True) as draft:
            yield draft
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be written: {os.strerror(error.errno or errno.EIO)}") from None


def save(report: Record, path: Path) -> None:
    """A run that is killed leaves the last whole version."""
    with replacing(path, RESULTS) as draft:
        draft.write_text(json.dumps(_rounded(report), indent=1) + "\n")


def load(path: Path) -> Record:
    try:
        report = json.loads(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        report = None
    parts = {"device", "versions", "cases", "incomplete", "failures", "notes"}
    if not isinstance(report, dict) or not parts <= report.keys():
        raise ArgumentError(f"{path}: expected a file written by halfbyte bench --json")
    return report


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _checkout_commit() -> str | None:
    """The commit of the checkout that the package runs from. An installed copy has none."""
    root = Path(__file__).resolve().parents[3]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
