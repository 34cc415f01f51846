"""The CSV tables that retifuse writes. Text that looks like a spreadsheet formula is escaped."""

import csv
import json
import re
from collections.abc import Iterable, KeysView, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from retifuse.files import writing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
PREDICTION_HEADINGS = {"status", "confidence"}  # a label table does not have these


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


def first_headings(path: Path) -> KeysView[str]:
    """Return the headings of one of our tables in order, even after a spreadsheet saved it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(100_000)
    if path.suffix.casefold() == ".jsonl":
        with suppress(ValueError, TypeError):
            return dict.fromkeys(json.loads(line)).keys()
    delimiter = match[0] if (match := re.search("[,;\t]", line)) else ","
    return dict.fromkeys(map(str.strip, next(csv.reader([line], delimiter=delimiter)))).keys()


def holds_predictions(path: Path) -> bool:
    return first_headings(path) >= PREDICTION_HEADINGS
