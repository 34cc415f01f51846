"""95 % intervals that respect how images cluster in patients."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Floats, Indices
from retifuse.datasets.classes import FIRST_REFERABLE_GRADE
from retifuse.evaluation.metrics import Key, Scorer, average
from retifuse.progress import track

RESAMPLES = 2000
_Z = 1.959964

Interval = tuple[float, float]
_UNDEFINED = (math.nan, math.nan)


def intervals(scorer: Scorer, groups: Indices) -> dict[Key, Interval]:
    """A percentile bootstrap over groups; Wilson's where every resample gives the same value."""
    estimates = scorer.score()
    groups = np.unique(groups, return_inverse=True)[1]
    rounds = np.empty((RESAMPLES, len(estimates)))
    for row, weights in zip(rounds, resampled_weights(groups), strict=True):
        row[:] = list(scorer.score(weights).values())
    result = {}
    for key, values in zip(estimates, rounds.T, strict=True):
        if math.isnan(estimates[key]):
            result[key] = _UNDEFINED
            continue
        low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
        collapsed = high - low < 1e-9
        result[key] = (
            _without_resampling(key, estimates, scorer, groups) if collapsed else (low, high)
        )
    return result


def resampled_weights(groups: Indices) -> Iterator[Floats]:
    """For each round, how often each image's group was drawn."""
    members, groups = np.unique(groups, return_inverse=True)
    random, count = np.random.default_rng(0), len(members)
    for _ in track(range(RESAMPLES), "Bootstrap", RESAMPLES):
        times_drawn = np.bincount(random.integers(max(count, 1), size=count), minlength=count)
        yield times_drawn[groups].astype(float)


def wilson(share: float, trials: int) -> Interval:
    if not trials or math.isnan(share):
        return _UNDEFINED
    centre = share + _Z**2 / (2 * trials)
    half = _Z * math.sqrt(share * (1 - share) / trials + _Z**2 / (4 * trials**2))
    scale = 1 + _Z**2 / trials
    return max(0, min(share, (centre - half) / scale)), min(1, max(share, (centre + half) / scale))


def _without_resampling(
    key: Key, estimates: dict[Key, float], scorer: Scorer, groups: Indices
) -> Interval:
    """Each patient counts as one trial, however many images they have."""

    def patients(among: NDArray[np.bool_]) -> int:
        return len(np.unique(groups[among]))

    value, everyone = estimates[key], int(groups.max()) + 1
    support = scorer.confusion().sum(axis=1)
    if key.metric == "accuracy":
        return wilson(value, everyone)
    if key.metric == "ok_accuracy":
        return wilson(value, patients(scorer.is_ok))
    if key.metric == "stage_balanced_accuracy":
        stages = [(among, hits) for among, hits in scorer.by_stage() if among.any()]
        low, high = np.mean([wilson(h[among].mean(), patients(among)) for among, h in stages], 0)
        return low, high
    if key.metric in ("calibration_error", "brier"):
        return _UNDEFINED
    if key.metric == "quadratic_kappa":
        # At perfect agreement: the errors that Wilson's bound allows, falling as by chance.
        chance_errors = 1 - np.sum((support / support.sum()) ** 2)
        low = max(-1, 1 - (1 - wilson(1, everyone)[0]) / chance_errors)
        return (float(low), 1) if value == 1 else _UNDEFINED

    scope, _, metric = key.metric.replace("balanced_accuracy", "macro_recall").rpartition("_")
    if scope in ("macro", "weighted"):
        keys = [Key(metric, name) for name in scorer.classes]
        bounds = np.array([_without_resampling(one, estimates, scorer, groups) for one in keys])
        weights = support if scope == "weighted" else support > 0
        return average(bounds[:, 0], weights), average(bounds[:, 1], weights)
    if scope == "referable":
        actual = called = scorer.truth >= FIRST_REFERABLE_GRADE
    else:
        index = scorer.classes.index(key.of_class)
        actual, called = scorer.truth == index, scorer.predicted == index
    if metric == "f1":  # a monotone function of the share of hits among all true or called
        low, high = wilson(value / (2 - value), patients(actual | called))
        return 2 * low / (1 + low), 2 * high / (1 + high)
    trials = {
        "precision": patients(called),
        "recall": patients(actual),
        "sensitivity": patients(actual),
        "specificity": patients(~actual),
        "auc": min(patients(actual), patients(~actual)),  # that many independent pairs
    }
    return wilson(value, trials[metric])
