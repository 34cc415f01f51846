"""Writing results so that a kill loses nothing and a spreadsheet runs nothing."""

import csv
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from retifuse.errors import RetifuseError

StrPath = str | os.PathLike[str]

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once it is complete. Nothing is overwritten."""
    if path.is_file() or any(path.glob("*")):
        raise RetifuseError(f"{path} is in use. Choose a new or empty folder with -o.")
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():
            path.rmdir()
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def exclusive(lock_file: Path, refusal: str) -> Iterator[None]:
    """Keeps other processes out. The system frees the lock after a kill."""
    from filelock import FileLock, Timeout  # slow to import, and often unneeded

    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise RetifuseError(refusal) from None
    with lock:
        yield


def sync_folder(folder: Path) -> None:
    """Makes a new name in it outlast a power cut. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """`replacing` for UTF-8 text. File names that are not Unicode come out escaped."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        yield stream


def write_json(path: Path, content: object) -> None:
    with writing(path) as stream:
        json.dump(content, stream, indent=2, ensure_ascii=False, allow_nan=False)
        stream.write("\n")


def write_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_as_cell, columns))
    for row in rows:
        writer.writerow(_as_cell(row[column]) for column in columns)


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with writing(path) as stream:
        write_csv(stream, list(rows[0]), rows)


def _as_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.startswith(FORMULA_STARTS):
        return f"'{value}"
    return value
