"""Output that appears whole or not at all.

It is written in a hidden folder beside its place, flushed to the disk, and then renamed.
"""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from halfbyte.errors import ArgumentError

PathLike = str | os.PathLike[str]

_STAGING_SUFFIX = ".halfbyte-partial"


def new_folder(
    output: PathLike, force: bool, inputs: Iterable[PathLike] = (), size_bytes: int = 0
) -> AbstractContextManager[Path]:
    """Gives an empty folder that becomes `output` if the block ends without an exception.

    Entering checks all that can be checked, so enter before the long work.

    Args:
        force: Replaces a model folder that is there. Other folders are never replaced, unless they are empty.
        inputs: Files and folders that the output must not replace.
        size_bytes: Is compared with the free space.
    """
    return _staged(output, force, inputs, size_bytes, folder=True)


def new_file(
    output: PathLike, force: bool, inputs: Iterable[PathLike] = (), size_bytes: int = 0
) -> AbstractContextManager[Path]:
    """`new_folder` for one file. It gives a path, with the output's name, at which to create it."""
    return _staged(output, force, inputs, size_bytes, folder=False)


@contextmanager
def _staged(
    output: PathLike, force: bool, inputs: Iterable[PathLike], size_bytes: int, folder: bool
) -> Iterator[Path]:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "\0" in os.fspath(output):
        raise ArgumentError(f"output: expected a path, found {output!r}")
    target = Path(os.path.realpath(os.path.expanduser(output)))  # noqa: PTH111, which never raises
    try:
        for kept in inputs:
            if Path(kept).resolve().is_relative_to(target):
                raise ArgumentError(f"output: {target} would replace the input {os.fspath(kept)}")
        _check_place(target, force, folder)
        with _staging_folder(target) as staging:
            if size_bytes > (free := shutil.disk_usage(staging).free):
                sizes = f"about {size_bytes / 1e6:,.0f} MB are needed and {free / 1e6:,.0f} MB are free"
                raise OSError(errno.ENOSPC, f"No space left on device: {sizes}")
            made = staging / "new" / target.name
            (made if folder else made.parent).mkdir(parents=True)
            yield made
            _settle(made, file_mode=made.parent.stat().st_mode & 0o666)
            _check_place(target, force, folder)  # Hours may have passed.
            _move(made, target, aside=staging / "old")
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        foreign = error.filename and _STAGING_SUFFIX not in str(error.filename)
        cause = f"{error.filename}: {error.strerror}" if foreign else error.strerror
        raise OSError(error.errno, f"{cause}; nothing was written to", str(target)) from None


def _check_place(target: Path, force: bool, folder: bool) -> None:
    if not target.exists():
        return
    if not (target.is_dir() if folder else target.is_file()):
        raise ArgumentError(f"output: {target} exists and is not a {'folder' if folder else 'file'}")
    if folder:
        if os.path.ismount(target) or Path.cwd().is_relative_to(target):
            raise ArgumentError(f"output: {target} is in use as a folder; name a new folder inside it")
        if not any(target.iterdir()):
            return
        if not (target / "config.json").exists() or not any(target.glob("*.safetensors")):
            raise ArgumentError(f"output: {target} exists and is no model folder, so it is never replaced")
    if not force:
        raise ArgumentError(f"output: {target} exists; --force (force=True) replaces it")


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """It is locked while in use, so a later run can tell what a killed one left, and remove it."""
    home = next(parent for parent in target.parents if parent.exists())
    prefix = f".{target.name[:40]}."
    for other in home.glob(f"{glob.escape(prefix)}*{_STAGING_SUFFIX}"):
        with suppress(OSError), _opened(other) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    staging = Path(tempfile.mkdtemp(_STAGING_SUFFIX, prefix, home))
    try:
        with _opened(staging) as descriptor:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _settle(made: Path, file_mode: int) -> None:
    """A full disk may show only now. Writers that go through a temporary file leave it private."""
    for path in (*made.rglob("*"), made):
        if path.is_file():
            with suppress(OSError):  # Some file systems have no modes.
                path.chmod(file_mode)
            with _opened(path) as descriptor:
                os.fsync(descriptor)


def _move(made: Path, target: Path, aside: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if target.is_dir():
            target.rename(aside)
        made.replace(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)
