"""The rows of a long prediction, kept as they come, so that it can go on after a kill."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, tee
from pathlib import Path
from typing import BinaryIO

from retifuse.inference.intake import Named
from retifuse.inference.predictions import Prediction, from_json
from retifuse.progress import log

Files = Iterator[list[Prediction]]
Mend = Callable[[Named, list[Prediction]], list[Prediction]]


def resumed(
    journal: Path,
    job: str,
    sources: Iterable[Named],
    predict: Callable[[Iterable[Named]], Files],
    mend: Mend,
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
            if (rows := _read(file, _stamp(job, source))) is None:
                file.truncate(place)
                first_new.append(source)
                break
            kept += 1
            yield mend(source, rows)
        if kept:
            log.info("Resuming after %d files", kept)
        stamped, new = tee((_stamp(job, one), one) for one in chain(first_new, remaining))
        for (stamp, _), rows in zip(stamped, predict(one for _, one in new), strict=True):
            file.write(json.dumps([stamp, [vars(row) for row in rows]]).encode() + b"\n")
            file.flush()
            yield rows


def _stamp(job: str, source: Named) -> list[object]:
    with suppress(OSError):
        status = os.stat(source[0])
        return [job, source[0], status.st_size, status.st_mtime_ns]
    return [job, source[0]]


def _read(file: BinaryIO, stamp: list[object]) -> list[Prediction] | None:
    line = file.readline()
    with suppress(ValueError):  # a line that the kill cut short
        stored, rows = json.loads(line)
        if stored == stamp and line.endswith(b"\n"):
            return list(map(from_json, rows))
    return None
