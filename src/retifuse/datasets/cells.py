"""The cells of a text table, a workbook or a DataFrame. Every cell becomes text."""

import csv
import io
import sys
import unicodedata
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

from retifuse.errors import RetifuseError, cause_of

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_TABLE_BYTES = 200 * 1024**2
_HEADER_WITHIN = 30  # rows; titles and export details may stand above it
_EXACT_DIGITS = 15  # the digits that a float, and so a spreadsheet, always keeps
# The encodings that spreadsheets save. With more candidates, a wrong one often fits best:
# cp1250 is absent because most French, Spanish and Portuguese tables would be read as cp1250.
_ENCODINGS = "utf_8 utf_16 utf_16_le utf_32 cp1252 cp1251 cp932 gb18030 cp949 cp950".split()

Cells = list[list[str]]


class DataFrame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Any: ...


@dataclass(frozen=True)
class Table:
    """A table's file, or a DataFrame, which stands for a file in the working directory."""

    path: Path
    frame: DataFrame | None = None

    def __str__(self) -> str:
        return str(self.path)


class Grid(NamedTuple):
    top: Cells  # where a header may be
    read: Callable[[], Cells]
    first_number: int = 1  # of its first row, as the user sees it


def is_dataframe(value: object) -> TypeGuard[DataFrame]:
    """Test the type without an import: if the value is a DataFrame, its library is loaded."""
    libraries = filter(None, map(sys.modules.get, ("pandas", "polars")))
    return any(isinstance(value, library.DataFrame) for library in libraries)


def grids_of(table: Table) -> dict[str, Grid]:
    """Return a grid for each sheet of a workbook, or for each possible separator of a text."""
    if table.frame is not None:
        cells = _frame_cells(table.frame)
        return {"": Grid(cells[:1], cells.copy, first_number=-1)}
    if table.path.suffix.casefold() in WORKBOOK_SUFFIXES:
        sheets = _sheets(table.path).items()
        return {name: Grid(cells[:_HEADER_WITHIN], cells.copy) for name, cells in sheets}
    text = text_of(table.path)

    def top(separator: str) -> Cells:
        lines = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        return [list(map(clean, line)) for line in islice(lines, _HEADER_WITHIN)]

    return {mark: Grid(top(mark), partial(_split, table.path, text, mark)) for mark in ",;\t|"}


def text_of(path: Path) -> str:
    from charset_normalizer import from_bytes  # slow to import, and often unneeded

    _check_size(path, path.stat().st_size)
    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1)
    best = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None:
        raise RetifuseError(f'{path} is not text in a known encoding. Save it as "CSV UTF-8".')
    return str(best).replace("\r\n", "\n").replace("\r", "\n")


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip("\0\x1a\u200b\ufeff").strip()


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


def _sheets(path: Path) -> dict[str, Cells]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _check_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            with_merges = path.suffix.casefold() != ".ods"
            return {name: _sheet_cells(book, name, with_merges) for name in book.sheet_names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise RetifuseError(
            f"{path} is not a readable workbook ({cause_of(error)}). Save it again, without a "
            "password and without cells far outside the table."
        ) from error


def _sheet_cells(book: "CalamineWorkbook", name: str, with_merges: bool) -> Cells:
    sheet = book.get_sheet_by_name(name, load_merged_cells=with_merges)
    lines = sheet.to_python(skip_empty_area=False)
    cells = [list(map(_as_text, line)) if line.count("") < len(line) else [] for line in lines]
    # A cell that is merged down, such as one patient id beside both eyes, belongs to each row.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if with_merges else ():
        if top < len(cells) and column < len(cells[top]):
            for line in filter(None, cells[top : bottom + 1]):
                line[column] = cells[top][column]
    return cells


def _frame_cells(frame: Any) -> Cells:
    if hasattr(type(frame), "iter_rows"):  # Polars
        return [list(map(_as_text, line)) for line in (frame.columns, *frame.iter_rows())]
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    header = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in frame]
    lines = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return [list(map(_as_text, line)) for line in (header, *lines)]


def _as_text(value: object) -> str:
    """Convert a cell to text. A whole number loses the `.0` that a column of floats gave it."""
    if isinstance(value, str):
        return clean(value)
    if value is None or (isinstance(value, Real) and value != value):
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral) and value % 1 == 0:
        number = float(value)
        return f"{number:.0f}" if abs(number) < 10**_EXACT_DIGITS else f"{number:.5E}"
    return ";".join(map(_as_text, value)) if isinstance(value, list) else clean(str(value))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise RetifuseError(
            f"{path} holds {size:,} bytes and the limit for a table is {MAX_TABLE_BYTES:,}. "
            "Keep only the image, label, patient, eye and split columns."
        )
