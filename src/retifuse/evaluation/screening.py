"""What a screening programme would see: who is referred, and how often rightly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.classes import DR_GRADES, FIRST_REFERABLE_GRADE, healthy_class
from retifuse.evaluation.intervals import wilson
from retifuse.inference.predictions import Prediction

_OUTCOMES = {
    "true_positive": (True, True),
    "false_negative": (True, False),
    "false_positive": (False, True),
    "true_negative": (False, False),
}


def screening(
    rows: Sequence[Prediction],
    truth: Sequence[str],
    classes: Sequence[str],
    groups: Indices,
    prevalence: float | None,
) -> dict[str, Any] | None:
    """None without a normal class. A row without an answer counts as referred."""
    healthy = healthy_class(classes)
    if healthy is None:
        return None
    if tuple(classes) == DR_GRADES:
        sick = np.isin(truth, DR_GRADES[FIRST_REFERABLE_GRADE:])
        referred = np.array([row.referable is not False for row in rows])
    else:
        sick = np.array(truth) != healthy
        referred = np.array([row.label != healthy for row in rows])
    rate = float(sick.mean()) if prevalence is None else prevalence

    def share(hits: np.ndarray, among: np.ndarray) -> np.ndarray:
        """With its bounds."""
        value = float(hits[among].mean()) if among.any() else math.nan
        return np.array([value, *wilson(value, len(np.unique(groups[among])))])

    sensitivity, specificity = share(referred, sick), share(~referred, ~sick)
    found, cleared = rate * sensitivity, (1 - rate) * specificity
    needless = 1 - rate - cleared
    with np.errstate(invalid="ignore"):
        figures = {
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": found / (found + needless),
            "npv": cleared / (cleared + rate - found),
            "referral_rate": found + needless[[0, 2, 1]],
        }
    defined = {name: v.tolist() if np.isfinite(v).all() else None for name, v in figures.items()}
    return {
        "counts": {
            name: int(np.sum((sick == is_sick) & (referred == is_referred)))
            for name, (is_sick, is_referred) in _OUTCOMES.items()
        },
        "prevalence": rate,
        "prevalence_is_stated": prevalence is not None,
        **{name: values and values[0] for name, values in defined.items()},
        "intervals": {name: values and values[1:] for name, values in defined.items()},
    }
