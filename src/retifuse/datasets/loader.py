"""Opening DATA, whichever of its forms it has."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from retifuse.datasets.cells import TABLE_SUFFIXES, DataFrame, Table, is_dataframe
from retifuse.datasets.dataset import Case, Dataset
from retifuse.datasets.from_folders import from_folders
from retifuse.datasets.from_tables import from_public_tables, from_table
from retifuse.datasets.header import NoHeaderError
from retifuse.datasets.headings import NONE, USUAL_LABELS, Columns, WantedColumns
from retifuse.datasets.labels import with_scale_as_binary
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.discovery import is_clutter, subfolders
from retifuse.presets import names_another_finding, names_dr
from retifuse.progress import log
from retifuse.spreadsheets import PREDICTION_HEADINGS, first_headings, holds_predictions
from retifuse.tasks import Task, TaskSpec, mask_column, name_key

_WRAPPING_DEPTH = 3  # how many folders deep a download's tables may be
_MAX_FOLDERS = 50  # more than this on one level are patients or classes, not wrapping


Data = StrPath | DataFrame | Sequence[StrPath | DataFrame]  # one data set, or several


def paths_of(data: Data) -> list[Path]:
    """Return each data set's path. A DataFrame is named `DataFrame`, numbered if needed."""
    return [table.path for table in _sets_in(data)]


def _sets_in(data: Data) -> list[Table]:
    is_several = isinstance(data, Sequence) and not isinstance(data, str)
    given = list[object](data) if isinstance(data, Sequence) and is_several else [data]
    sets = []
    for number, item in enumerate(given, 1):
        if is_dataframe(item):
            sets.append(Table(Path(f"DataFrame {number}" if len(given) > 1 else "DataFrame"), item))
        elif isinstance(item, str | os.PathLike):
            sets.append(Table(Path(item)))
        else:
            raise RetifuseError(
                "Give the data as a path, a pandas or Polars DataFrame, or a list of them; "
                f"not as a {type(item).__name__}."
            )
    return sets


def load_dataset(
    data: Data,
    columns: Columns | None = None,
    tasks: Sequence[Task | TaskSpec] = (),
    *,
    all_masks: bool = False,
) -> Dataset:
    """Load one data set or several. Problems with single rows or files are collected, not raised.

    `all_masks` reads every mask column, and not only those of the tasks.
    """
    paths = paths_of(data)
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise RetifuseError("Name one data set or more, and each only once.")
    wanted = _wanted(columns or Columns(), tasks or [TaskSpec(name="label")], len(paths) > 1)
    wanted = replace(wanted, all_masks=all_masks)
    parts = [
        _from_source(_load_one(table, wanted), name, wanted, prefix=len(paths) > 1)
        for table, name in zip(_sets_in(data), _source_names(paths), strict=True)
    ]
    for task in filter(lambda task: task.positive, tasks):
        parts = [with_scale_as_binary(part, task) for part in parts]
    return Dataset(
        source=", ".join(str(part.source) for part in parts),
        layout=", ".join(dict.fromkeys(part.layout for part in parts)),
        cases=[case for part in parts for case in part.cases],
        missing=[case for part in parts for case in part.missing],
        problems=[problem for part in parts for problem in part.problems],
        notes=[note for part in parts for note in part.notes],
        graded=all(part.graded for part in parts),
        label_heading=", ".join(part.label_heading for part in parts),
        columns=list(dict.fromkeys(heading for part in parts for heading in part.columns)),
    )


def _wanted(columns: Columns, tasks: Sequence[Task | TaskSpec], is_several: bool) -> WantedColumns:
    """Return the columns to look for. With several sets, each may have its own label heading."""
    main, *further = tasks
    given = columns.labels[0] if columns.labels else None
    heading = name_key(given or main.column or main.name)
    choices = USUAL_LABELS if heading == "dr" and not given else (heading, *USUAL_LABELS)
    if names_another_finding(heading):
        choices = tuple(choice for choice in choices if not names_dr(choice))
    targets: dict[str, str] = {}
    for task in further:
        masks = [mask_column(name) for name in task.classes if task.kind == "segmentation"]
        targets |= {mask: mask for mask in masks} or {task.name: task.column or task.name}
    roles: dict[str, Any] = vars(columns) | {"label": None if is_several else given}
    return WantedColumns(
        **roles,
        main_task=main.name,
        label_choices=(heading,) if given and heading not in USUAL_LABELS else choices,
        targets=targets,
    )


def _source_names(paths: Sequence[Path]) -> list[str]:
    """Name each set by its folder or table, with more of the path where names repeat."""
    places = [path.resolve() for path in paths]
    places = [p.parent if _is_named_labels(p) and p.is_file() else p for p in places]
    places = [place.with_suffix("") if place.is_file() else place for place in places]
    for depth in range(1, max(len(place.parts) for place in places)):
        if len(set(names := ["/".join(place.parts[-depth:]) for place in places])) == len(names):
            return names
    return list(map(str, paths))


def _from_source(dataset: Dataset, name: str, columns: WantedColumns, *, prefix: bool) -> Dataset:
    name_prefix = f"{name}/" * prefix

    def named(case: Case) -> Case:
        source = case.source or name
        cells = zip_longest(columns.others, case.others, fillvalue="")
        others = tuple(source if name_key(key) == "source" else cell for key, cell in cells)
        row = case.row and name_prefix + case.row
        return replace(case, name=name_prefix + case.name, source=source, row=row, others=others)

    return replace(
        dataset,
        cases=list(map(named, dataset.cases)),
        missing=list(map(named, dataset.missing)),
        problems=[
            replace(problem, cause=name_prefix + problem.cause) for problem in dataset.problems
        ],
    )


def _load_one(data: Table, columns: WantedColumns) -> Dataset:
    source = data.path
    if data.frame is not None:
        _refuse_predictions(data, columns)
        dataset = from_table(data, columns)
    elif source.is_dir():
        dataset = _from_directory(source, columns)
    elif not source.exists():
        raise RetifuseError(f"{source} does not exist. Name a folder of images or a label table.")
    elif source.suffix.casefold() in TABLE_SUFFIXES:
        _refuse_predictions(data, columns)
        dataset = from_table(data, columns)
    else:
        raise RetifuseError(
            f"{source} is neither a folder nor a label table. Save the table as CSV, TSV or .xlsx."
        )
    if columns.split == NONE:
        dataset = dataset.without_split()
    if not dataset.cases and not dataset.missing:
        dataset.require_sound()
        raise RetifuseError(
            f"{source} lists no images. Give a folder for each class, or a table with a row for "
            "each image."
        )
    log.info("%s: %d images, read as %s", dataset.source, len(dataset.cases), dataset.layout)
    return dataset


def _refuse_predictions(table: Table, columns: WantedColumns) -> None:
    header = first_headings(table.path) if table.frame is None else set(table.frame.columns)
    if not columns.label and header >= PREDICTION_HEADINGS:
        raise RetifuseError(
            f"{table} holds a model's predictions, not true labels. Name the column to use "
            "with --label-column."
        )


def _from_directory(source: Path, columns: WantedColumns) -> Dataset:
    tables = [
        path
        for path in sorted(source.iterdir())
        if path.suffix.casefold() in TABLE_SUFFIXES and path.is_file() and not is_clutter(path.name)
    ]
    # A labels.txt often just lists the class names.
    if named := [p for p in tables if _is_named_labels(p) and p.suffix != ".txt"]:
        return _only([from_table(Table(path), columns) for path in named])
    for folder in _shallow_folders(source):
        if dataset := from_public_tables(source, folder, columns):
            return dataset
    # A table is preferred to folder names, which could also be patients or visits.
    datasets, refusals = [], []
    for path in tables:
        try:
            datasets += [] if holds_predictions(path) else [from_table(Table(path), columns)]
        except NoHeaderError as error:
            refusals += [] if path.suffix == ".txt" and not _is_named_labels(path) else [error]
    if datasets:
        return _only(datasets)
    by_folders = from_folders(source, columns.main_task)
    has_classes = len({case.label for case in by_folders.cases}) > 1
    if refusals and (any(columns.by_role().values()) or columns.others or not has_classes):
        raise refusals[0]
    for refusal in refusals:
        log.warning("Folder names are taken as the labels, because %s", refusal)
    return by_folders


def _is_named_labels(path: Path) -> bool:
    return path.stem.casefold() == "labels"


def _only(datasets: list[Dataset]) -> Dataset:
    if len(datasets) > 1:
        tables = ", ".join(str(dataset.source) for dataset in datasets)
        raise RetifuseError(f"There are several label tables: {tables}. Name the one to use.")
    return datasets[0]


def _shallow_folders(root: Path) -> Iterator[Path]:
    level = [root]
    for _ in range(_WRAPPING_DEPTH):
        yield from level
        level = [inner for folder in level for inner in subfolders(folder)]
        if len(level) > _MAX_FOLDERS:
            return
    yield from level
