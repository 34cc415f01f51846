"""Whether an earlier table of predictions may be replaced."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from retifuse.datasets.dataset import list_some
from retifuse.errors import RetifuseError
from retifuse.inference.predictions import COMMON_COLUMNS, columns_for
from retifuse.models.folder import STARTERS_FOLDER, read_manifest
from retifuse.spreadsheets import first_headings

_ALWAYS_WRITTEN = {"file", "frame", "status", "label", "confidence"}


def check_replaceable(path: Path, columns: Iterable[str], *, with_truth: bool = False) -> None:
    """Raise if the file has a column that the user may have added.

    `columns` are the new table's. The earlier one may be from another model, whose tasks are
    recognised by the probabilities that follow them.
    """
    if not (path.is_file() and path.stat().st_size):
        return
    if not (headings := first_headings(path)) >= _ALWAYS_WRITTEN:
        raise RetifuseError(f"{path} holds another table, which would be lost. Choose another -o.")
    probabilities = {heading for heading in headings if heading.startswith("p_")}
    tasks = {name for name, after in pairwise(headings) if f"{after}_".startswith(f"p_{name}_")}
    of_starter = columns_for(read_manifest(STARTERS_FOLDER / "fundus").tasks)
    known = {*COMMON_COLUMNS, *columns, *of_starter, *probabilities, *tasks}
    if with_truth:
        known |= {"truth", *(f"truth_{name}" for name in tasks)}
    if added := sorted(headings - known):
        raise RetifuseError(
            f"{path} has columns that would be lost: {list_some(list(map(repr, added)))}. "
            "Rename that file, or choose another -o."
        )
