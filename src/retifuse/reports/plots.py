"""The figures of the reports, ready for a manuscript."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from retifuse.scoring.intervals import wilson
from retifuse.scoring.metrics import Scorer


def roc_curves(scorer: Scorer) -> Figure | None:
    """Each class against the rest, and referable disease; None if the truth has only one class."""
    figure, axes = _square()
    probabilities, truth = scorer.probabilities, scorer.truth
    curves = [
        (name, truth == at, probabilities[:, at], f"C{at}")
        for at, name in enumerate(scorer.classes)
    ]
    if scorer.task.kind == "binary":
        curves = [(scorer.task.name, scorer.is_sick, scorer.risks, "black")]
    elif scorer.task.has_referral_cutoff:
        curves.append(("Referable", scorer.is_sick, scorer.risks, "black"))
    lines, names = [], []
    for name, actual, scores, colour in curves:
        if actual.any() and not actual.all():
            ranks = np.unique(-scores, return_inverse=True)[1]
            false, true = (
                np.r_[0, np.bincount(ranks, side).cumsum()] / side.sum()
                for side in (~actual, actual)
            )
            lines += axes.plot(false, true, color=colour)
            names.append(name)
    if not lines:
        return None
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    axes.legend(lines, map(literal, names), loc="lower right", frameon=False)
    return figure


def confusion_matrix(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> Figure:
    figure, axes = _square(max(1, len(classes) / 8))
    matrix, names = np.array(counts), [literal(name) for name in classes]
    shares = matrix / np.maximum(1, matrix.sum(axis=1, keepdims=True))
    places = np.arange(len(classes))
    axes.pcolormesh(places, places, shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(matrix):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    axes.set_xticks(places, names, rotation=30, ha="right")
    axes.set_yticks(places, names)
    axes.set(xlabel="Predicted", ylabel="Truth", aspect="equal")
    axes.invert_yaxis()
    return figure


def reliability(bands: Sequence[Mapping[str, float]]) -> Figure:
    figure, axes = _square()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for band in bands:
        share = band["accuracy"]
        axes.vlines(band["confidence"], *wilson(share, int(band["n"])), color="C0", alpha=0.5)
    axes.plot([b["confidence"] for b in bands], [b["accuracy"] for b in bands], "o")
    axes.set(xlabel="Stated confidence", ylabel="Share right", aspect="equal")
    return figure


def coverage(metrics: Mapping[str, Any]) -> Figure:
    figure, axes = _square()
    points = metrics["accuracy_by_coverage"]
    shares, accuracies = ([point[key] for point in points] for key in ("coverage", "accuracy"))
    axes.plot(shares, accuracies, label="The surest answers")
    if metrics["ok_accuracy"] is not None:
        share = metrics["n_ok"] / metrics["n_labelled"]
        axes.plot(share, metrics["ok_accuracy"], "o", label="The ok answers")
    axes.set(xlabel="Share of the answers", ylabel="Accuracy", xlim=(0, 1.02))
    axes.set_ylim(min(0.9, axes.get_ylim()[0]), 1.005)
    axes.set_box_aspect(1)
    axes.legend(frameon=False, loc="lower left")
    return figure


def learning_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    stages = list(dict.fromkeys(record["stage"] for record in history))
    figure = Figure(figsize=(max(5.5, 3.6 * len(stages)), 5), layout="constrained")
    grid = figure.subplots(2, len(stages), squeeze=False, sharex=True, sharey="row")
    for column, stage in zip(grid.T, stages, strict=True):
        records = [record for record in history if record["stage"] == stage]
        epochs = [record["epoch"] for record in records]
        for axes, measure in zip(column, ("loss", "accuracy"), strict=True):
            for part, name in (("train", "Training"), ("val", "Validation")):
                axes.plot(epochs, [r[f"{part}_{measure}"] for r in records], ".-", label=name)
            axes.set_ylabel(measure.capitalize())
            axes.label_outer()
        column[0].set_title(stage, fontsize=10)
        column[1].set_xlabel("Epoch")
        column[1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    # An early validation loss can be a hundred times the rest, which would flatten the curves.
    train, val = (max(record[key] for record in history) for key in ("train_loss", "val_loss"))
    grid[0, 0].set_ylim(0, 1.05 * max(train, min(val, 2.5 * train)))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def literal(text: str) -> str:
    """Users' text, which Matplotlib must not read as a formula."""
    return text.replace("$", r"\$")


def _square(scale: float = 1) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2 * scale, 3.9 * scale), layout="constrained")
    return figure, figure.subplots()
