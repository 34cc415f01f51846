"""Options that several commands share."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

import retifuse
from retifuse.errors import RetifuseError

DONE_WITH_FAULTS = 1
MODEL_HELP = "oct, fundus, a run, or a model folder."

Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="Class folders, a label table, or a public data set as downloaded."
    ),
]
Folder = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")
]
ModelName = Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help=f"{MODEL_HELP} Twice for one of each modality. By default both starters.",
    ),
]
By = Annotated[
    Literal["image", "eye", "patient"],
    typer.Option(help="Sum up by eye or by patient: the worst picture counts."),
]
Overlap = Annotated[
    Literal["exclude", "new-patients", "score"],
    typer.Option(help="What to do with images and patient ids that the run trained on."),
]
ShowIds = Annotated[
    bool, typer.Option("--show-ids", help="Let the report show file names and whole pictures.")
]
_Map = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="FROM=TO", help="Rename or merge a class; FROM= leaves it out."),
]
_Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The heading of that column.", rich_help_panel="Label table"),
]
_COLUMNS = [f"{role}_column" for role in ("image", "label", "patient", "eye", "split")]


def reads_labels(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --map and the --*-column options, and passes them on as `class_map` and `columns`."""

    @functools.wraps(command)
    def with_labels(class_map: list[str] | None, **options: Any) -> None:
        columns = retifuse.Columns(*map(options.pop, _COLUMNS))
        command(**options, class_map=parse_pairs("--map", class_map), columns=columns)

    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in ({"class_map": _Map} | dict.fromkeys(_COLUMNS, _Column)).items()
    ]
    vars(with_labels)["__signature__"] = inspect.Signature([*own, *added])  # Typer reads this
    return with_labels


def finish(*, with_faults: bool) -> NoReturn:
    raise typer.Exit(DONE_WITH_FAULTS if with_faults else 0)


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
