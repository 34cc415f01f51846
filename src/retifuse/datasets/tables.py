"""Reading a label table as a spreadsheet saves it. Every cell stays text."""

import csv
import io
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from retifuse.datasets.classes import name_key
from retifuse.datasets.dataset import parse_split
from retifuse.errors import RetifuseError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
MAX_TABLE_BYTES = 200 * 1024**2
_HEADER_WITHIN = 30  # rows; titles and export details may stand above it

_HEADINGS = {  # in order of preference
    "image": "image image_name image_path image_id id_code filename file_name file path",
    "label": "label class diagnosis retinopathy_grade dr_grade grade level",
    "patient": "patient patient_id patientid subject subject_id",
    "eye": "eye laterality",
    "split": "split subset partition set",
}

Cells = list[list[str]]


@dataclass(frozen=True)
class Columns:
    """The headings of a table's columns, where they are not the usual ones."""

    image: str | None = None
    label: str | None = None
    patient: str | None = None
    eye: str | None = None
    split: str | None = None
    others: tuple[str, ...] = ()  # further columns to read, such as a site

    def by_role(self) -> dict[str, str | None]:
        return {role: getattr(self, role) for role in _HEADINGS}


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet shows it
    image: str
    label: str
    patient: str = ""
    eye: str = ""
    split: str = ""
    others: tuple[str, ...] = ()
    overflows: bool = False  # has more cells than the header


class NoHeaderError(RetifuseError):
    """The file has no image and label columns."""


def read_table(path: Path, columns: Columns) -> list[Row]:
    if path.suffix.casefold() in (".xls", ".ods"):
        raise NoHeaderError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    cells, header = (_sheet if path.suffix.casefold() == ".xlsx" else _delimited)(path, columns)
    places = _places(cells[header], columns)
    _check_header(path, cells[header], places, columns)
    if (at := places.get("split")) is not None and not columns.split:
        heading, *values_below = (line[at] for line in cells[header:] if at < len(line))
        if name_key(heading) != "split" and not any(map(parse_split, values_below)):
            del places["split"]  # a "set" of another kind
    rows, further = [], [_column(path, cells[header], heading) for heading in columns.others]
    for number, line in enumerate(cells[header + 1 :], header + 2):
        values = {key: _cell(line, at) for key, at in places.items()}
        others = tuple(_cell(line, at) for at in further)
        _check_encoding(path, number, "".join([*values.values(), *others]))
        if any(values.values()):
            overflows = any(_clean(cell) for cell in line[len(cells[header]) :])
            rows.append(Row(number, **values, others=others, overflows=overflows))
    return rows


def holds_predictions(path: Path) -> bool:
    """A model's own answers have `file` and `label` columns too, and are no truth."""
    with path.open("rb") as file:
        return b"confidence" in (head := file.readline(200)) and b"status" in head


def is_label_table(path: Path) -> bool:
    try:
        return not holds_predictions(path) and bool(read_table(path, Columns()))
    except RetifuseError as error:
        return not isinstance(error, NoHeaderError)


def read_name_grade_lines(path: Path) -> list[Row]:
    """A table without a header, of lines such as `007-0004-000.jpg 0`."""
    rows = []
    for number, line in enumerate(_text(path).splitlines(), 1):
        if words := line.strip().rsplit(maxsplit=1):
            rows.append(Row(number, _clean(words[0]), _clean("".join(words[1:]))))
    return rows


def _text(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _delimited(path: Path, columns: Columns) -> tuple[Cells, int]:
    """The separator is the one under which a header appears."""
    text, tops = _text(path), []
    for separator in ",;\t|":
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
        top = list(islice(csv.reader(io.StringIO(text[:100_000]), **dialect), _HEADER_WITHIN))
        if (header := _find_header(top, columns)) is None:
            tops.append(top)
            continue
        cells: Cells = []
        try:
            cells.extend(csv.reader(io.StringIO(text), strict=True, **dialect))
        except csv.Error as error:
            raise RetifuseError(
                f"{path} row {len(cells) + 1} has a stray or unclosed quote ({error}). Correct it."
            ) from error
        return cells, header
    raise _no_header(path, tops, columns)


def _sheet(path: Path, columns: Columns) -> tuple[Cells, int]:
    sheets = _sheets(path)
    tables = {
        name: (cells, header)
        for name, cells in sheets.items()
        if (header := _find_header(cells, columns)) is not None
    }
    if not tables:
        raise _no_header(path, list(sheets.values()), columns)
    if len(tables) > 1:
        raise RetifuseError(
            f"{path} has labels on several sheets ({', '.join(tables)}). "
            "Put them on one, with a split column if you need it."
        )
    return tables.popitem()[1]


def _sheets(path: Path) -> dict[str, Cells]:
    import openpyxl  # slow to import, and often unneeded

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, data_only=True)
        return {sheet.title: _cells(sheet) for sheet in book.worksheets}
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise RetifuseError(
            f"{path} is not a readable workbook ({error}). Save it again, without a password."
        ) from error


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
    return "" if value is None else str(value)


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip("\0\u200b\ufeff").strip()


def _cell(line: list[str], at: int) -> str:
    return _clean(line[at]) if at < len(line) else ""


def _column(path: Path, header: list[str], heading: str) -> int:
    keys = [name_key(_clean(cell)) for cell in header]
    if (count := keys.count(name_key(_clean(heading)))) > 1:
        raise RetifuseError(f"{path} has two columns {heading!r}. Rename one.")
    if not count:
        raise RetifuseError(
            f"{path} has no column {heading!r}. Its columns are: {', '.join(header)}."
        )
    return keys.index(name_key(_clean(heading)))


def _find_header(cells: Cells, columns: Columns) -> int | None:
    for index, line in enumerate(islice(cells, _HEADER_WITHIN)):
        if {"image", "label"} <= _places(line, columns).keys():
            return index
    return None


def _places(header: list[str], columns: Columns) -> dict[str, int]:
    keys = [name_key(_clean(cell)) for cell in header]
    claimed = {name_key(heading) for heading in columns.by_role().values() if heading}
    places = {}
    for role, heading in columns.by_role().items():
        usual = [key for key in _HEADINGS[role].split() if key not in claimed]
        wanted = [name_key(heading)] if heading else usual
        if found := [keys.index(key) for key in wanted if key in keys]:
            places[role] = found[0]
    return places


def _check_header(path: Path, header: list[str], places: dict[str, int], columns: Columns) -> None:
    keys = [name_key(_clean(cell)) for cell in header]
    for role, heading in columns.by_role().items():
        if heading or role in places:
            _column(path, header, heading or header[places[role]])
    rivals = [key for key in _HEADINGS["label"].split() if key in keys]
    if not columns.label and len(rivals) > 1 and "label" not in rivals:
        raise RetifuseError(
            f"{path}: the labels could be in {' or '.join(rivals)}. Choose with --label-column."
        )


def _no_header(path: Path, readings: list[Cells], columns: Columns) -> NoHeaderError:
    lines = (line for cells in readings for line in islice(cells, _HEADER_WITHIN))
    widest = [cell for cell in max(lines, key=len, default=[]) if cell.strip()]
    if not widest:
        return NoHeaderError(f"{path} is empty. Export the table again.")
    if re.search("[\0\ufffd]", "".join(widest)):
        return NoHeaderError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.')
    return NoHeaderError(
        f"{path} has no header with the columns {columns.image or 'image'!r} and "
        f"{columns.label or 'label'!r}; found: {', '.join(widest)[:200]}. "
        "Rename the columns, or name them with --image-column and --label-column."
    )


def _check_encoding(path: Path, number: int, text: str) -> None:
    if "\ufffd" in text:
        raise RetifuseError(
            f'{path} row {number} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.'
        )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise RetifuseError(
            f"{path} holds {size:,} bytes and the limit for a table is {MAX_TABLE_BYTES:,}. "
            "Keep only the image, label, patient, eye and split columns."
        )
