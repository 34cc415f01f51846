"""Metrics and their intervals, in the shape of `metrics.json`."""

import math
from collections.abc import Mapping
from typing import Any

from retifuse.arrays import Indices
from retifuse.evaluation.intervals import intervals
from retifuse.evaluation.metrics import Key, Scorer


def summarise(scorer: Scorer, groups: Indices) -> dict[str, Any]:
    matrix = scorer.confusion().astype(int)
    scores = {key: None if math.isnan(value) else value for key, value in scorer.score().items()}
    bounds = {
        key: None if math.isnan(low) else [float(low), float(high)]
        for key, (low, high) in intervals(scorer, groups).items()
    }
    summary = _nested(scores)
    for name, count in zip(scorer.classes, matrix.sum(axis=1).tolist(), strict=True):
        summary["per_class"][name]["n"] = count
    return summary | {
        "classes": list(scorer.classes),
        "confusion_matrix": matrix.tolist(),
        "intervals": _nested(bounds),
    }


def _nested(values: Mapping[Key, object]) -> dict[str, Any]:
    overall = {key.metric: value for key, value in values.items() if key.of_class is None}
    per_class: dict[str, dict[str, object]] = {}
    for key, value in values.items():
        if key.of_class is not None:
            per_class.setdefault(key.of_class, {})[key.metric] = value
    return overall | {"per_class": per_class}
