"""What a screening programme would see: who is cleared, and how often rightly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from retifuse.arrays import Indices, Mask
from retifuse.inference.predictions import Prediction
from retifuse.scoring.intervals import share_with_interval
from retifuse.tasks import Task

_OUTCOMES = {
    "true_positive": (True, True),
    "false_negative": (True, False),
    "false_positive": (False, True),
    "true_negative": (False, False),
}


def screening_truth(rows: Sequence[Prediction], tasks: Sequence[Task]) -> tuple[Mask, Mask]:
    """The rows that need referral by some of these tasks, and the others that any assessed."""
    to_refer, assessed = np.zeros((2, len(rows)), bool)
    for task in filter(lambda task: task.is_screening, tasks):
        truth = [row.case.targets.get(task.name, "") for row in rows]
        to_refer |= np.isin(truth, task.referred)
        assessed |= np.isin(truth, task.classes)
    return to_refer, assessed & ~to_refer


def is_cleared(rows: Sequence[Prediction]) -> Mask:
    return np.array([row.action == "clear" for row in rows], bool)


def clearing(rows: Sequence[Prediction], tasks: Sequence[Task], groups: Indices) -> dict[str, Any]:
    """The missed and the cleared share, by these tasks' truth."""
    cleared, (to_refer, others) = is_cleared(rows), screening_truth(rows, tasks)
    figures = {
        "missed_share": share_with_interval(cleared, to_refer, groups),
        "cleared_share": share_with_interval(cleared, others, groups),
    }
    counts = {"n_to_refer": to_refer, "n_missed": to_refer & cleared}
    counts |= {"n_others": others, "n_cleared": others & cleared}
    return {name: int(mask.sum()) for name, mask in counts.items()} | _with_intervals(figures)


def screening(
    rows: Sequence[Prediction], tasks: Sequence[Task], groups: Indices, prevalence: float | None
) -> dict[str, Any] | None:
    """None without a normal class. All that are not cleared go to a person: they are referred."""
    referred, (sick, well) = ~is_cleared(rows), screening_truth(rows, tasks)
    if not (sick | well).any():
        return None
    rate = float(sick[sick | well].mean()) if prevalence is None else prevalence
    sensitivity = np.array(share_with_interval(referred, sick, groups))
    specificity = np.array(share_with_interval(~referred, well, groups))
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
    counts = {
        name: int(np.sum((sick if is_sick else well) & (referred == is_referred)))
        for name, (is_sick, is_referred) in _OUTCOMES.items()
    }
    stated = {"counts": counts, "prevalence": rate, "prevalence_is_stated": prevalence is not None}
    return stated | _with_intervals({name: values.tolist() for name, values in figures.items()})


def _with_intervals(figures: dict[str, Any]) -> dict[str, Any]:
    """Each figure comes with its two bounds."""
    defined = {k: list(v) if all(map(math.isfinite, v)) else None for k, v in figures.items()}
    bounds = {name: values and values[1:] for name, values in defined.items()}
    return {name: values and values[0] for name, values in defined.items()} | {"intervals": bounds}
