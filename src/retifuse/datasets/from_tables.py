"""A data set from one label table, or from the tables of a public layout."""

import os
import re
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from retifuse.datasets.dataset import Dataset, Problem, Sample, list_some, parse_split
from retifuse.datasets.headings import Columns
from retifuse.datasets.labels import STRAY_ROWS
from retifuse.datasets.layouts import TABLE_LAYOUTS, Table, TableLayout, patient_and_eye
from retifuse.datasets.locator import Locator
from retifuse.datasets.tables import NoHeaderError, Row, read_name_grade_lines, read_table
from retifuse.datasets.values import NO_VALUE, is_rounded, patient_id
from retifuse.images.scan import parse_eye


def from_table(path: Path, columns: Columns) -> Dataset:
    for layout in TABLE_LAYOUTS:
        for table in layout.tables if layout.grades else ():
            if fnmatch(path.name, table.pattern) and (rows := _layout_rows(path, layout, columns)):
                return _from_layout(layout, path, [(path, table, rows)])
    dataset = Dataset(source=path, layout="label table", samples=[])
    locator = Locator([path.parent], search_below=path.parent)
    _add_rows(dataset, path, read_table(path, columns), locator, root=path.parent)
    return dataset


def from_public_tables(root: Path, folder: Path, columns: Columns) -> Dataset | None:
    """The public data set whose tables lie in `folder`, if any does."""
    for layout in TABLE_LAYOUTS:
        found = [
            (path, table, rows)
            for table in layout.tables
            for path in sorted(folder.glob(table.pattern))
            if path.is_file() and not path.name.startswith(".")
            if (rows := _layout_rows(path, layout, columns))
        ]
        if len(found) >= (1 if layout.grades else 2):
            return _from_layout(layout, root, found)
    return None


def _layout_rows(path: Path, layout: TableLayout, columns: Columns) -> list[Row]:
    """The table's rows, or none if it only shares its name with the layout's."""
    if not layout.has_header:
        rows = read_name_grade_lines(path)
        return rows if rows and rows[0].label.isdigit() else []
    image, label = layout.image_column or columns.image, columns.label or layout.label_column
    try:
        return read_table(path, replace(columns, image=image, label=label))
    except NoHeaderError:
        return []


def _from_layout(
    layout: TableLayout, source: Path, found: list[tuple[Path, Table, list[Row]]]
) -> Dataset:
    # Other data sets borrow these file names, so the labels must fit too.
    grades, labels = layout.grades or {}, [row.label for *_, rows in found for row in rows]
    if sum(label not in grades for label in labels) > min(STRAY_ROWS, len(labels) // 4):
        grades = {}
    name = layout.name if grades else "a table for each split"
    dataset = Dataset(source=source, layout=name, samples=[], graded=bool(grades))
    # A training table on its own is simply all the labelled images there are.
    has_splits = any(table.split != "train" for _, table, _ in found)
    for path, table, rows in found:
        folders = [Path(os.path.normpath(path.parent / name)) for name in table.image_folders]
        folders = [folder for folder in folders if folder.is_dir()]
        locator = Locator([*folders, path.parent], search_below=(folders or [path.parent])[0])
        rows = [
            replace(
                row,
                label=grades.get(row.label, row.label),
                split=row.split or (table.split if has_splits else ""),
            )
            for row in rows
        ]
        _add_rows(dataset, path, rows, locator, root=source if source.is_dir() else source.parent)
    return dataset


def _add_rows(dataset: Dataset, table: Path, rows: list[Row], locator: Locator, root: Path) -> None:
    has_splits = any(row.split for row in rows)
    for row in rows:
        place = f"{table.name} row {row.number}"
        problems = _row_problems(row, place, has_splits)
        split = parse_split(row.split)
        matches = locator.find(row.image, split) if row.image else []
        if row.image and len(matches) != 1:
            dataset.problems.append(_file_problem(row, place, matches))
        dataset.problems.extend(problems)
        if problems:
            continue
        path = matches[0] if len(matches) == 1 else root / row.image
        patient, eye = patient_and_eye(path.name)
        sample = Sample(
            path=path,
            name=(path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
            label=row.label,
            patient=patient_id(row.patient) or patient,
            eye=parse_eye(row.eye) or eye,
            split=split,
            others=row.others,
            stand_in=row.stand_in,
            row=place,
        )
        (dataset.samples if len(matches) == 1 else dataset.missing).append(sample)


def _row_problems(row: Row, place: str, has_splits: bool) -> list[Problem]:
    problems = []
    if row.overflows:
        message = "more cells than the header has; put quotes around a value with a separator"
        problems.append(Problem("bad_row", f"{place}: {message}"))
    if not row.image:
        problems.append(Problem("bad_row", f"{place}: no image is named; name one, or delete it"))
    if NO_VALUE.fullmatch(row.label):
        message = f"the label is {_shown(row.label)}; fill it in, or delete the row"
        problems.append(Problem("unknown_label", f"{place}: {message}", row.image))
    if is_rounded(row.patient):
        message = f"a spreadsheet has rounded the patient id to {row.patient}; export it as text"
        problems.append(Problem("bad_row", f"{place}: {message}", row.image))
    if has_splits and not parse_split(row.split):
        message = f"the split is {_shown(row.split)}; write train, val or test"
        problems.append(Problem("bad_row", f"{place}: {message}", row.image))
    return problems


def _shown(cell: str) -> str:
    return repr(cell) if cell else "empty"


def _file_problem(row: Row, place: str, matches: list[Path]) -> Problem:
    if matches:
        choices = list_some([str(match) for match in matches], 3)
        return Problem("bad_row", f"{place}: {row.image!r} could be {choices}; give its path")
    is_number = re.fullmatch(r"[\d.,]+(e\+\d+)?", row.image, re.IGNORECASE)
    hint = "a spreadsheet may have cut its zeros" if is_number else "paths start at the table"
    remedy = "correct it, or delete the row if it holds totals, units or other text"
    message = f"{place}: no file for {row.image!r} ({hint}); {remedy}"
    return Problem("missing_file", message, row.image, parse_split(row.split))
