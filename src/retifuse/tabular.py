"""Results that are tables: readable in the REPL and in a notebook, and ready for pandas."""

import html
import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from retifuse.errors import RetifuseError

Rows = Sequence[Mapping[str, object]]
Library = Literal["pandas", "polars"]


def to_dataframe(rows: Rows, library: Library = "pandas", columns: Sequence[str] = ()) -> Any:
    names = columns or _columns(rows)
    return from_columns({name: [row.get(name) for row in rows] for name in names}, library)


def from_columns(values: Mapping[str, object], library: Library) -> Any:
    """Return a pandas or Polars DataFrame. The library is imported only here."""
    if library not in ("pandas", "polars"):
        raise RetifuseError(f"The library is {library!r}. Choose from: pandas, polars.")
    try:
        module = importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise RetifuseError(f"A DataFrame needs {library}. Run: pip install {library}") from error
    if library == "pandas":
        return module.DataFrame(values)
    return module.DataFrame(values, strict=False)  # numbers among text become text


def as_text(rows: Rows) -> str:
    """Return the rows as aligned columns under their headings."""
    return aligned(_cells(rows))


def aligned(rows: Iterable[Sequence[object]], *, align: str = "<") -> str:
    """Pad the cells into columns. `align` applies to every column but the first."""
    lines = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{align if at else '<'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)


def as_html(rows: Rows, caption: str = "") -> str:
    """Return the rows as an HTML table for notebooks. All text is escaped."""

    def line(tag: str, cells: list[str]) -> str:
        start = f'<{tag} style="text-align: left">'
        return "<tr>" + "".join(f"{start}{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head, *body = _cells(rows)
    return (
        f"<p>{html.escape(caption)}</p>" * bool(caption)
        + f"<table><thead>{line('th', head)}</thead>"
        + f"<tbody>{''.join(line('td', cells) for cells in body)}</tbody></table>"
    )


def cell_text(value: object) -> str:
    """Format a value. Control codes are escaped, so that a file name cannot drive a terminal."""
    text = "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _cells(rows: Rows) -> list[list[str]]:
    names = _columns(rows)
    body = [[cell_text(row.get(name)) for name in names] for row in rows]
    return [list(map(cell_text, names)), *body]
