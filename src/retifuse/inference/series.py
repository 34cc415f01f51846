"""Joining the files of a DICOM series, one for each B-scan, into a volume."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from retifuse.inference.postprocessing import with_doubt
from retifuse.inference.predictions import Prediction
from retifuse.inference.volumes import summarise_volume

T = TypeVar("T")

_FILES_BETWEEN_SLICES = 4096  # how long to wait for more slices from another folder
_NUMBERING_BLOCK = 1000  # some devices number a series from 1001, the next from 2001, and so on


@dataclass
class _Group(Generic[T]):
    key: tuple[str, ...] | None  # None for a file that stands alone
    files: dict[tuple[int, ...], tuple[T, list[Prediction]]] = field(default_factory=dict)
    folder: str = ""  # the folder of its latest file
    last: int = 0  # that file's number in the job


def join_series(
    files: Iterable[tuple[T, list[Prediction]]],
) -> Iterator[tuple[T, list[Prediction]]]:
    """Yield each source with its rows, joining each series at the position of its first file.

    A series has a row for each slice, in order, and then a summary. Its source is the first
    slice's.
    """
    queue: deque[_Group[T]] = deque()
    awaited: dict[tuple[str, ...] | None, _Group[T]] = {}
    for number, (source, rows) in enumerate(files):
        row, key = rows[0], series_key(rows)
        group = awaited.get(key)
        if not group or row.position in group.files:  # a repeated position starts another copy
            queue.append(group := _Group(key))
            if key:
                awaited[key] = group
        group.files[row.position] = source, rows
        group.folder, group.last = os.path.dirname(row.file), number
        while queue:
            first = queue[0]
            if awaited.get(first.key) is first:
                if first.folder == group.folder or number - first.last < _FILES_BETWEEN_SLICES:
                    break
                del awaited[first.key]
            yield from _joined(queue.popleft())
    for group in queue:
        yield from _joined(group)


def series_key(rows: list[Prediction]) -> tuple[str, ...] | None:
    """What the files of one volume share. None if a file with these rows cannot be a slice."""
    row, *others = rows
    if others or not row.series or row.modality == "fundus" or row.role != "picture":
        return None
    return row.series, row.patient, row.case.issuer, row.eye, row.date


def _joined(group: _Group[T]) -> Iterator[tuple[T, list[Prediction]]]:
    files = list(group.files.values())
    orders = [
        numbers for numbers in zip(*group.files, strict=True) if len(set(numbers)) == len(files)
    ]
    if len(files) == 1 or not orders or all(rows[0].modality != "oct" for _, rows in files):
        yield from ((source, _unjoined(rows) if group.key else rows) for source, rows in files)
        return
    start = min(orders[0])
    step = math.gcd(*(number - start for number in orders[0]))
    # A complete series starts at 0, at 1 or at its step.
    first = 1 + max(0, start % _NUMBERING_BLOCK - 1) // step
    stated = max(rows[0].series_length for _, rows in files)
    if len(files) <= stated < first + (max(orders[0]) - start) // step:
        first = 1  # numbers past the stated count go on from an earlier series
    ordered = sorted(zip(orders[0], files, strict=True))
    slices = [
        replace(row, case=replace(row.case, frame=first + (number - start) // step), role="slice")
        for number, (_, (row,)) in ordered
    ]
    length = max(int(slices[-1].frame or 0), stated)
    yield ordered[0][1][0], [*slices, summarise_volume(slices, length)]


def _unjoined(rows: list[Prediction]) -> list[Prediction]:
    """Do not clear a single B-scan whose header says that it is one of several."""
    (row,) = rows
    note = f"this is only 1 of {row.series_length} slices; an incomplete volume is not cleared"
    return [with_doubt(row, note)] if row.series_length > 1 else rows
