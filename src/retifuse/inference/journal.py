"""The rows of a long prediction, kept as they come, so that it can go on after a kill."""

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
Mend = Callable[[Named, list[Prediction]], list[Prediction]]


def resumed(
    journal: Path,
    job: str,
    sources: Iterable[Named],
    predict: Callable[[Iterable[Named]], Files],
    mend: Mend,
    tasks: Mapping[Modality, Sequence[Task]],
) -> Files:
    """Each file's rows: from the journal for as long as the files are those it lists, unchanged.

    `job` stands for all else that shapes the rows. `mend` gets a stored file's rows, to complete
    them. The caller deletes the journal when done.
    """
    remaining = iter(sources)
    with journal.open("a+b") as file:
        file.seek(0)
        kept, first_new = 0, list[Named]()
        for source in remaining:
            place = file.tell()
            if (stored := _read(file, _stamp(job, source))) is None:
                file.truncate(place)
                first_new.append(source)
                break
            kept += 1
            yield mend(source, [from_json(row, tasks) for row in stored])
        if kept:
            log.info("Resuming after %d files", kept)
        stamped, new = tee((_stamp(job, one), one) for one in chain(first_new, remaining))
        for (stamp, _), rows in zip(stamped, predict(one for _, one in new), strict=True):
            file.write(json.dumps([stamp, [row.as_json() for row in rows]]).encode() + b"\n")
            file.flush()
            yield rows


def _stamp(job: str, source: Named) -> list[object]:
    case, path = source
    if not isinstance(path, str | os.PathLike):  # nothing shows that an array is the same again
        return [uuid4().hex]
    stamp: list[object] = [job, case.identity()]
    with suppress(OSError, ValueError):
        status = os.stat(path)
        stamp += [status.st_size, status.st_mtime_ns]
    return stamp


def _read(file: BinaryIO, stamp: list[object]) -> list[dict[str, Any]] | None:
    line = file.readline()
    with suppress(ValueError):  # a line that the kill cut short
        stored, rows = json.loads(line)
        if stored == stamp and line.endswith(b"\n"):
            return list(rows)
    return None
