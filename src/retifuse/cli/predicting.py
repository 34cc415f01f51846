"""`predict`, `embed` and `info`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import retifuse
from retifuse.cli import display
from retifuse.cli.options import MODEL_HELP, By, Models, finish, resumable
from retifuse.progress import log

_Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT...", readable=False, help="Image files, folders, or a table that lists them."
    ),
]


def predict(
    inputs: _Inputs,
    models: Models = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write to FILE.csv or FILE.jsonl instead of printing."),
    ] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a heat map for each classified image.")
    ] = None,
    lesions: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write each image's lesion maps and outlines."),
    ] = None,
    name_pattern: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="Read ids from file paths with a pattern such as '{patient}_{eye}'.",
        ),
    ] = None,
    by: By = "image",
    dicom_reports: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a structured report for each DICOM file."),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")
    ] = None,
) -> None:
    """Classify images and OCT volumes. With -o, an interrupted run can be resumed."""
    with resumable() if output else nullcontext():
        statuses = retifuse.predict(
            inputs,
            output,
            models=models or (),
            by=by,
            heatmaps=heatmaps,
            lesions=lesions,
            name_pattern=name_pattern,
            dicom_reports=dicom_reports,
            ray=ray,
            show=display.show_predictions if sys.stdout.isatty() else None,
        )
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    log.info("%s. Research use only: this is not a diagnosis.", counts)
    finish(with_faults=statuses["error"] > 0)


def embed(
    inputs: _Inputs,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.npz",
            help="The file for the arrays `file`, `frame` and `embedding`.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help=f"{MODEL_HELP} The default is the matching starter."
        ),
    ] = None,
) -> None:
    """Save each image's embedding: the input of the model's last layer."""
    embeddings = retifuse.embed(inputs, output, model=model)
    log.info("%r.", embeddings)
    finish(with_faults=any(row.status == "error" for row in embeddings.left_out))


def info(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest.")] = False,
) -> None:
    """Describe a model."""
    manifest = retifuse.info(model)
    display.show(manifest.model_dump_json(indent=2) if as_json else display.manifest_text(manifest))
