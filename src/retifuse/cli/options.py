"""Options that several commands share."""

import functools
import inspect
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

import retifuse
from retifuse.errors import RetifuseError
from retifuse.progress import log

DONE_WITH_FAULTS = 1
MODEL_HELP = "A starter (oct or fundus), a run, or a model folder."

Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA...", help="Class folders, a label table, or a public data set as downloaded."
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
        help=f"{MODEL_HELP} Repeat it to give one model for each modality. "
        "By default, both starters are used.",
    ),
]
By = Annotated[
    Literal["image", "eye", "patient", "visit"],
    typer.Option(
        help="Give one result for each eye, patient or visit. The worst picture decides; "
        "for an eye or a patient, only the latest visit counts."
    ),
]
Overlap = Annotated[
    Literal["exclude", "new-patients", "score"],
    typer.Option(help="What to do with images and patient ids that the model was trained on."),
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
_OptionalColumn = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The heading of that column, or `none` to use no such column.",
        rich_help_panel="Label table",
    ),
]
_Number = Annotated[int | None, typer.Option(help="Override the recipe's value.")]
Command = Callable[..., None]


def shared(group: Callable[..., dict[str, Any]]) -> Callable[[Command], Command]:
    """Make a decorator that adds the parameters of `group` to a command as options.

    The command receives the keyword arguments that `group` returns.
    """
    added = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**options: Any) -> None:
            arguments = group(**{name: options.pop(name) for name in added})
            command(**options, **arguments)

        declared = inspect.signature(command).parameters.values()
        parameters = [item for item in declared if item.kind != item.VAR_KEYWORD] + [
            *added.values()
        ]
        vars(with_options)["__signature__"] = inspect.Signature(parameters)  # Typer reads this
        return with_options

    return decorate


@shared
def reads_labels(
    class_map: _Map = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="The main task's classes, mildest first.")
    ] = None,
    refer_from: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The mildest class that is referred.")
    ] = None,
    image_column: _Column = None,
    label_column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The heading of the label column. Repeat it for further tasks.",
            rich_help_panel="Label table",
        ),
    ] = None,
    patient_column: _OptionalColumn = None,
    eye_column: _OptionalColumn = None,
    split_column: _OptionalColumn = None,
    date_column: _OptionalColumn = None,
) -> dict[str, Any]:
    columns = retifuse.Columns(
        image_column, label_column, patient_column, eye_column, split_column, date=date_column
    )
    return {
        "class_map": parse_pairs("--map", class_map),
        "classes": [name.strip() for name in classes.split(",")] if classes else (),
        "refer_from": refer_from,
        "columns": columns,
    }


@shared
def trains(
    epochs: _Number = None,
    seed: _Number = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the recipe."),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE|DIR",
            help="A weights file for the first backbone, or a folder to use in place of the hub.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="Choose cuda, cuda:N, mps or cpu. The default is the fastest."),
    ] = None,
    show_ids: ShowIds = False,
) -> dict[str, Any]:
    return {
        "epochs": epochs,
        "seed": seed,
        "overrides": parse_settings(settings),
        "weights": weights,
        "device": device,
        "show_ids": show_ids,
    }


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.error("Stopped. Run the same command again to resume.")
        raise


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
    """Parse KEY=VALUE pairs. A value is read as TOML, or else as text."""
    settings: dict[str, object] = {}
    for key, text in parse_pairs("--set", pairs).items():
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings
