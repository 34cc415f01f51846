"""The cells of a table as a spreadsheet saves it. Every cell stays text."""

import csv
import io
import unicodedata
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from retifuse.errors import RetifuseError

MAX_TABLE_BYTES = 200 * 1024**2
_HEADER_WITHIN = 30  # rows; titles and export details may stand above it

Cells = list[list[str]]


class Grid(NamedTuple):
    top: Cells  # where a header may be
    read: Callable[[], Cells]


def sheets_of(path: Path) -> dict[str, Grid]:
    import openpyxl  # slow to import, and often unneeded

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, data_only=True)
        sheets = {sheet.title: _cells(sheet) for sheet in book.worksheets}
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise RetifuseError(
            f"{path} is not a readable workbook ({error}). Save it again, without a password."
        ) from error
    return {name: Grid(cells[:_HEADER_WITHIN], cells.copy) for name, cells in sheets.items()}


def under_each_separator(path: Path) -> dict[str, Grid]:
    text = text_of(path)

    def top(separator: str) -> Cells:
        lines = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        return [list(map(clean, line)) for line in islice(lines, _HEADER_WITHIN)]

    return {one: Grid(top(one), partial(_split, path, text, one)) for one in ",;\t|"}


def text_of(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    return path.read_text(encoding="utf-8-sig", errors="replace")


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip("\0\u200b\ufeff").strip()


def _split(path: Path, text: str, separator: str) -> Cells:
    lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    cells: Cells = []
    try:
        cells.extend(list(map(clean, line)) for line in lines)
    except csv.Error as error:
        raise RetifuseError(
            f"{path} row {len(cells) + 1} has a stray or unclosed quote ({error}). Correct it."
        ) from error
    return cells


def _cells(sheet: Any) -> Cells:
    cells = [[_as_shown(cell.value, cell.number_format) for cell in row] for row in sheet.rows]
    for merged in sheet.merged_cells.ranges:  # such as one patient id beside both eyes
        top, column = merged.min_row - 1, merged.min_col - 1
        for row in cells[top : merged.max_row]:
            row[column] = cells[top][column]
    return cells


def _as_shown(value: object, number_format: str | None) -> str:
    """A cell's text, with the leading zeros that a format such as 0000 shows."""
    if type(value) in (int, float) and isinstance(value, int | float) and value % 1 == 0:
        width = len(number_format) if number_format and set(number_format) == {"0"} else 0
        return str(int(value)).zfill(width)
    return "" if value is None else clean(str(value))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise RetifuseError(
            f"{path} holds {size:,} bytes and the limit for a table is {MAX_TABLE_BYTES:,}. "
            "Keep only the image, label, patient, eye and split columns."
        )
