"""The figures of the reports, ready for a manuscript.

Curves differ in their dashes and markers as well as in colour, and legends lie below the axes.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from retifuse.scoring.intervals import wilson
from retifuse.scoring.metrics import Ranking, Scorer, ranking

Points = Sequence[Mapping[str, float]]
_DASHES = ("-", (0, (5, 2)), (0, (1, 1)), (0, (6, 1.5, 1, 1.5)), (0, (2, 2)))
_MARKERS = "os^Dvx"
_LEFT_OUT = {
    "other_splits": "in another split",
    "left_out": "ungradable, removed or without a true label",
    "set_aside": "set aside: unreadable, leaking or surplus",
    "excluded": "overlap with training or calibration",
}


def roc_curves(scorer: Scorer) -> Figure | None:
    """Plot each class against the rest, and referable disease. One true class gives None."""
    if scorer.task.kind == "binary":
        return referral_roc_curves({scorer.task.name: scorer})
    return _roc({key.of_class or "Referable": ranks for key, ranks in scorer.rankings.items()})


def referral_roc_curves(scorers: Mapping[str, Scorer]) -> Figure | None:
    return _roc({name: ranking(scorer.risks, scorer.is_sick) for name, scorer in scorers.items()})


def _roc(rankings: Mapping[str, Ranking]) -> Figure | None:
    drawn = {
        name: curve
        for name, curve in rankings.items()
        if 0 < curve.is_positive.sum() < len(curve.ranks)
    }
    if not drawn:
        return None
    figure, axes = _square()
    for at, (name, curve) in enumerate(drawn.items()):
        counts = curve.counts(np.ones(len(curve.ranks)))
        true, false = (np.r_[0, side[::-1].cumsum()] / side.sum() for side in counts)
        axes.plot(false, true, label=name, **_style(at))
    _diagonal(axes)
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
    return _with_legend(figure, axes)


def confusion_matrix(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> Figure:
    figure, axes = _square(max(1, len(classes) / 8))
    matrix, names = np.array(counts), [literal(name, 18) for name in classes]
    shares = matrix / np.maximum(1, matrix.sum(axis=1, keepdims=True))
    ticks = np.arange(len(classes))
    axes.pcolormesh(ticks, ticks, shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(matrix):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    rotation = 90 if any("\n" in name for name in names) else 30
    axes.set_xticks(ticks, names, rotation=rotation, ha="center" if rotation == 90 else "right")
    axes.set_yticks(ticks, names)
    axes.set(xlabel="Predicted", ylabel="Truth", aspect="equal")
    axes.invert_yaxis()
    return figure


def reliability(bands: Points) -> Figure | None:
    points = [
        (band["confidence"], band["accuracy"], *wilson(band["accuracy"], band["n"]))
        for band in bands
    ]
    return _against_the_diagonal(points, "Stated confidence", "Share right")


def calibration_curve(bins: Points) -> Figure | None:
    points = [(point["risk"], point["observed"], point["low"], point["high"]) for point in bins]
    return _against_the_diagonal(points, "Stated risk", "Share that needs referral")


def _against_the_diagonal(points: Sequence[Sequence[float]], x: str, y: str) -> Figure | None:
    if not points:
        return None
    figure, axes = _square()
    stated, observed, low, high = np.transpose(points)
    axes.vlines(stated, low, high, color="C0", alpha=0.6)
    axes.plot(stated, observed, "o")
    _diagonal(axes)
    axes.set(xlabel=x, ylabel=y)
    return figure


def decision_curves(curves: Mapping[str, Points]) -> Figure | None:
    """Plot net benefits. For a single model, that of its action is drawn too."""
    if not (drawn := {name: points for name, points in curves.items() if points}):
        return None
    figure, axes = _square()
    first = next(iter(drawn.values()))
    lines = [(name, points, "risk") for name, points in drawn.items()]
    if len(curves) == 1:
        lines = [("By the risk", first, "risk"), ("By the action", first, "action")]
    thresholds, everyone = ([point[key] for point in first] for key in ("threshold", "refer_all"))
    for at, (name, points, key) in enumerate(lines):
        axes.plot(thresholds, [point[key] for point in points], label=name, **_style(at))
    axes.plot(thresholds, everyone, color="grey", linewidth=1, label="Refer everyone")
    axes.plot([0, thresholds[-1]], [0, 0], ":", color="black", linewidth=1, label="Refer nobody")
    top = max(0.02, 1.1 * axes.dataLim.y1)
    axes.set(xlabel="Threshold probability", ylabel="Net benefit", ylim=(-0.15 * top, top))
    return _with_legend(figure, axes)


def coverage(metrics: Mapping[str, Any]) -> Figure | None:
    if not (points := metrics["accuracy_by_coverage"]):
        return None
    figure, axes = _square()
    shares, accuracies = ([point[key] for point in points] for key in ("coverage", "accuracy"))
    axes.plot(shares, accuracies, label="Most confident answers")
    if metrics["ok_accuracy"] is not None:
        share = metrics["n_ok"] / metrics["n_labelled"]
        axes.plot(share, metrics["ok_accuracy"], "o", label="The ok answers")
    axes.set(xlabel="Share of the answers", ylabel="Accuracy", xlim=(0, 1.02))
    axes.set_ylim(min(0.9, axes.get_ylim()[0]), 1.005)
    return _with_legend(figure, axes)


def differences(rows: Sequence[Mapping[str, Any]]) -> Figure | None:
    """Draw a forest plot, with a marker for each model."""
    if not rows:
        return None
    titles, models = (list(dict.fromkeys(row[key] for row in rows)) for key in ("title", "model"))
    height = 1.3 + (0.14 + 0.1 * len(models)) * len(titles)
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="grey", linewidth=0.8)
    for at, model in enumerate(models):
        of_model, shift = [row for row in rows if row["model"] == model], at - (len(models) - 1) / 2
        heights = [titles.index(row["title"]) + 0.7 * shift / len(models) for row in of_model]
        values, low, high = (
            [row[key] for row in of_model] for key in ("difference", "low", "high")
        )
        axes.hlines(heights, low, high, color=f"C{at}")
        axes.plot(
            values, heights, _style(at)["marker"], color=f"C{at}", markersize=4.5, label=model
        )
    axes.set_yticks(range(len(titles)), [literal(title, 50) for title in titles], fontsize=9)
    axes.set_xlabel(literal(f"Difference from {rows[0]['reference']}", 60))
    axes.set_ylim(len(titles) - 0.5, -0.5)
    return _with_legend(figure, axes)


def flow_diagram(metrics: Mapping[str, Any], *, with_labels: bool = True) -> Figure:
    """Draw the flow from the given images to those with a label, with exclusions at the side."""
    steps = _flow_steps(metrics, with_labels)
    figure = Figure(figsize=(7.4, 1.1 * len(steps) - 0.3))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(len(steps) - 0.65, -0.25))
    axes.set_axis_off()
    box: dict[str, Any] = {"bbox": {"boxstyle": "square,pad=0.5", "fc": "white"}, "size": 9}
    arrow = {"arrowstyle": "<-", "color": "black", "shrinkB": 0}
    for at, (text, losses) in enumerate(steps):
        start, down = (0.25, max(0, at - 1)), arrow if at else None
        axes.annotate(
            text, start, (0.25, at), ha="center", va="center", arrowprops=down, zorder=9 - at, **box
        )
        if lost := "\n".join(f"{count} {why}" for why, count in losses.items() if count):
            aside = arrow | {"relpos": (0, 0.5)}
            axes.annotate(
                lost, (0.25, at + 0.45), (0.56, at + 0.45), va="center", arrowprops=aside, **box
            )
    return figure


def _flow_steps(metrics: Mapping[str, Any], with_labels: bool) -> list[tuple[str, dict[str, int]]]:
    """Return the text of each box, and the counts of the images excluded after it."""
    flow, n, unit = metrics["flow"], metrics["n"], f"{metrics.get('by', 'image')}s"
    patients = f" ({metrics['n_patients']} known patients)" * bool(metrics["n_patients"])
    steps = [
        (f"{flow['given']} images given", {why: flow.get(k, 0) for k, why in _LEFT_OUT.items()})
    ]
    if unit != "images":
        steps.append((f"{flow['images']} images", {}))
    scored = f"{n} {unit} scored{patients * (unit != 'patients')}"
    if metrics["screening"]:
        scored += f"\n{metrics['n_to_refer']} need referral, {metrics['n_others']} need none"
        unknown = n - metrics["n_to_refer"] - metrics["n_others"]
        scored += f", {unknown} not assessed" * bool(unknown)
    if not with_labels:
        return [*steps, (scored, {})]
    sure = f"{metrics['n_ok']} ok, {metrics['n_uncertain']} uncertain"
    return [
        *steps,
        (scored, {"rejected": metrics["n_rejected"], "unreadable": metrics["n_error"]}),
        (f"{metrics['n_labelled']} {unit} with a label\n{sure}", {}),
    ]


def learning_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    stages = list(dict.fromkeys(record["stage"] for record in history))
    figure = Figure(figsize=(max(5.5, 3.6 * len(stages)), 5), layout="constrained")
    grid = figure.subplots(2, len(stages), squeeze=False, sharex=True, sharey="row")
    for column, stage in zip(grid.T, stages, strict=True):
        records = [record for record in history if record["stage"] == stage]
        epochs = [record["epoch"] for record in records]
        for axes, measure in zip(column, ("loss", "accuracy"), strict=True):
            for part, name, line in (("train", "Training", ".--"), ("val", "Validation", "s-")):
                values = [record[f"{part}_{measure}"] for record in records]
                axes.plot(epochs, values, line, markersize=3, label=name)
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


def literal(text: str, width: int = 24) -> str:
    """Wrap a user's text, and escape it so that Matplotlib does not read it as a formula."""
    return textwrap.fill(text, width, max_lines=3, placeholder="…").replace("$", r"\$")


def _style(number: int) -> dict[str, Any]:
    return {
        "color": f"C{number}",
        "linestyle": _DASHES[number % len(_DASHES)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "markevery": (0.04 * number, 0.25),
        "markersize": 4.5,
    }


def _square(scale: float = 1) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2 * scale, 3.9 * scale), layout="constrained")
    return figure, figure.subplots()


def _diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.6)


def _with_legend(figure: Figure, axes: Axes) -> Figure:
    """Add a legend below the axes. Names are passed in, as Matplotlib would skip `_a`."""
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    names = [literal(str(line.get_label()), 18) for line in lines]
    columns = 3 if max(map(len, names)) < 10 else 2
    rows = -(-len(names) // columns) * (1 + max(name.count("\n") for name in names))
    figure.set_figheight(figure.get_figheight() + 0.2 * rows)
    figure.legend(
        lines,
        names,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
        handlelength=3,
    )
    return figure
