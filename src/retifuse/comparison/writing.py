"""The tables, plots and report of a comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from retifuse.arrays import Indices
from retifuse.comparison.cost import BATCH
from retifuse.comparison.scores import BETTER, WORSE, Rows
from retifuse.comparison.verdict import verdict
from retifuse.datasets.dataset import Case
from retifuse.reports.gallery import Illustration, picture_of, preprocessing_stages
from retifuse.reports.plots import confusion_matrix
from retifuse.reports.report import Findings, Report
from retifuse.reports.tables import confusion_rows
from retifuse.spreadsheets import write_table
from retifuse.training.recipe import Recipe

_SAMPLES_SHOWN = 8
_COLOURS = {BETTER: "#14703c", WORSE: "#b3261e"}


def write_comparison(
    folder: Path,
    rows: Rows,
    labels: Indices,
    cases: Sequence[Case],
    recipe: Recipe,
    findings: Findings,
    *,
    classes: Sequence[str],
    show_ids: bool,
    **content: object,
) -> None:
    """Write the tables and the report. `labels` are the first seed's, by variant and case."""
    write_table(folder / "comparison.csv", rows)
    report, names = Report(folder), [row["variant"] for row in rows]
    by_sample = [
        {"file": case.name, "truth": case.label}
        | {name: classes[label] for name, label in zip(names, predicted, strict=True)}
        for case, predicted in zip(cases, labels.T.tolist(), strict=True)
    ]
    write_table(folder / "by_sample.csv", by_sample)
    report.add_figure("differences", _differences_plot(rows))
    report.add_figure("cost", _cost_plot(rows))
    truth = np.array([classes.index(case.label) for case in cases])
    matrices = np.zeros((len(rows), len(classes), len(classes)), int)
    np.add.at(matrices, (np.arange(len(rows))[:, np.newaxis], truth, labels), 1)
    for number, matrix in enumerate(matrices.tolist(), 1):
        report.add_figure(f"confusion-{number}", confusion_matrix(classes, matrix))
    report.add_table("comparison", rows)
    cells = [
        {"variant": name, **row}
        for name, matrix in zip(names, matrices.tolist(), strict=True)
        for row in confusion_rows(classes, matrix)
    ]
    report.add_table("confusion", cells)
    disputed = []
    for at in _disputed(labels == truth, truth):
        pixels = picture_of(cases[at], recipe.preprocessing.modality, show_ids=show_ids)
        name = cases[at].name if show_ids else f"Row {at + 2}"
        if pixels is not None:
            disputed.append((Illustration(pixels, name), by_sample[at]))
    report.render(
        "comparison.html",
        findings,
        rows=rows,
        verdict=verdict(rows),
        recipe=recipe,
        data=", ".join(dict.fromkeys(case.source for case in cases)),
        classes=classes,
        disputed=disputed,
        stages=preprocessing_stages(cases[:20], recipe.preprocessing, show_ids=show_ids),
        show_ids=show_ids,
        batch=BATCH,
        **content,
    )


def _disputed(is_right: np.ndarray, truth: Indices) -> Iterator[int]:
    """Yield the cases on which the variants disagree most, from each class in turn."""
    disagreement = is_right.var(axis=0)
    order = [at for at in np.argsort(-disagreement, kind="stable").tolist() if disagreement[at]]
    turns: Counter[int] = Counter()
    turn_of = {}
    for at in order:
        turn_of[at] = turns[truth[at]]
        turns[truth[at]] += 1
    yield from sorted(
        sorted(order, key=turn_of.__getitem__)[:_SAMPLES_SHOWN], key=truth.__getitem__
    )


def _differences_plot(rows: Rows) -> Figure:
    sets = {"": "Test split"} | ({"external_": "External set"} if "external_n" in rows[0] else {})
    figure = Figure(figsize=(9.5, 1.2 + 0.3 * len(rows)), layout="constrained")
    grid = figure.subplots(1, len(sets), squeeze=False, sharey=True)[0]
    for axes, (prefix, title) in zip(grid, sets.items(), strict=True):
        axes.axvline(0, color="grey", linewidth=0.8)
        for at, row in enumerate(rows):
            colour = _COLOURS.get(row[f"{prefix}verdict"], "#4d5866")
            gap, *ends = (100 * row[f"{prefix}difference{end}"] for end in ("", "_low", "_high"))
            axes.hlines(at, *ends, color=colour)
            axes.plot(gap, at, "o", color=colour)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Difference (points)")
    grid[0].set_yticks(range(len(rows)), [f"{n}. {r['variant']}" for n, r in enumerate(rows, 1)])
    grid[0].invert_yaxis()
    return figure


def _cost_plot(rows: Rows) -> Figure:
    figure = Figure(figsize=(4.6, 3.9), layout="constrained")
    axes = figure.subplots()
    for number, row in enumerate(rows, 1):
        place = row["macs"] / 1e9, row["balanced_accuracy"]
        axes.plot(*place, "o", color="C1" if number == 1 else "C0", zorder=3 if number == 1 else 2)
        shift = (5, 1) if number % 2 else (-6 - 5 * len(str(number)), 1)
        axes.annotate(str(number), place, shift, textcoords="offset points", fontsize=8)
    axes.set(xlabel="Multiply-accumulates (billions)", ylabel="Balanced accuracy", xlim=(0, None))
    return figure
