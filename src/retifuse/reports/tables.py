"""The figures of `metrics.json` as flat tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retifuse.reports.wording import HEADLINES, PIXELS, SCREENING
from retifuse.scoring.metrics import CLASS_METRICS

Rows = list[dict[str, Any]]
Metrics = Mapping[str, Any]


def metric_tables(metrics: Metrics) -> dict[str, Rows]:
    """Return the tables by their names in a report's `tables/` folder. Some may be empty."""
    referrals = metrics["screening"]
    return {
        "metrics": _figures(metrics, metrics["intervals"], HEADLINES),
        "per_class": _by_class(metrics, CLASS_METRICS),
        "tasks": _by_task(metrics),
        "actions": [
            {"task": name, "truth": truth, "n": counts["n"], **counts["actions"]} | row
            for name, task in metrics["tasks"].items()
            for truth, counts in task.get("actions_by_truth", {}).items()
            for row in _figures(counts, counts["intervals"], ["cleared_share"])
        ],
        "screening": _figures(referrals, referrals["intervals"], SCREENING) if referrals else [],
        "confusion": confusion_rows(metrics["classes"], metrics["confusion_matrix"]),
        "calibration": metrics["reliability"],
        "calibration_curve": _curves(metrics, "calibration_curve"),
        "decision_curve": _curves(metrics, "decision_curve"),
        "coverage": metrics["accuracy_by_coverage"],
        "flow": [{"step": step, "images": n} for step, n in metrics.get("flow", {}).items()],
        "breakdown": [
            {**group, "n": part["n"], "n_labelled": part["n_labelled"]} | row
            for group, part in _groups(metrics)
            for row in _figures(part, part["intervals"], HEADLINES)
        ],
        "breakdown_tasks": [
            group | row for group, part in _groups(metrics) for row in _by_task(part)
        ],
        "group_differences": [
            {"column": column} | row
            for column, rows in metrics.get("group_differences", {}).items()
            for row in rows
        ],
    }


def confusion_rows(classes: Sequence[str], matrix: Sequence[Sequence[int]]) -> Rows:
    return [
        {"truth \\ predicted": name, **dict(zip(classes, counts, strict=True))}
        for name, counts in zip(classes, matrix, strict=True)
    ]


def _groups(metrics: Metrics) -> list[tuple[dict[str, str], Metrics]]:
    return [
        ({"column": column, "group": name}, part)
        for column, parts in metrics.get("breakdown", {}).items()
        for name, part in parts.items()
    ]


def _curves(metrics: Metrics, key: str) -> Rows:
    tasks = metrics["tasks"].items()
    return [{"task": name} | point for name, figures in tasks for point in figures.get(key, [])]


def _by_task(metrics: Metrics) -> Rows:
    """Return each task's rows, or none for a model with only one task."""
    rows = []
    for name, task in metrics["tasks"].items() if len(metrics["tasks"]) > 1 else ():
        if task["kind"] == "segmentation":
            figures = _by_class(task, PIXELS)
        else:
            whole = {"class": "", "n": task["n"]}
            figures = [whole | row for row in _figures(task, task["intervals"], HEADLINES)]
        rows += [{"task": name} | row for row in figures if row["n"]]
    return rows


def _by_class(metrics: Metrics, keys: Iterable[str]) -> Rows:
    return [
        {"class": name, "n": scores["n"]} | row
        for name, scores in metrics["per_class"].items()
        for row in _figures(scores, metrics["intervals"]["per_class"][name], keys)
    ]


def _figures(values: Metrics, bounds: Metrics, keys: Iterable[str]) -> Rows:
    return [
        {"metric": key, "value": values[key], "low": low, "high": high}
        for key in keys
        if key in values
        for low, high in [bounds[key] or (None, None)]
    ]
