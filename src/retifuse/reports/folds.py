"""The figures of each fold of a cross-validation, as tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retifuse.reports.wording import with_interval

_BY_FOLD = {
    "missed_share": "Missed share",
    "cleared_share": "Cleared share",
    "accuracy": "Accuracy",
    "macro_auc": "Macro ROC AUC",
}


def fold_table(by_fold: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """A heading, a row for each fold, and the folds' mean and standard deviation."""
    values = {
        key: [one[key] for one in by_fold.values() if one[key] is not None] for key in _BY_FOLD
    }
    keys = [key for key in _BY_FOLD if values[key]]
    rows = [
        [name, str(one["n"]), *(with_interval(one[key], one["intervals"][key]) for key in keys)]
        for name, one in by_fold.items()
    ]
    means = [
        f"{np.mean(own):.3f} (SD {np.std(own, ddof=1):.3f})" if len(own := values[key]) > 1 else ""
        for key in keys
    ]
    return [["Fold", "n", *(_BY_FOLD[key] for key in keys)], *rows, ["Mean", "", *means]]


def fold_rows(by_fold: Mapping[str, Mapping[str, Any]]) -> list[dict[str, object]]:
    return [
        {"fold": fold, "task": task, "n": own["n"], "metric": key, "value": own[key]}
        | dict(zip(("low", "high"), bounds or (None, None), strict=True))
        for fold, metrics in by_fold.items()
        for task, own in [("", metrics), *list(metrics["tasks"].items())[1:]]
        for key, bounds in own["intervals"].items()
        if key in own and not isinstance(bounds, dict)
    ]
