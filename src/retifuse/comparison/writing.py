"""The table, figures and report of a comparison."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from retifuse.arrays import Indices
from retifuse.comparison.cost import BATCH
from retifuse.comparison.scores import BETTER, UNCLEAR, WORSE
from retifuse.datasets.dataset import Sample
from retifuse.evaluation.gallery import Exhibit, picture_of, preprocessing_stages
from retifuse.evaluation.plots import confusion_matrix
from retifuse.evaluation.report import Report
from retifuse.files import write_table
from retifuse.training.recipe import Recipe

Rows = Sequence[Mapping[str, Any]]
_SAMPLES_SHOWN = 8
_COLOURS = {BETTER: "#14703c", WORSE: "#b3261e"}


def verdict(rows: Rows) -> list[str]:
    full, *others = rows
    sentences = [
        f"The full model reaches a balanced accuracy of {full['balanced_accuracy']:.1%} on "
        f"{full['n']} test images."
    ]
    sentences += _about_fusion(rows, "")
    sentences.append(_tally(others, "verdict"))
    if "external_n" in full:
        sentences.append(
            f"On the {full['external_n']} outside images it reaches "
            f"{full['external_balanced_accuracy']:.1%}."
        )
        sentences += _about_fusion(rows, "external_")
    return sentences


def _about_fusion(rows: Rows, prefix: str) -> list[str]:
    singles = [row for row in rows if row["kind"] == "subset" and row["streams"] == 1]
    if not singles:
        return []
    best = max(singles, key=lambda row: row[f"{prefix}balanced_accuracy"])
    verdicts = {row[f"{prefix}verdict"] for row in singles}
    if verdicts == {WORSE}:
        finding = "Fusion helps"
    else:
        finding = "Fusion does harm" if BETTER in verdicts else "Fusion shows no clear gain"
    gap, low, high = (100 * best[f"{prefix}difference{end}"] for end in ("", "_low", "_high"))
    return [
        f"{finding} {'there' if prefix else 'here'}: the best single stream, {best['variant']}, "
        f"differs by {gap:+.1f} points ({low:+.1f} to {high:+.1f}), with "
        f"{best['macs'] / rows[0]['macs']:.0%} of the computation."
    ]


def _tally(rows: Rows, column: str) -> str:
    counts = Counter(row[column] for row in rows)
    return (
        f"Of the {len(rows)} other variants, {counts[BETTER]} did better and {counts[WORSE]} "
        f"worse; {counts[UNCLEAR]} cannot be told from it with these images."
    )


def write_comparison(
    folder: Path,
    rows: Rows,
    labels: Indices,
    samples: Sequence[Sample],
    recipe: Recipe,
    findings: Sequence[str],
    *,
    classes: Sequence[str],
    show_ids: bool,
    **content: object,
) -> None:
    """`labels` are the first seed's, by variant and sample."""
    write_table(folder / "comparison.csv", rows)
    report, names = Report(folder), [row["variant"] for row in rows]
    by_sample = [
        {"file": sample.name, "truth": sample.label}
        | {name: classes[label] for name, label in zip(names, answers, strict=True)}
        for sample, answers in zip(samples, labels.T.tolist(), strict=True)
    ]
    write_table(folder / "by_sample.csv", by_sample)
    report.add_figure("differences", _differences(rows))
    report.add_figure("cost", _cost(rows))
    truth = np.array([classes.index(sample.label) for sample in samples])
    matrices = np.zeros((len(rows), len(classes), len(classes)), int)
    np.add.at(matrices, (np.arange(len(rows))[:, np.newaxis], truth, labels), 1)
    for number, matrix in enumerate(matrices.tolist(), 1):
        report.add_figure(f"confusion-{number}", confusion_matrix(classes, matrix))
    disputed = []
    for at in _disputed(labels == truth, truth):
        pixels = picture_of(samples[at], recipe.preprocessing.modality, show_ids=show_ids)
        name = samples[at].name if show_ids else f"Row {at + 2}"
        if pixels is not None:
            disputed.append((Exhibit(pixels, name), by_sample[at]))
    report.render(
        "comparison.html",
        findings,
        rows=rows,
        verdict=verdict(rows),
        recipe=recipe,
        classes=classes,
        disputed=disputed,
        stages=preprocessing_stages(samples[:20], recipe.preprocessing, show_ids=show_ids),
        show_ids=show_ids,
        batch=BATCH,
        **content,
    )


def _disputed(is_right: np.ndarray, truth: Indices) -> Iterator[int]:
    """The samples on which the variants disagree most, from each class in turn."""
    discord = is_right.var(axis=0)
    order = [at for at in np.argsort(-discord, kind="stable").tolist() if discord[at]]
    turns: Counter[int] = Counter()
    turn_of = {}
    for at in order:
        turn_of[at] = turns[truth[at]]
        turns[truth[at]] += 1
    yield from sorted(
        sorted(order, key=turn_of.__getitem__)[:_SAMPLES_SHOWN], key=truth.__getitem__
    )


def _differences(rows: Rows) -> Figure:
    sets = {"": "Test split"} | ({"external_": "Outside set"} if "external_n" in rows[0] else {})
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


def _cost(rows: Rows) -> Figure:
    figure = Figure(figsize=(4.6, 3.9), layout="constrained")
    axes = figure.subplots()
    for number, row in enumerate(rows, 1):
        place = row["macs"] / 1e9, row["balanced_accuracy"]
        axes.plot(*place, "o", color="C1" if number == 1 else "C0", zorder=3 if number == 1 else 2)
        shift = (5, 1) if number % 2 else (-6 - 5 * len(str(number)), 1)
        axes.annotate(str(number), place, shift, textcoords="offset points", fontsize=8)
    axes.set(xlabel="Multiply-accumulates (billions)", ylabel="Balanced accuracy", xlim=(0, None))
    return figure
