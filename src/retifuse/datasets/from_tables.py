"""A data set from one label table, or from the tables of a public layout."""

import os
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from retifuse.datasets.dataset import Case, Dataset, Problem, list_some, parse_split
from retifuse.datasets.derived_tasks import TYPO_ROWS
from retifuse.datasets.headings import WantedColumns
from retifuse.datasets.layouts import TABLE_LAYOUTS, Table, TableLayout
from retifuse.datasets.locator import Locator
from retifuse.datasets.tables import (
    NO_VALUE,
    LabelTable,
    NoHeaderError,
    Row,
    is_rounded,
    patient_id,
    read_name_grade_lines,
    read_table,
)
from retifuse.images.scan import parse_eye
from retifuse.tasks import MASK_PREFIX, NOT_ASSESSED, name_key


def from_table(path: Path, columns: WantedColumns) -> Dataset:
    for layout in TABLE_LAYOUTS:
        for table in layout.tables if layout.grades else ():
            if fnmatch(path.name, table.pattern) and (read := _layout_table(path, layout, columns)):
                return _from_layout(layout, path, [(path, table, read)], columns)
    read = read_table(path, columns)
    dataset = _empty_dataset(path, "label table", read)
    locator = Locator([path.parent], search_below=path.parent)
    _add_rows(dataset, path, read.rows, locator, path.parent, columns)
    return dataset


def from_public_tables(root: Path, folder: Path, columns: WantedColumns) -> Dataset | None:
    """The public data set whose tables lie in `folder`, if any does."""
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
    """None if the table only shares its name with the layout's."""
    if not layout.has_header:
        rows = read_name_grade_lines(path)
        return LabelTable(rows) if rows and rows[0].label.isdigit() else None
    image = layout.image_column or columns.image
    targets = {key: layout.aliases.get(name_key(one), one) for key, one in columns.targets.items()}
    choices = tuple(name_key(layout.aliases.get(one, one)) for one in columns.label_choices)
    label = columns.label and layout.aliases.get(name_key(columns.label), columns.label)
    try:
        read = read_table(
            path, replace(columns, image=image, label=label, label_choices=choices, targets=targets)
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
    found: list[tuple[Path, Table, LabelTable]],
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
        locator = Locator([*folders, path.parent], search_below=(folders or [path.parent])[0])
        rows = [
            replace(
                row,
                label=grades.get(row.label, row.label),
                split=row.split or (table.split if has_splits else ""),
            )
            for row in read.rows
        ]
        root = source if source.is_dir() else source.parent
        _add_rows(dataset, path, rows, locator, root, columns)
    return dataset


def _add_rows(
    dataset: Dataset,
    table: Path,
    rows: list[Row],
    locator: Locator,
    root: Path,
    columns: WantedColumns,
) -> None:
    dataset.problems.extend(_split_problems(table.name, rows))
    for row in rows:
        place = f"{table.name} row {row.number}"
        problems = _row_problems(row, place)
        split = parse_split(row.split)
        matches = locator.find(row.image, split) if row.image else []
        if row.image and len(matches) != 1:
            dataset.problems.append(_file_problem(row, place, matches))
        targets = {columns.main_task: NOT_ASSESSED if NO_VALUE.fullmatch(row.label) else row.label}
        for key, cell in row.targets.items():
            targets[key] = cell
            if key.startswith(MASK_PREFIX) and len(masks := locator.find(cell, split)) == 1:
                targets[key] = str(masks[0])
            elif key.startswith(MASK_PREFIX):
                problems.append(_file_problem(replace(row, image=cell), place, masks))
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
            eye=parse_eye(row.eye),
            split=split,
            others=row.others,
            stand_in=row.stand_in,
            row=place,
        )
        (dataset.cases if len(matches) == 1 else dataset.missing).append(case)


def _row_problems(row: Row, place: str) -> list[Problem]:
    problems = []
    if row.overflows:
        cause = f"{place}: more cells than the header has"
        problems.append(Problem("bad_row", cause, "put quotes around a value with a separator"))
    if not row.image:
        remedy = "name an image in each row, or delete the row"
        problems.append(Problem("bad_row", f"{place}: no image is named", remedy))
    if NO_VALUE.fullmatch(row.label) and not row.targets:
        cause = f"{place}: the label is {_shown(row.label)}"
        remedy = "fill in each label, or delete its row"
        problems.append(Problem("unknown_label", cause, remedy, row.image))
    if is_rounded(row.patient):
        cause = f"{place}: a spreadsheet has rounded the patient id to {row.patient}"
        problems.append(Problem("bad_row", cause, "export the patient ids as text", row.image))
    return problems


def _split_problems(table: str, rows: list[Row]) -> list[Problem]:
    """One for each unknown name, however many rows have it."""
    numbers = defaultdict(list)
    for row in rows if any(row.split for row in rows) else ():
        if not parse_split(row.split):
            numbers[row.split].append(str(row.number))
    remedy = "write train, val or test as the split, or set it aside with --split-column none"
    return [
        Problem("bad_row", f"{table} row {list_some(own, 3)}: the split is {_shown(name)}", remedy)
        for name, own in numbers.items()
    ]


def _shown(cell: str) -> str:
    return repr(cell) if cell else "empty"


def _file_problem(row: Row, place: str, matches: list[Path]) -> Problem:
    if matches:
        cause = f"{place}: {row.image!r} could be {list_some(list(map(str, matches)), 3)}"
        return Problem("bad_row", cause, "give the path of a file whose name is not unique")
    remedy = "give each path from the table's folder, and delete rows of totals or other text"
    cause = f"{place}: no file for {row.image!r}"
    return Problem("missing_file", cause, remedy, row.image, parse_split(row.split))
