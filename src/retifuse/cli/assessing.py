"""`audit`, `evaluate` and `calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import retifuse
from retifuse.cli import display
from retifuse.cli.options import (
    MODEL_HELP,
    By,
    Data,
    Folder,
    ModelName,
    Overlap,
    ShowIds,
    finish,
    reads_labels,
)
from retifuse.errors import RetifuseError


@reads_labels
def audit(
    data: Data,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write every finding to FILE.json.")
    ] = None,
    **labels: Any,
) -> None:
    """Check labelled images for unreadable files, duplicates, leaks and shortcuts."""
    if output and output.suffix.casefold() != ".json":
        raise RetifuseError(f"{output} must end in .json.")
    result = retifuse.audit(data, output, **labels)
    display.show(display.audit_text(result))
    finish(with_faults=bool(result.faults))


@reads_labels
def evaluate(
    data: Data,
    model: Annotated[
        list[str],
        typer.Option(
            "--model",
            metavar="MODEL",
            help=f"{MODEL_HELP} Repeat it to compare models with the first.",
        ),
    ],
    output: Folder,
    split: Annotated[
        str | None,
        typer.Option(help="Choose train, val, test or all. The default is test, if there is one."),
    ] = None,
    overlap: Overlap = "exclude",
    by: By = "image",
    prevalence: Annotated[
        float | None,
        typer.Option(help="The prevalence to assume for predictive values, such as 0.08."),
    ] = None,
    breakdown: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Report each subgroup in this column. Give cut points as in age:50,65.",
        ),
    ] = None,
    show_ids: ShowIds = False,
    **labels: Any,
) -> None:
    """Score one model or several on labelled images, with 95 % intervals."""
    from retifuse.cli.figures import metrics_text

    result = retifuse.evaluate(
        data,
        model,
        output,
        split=split,
        overlap=overlap,
        by=by,
        prevalence=prevalence,
        breakdown=breakdown or (),
        show_ids=show_ids,
        **labels,
    )
    parts = [
        f"{name}. {metrics_text(evaluation.metrics)}" for name, evaluation in result.models.items()
    ]
    parts.append(repr(result) if parts else metrics_text(result.metrics))
    display.show("\n\n".join([*parts, f"Report: {output / 'report.html'}"]))
    finish(with_faults=result.metrics["n_error"] > 0)


@reads_labels
def calibrate(
    data: Data,
    model: ModelName,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The new model's folder.")
    ],
    split: Annotated[
        str | None,
        typer.Option(
            help="Choose train, val, test or all. The default is val, or else all but test."
        ),
    ] = None,
    missed_share: Annotated[
        float | None, typer.Option(help="The largest share of referable cases that may be cleared.")
    ] = None,
    error_rate: Annotated[
        float | None, typer.Option(help="The largest share of `ok` labels that may be wrong.")
    ] = None,
    sensitivity: Annotated[
        float | None, typer.Option(help="The target sensitivity of `referable`, such as 0.9.")
    ] = None,
    hold_out: Annotated[
        float,
        typer.Option(metavar="SHARE", help="Keep this share of the patients for `evaluate`."),
    ] = 0,
    overlap: Overlap = "exclude",
    **labels: Any,
) -> None:
    """Refit a model's probabilities and thresholds on your own labelled images."""
    fitted = retifuse.calibrate(
        data,
        model,
        output,
        split=split,
        missed_share=missed_share,
        error_rate=error_rate,
        sensitivity=sensitivity,
        hold_out=hold_out,
        overlap=overlap,
        **labels,
    )
    display.show(display.manifest_text(fitted.manifest))
