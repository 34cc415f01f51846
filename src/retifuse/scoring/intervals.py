"""95 % intervals that respect how images cluster in patients."""

import math
from collections.abc import Iterator

import numpy as np

from retifuse.arrays import Floats, Indices, Mask
from retifuse.progress import track
from retifuse.scoring.metrics import Key, Scorer, average

RESAMPLES = 2000
_Z = 1.959964
_FEW_PATIENTS = 30  # behind a share; with fewer, the bootstrap is too narrow
_SCREENING = ("sensitivity", "specificity")  # always with Wilson's, like the missed share
_SHARES = ("accuracy", "ok_accuracy", "precision", "recall", "specificity")

Interval = tuple[float, float]
_UNDEFINED = (math.nan, math.nan)


def intervals(scorer: Scorer, groups: Indices) -> dict[Key, Interval]:
    """A percentile bootstrap over groups; Wilson's where that is too narrow to be believed."""
    estimates = scorer.score()
    groups = np.unique(groups, return_inverse=True)[1]
    if not len(groups):
        return dict.fromkeys(estimates, _UNDEFINED)
    rounds = np.empty((RESAMPLES, len(estimates)))
    for row, weights in zip(rounds, resampled_weights(groups), strict=True):
        row[:] = list(scorer.score(weights).values())
    result = {}
    for key, values in zip(estimates, rounds.T, strict=True):
        if math.isnan(estimates[key]):
            result[key] = _UNDEFINED
            continue
        low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
        if key.metric == "calibration_error":
            low, high = _calibration_interval(scorer, groups)
        elif key.of_class is None and key.metric.removeprefix("referable_") in _SCREENING:
            low, high = wilson(estimates[key], _trials(key, scorer, groups))
        elif high - low < 1e-9:
            low, high = _without_resampling(key, estimates, scorer, groups)
        elif key.metric in _SHARES and (trials := _trials(key, scorer, groups)) < _FEW_PATIENTS:
            least, most = wilson(estimates[key], trials)
            low, high = min(low, least), max(high, most)
        result[key] = low, high
    return result


def resampled_weights(groups: Indices) -> Iterator[Floats]:
    """For each round, how often each image's group was drawn."""
    members, groups = np.unique(groups, return_inverse=True)
    random, count = np.random.default_rng(0), len(members)
    for _ in track(range(RESAMPLES), "Bootstrap", RESAMPLES):
        times_drawn = np.bincount(random.integers(max(count, 1), size=count), minlength=count)
        yield times_drawn[groups].astype(float)


def share_with_interval(hits: Mask, among: Mask, groups: Indices) -> tuple[float, float, float]:
    """With Wilson's bounds, for which each patient is one trial."""
    value = float(hits[among].mean()) if among.any() else math.nan
    return value, *wilson(value, len(np.unique(groups[among])))


def _calibration_interval(scorer: Scorer, groups: Indices) -> Interval:
    """Noise alone adds to the calibration error, so the lower bound takes away all that it can.

    The noise is measured by the bootstrap, and by drawing outcomes from the stated confidence.
    """
    ones, random = np.ones(len(groups)), np.random.default_rng(0)
    gaps = scorer.calibration_gaps(ones)
    noise = np.array(
        [scorer.calibration_gaps(weights) - gaps for weights in resampled_weights(groups)]
    )
    drawn = [
        scorer.calibration_gaps(ones, random.random(len(ones)) < scorer.confidence)
        for _ in range(500)
    ]
    most = max(np.quantile(np.abs(one).sum(axis=1), 0.975) for one in (noise, np.array(drawn)))
    spread = max((one @ np.sign(gaps)).std() for one in (noise, np.array(drawn)))
    error = np.abs(gaps).sum()
    return max(0, error - most), min(1, error + _Z * spread)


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
    value, support = estimates[key], scorer.confusion().sum(axis=1)
    if key.metric == "stage_balanced_accuracy":
        stages = [(among, hits) for among, hits in scorer.by_stage if among.any()]
        bounds = [wilson(hits[among].mean(), len(set(groups[among]))) for among, hits in stages]
        low, high = np.mean(bounds, axis=0)
        return low, high
    if key.metric == "brier":
        return _UNDEFINED
    if key.metric == "quadratic_kappa":
        # At perfect agreement: the errors that Wilson's bound allows, falling as by chance.
        chance_errors = 1 - np.sum((support / support.sum()) ** 2)
        low = max(-1, 1 - (1 - wilson(1, len(set(groups)))[0]) / chance_errors)
        return (float(low), 1) if value == 1 else _UNDEFINED
    scope, _, metric = key.metric.replace("balanced_accuracy", "macro_recall").rpartition("_")
    if scope in ("macro", "weighted"):
        keys = [Key(metric, name) for name in scorer.classes]
        ends = np.array([_without_resampling(one, estimates, scorer, groups) for one in keys])
        weights = support if scope == "weighted" else support > 0
        return average(ends[:, 0], weights), average(ends[:, 1], weights)
    if metric == "f1":  # a monotone function of the share of hits among all true or called
        low, high = wilson(value / (2 - value), _trials(key, scorer, groups))
        return 2 * low / (1 + low), 2 * high / (1 + high)
    return wilson(value, _trials(key, scorer, groups))


def _trials(key: Key, scorer: Scorer, groups: Indices) -> int:
    """The patients behind a figure; for an AUC, the independent pairs."""
    if key.of_class is None:
        actual = called = scorer.is_sick
    else:
        index = scorer.classes.index(key.of_class)
        actual, called = scorer.truth == index, scorer.predicted == index
    sides = {
        "accuracy": [actual | ~actual],
        "ok_accuracy": [scorer.is_ok],
        "precision": [called],
        "recall": [actual],
        "sensitivity": [actual],
        "specificity": [~actual],
        "f1": [actual | called],
        "auc": [actual, ~actual],
    }[key.metric.removeprefix("referable_")]
    return min(len(np.unique(groups[side])) for side in sides)
