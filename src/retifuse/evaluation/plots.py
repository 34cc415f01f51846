"""The figures of the reports, as SVG."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from retifuse.evaluation.metrics import Scorer


def roc_curves(scorer: Scorer) -> str | None:
    """Each class against the rest; None if the truth has only one class."""
    figure = Figure(figsize=(4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    lines, names = [], []
    for index, name in enumerate(scorer.classes):
        actual = scorer.truth == index
        if actual.any() and not actual.all():
            ranks = np.unique(-scorer.probabilities[:, index], return_inverse=True)[1]
            false, true = (
                np.r_[0, np.bincount(ranks, side).cumsum()] / side.sum()
                for side in (~actual, actual)
            )
            lines += axes.plot(false, true)
            names.append(name)
    if not lines:
        return None
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    for text in axes.legend(lines, names, loc="lower right", frameon=False).get_texts():
        text.set_parse_math(False)  # class names are the user's text
    return _as_data_url(figure)


def learning_curves(history: Sequence[Mapping[str, Any]]) -> str:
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
    grid[1, 0].legend(frameon=False, loc="lower right")
    return _as_data_url(figure)


def _as_data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
