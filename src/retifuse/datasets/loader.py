"""Opening DATA, whichever of its forms it has."""

from collections.abc import Iterator
from pathlib import Path

from retifuse.datasets.dataset import Dataset
from retifuse.datasets.from_folders import from_folders
from retifuse.datasets.from_tables import from_public_tables, from_table
from retifuse.datasets.headings import NONE, Columns
from retifuse.datasets.tables import TABLE_SUFFIXES, NoHeaderError
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.discovery import is_clutter, subfolders
from retifuse.progress import log
from retifuse.spreadsheets import holds_predictions

_WRAPPING_DEPTH = 3  # how deep a download may bury its tables
_MAX_FOLDERS = 50  # more than this on one level are patients or classes, not wrapping


def load_dataset(data: StrPath, columns: Columns | None = None) -> Dataset:
    """Problems with single rows or files are collected on the result, not raised."""
    source, columns = Path(data), columns or Columns()
    if source.is_dir():
        dataset = _from_directory(source, columns)
    elif not source.exists():
        raise RetifuseError(f"{source} does not exist. Name a folder of images or a label table.")
    elif source.suffix.casefold() in TABLE_SUFFIXES:
        if not columns.label and holds_predictions(source):
            raise RetifuseError(
                f"{source} holds a model's answers, which are no truth. Name the column to take "
                "with --label-column."
            )
        dataset = from_table(source, columns)
    else:
        raise RetifuseError(
            f"{source} is neither a folder nor a label table. Save the table as CSV, TSV or .xlsx."
        )
    if columns.split == NONE:
        dataset = dataset.without_split()
    if not dataset.samples and not dataset.missing:
        dataset.require_sound()
        raise RetifuseError(
            f"{source} lists no images. Give a folder for each class, or a table with a row for "
            "each image."
        )
    log.info("%s: %d images, read as %s", dataset.source, len(dataset.samples), dataset.layout)
    return dataset


def _from_directory(source: Path, columns: Columns) -> Dataset:
    tables = [
        path
        for path in sorted(source.iterdir())
        if path.suffix.casefold() in TABLE_SUFFIXES and path.is_file() and not is_clutter(path.name)
    ]
    # A labels.txt often just lists the class names.
    if named := [p for p in tables if _is_named_labels(p) and p.suffix != ".txt"]:
        return _only([from_table(path, columns) for path in named])
    for folder in _shallow_folders(source):
        if dataset := from_public_tables(source, folder, columns):
            return dataset
    # A table outranks folder names, which may as well be patients or visits.
    datasets, refusals = [], []
    for path in tables:
        try:
            datasets += [] if holds_predictions(path) else [from_table(path, columns)]
        except NoHeaderError as error:
            refusals += [] if path.suffix == ".txt" and not _is_named_labels(path) else [error]
    if datasets:
        return _only(datasets)
    by_folders = from_folders(source)
    has_classes = len({sample.label for sample in by_folders.samples}) > 1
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
