"""From a label table to a row for each image."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from retifuse.datasets import headings
from retifuse.datasets.both_eyes import eye_in, split_eye
from retifuse.datasets.cells import Cells, Table, clean, text_of
from retifuse.datasets.dataset import list_some, parse_split
from retifuse.datasets.dates import UnclearDateError, parse_dates
from retifuse.datasets.header import find_header
from retifuse.datasets.headings import NONE, Places, WantedColumns
from retifuse.errors import RetifuseError
from retifuse.images.formats import SUFFIXES
from retifuse.images.names import identify
from retifuse.images.scan import parse_patient, patient_key
from retifuse.progress import log
from retifuse.tasks import name_key

NO_VALUE = re.compile(
    r"|n/?a|n\.a\.|<na>|nan|nat|null|\\n|-?inf(inity)?|[-?]+|#(n/a|.*[!?])", re.IGNORECASE
)
_SCIENTIFIC = re.compile(r"\d([.,](?P<digits>\d+))?e\+(?P<power>\d\d?)", re.IGNORECASE)
_DITTO = re.compile(r"[\"“”„〃^]|''|-\"-|ditto|(same )?as above", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet shows it; in a DataFrame, from 0
    image: str
    label: str = ""
    patient: str = ""
    eye: str = ""
    date: str = ""
    split: str = ""
    source: str = ""
    targets: dict[str, str] = field(default_factory=dict)  # of further tasks and masks
    others: tuple[str, ...] = ()
    stand_in: str = ""  # see `Case.stand_in`
    overflows: bool = False  # has more cells than the header


class LabelTable(NamedTuple):
    rows: list[Row]
    header: Sequence[str] = ()
    label_heading: str = ""


def read_table(table: Table, columns: WantedColumns) -> LabelTable:
    """Read a row for each image. Eyes become `left` or `right`, and dates become YYYYMMDD."""
    found = find_header(table, columns)
    rows, label_heading, date_heading = [], "", ""
    for eye, header in found.by_eye.items():
        places = _checked_places(table, header, found.body, columns)
        further = [_other_column(table, header, heading) for heading in columns.others]
        targets = _target_places(table, header, found.body, columns)
        eye_rows = list(_rows(found.body, found.first_number, header, places, targets, further))
        _check_patients(table, header, found.body, places, eye_rows, columns)
        if any(columns.by_role().values()) or any(
            name_key(header[at]) != role for role, at in places.items()
        ):
            taken = ", ".join(f"{role} from {found.header[at]!r}" for role, at in places.items())
            log.info("%s: %s", table, taken)
        rows += [replace(row, eye=eye) for row in eye_rows] if eye else eye_rows
        label_heading, date_heading = (
            found.header[places[role]] if role in places else "" for role in ("label", "date")
        )
    rows = _with_eyes(table, rows) if "" in found.by_eye else _of_both_eyes(rows)
    return LabelTable(_with_dates(table, rows, date_heading, columns), found.header, label_heading)


def _other_column(table: Table, header: list[str], heading: str) -> int:
    """Return a column's index. `source` may be absent, and then means the data set's name."""
    is_implied = name_key(heading) == "source" and "source" not in map(name_key, header)
    return len(header) if is_implied else _column(table, header, heading)


def _target_places(table: Table, header: list[str], body: Cells, columns: WantedColumns) -> Places:
    """Find the further tasks' columns. An unrequested `mask_` column must name image files."""
    wanted = headings.target_headings(header, columns)
    places = {target: _column(table, header, heading) for target, heading in wanted.items()}
    return {
        target: at
        for target, at in places.items()
        if target in columns.targets
        or any(_cell(line, at).casefold().endswith(tuple(SUFFIXES)) for line in body)
    }


def _with_eyes(table: Table, rows: list[Row]) -> list[Row]:
    eyes = {cell: eye_in(cell) for cell in dict.fromkeys(row.eye for row in rows)}
    if unknown := [repr(c) for c, eye in eyes.items() if not (eye or NO_VALUE.fullmatch(c))]:
        log.warning(
            "%s: %s does not name an eye. Write right or left.", table, list_some(unknown, 3)
        )
    return [row if row.eye == eyes[row.eye] else replace(row, eye=eyes[row.eye]) for row in rows]


def _with_dates(table: Table, rows: list[Row], heading: str, columns: WantedColumns) -> list[Row]:
    """Parse the dates. Unclear ones are an error only if they must separate a patient's visits.

    That is the case in a table to predict from, or in a column that the user has named.
    """
    if not heading:
        return rows
    dated = [row for row in rows if parse_patient(row.date) and not NO_VALUE.fullmatch(row.date)]
    try:
        dates = parse_dates(dict.fromkeys(row.date for row in dated), heading)
    except UnclearDateError as error:
        number = next(row.number for row in dated if row.date == error.cell)
        message = (
            f"{table} row {number}: {error}. Write dates as 2024-01-31, or state their order in "
            "the heading, as in 'date (dd/mm/yyyy)'."
        )
        visits = {(patient_key(r.patient or identify(r.image).patient), r.date) for r in dated}
        patients = [patient for patient, _ in visits if patient]
        if (columns.date or columns.label == NONE) and len(set(patients)) < len(patients):
            raise RetifuseError(message) from error
        log.warning("%s The dates are not used.", message)
        dates = {}
    return [replace(row, date=dates.get(row.date, "")) for row in rows]


def _of_both_eyes(rows: list[Row]) -> list[Row]:
    """Drop missing eyes, and give the two eyes of a row one patient, even without an id."""
    rows = [row for row in rows if not all(map(NO_VALUE.fullmatch, (row.image, row.label)))]
    firsts = {row.number: row.image for row in reversed(rows)}
    ordered = sorted(rows, key=lambda row: row.number)
    return [replace(row, stand_in=firsts[row.number]) for row in ordered]


def read_name_grade_lines(path: Path) -> list[Row]:
    """Read a table without a header, with lines such as `007-0004-000.jpg 0`."""
    rows = []
    for number, line in enumerate(text_of(path).splitlines(), 1):
        if words := line.strip().rsplit(maxsplit=1):
            rows.append(Row(number, clean(words[0]), clean("".join(words[1:]))))
    return rows


def _checked_places(table: Table, header: list[str], body: Cells, columns: WantedColumns) -> Places:
    places = headings.find_places(header, columns)
    for role, heading in columns.by_role().items():
        if heading or role in places:
            _column(table, header, heading or header[places[role]])
    candidates = [cell for cell in header if headings.is_label_choice(split_eye(cell)[1], columns)]
    if len(candidates) > 1 and not headings.places_of(header, columns.label_choices[0]):
        raise RetifuseError(
            f"{table}: the labels could be in {' or '.join(map(repr, candidates))}. "
            "Choose with --label-column."
        )
    at = places.get("split")
    is_doubtful = at is not None and not columns.split and name_key(header[at]) != "split"
    if is_doubtful and not any(parse_split(_cell(line, places["split"])) for line in body):
        del places["split"]  # a "set" of another kind
    return places


def _rows(
    body: Cells,
    first: int,
    header: Sequence[str],
    places: Places,
    targets: Places,
    further: Sequence[int],
) -> Iterator[Row]:
    above: dict[str, str] = {}
    cells: dict[str, str] = {}
    for number, line in enumerate(body, first):
        if not line:
            continue
        values = {role: _cell(line, at) for role, at in places.items()}
        others = tuple(_cell(line, at) for at in further)
        if any(values.values()):
            dittos = [role for role in above if _is_ditto(role, values[role])]
            above = values | {role: above[role] for role in dittos}
            written = {target: _cell(line, at) for target, at in targets.items()}
            cells = written | {
                key: cell for key, cell in cells.items() if _DITTO.fullmatch(written[key])
            }
            assessed = {
                target: cell for target, cell in cells.items() if not NO_VALUE.fullmatch(cell)
            }
            yield Row(
                number, **above, targets=assessed, others=others, overflows=any(line[len(header) :])
            )


def _is_ditto(role: str, cell: str) -> bool:
    is_same_patient = role == "patient" and cell.casefold() == "same"
    return is_same_patient or (role != "image" and bool(_DITTO.fullmatch(cell)))


def _check_patients(
    table: Table,
    header: list[str],
    body: Cells,
    places: Places,
    rows: list[Row],
    columns: WantedColumns,
) -> None:
    """Raise if patient ids seem to go unread, which would put a patient in two splits."""
    if columns.patient == NONE or all(identify(r.image).patient for r in rows):
        return
    if "patient" in places:
        filled = [at for at, row in enumerate(rows) if row.patient]
        followed = [at + 1 for at in filled if at + 1 < len(rows) and not rows[at + 1].patient]
        is_once_each = len({rows[at].patient for at in filled}) == len(filled)
        if is_once_each and len(followed) >= max(3, 0.6 * len(filled)) and filled[0] == 0:
            raise RetifuseError(
                f"{table} seems to give each patient's id on their first row alone: row "
                f"{rows[followed[0]].number} and others have none. Fill the ids down, and write "
                "`unknown` where there is none."
            )
        return
    for at, heading in enumerate(header if columns.label != NONE else ()):
        values = (_cell(line, at) for line in body)
        if at not in places.values() and headings.may_name_patients(heading, values):
            raise RetifuseError(
                f"{table}: the column {heading!r} may tell which images are of one patient. If it "
                f'does, use --patient-column "{heading}"; otherwise use --patient-column none.'
            )


def _cell(line: list[str], at: int) -> str:
    return line[at] if at < len(line) else ""


def _column(table: Table, header: list[str], heading: str) -> int:
    found = headings.places_of(header, clean(heading))
    if len(found) > 1:
        raise RetifuseError(
            f"{table} has two columns {heading!r}. Rename one; or, if they are the two eyes', head "
            f"them 'right {heading}' and 'left {heading}'."
        )
    if not found:
        known = ", ".join(filter(None, header))
        raise RetifuseError(f"{table} has no column {heading!r}. Its columns are: {known}.")
    return found[0]


def patient_id(cell: str) -> str:
    """Return the id without a spreadsheet's number formatting. Leading zeros stay."""
    text = unicodedata.normalize("NFKC", cell)
    if NO_VALUE.fullmatch(text) or not parse_patient(text):
        return ""
    if re.fullmatch(r"[1-9]\d{0,2}([ ,.']\d{3})+", text):
        return re.sub(r"\D", "", text)
    if _SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def is_rounded(cell: str) -> bool:
    """Return whether a long number has lost digits, as in 1.23E+15."""
    number = _SCIENTIFIC.fullmatch(cell)
    return bool(number and int(number["power"]) > max(10, len(number["digits"] or "")))
