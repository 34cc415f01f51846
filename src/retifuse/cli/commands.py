"""The commands. Each imports what it needs when it runs, so that the shell answers at once."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

import retifuse
from retifuse.cli import display
from retifuse.cli.options import Column, Data, Map, ModelPath, parse_pairs, parse_settings
from retifuse.errors import RetifuseError
from retifuse.files import write_csv, writing
from retifuse.progress import log

DONE_WITH_FAULTS = 1

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


def _show(text: str) -> None:
    print(display.printable(text))


def _show_version(asked: bool) -> None:
    if asked:
        _show(f"retifuse {retifuse.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Classify OCT B-scans and fundus photographs. Research software, not a medical device."""


@app.command()
def predict(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", readable=False, help="Image files, or folders of them."),
    ],
    model: ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="FILE.csv or FILE.jsonl. By default CSV is printed."),
    ] = None,
) -> None:
    """Classify images: a row for each, and for each B-scan of a volume."""
    from retifuse.inference.predictions import columns_for, write_jsonl

    suffix = output.suffix.casefold() if output else ".csv"
    if suffix not in (".csv", ".jsonl"):
        raise RetifuseError(f"{output} must end in .csv or .jsonl.")
    loaded = retifuse.load(model)
    files = loaded.predict_each(inputs)
    statuses: Counter[str] = Counter()

    def rows() -> Iterator[dict[str, object]]:
        for row in (row for file in files for row in file):
            statuses[row.status] += 1
            yield row.as_row(loaded.classes)

    with writing(output) if output else nullcontext(sys.stdout) as stream:
        if suffix == ".csv":
            write_csv(stream, columns_for(loaded.classes), rows())
        else:
            write_jsonl(stream, rows())
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    log.info("%s. Research use only: this is not a diagnosis.", counts)
    raise typer.Exit(DONE_WITH_FAULTS if statuses["error"] else 0)


@app.command()
def audit(
    data: Data,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write every finding to FILE.json.")
    ] = None,
    class_map: Map = None,
    image_column: Column = None,
    label_column: Column = None,
    patient_column: Column = None,
    eye_column: Column = None,
    split_column: Column = None,
) -> None:
    """Check labelled images for unreadable files, duplicates, leaks and shortcuts."""
    if output and output.suffix.casefold() != ".json":
        raise RetifuseError(f"{output} must end in .json.")
    columns = retifuse.Columns(image_column, label_column, patient_column, eye_column, split_column)
    result = retifuse.audit(
        data, output, columns=columns, class_map=parse_pairs("--map", class_map)
    )
    _show(display.audit_text(result))
    raise typer.Exit(DONE_WITH_FAULTS if result.faults else 0)


@app.command()
def train(
    data: Data,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The run's folder.")
    ],
    recipe: Annotated[
        str | None,
        typer.Option(help="conv-vit, fundus-concat or FILE.toml. By default, by modality."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    seed: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the recipe."),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="DIR", help="ImageNet weights, in place of the hub.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N, mps or cpu. By default the fastest.")
    ] = None,
    class_map: Map = None,
    image_column: Column = None,
    label_column: Column = None,
    patient_column: Column = None,
    eye_column: Column = None,
    split_column: Column = None,
) -> None:
    """Audit, split, train and export. The same command resumes an interrupted run."""
    columns = retifuse.Columns(image_column, label_column, patient_column, eye_column, split_column)
    run = retifuse.train(
        data,
        output,
        recipe=recipe,
        epochs=epochs,
        seed=seed,
        overrides=parse_settings(settings),
        weights=weights,
        device=device,
        class_map=parse_pairs("--map", class_map),
        columns=columns,
    )
    _show(display.table([("Model", run.model), ("Report", run.report)]))
    unreadable = any(finding["kind"] == "unreadable" for finding in run.findings())
    raise typer.Exit(DONE_WITH_FAULTS if unreadable else 0)


@app.command()
def evaluate(
    data: Data,
    model: ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")
    ],
    split: Annotated[
        str | None, typer.Option(help="train, val, test or all. By default test, if there is one.")
    ] = None,
    class_map: Map = None,
    overlap: Annotated[
        Literal["exclude", "new-patients", "score"],
        typer.Option(help="What to do with images and patient ids that the run trained on."),
    ] = "exclude",
    image_column: Column = None,
    label_column: Column = None,
    patient_column: Column = None,
    eye_column: Column = None,
    split_column: Column = None,
) -> None:
    """Score a model on labelled images, with 95 % intervals."""
    from retifuse.evaluation.summary import headlines

    columns = retifuse.Columns(image_column, label_column, patient_column, eye_column, split_column)
    metrics = retifuse.evaluate(
        data,
        model,
        output,
        split=split,
        class_map=parse_pairs("--map", class_map),
        overlap=overlap,
        columns=columns,
    ).metrics
    _show(display.metrics_text(metrics, headlines(metrics)))
    raise typer.Exit(DONE_WITH_FAULTS if metrics["n_error"] else 0)


@app.command()
def info(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run, or its model folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest.")] = False,
) -> None:
    """Describe a model."""
    manifest = retifuse.info(model)
    _show(manifest.model_dump_json(indent=2) if as_json else display.manifest_text(manifest))
