"""Finding a table's header: below any titles, on one of its sheets, in one row or in two."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from retifuse.datasets.both_eyes import headers_by_eye, stacked
from retifuse.datasets.cells import WORKBOOK_SUFFIXES, Cells, Table, grids_of
from retifuse.datasets.headings import NONE, WantedColumns, find_places, is_header
from retifuse.errors import RetifuseError


class NoHeaderError(RetifuseError):
    """The file has no image and label columns."""


class HeadedCells(NamedTuple):
    header: list[str]  # as it is written
    by_eye: dict[str, list[str]]  # a header for each eye; the key is "" if a row is one image
    body: Cells
    first_number: int  # of the body's first row


def find_header(table: Table, columns: WantedColumns) -> HeadedCells:
    grids = grids_of(table)
    found = {
        name: match for name, grid in grids.items() if (match := _header_in(grid.top, columns))
    }
    if not found:
        raise _no_header(table, [grid.top for grid in grids.values()], columns)
    if len(found) > 1 and table.path.suffix.casefold() in WORKBOOK_SUFFIXES:
        raise RetifuseError(
            f"{table} has labels on several sheets ({', '.join(found)}). "
            "Put them on one, with a split column if you need it."
        )
    name, (header, end) = next(iter(found.items()))
    cells = grids[name].read()
    body = [[] if line == cells[end - 1] else line for line in cells[end:]]  # joined exports
    return HeadedCells(header, _by_eye(header, columns), body, grids[name].first_number + end)


def _by_eye(line: Sequence[str], columns: WantedColumns) -> dict[str, list[str]]:
    """Return the line as a header for each eye, or nothing if it is not a header."""
    by_eye = headers_by_eye(line, columns)
    if by_eye and all(is_header(header, columns) for header in by_eye.values()):
        return by_eye
    return {"": list(line)} if is_header(line, columns) else {}


def _header_in(top: Cells, columns: WantedColumns) -> tuple[list[str], int] | None:
    """Return the header and the number of rows above the body, or None."""
    for at, (line, below) in enumerate(zip_longest(top, top[1:], fillvalue=list[str]())):
        both = stacked(line, below)
        alone, lower, together = (
            len(_by_eye(candidate, columns)) for candidate in (line, below, both)
        )
        if together > max(alone, lower):  # only the two rows make a header, or give both eyes
            return both, at + 2
        if alone and not lower:
            return line, at + 1
    return None


def _no_header(table: Table, tops: Iterable[Cells], columns: WantedColumns) -> NoHeaderError:
    lines = [list(filter(None, line)) for top in tops for line in top]

    def roles(line: list[str]) -> set[str]:
        return set(find_places(headers_by_eye(line, columns).get("left", line), columns))

    likeliest = max(lines, key=lambda line: (len(roles(line)), len(line)), default=[])
    if not likeliest:
        return NoHeaderError(f"{table} is empty. Export the table again.")
    found = ", ".join(likeliest)[:200]
    if columns.label == NONE:
        return NoHeaderError(f"{table} needs a column headed 'image'; found: {found}.")
    if headers_by_eye(likeliest, columns):
        return NoHeaderError(
            f"{table} has an image for each eye, but no known label column for each; found: "
            f"{found}. Give --label-column the labels' heading without the eye, as in "
            "--label-column ICDR for 'Right ICDR' and 'Left ICDR'."
        )
    lacking = [role for role in ("image", "label") if role not in roles(likeliest)]
    names = " and ".join(repr(getattr(columns, role) or role) for role in lacking)
    return NoHeaderError(
        f"{table} has no header with {names}; found: {found}. Rename a "
        f"column, or name it with {' and '.join(f'--{role}-column' for role in lacking)}."
    )
