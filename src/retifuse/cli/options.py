"""Options that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated

import typer

from retifuse.errors import RetifuseError

_TABLE = "Label table"

Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="Class folders, a label table, or a public data set as downloaded."
    ),
]
ModelPath = Annotated[
    Path, typer.Option("--model", metavar="MODEL", help="A run, or its model folder.")
]
Map = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="FROM=TO", help="Rename or merge a class; FROM= leaves it out."),
]
Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The heading of that column.", rich_help_panel=_TABLE),
]


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise RetifuseError(f"{option} takes NAME=VALUE, not {pair!r}.")
        if parsed.setdefault(key, value) != value:
            raise RetifuseError(f"{option} gives {key} both {parsed[key]} and {value}. Keep one.")
    return parsed


def parse_settings(pairs: list[str] | None) -> dict[str, object]:
    """Values are TOML; a bare word is text."""
    settings: dict[str, object] = {}
    for key, text in parse_pairs("--set", pairs).items():
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings
