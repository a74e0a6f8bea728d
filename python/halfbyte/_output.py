"""Output that appears whole or not at all, and replaces nothing but an earlier output of its kind.

It is written in a hidden folder beside its place, flushed to the disk, and then renamed. Two locks let any
number of threads and processes write at once. One marks a hidden folder as in use, so that only those of
killed writers are removed. The other lets one writer at a time judge and replace what has a name.
"""

import errno
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from halfbyte import _arguments, _model_files
from halfbyte._errors import ArgumentError

PathLike = str | os.PathLike[str]

_STAGING_SUFFIX = ".halfbyte-partial"


@dataclass(frozen=True)
class FileKind:
    """What one writer makes."""

    name: str
    recognizes: Callable[[Path], bool]


def new_folder(
    output: PathLike, force: bool, inputs: Iterable[PathLike] = (), size_bytes: int = 0
) -> AbstractContextManager[Path]:
    """Gives an empty folder that becomes the quantized model `output` if the block ends without an exception.

    Entering checks all that can be checked, so enter before the long work.

    Args:
        force: Replaces an earlier result of `quantize`. Other folders are never replaced, unless empty.
        inputs: Files, and folders of files, that the output must not replace under any of their names.
        size_bytes: Is compared with the free space.
    """
    return _staged(_Place(output, force, inputs, None), size_bytes)


def new_file(
    output: PathLike, kind: FileKind, force: bool, inputs: Iterable[PathLike] = (), size_bytes: int = 0
) -> AbstractContextManager[Path]:
    """`new_folder` for one file. It gives a path, with the output's name, at which to create it.

    `force` replaces a file of this kind, or an empty one.
    """
    return _staged(_Place(output, force, inputs, kind), size_bytes)


def check_file(output: PathLike, kind: FileKind, force: bool) -> None:
    """Raises if `new_file` would refuse what is at `output` now."""
    _Place(output, force, (), kind).check()


class _Place:
    """Where an output goes, and what it may replace there. Without a `kind` it is a model folder."""

    def __init__(
        self, output: PathLike, force: bool, inputs: Iterable[PathLike], kind: FileKind | None
    ) -> None:
        self.path = _real_path(_arguments.path("output", output))
        self.kind = kind
        self._force = force
        self._inputs = [_real_path(kept) for kept in inputs]

    def check(self) -> None:
        path, kind = self.path, self.kind
        if not path.exists():
            return
        if not (path.is_file() if kind else path.is_dir()):
            raise ArgumentError(f"output: {path} exists and is not a {'file' if kind else 'folder'}")
        if kind:
            self._spare(self._inputs, [path])
            objection = f"is no {kind.name}" if path.stat().st_size and not kind.recognizes(path) else None
        else:
            if os.path.ismount(path) or Path.cwd().is_relative_to(path):
                raise ArgumentError(f"output: {path} is in use as a folder; name a new folder inside it")
            if not (held := _model_files.entries(path)):
                return
            sources = [kept for kept in self._inputs if kept.is_dir()]
            files = [file for source in sources for file in _model_files.entries(source).values()]
            self._spare([*self._inputs, *filter(os.path.isfile, files)], [path, *held.values()])
            objection = _model_files.unlike_quantize_output(path, sources)
        if objection:
            raise ArgumentError(f"output: {path} exists and {objection}, so it is never replaced")
        if not self._force:
            raise ArgumentError(f"output: {path} exists; --force (force=True) replaces it")

    def _spare(self, inputs: list[Path], replaced: list[Path]) -> None:
        identities = set(map(_identity, replaced)) - {None}
        for kept in inputs:
            if _identity(kept) in identities:
                raise ArgumentError(f"output: {self.path} would replace the input {kept}")

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Waits for the other writers to this name, and checks what they have left."""
        digest = hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:16]
        lock = self.path.parent / f".{digest}{_STAGING_SUFFIX}.lock"
        while True:
            with _locked(lock, wait=True) as held:
                if held:
                    try:
                        self.check()
                        yield
                    finally:
                        lock.unlink(missing_ok=True)
                    return


def _real_path(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111, which never raises


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of one file: links of both kinds, and other mounts."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def _staged(place: _Place, size_bytes: int) -> Iterator[Path]:
    target = place.path
    try:
        home = next((parent for parent in target.parents if parent.exists()), target)
        prefix = f".{target.name[:40]}."
        _remove_abandoned(home, prefix)
        if target.exists():
            with place.reserved():
                pass
        with _staging_folder(home, prefix) as staging:
            if size_bytes > (free := shutil.disk_usage(staging).free):
                sizes = f"about {size_bytes / 1e6:,.0f} MB are needed and {free / 1e6:,.0f} MB are free"
                raise OSError(errno.ENOSPC, f"No space left on device: {sizes}")
            made = staging / "new" / target.name
            made.parent.mkdir()
            if not place.kind:
                made.mkdir()
            yield made
            _settle(made, file_mode=made.parent.stat().st_mode & 0o666)
            target.parent.mkdir(parents=True, exist_ok=True)
            with place.reserved():  # Hours may have passed.
                _move(staging, target)
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        foreign = error.filename and _STAGING_SUFFIX not in str(error.filename)
        cause = f"{error.filename}: {error.strerror}" if foreign else error.strerror
        raise OSError(error.errno, f"{cause}; nothing was written to", str(target)) from None


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[bool]:
    """Creates and locks a file. Gives False if its last holder has removed it meanwhile."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)  # NFS locks only for writers.
    try:
        if wait:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        yield _identity(path) == (status.st_dev, status.st_ino)
    finally:
        with suppress(OSError):  # Closing would not do, if a forked child has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _remove_abandoned(home: Path, prefix: str) -> None:
    for staging in home.glob(f"{glob.escape(prefix)}*{_STAGING_SUFFIX}"):
        if not staging.is_symlink():
            with suppress(OSError), _locked(staging / "lock", wait=False) as held:
                if held:
                    _remove(staging)
            with suppress(OSError):  # NFS keeps the folder for as long as its lock file is open.
                staging.rmdir()


@contextmanager
def _staging_folder(home: Path, prefix: str) -> Iterator[Path]:
    """Until it is locked, another writer may take it for abandoned. Then a new one is made."""
    while True:
        staging = Path(tempfile.mkdtemp(_STAGING_SUFFIX, prefix, home))
        held = False
        try:
            with _locked(staging / "lock", wait=True) as held:
                if held:
                    yield staging
                    return
        except FileNotFoundError:
            if held:
                raise
        finally:
            with suppress(OSError):
                _remove(staging)


def _remove(staging: Path) -> None:
    _put_back(staging)
    shutil.rmtree(staging, ignore_errors=True)


def _put_back(staging: Path) -> None:
    """The folder that a writer had moved aside, if it was stopped before the new one took that place."""
    for old in staging.glob("old/*"):
        if (staging / "new" / old.name).exists() and not (staging.parent / old.name).exists():
            old.rename(staging.parent / old.name)


def _settle(made: Path, file_mode: int) -> None:
    """A full disk may show only now. Writers that go through a temporary file leave it private."""
    for path in (*made.rglob("*"), made):
        if path.is_file():
            with suppress(OSError):  # Some file systems have no modes.
                path.chmod(file_mode)
            with path.open("rb") as file:
                os.fsync(file)


def _move(staging: Path, target: Path) -> None:
    try:
        if target.is_dir():
            (staging / "old").mkdir()
            target.rename(staging / "old" / target.name)
        (staging / "new" / target.name).replace(target)
    finally:
        _put_back(staging)
