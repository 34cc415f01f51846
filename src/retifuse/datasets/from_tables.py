"""A data set from one label table, or from the tables of a public layout."""

import os
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from retifuse.datasets.cells import Table
from retifuse.datasets.dataset import Case, Dataset, Problem, list_some, parse_split
from retifuse.datasets.derived_tasks import TYPO_ROWS
from retifuse.datasets.header import NoHeaderError
from retifuse.datasets.headings import NONE, WantedColumns
from retifuse.datasets.layouts import TABLE_LAYOUTS, SplitTable, TableLayout
from retifuse.datasets.locator import Locator
from retifuse.datasets.tables import (
    NO_VALUE,
    LabelTable,
    Row,
    is_rounded,
    patient_id,
    read_name_grade_lines,
    read_table,
)
from retifuse.progress import log
from retifuse.tasks import MASK_PREFIX, NOT_ASSESSED, name_key


def from_table(table: Table, columns: WantedColumns) -> Dataset:
    path = table.path
    for layout in TABLE_LAYOUTS:
        for known in layout.tables if layout.grades else ():
            if fnmatch(path.name, known.pattern) and (read := _layout_table(path, layout, columns)):
                return _from_layout(layout, path, [(path, known, read)], columns)
    read = read_table(table, columns)
    dataset = _empty_dataset(path, "label table", read)
    _add_rows(dataset, path, read.rows, [path.parent], path.parent, columns)
    return dataset


def listed_cases(table: Table) -> list[Case]:
    """Return the images of a table that needs no labels, in its order, even missing ones."""
    dataset = from_table(table, WantedColumns(label=NONE, split=NONE, source=NONE))
    dataset.require_sound(tolerate=["missing_file"])
    if not dataset.cases:
        dataset.require_sound()
    cases = sorted((*dataset.cases, *dataset.missing), key=lambda case: int(case.row.split()[-1]))
    return [replace(case, name=str(case.path), targets={}) for case in cases]


def from_public_tables(root: Path, folder: Path, columns: WantedColumns) -> Dataset | None:
    """Return the public data set whose tables are in `folder`, or None."""
    for layout in TABLE_LAYOUTS:
        found = [
            (path, table, read)
            for table in layout.tables
            for path in sorted(folder.glob(table.pattern))
            if path.is_file() and not path.name.startswith(".")
            if (read := _layout_table(path, layout, columns))
        ]
        if len(found) >= (1 if layout.grades else 2):
            return _from_layout(layout, root, found, columns)
    return None


def _layout_table(path: Path, layout: TableLayout, columns: WantedColumns) -> LabelTable | None:
    """Read a layout's table. Return None if only the file's name matches the layout."""
    if not layout.has_header:
        rows = read_name_grade_lines(path)
        return LabelTable(rows) if rows and rows[0].label.isdigit() else None
    image = layout.image_column or columns.image
    targets = {
        key: layout.aliases.get(name_key(heading), heading)
        for key, heading in columns.targets.items()
    }
    choices = tuple(
        name_key(layout.aliases.get(heading, heading)) for heading in columns.label_choices
    )
    label = columns.label and layout.aliases.get(name_key(columns.label), columns.label)
    try:
        read = read_table(
            Table(path),
            replace(columns, image=image, label=label, label_choices=choices, targets=targets),
        )
    except NoHeaderError:
        return None
    return read if read.rows else None


def _empty_dataset(source: Path, layout: str, table: LabelTable) -> Dataset:
    return Dataset(
        source=source,
        layout=layout,
        cases=[],
        columns=list(filter(None, table.header)),
        label_heading=table.label_heading,
    )


def _from_layout(
    layout: TableLayout,
    source: Path,
    found: list[tuple[Path, SplitTable, LabelTable]],
    columns: WantedColumns,
) -> Dataset:
    # Other data sets borrow these file names, so the heading and the labels must fit too.
    first, labels = found[0][2], [row.label for *_, read in found for row in read.rows]
    grades = layout.grades or {}
    if sum(label not in grades for label in labels) > min(TYPO_ROWS, len(labels) // 4):
        grades = {}
    dataset = _empty_dataset(source, layout.name if grades else "a table for each split", first)
    is_its_column = name_key(first.label_heading) == name_key(layout.label_column or "")
    dataset = replace(dataset, graded=bool(grades) and is_its_column)
    # A training table on its own is simply all the labelled images there are.
    has_splits = any(table.split != "train" for _, table, _ in found)
    for path, table, read in found:
        folders = [Path(os.path.normpath(path.parent / name)) for name in table.image_folders]
        folders = [folder for folder in folders if folder.is_dir()]
        rows = [
            replace(
                row,
                label=grades.get(row.label, row.label),
                split=row.split or (table.split if has_splits else ""),
            )
            for row in read.rows
        ]
        root = source if source.is_dir() else source.parent
        _add_rows(dataset, path, rows, [*folders, path.parent], root, columns)
    return dataset


def _add_rows(
    dataset: Dataset,
    table: Path,
    rows: list[Row],
    folders: list[Path],
    root: Path,
    columns: WantedColumns,
) -> None:
    locator = Locator(
        folders, (cell for row in rows for cell in (row.image, *row.targets.values()))
    )
    if any(row.targets for row in rows):  # with several tasks, any cell may be left empty
        rows = _assessed(table.name, rows)
    dataset.problems.extend(_split_problems(table.name, rows))
    for row in rows:
        place = f"{table.name} row {row.number}"
        problems = _row_problems(row, place, needs_label=columns.label != NONE)
        split = parse_split(row.split)
        matches = locator.find(row.image, split) if row.image else []
        if row.image and len(matches) != 1:
            dataset.problems.append(_file_problem(row, place, matches, table.parent))
        targets = {columns.main_task: NOT_ASSESSED if NO_VALUE.fullmatch(row.label) else row.label}
        for key, cell in row.targets.items():
            targets[key] = cell
            if key.startswith(MASK_PREFIX) and len(masks := locator.find(cell, split)) == 1:
                targets[key] = str(masks[0])
            elif key.startswith(MASK_PREFIX):
                problems.append(_file_problem(replace(row, image=cell), place, masks, table.parent))
        dataset.problems.extend(problems)
        if problems:
            continue
        path = matches[0] if len(matches) == 1 else root / row.image
        case = Case(
            path=path,
            name=(path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
            targets=targets,
            source=row.source,
            patient=patient_id(row.patient),
            eye=row.eye,
            date=row.date,
            split=split,
            others=row.others,
            stand_in=row.stand_in,
            row=place,
        )
        (dataset.cases if len(matches) == 1 else dataset.missing).append(case)


def _assessed(table: str, rows: list[Row]) -> list[Row]:
    assessed = [row for row in rows if row.targets or not NO_VALUE.fullmatch(row.label)]
    if count := len(rows) - len(assessed):
        log.warning("%s: %d rows have no label for any task, and are left out.", table, count)
    return assessed


def _row_problems(row: Row, place: str, *, needs_label: bool) -> list[Problem]:
    problems = []
    if row.overflows:
        cause = f"{place}: more cells than the header has"
        problems.append(Problem("bad_row", cause, "put quotes around a value with a separator"))
    if not row.image:
        remedy = "name an image in each row, or delete the row"
        problems.append(Problem("bad_row", f"{place}: no image is named", remedy))
    if needs_label and NO_VALUE.fullmatch(row.label) and not row.targets:
        cause = f"{place}: the label is {_shown(row.label)}"
        remedy = "fill in each label, or delete its row"
        problems.append(Problem("unknown_label", cause, remedy, row.image))
    if is_rounded(row.patient):
        cause = f"{place}: a spreadsheet has rounded the patient id to {row.patient}"
        problems.append(Problem("bad_row", cause, "export the patient ids as text", row.image))
    return problems


def _split_problems(table: str, rows: list[Row]) -> list[Problem]:
    """Return one problem for each unknown split name, however many rows have it."""
    numbers = defaultdict(list)
    for row in rows if any(row.split for row in rows) else ():
        if not parse_split(row.split):
            numbers[row.split].append(str(row.number))
    remedy = "write train, val or test as the split, or set it aside with --split-column none"
    return [
        Problem(
            "bad_row", f"{table} row {list_some(listed, 3)}: the split is {_shown(name)}", remedy
        )
        for name, listed in numbers.items()
    ]


def _shown(cell: str) -> str:
    return repr(cell) if cell else "empty"


def _file_problem(row: Row, place: str, matches: list[Path], root: Path) -> Problem:
    if matches:
        cause = f"{place}: {row.image!r} could be {list_some(list(map(str, matches)), 3)}"
        return Problem("bad_row", cause, "give the path of a file whose name is not unique")
    remedy = (
        f"give each file's full path or its path from {root.absolute()}, and delete rows that "
        "hold totals or other text"
    )
    cause = f"{place}: no file for {row.image!r}"
    return Problem("missing_file", cause, remedy, row.image, parse_split(row.split))
