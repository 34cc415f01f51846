"""The figures of each fold of a cross-validation, as tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retifuse.reports.wording import SHORT_TITLES, with_interval

_BY_FOLD = ("missed_share", "cleared_share", "accuracy", "macro_auc")


def fold_table(by_fold: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Return a heading, a row for each fold, and the folds' mean and standard deviation."""
    values = {
        key: [metrics[key] for metrics in by_fold.values() if metrics[key] is not None]
        for key in _BY_FOLD
    }
    keys = [key for key in _BY_FOLD if values[key]]
    rows = [
        [
            name,
            str(metrics["n"]),
            *(with_interval(metrics[key], metrics["intervals"][key]) for key in keys),
        ]
        for name, metrics in by_fold.items()
    ]
    means = [
        f"{np.mean(known):.3f} (SD {np.std(known, ddof=1):.3f})"
        if len(known := values[key]) > 1
        else ""
        for key in keys
    ]
    return [["Fold", "n", *(SHORT_TITLES[key] for key in keys)], *rows, ["Mean", "", *means]]


def fold_rows(by_fold: Mapping[str, Mapping[str, Any]]) -> list[dict[str, object]]:
    return [
        {"fold": fold, "task": task, "n": figures["n"], "metric": key, "value": figures[key]}
        | dict(zip(("low", "high"), bounds or (None, None), strict=True))
        for fold, metrics in by_fold.items()
        for task, figures in [("", metrics), *list(metrics["tasks"].items())[1:]]
        for key, bounds in figures["intervals"].items()
        if key in figures and not isinstance(bounds, dict)
    ]
