"""`train` and `compare`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import retifuse
from retifuse.cli import display
from retifuse.cli.options import (
    Data,
    Folder,
    finish,
    parse_pairs,
    reads_labels,
    resumable,
    trains,
)
from retifuse.tabular import aligned

_RECIPES = "Choose oct, fundus, oct-quick, fundus-quick, conv-vit, fundus-concat or FILE.toml."


@reads_labels
@trains
@resumable()
def train(
    data: Data,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The run's folder.")
    ],
    recipe: Annotated[
        str | None, typer.Option(help=f"{_RECIPES} The default depends on the modality.")
    ] = None,
    start_from: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune this model, with its recipe."),
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A timm backbone, in place of the recipe's streams."),
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Cross-validate in N folds, and predict with their ensemble."
        ),
    ] = None,
    fold_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Make a fold of each value in this column, such as each site."
        ),
    ] = None,
    split_seed: Annotated[
        int | None, typer.Option(help="The seed of the split or the folds, independent of --seed.")
    ] = None,
    by: Annotated[
        Literal["image", "eye"] | None,
        typer.Option(
            help="With eye, a label belongs to an eye and need not show in each of its pictures."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Audit, split, train, calibrate and export. The same command resumes an interrupted run."""
    options |= {"folds": folds, "fold_column": fold_column, "split_seed": split_seed, "by": by}
    options |= {"recipe": recipe, "start_from": start_from, "backbone": backbone}
    run = retifuse.train(data, output, **options)
    if by_fold := (run.metrics() or {}).get("folds"):
        from retifuse.reports.folds import fold_table

        display.show(aligned(fold_table(by_fold)) + "\n")
    display.show(display.run_text(run))
    finish(with_faults=any(finding["kind"] == "unreadable" for finding in run.findings()))


@reads_labels
@trains
@resumable()
def compare(
    data: Data,
    recipe: Annotated[str, typer.Option(help=_RECIPES)],
    output: Folder,
    against: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also compare with this timm backbone.")
    ] = None,
    external: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Also score every variant on this external set."),
    ] = None,
    external_map: Annotated[
        list[str] | None, typer.Option(metavar="FROM=TO", help="Like --map, for the external set.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Repeat the training this many times.")] = 1,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Fine-tune the backbones. By default they are frozen."),
    ] = False,
    **options: Any,
) -> None:
    """Test on your data whether fusing backbones helps. An interrupted run can be resumed."""
    result = retifuse.compare(
        data,
        output,
        recipe=recipe,
        against=against or (),
        external=external,
        external_map=parse_pairs("--external-map", external_map),
        seeds=seeds,
        tune=tune,
        **options,
    )
    display.show(display.comparison_text(result.rows, result.verdict))
    finish(with_faults=result.n_unreadable > 0)
