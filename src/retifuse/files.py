"""Atomic writes and locks, so that a crash, a full disk or a second command loses no data."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from retifuse.errors import RetifuseError

StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"


def hidden_beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is complete and on disk."""
    scratch = hidden_beside(path, PARTIAL_SUFFIX)
    with _errors_naming(path, scratch):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            _sync_file(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move to the locked `folder` once all are complete."""
    with _scratch_folder(folder / PARTIAL_SUFFIX, folder) as scratch:
        yield scratch
        for path in [path for path in scratch.rglob("*") if path.is_file()]:
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once it is complete. Nothing is overwritten."""
    place = path.resolve()
    with claimed_name(place):
        if path.is_file() or any(path.glob("*")):
            raise RetifuseError(f"{path} is in use. Choose a new or empty folder with -o.")
        with _scratch_folder(hidden_beside(place, PARTIAL_SUFFIX), path) as scratch:
            yield scratch
            for file in scratch.iterdir():
                _sync_file(file)
            if place.exists():
                place.rmdir()
            scratch.rename(place)
            sync_folder(place.parent)


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """Write UTF-8 text atomically. File names that are not valid Unicode are escaped."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        yield stream


def write_json(path: Path, content: object) -> None:
    with writing(path) as stream:
        json.dump(content, stream, indent=2, ensure_ascii=False, allow_nan=False)
        stream.write("\n")


def has_json_keys(path: Path, keys: Iterable[str]) -> bool:
    """Return whether the file is a JSON object with these keys."""
    with suppress(ValueError, OSError):
        content = json.loads(path.read_bytes())
        return isinstance(content, dict) and content.keys() >= set(keys)
    return False


@contextmanager
def claimed_folder(folder: Path) -> Iterator[None]:
    """Lock a folder against other commands. The lock file may remain afterwards."""
    with _locked(folder / LOCK_FILE, folder):
        yield


@contextmanager
def claimed_name(path: Path) -> Iterator[None]:
    """Lock a file or folder name against other commands, and delete the lock file afterwards."""
    lock_file = hidden_beside(path, LOCK_FILE)
    with _locked(lock_file, path):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows it is open, and filelock deletes it
                lock_file.unlink()


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to disk. Windows has no such call, and does not need it."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _locked(lock_file: Path, subject: Path) -> Iterator[None]:
    """Hold a lock, or raise if it is taken. The system releases it if the process is killed."""
    from filelock import FileLock, Timeout  # slow to import, and often unneeded

    with ExitStack() as stack:
        with _errors_naming(subject, lock_file):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock_file).acquire(blocking=False))
            except Timeout:
                raise RetifuseError(
                    f"Another command is writing to {subject}. Let it finish, or write elsewhere."
                ) from None
        yield


@contextmanager
def _scratch_folder(scratch: Path, subject: Path) -> Iterator[Path]:
    shutil.rmtree(scratch, ignore_errors=True)  # left by an interrupted command
    with _errors_naming(subject, scratch):
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _errors_naming(path: Path, scratch: Path) -> Iterator[None]:
    """Make an `OSError` name the user's `path`, and not the hidden scratch file."""
    try:
        yield
    except OSError as error:
        named = Path(os.path.abspath(str(error.filename2 or error.filename or scratch)))
        if error.errno and named.is_relative_to(os.path.abspath(scratch)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
