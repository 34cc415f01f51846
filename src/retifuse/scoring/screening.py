"""What a screening programme would see: who is cleared, and how often rightly."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from retifuse.arrays import Indices, Mask
from retifuse.inference.predictions import Action, Prediction
from retifuse.scoring.intervals import Estimate, estimate_share, with_intervals
from retifuse.scoring.metrics import Share
from retifuse.tasks import NOT_ASSESSED, Task

_OUTCOMES = {
    "true_positive": (True, True),
    "false_negative": (True, False),
    "false_positive": (False, True),
    "true_negative": (False, False),
}
_COUNTS = {  # the denominator and the numerator of each share
    "missed_share": ("n_to_refer", "n_missed"),
    "cleared_share": ("n_others", "n_cleared"),
    "normal_cleared_share": ("n_normal", "n_normal_cleared"),
}


def has_truth(rows: Sequence[Prediction], task: Task, classes: Sequence[str]) -> Mask:
    """Return a mask of the rows whose true label for the task is one of these classes."""
    return np.array(
        [row.case.targets.get(task.name, NOT_ASSESSED) in classes for row in rows], bool
    )


def screening_truth(rows: Sequence[Prediction], tasks: Sequence[Task]) -> tuple[Mask, Mask]:
    """Return masks of the rows that any task refers, and of the other assessed rows."""
    to_refer, assessed = np.zeros((2, len(rows)), bool)
    for task in filter(lambda task: task.is_screening, tasks):
        to_refer |= has_truth(rows, task, task.referred)
        assessed |= has_truth(rows, task, task.classes)
    return to_refer, assessed & ~to_refer


def is_cleared(rows: Sequence[Prediction]) -> Mask:
    return np.array([row.action == "clear" for row in rows], bool)


def count_actions(rows: Sequence[Prediction]) -> dict[str, int]:
    counts = Counter(row.action for row in rows)
    return {action: counts[action] for action in get_args(Action)}


def clearing_shares(
    cleared: Mask, rows: Sequence[Prediction], tasks: Sequence[Task]
) -> dict[str, Share]:
    """Return the cleared share among the rows to refer, the others, and the normal rows.

    A row is normal if it is normal for the first task, and has no finding for any other.
    """
    to_refer, others = screening_truth(rows, tasks)
    normal = has_truth(rows, tasks[0], tasks[0].normal) & others
    for task in filter(lambda task: task.is_screening, tasks):
        normal &= has_truth(rows, task, (*task.normal, NOT_ASSESSED))
    groups = zip(_COUNTS, (to_refer, others, normal), strict=True)
    return {name: Share(cleared, among) for name, among in groups}


def clearing(rows: Sequence[Prediction], tasks: Sequence[Task], groups: Indices) -> dict[str, Any]:
    """Return the missed and the cleared shares, with their counts."""
    shares, counts = clearing_shares(is_cleared(rows), rows, tasks), dict[str, int]()
    for name, (whole, part) in _COUNTS.items():
        hits, among = shares[name]
        counts |= {whole: int(among.sum()), part: int(hits[among].sum())}
    return with_intervals({k: estimate_share(v, groups) for k, v in shares.items()}) | counts


def actions_by_truth(
    rows: Sequence[Prediction], task: Task, groups: Indices
) -> dict[str, dict[str, Any]]:
    """Return, for each true class, the count of each action and the share that is cleared."""
    cleared, table = is_cleared(rows), {}
    for name in task.classes:
        among = has_truth(rows, task, [name])
        of_class = [rows[at] for at in np.flatnonzero(among).tolist()]
        share = with_intervals({"cleared_share": estimate_share(Share(cleared, among), groups)})
        table[name] = {"n": len(of_class), "actions": count_actions(of_class)} | share
    return table


def screening(
    rows: Sequence[Prediction], tasks: Sequence[Task], groups: Indices, prevalence: float | None
) -> dict[str, Any] | None:
    """Return screening metrics, or None without a normal class. Not cleared counts as referred."""
    referred, (sick, well) = ~is_cleared(rows), screening_truth(rows, tasks)
    if not (sick | well).any():
        return None
    rate = float(sick[sick | well].mean()) if prevalence is None else prevalence
    sensitivity = np.array(estimate_share(Share(referred, sick), groups))
    specificity = np.array(estimate_share(Share(~referred, well), groups))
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
    return stated | with_intervals({name: Estimate(*bounded) for name, bounded in figures.items()})
