"""From a label table to a row for each image."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from retifuse.datasets import headings
from retifuse.datasets.cells import Cells, Grid, clean, sheets_of, text_of, under_each_separator
from retifuse.datasets.dataset import parse_split
from retifuse.datasets.headings import NONE, Places, WantedColumns
from retifuse.errors import RetifuseError
from retifuse.images.names import identify
from retifuse.images.scan import parse_patient
from retifuse.progress import log
from retifuse.tasks import name_key

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
NO_VALUE = re.compile(r"|n/?a|nan|null|-?inf(inity)?|[-?]+|#(n/a|.*[!?])", re.IGNORECASE)
_SCIENTIFIC = re.compile(r"\d([.,](?P<digits>\d+))?e\+(?P<power>\d\d?)", re.IGNORECASE)
_DITTO = re.compile(r"[\"“”„〃^]|''|-\"-|ditto|(same )?as above", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet shows it
    image: str
    label: str = ""
    patient: str = ""
    eye: str = ""
    split: str = ""
    source: str = ""
    targets: dict[str, str] = field(default_factory=dict)  # of further tasks and masks
    others: tuple[str, ...] = ()
    stand_in: str = ""  # as in a `Case`
    overflows: bool = False  # has more cells than the header


class LabelTable(NamedTuple):
    rows: list[Row]
    header: Sequence[str] = ()
    label_heading: str = ""


class NoHeaderError(RetifuseError):
    """The file has no image and label columns."""


def read_table(path: Path, columns: WantedColumns) -> LabelTable:
    cells, at = _find_table(path, columns)
    body, rows, readings = cells[at + 1 :], [], headings.readings(cells[at], columns)
    for eye, header in readings.items():
        places = _checked_places(path, header, body, columns)
        further = [_other_column(path, header, heading) for heading in columns.others]
        targets = headings.target_places(header, columns)
        own = list(_rows(path, body, at + 2, places, targets, further, len(header)))
        _check_patients(path, header, body, places, own, columns)
        if any(columns.by_role().values()) or any(
            name_key(header[p]) != role for role, p in places.items()
        ):
            taken = ", ".join(f"{role} from {cells[at][p]!r}" for role, p in places.items())
            log.info("%s: %s", path, taken)
        rows += [replace(row, eye=eye) for row in own] if eye else own
    label_heading = header[places["label"]] if "label" in places else ""
    return LabelTable(rows if "" in readings else _of_both_eyes(rows), cells[at], label_heading)


def _other_column(path: Path, header: list[str], heading: str) -> int:
    """Without a column of its own, `source` is the data set's name."""
    is_implied = name_key(heading) == "source" and "source" not in map(name_key, header)
    return len(header) if is_implied else _column(path, header, heading)


def _of_both_eyes(rows: list[Row]) -> list[Row]:
    """An eye may be missing. The eyes of a row are one patient's, with or without an id."""
    rows = [row for row in rows if not all(map(NO_VALUE.fullmatch, (row.image, row.label)))]
    firsts = {row.number: row.image for row in reversed(rows)}
    ordered = sorted(rows, key=lambda row: row.number)
    return [replace(row, stand_in=firsts[row.number]) for row in ordered]


def read_name_grade_lines(path: Path) -> list[Row]:
    """A table without a header, of lines such as `007-0004-000.jpg 0`."""
    rows = []
    for number, line in enumerate(text_of(path).splitlines(), 1):
        if words := line.strip().rsplit(maxsplit=1):
            rows.append(Row(number, clean(words[0]), clean("".join(words[1:]))))
    return rows


def _find_table(path: Path, columns: WantedColumns) -> tuple[Cells, int]:
    """The cells and the header's place: on the one sheet, or under the separator, that has one."""
    if path.suffix.casefold() in (".xls", ".ods"):
        raise NoHeaderError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    is_workbook = path.suffix.casefold() == ".xlsx"
    grids = sheets_of(path) if is_workbook else under_each_separator(path)
    found: dict[str, int] = {}
    for name, grid in grids.items():
        for at, line in enumerate(grid.top):
            if headings.readings(line, columns):
                found[name] = at
                break
    if not found:
        raise _no_header(path, list(grids.values()), columns)
    if is_workbook and len(found) > 1:
        raise RetifuseError(
            f"{path} has labels on several sheets ({', '.join(found)}). "
            "Put them on one, with a split column if you need it."
        )
    name = next(iter(found))
    return grids[name].read(), found[name]


def _checked_places(path: Path, header: list[str], body: Cells, columns: WantedColumns) -> Places:
    places = headings.find_places(header, columns)
    for role, heading in columns.by_role().items():
        if heading or role in places:
            _column(path, header, heading or header[places[role]])
    if not columns.label and (rivals := headings.label_rivals(header, columns)):
        raise RetifuseError(
            f"{path}: the labels could be in {' or '.join(rivals)}. Choose with --label-column."
        )
    at = places.get("split")
    is_doubtful = at is not None and not columns.split and name_key(header[at]) != "split"
    if is_doubtful and not any(parse_split(_cell(line, places["split"])) for line in body):
        del places["split"]  # a "set" of another kind
    return places


def _rows(
    path: Path,
    body: Cells,
    first: int,
    places: Places,
    targets: Places,
    further: Sequence[int],
    width: int,
) -> Iterator[Row]:
    above: dict[str, str] = {}
    for number, line in enumerate(body, first):
        values = {role: _cell(line, at) for role, at in places.items()}
        others = tuple(_cell(line, at) for at in further)
        if "\ufffd" in "".join([*values.values(), *others]):
            raise RetifuseError(
                f'{path} row {number} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.'
            )
        if any(values.values()):
            dittos = [role for role in above if _is_ditto(role, values[role])]
            above = values | {role: above[role] for role in dittos}
            cells = {target: _cell(line, at) for target, at in targets.items()}
            assessed = {
                target: cell for target, cell in cells.items() if not NO_VALUE.fullmatch(cell)
            }
            yield Row(number, **above, targets=assessed, others=others, overflows=any(line[width:]))


def _is_ditto(role: str, cell: str) -> bool:
    is_same_patient = role == "patient" and cell.casefold() == "same"
    return is_same_patient or (role != "image" and bool(_DITTO.fullmatch(cell)))


def _check_patients(
    path: Path,
    header: list[str],
    body: Cells,
    places: Places,
    rows: list[Row],
    columns: WantedColumns,
) -> None:
    """Patient ids that went unread would put one person on both sides of a split."""
    if columns.patient == NONE or all(identify(r.image).patient for r in rows):
        return
    if "patient" in places:
        filled = [at for at, row in enumerate(rows) if row.patient]
        followed = [at + 1 for at in filled if at + 1 < len(rows) and not rows[at + 1].patient]
        is_once_each = len({rows[at].patient for at in filled}) == len(filled)
        if is_once_each and len(followed) >= max(3, 0.6 * len(filled)) and filled[0] == 0:
            raise RetifuseError(
                f"{path} seems to give each patient's id on their first row alone: row "
                f"{rows[followed[0]].number} and others have none. Fill the ids down, and write "
                "`unknown` where there is none."
            )
        return
    for at, heading in enumerate(header):
        values = (_cell(line, at) for line in body)
        if at not in places.values() and headings.may_name_patients(heading, values):
            raise RetifuseError(
                f"{path}: the column {heading!r} may tell which images are of one patient. If it "
                f'does, say --patient-column "{heading}"; if none does, --patient-column none.'
            )


def _cell(line: list[str], at: int) -> str:
    return line[at] if at < len(line) else ""


def _column(path: Path, header: list[str], heading: str) -> int:
    keys, key = [name_key(cell) for cell in header], name_key(clean(heading))
    if keys.count(key) > 1:
        raise RetifuseError(
            f"{path} has two columns {heading!r}. Rename one; or, if they are the two eyes', head "
            f"them 'right {heading}' and 'left {heading}'."
        )
    if key not in keys:
        raise RetifuseError(
            f"{path} has no column {heading!r}. Its columns are: {', '.join(header)}."
        )
    return keys.index(key)


def _no_header(path: Path, grids: Sequence[Grid], columns: WantedColumns) -> NoHeaderError:
    lines = (list(filter(None, line)) for grid in grids for line in grid.top)
    likeliest = max(
        lines, key=lambda line: (len(headings.find_places(line, columns)), len(line)), default=[]
    )
    if not likeliest:
        return NoHeaderError(f"{path} is empty. Export the table again.")
    if re.search("[\0\ufffd]", "".join(likeliest)):
        return NoHeaderError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.')
    found = headings.find_places(likeliest, columns)
    lacking = [role for role in ("image", "label") if role not in found]
    names = " and ".join(repr(getattr(columns, role) or role) for role in lacking)
    return NoHeaderError(
        f"{path} has no header with {names}; found: {', '.join(likeliest)[:200]}. Rename a "
        f"column, or name it with {' and '.join(f'--{role}-column' for role in lacking)}."
    )


def patient_id(cell: str) -> str:
    """The id without the dress that a spreadsheet gives to numbers. Leading zeros stay."""
    text = unicodedata.normalize("NFKC", cell)
    if NO_VALUE.fullmatch(text) or not parse_patient(text):
        return ""
    if re.fullmatch(r"[1-9]\d{0,2}([ ,.']\d{3})+", text):
        return re.sub(r"\D", "", text)
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def is_rounded(cell: str) -> bool:
    """Whether a long number has lost digits, as in 1.23E+15."""
    number = _SCIENTIFIC.fullmatch(cell)
    return bool(number and int(number["power"]) > max(10, len(number["digits"] or "")))
