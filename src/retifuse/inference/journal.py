"""A journal of finished rows, from which an interrupted prediction resumes."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, tee
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from retifuse.images.scan import Modality
from retifuse.inference.predictions import Prediction, from_json
from retifuse.inference.sources import Named
from retifuse.progress import log
from retifuse.tasks import Task

Files = Iterator[list[Prediction]]
Complete = Callable[[Named, list[Prediction]], list[Prediction]]


def resumed(
    journal: Path,
    job: str,
    sources: Iterable[Named],
    predict: Callable[[Iterable[Named]], Files],
    complete: Complete,
    tasks: Mapping[Modality, Sequence[Task]],
) -> Files:
    """Yield each file's rows, from the journal while the files match it, and then newly predicted.

    `job` identifies the models and options. `complete` finishes the rows that come from the
    journal. The caller deletes the journal at the end.
    """
    remaining = iter(sources)
    with journal.open("a+b") as file:
        file.seek(0)
        kept, first_new = 0, list[Named]()
        for source in remaining:
            offset = file.tell()
            if (stored := _read(file, _stamp(job, source))) is None:
                file.truncate(offset)
                first_new.append(source)
                break
            kept += 1
            yield complete(source, [from_json(row, tasks) for row in stored])
        if kept:
            log.info("Resuming after %d files", kept)
        stamped, new = tee((_stamp(job, item), item) for item in chain(first_new, remaining))
        for (stamp, _), rows in zip(stamped, predict(item for _, item in new), strict=True):
            file.write(json.dumps([stamp, [row.as_json() for row in rows]]).encode() + b"\n")
            file.flush()
            yield rows


def _stamp(job: str, source: Named) -> list[object]:
    case, path = source
    if not isinstance(path, str | os.PathLike):  # an array cannot be recognised in a later run
        return [uuid4().hex]
    stamp: list[object] = [job, case.identity()]
    with suppress(OSError, ValueError):
        status = os.stat(path)
        stamp += [status.st_size, status.st_mtime_ns]
    return stamp


def _read(file: BinaryIO, stamp: list[object]) -> list[dict[str, Any]] | None:
    line = file.readline()
    with suppress(ValueError):  # the interruption may have cut the line short
        stored, rows = json.loads(line)
        if stored == stamp and line.endswith(b"\n"):
            return list(rows)
    return None
