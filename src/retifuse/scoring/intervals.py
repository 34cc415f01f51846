"""95 % intervals that respect how images cluster in patients."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from retifuse.arrays import Floats, Indices, Mask
from retifuse.progress import track
from retifuse.scoring.metrics import Key, Scorer, Share, average, sums

RESAMPLES = 2000
Z = 1.959964
_FEW_PATIENTS = 10  # among the hits or the misses: too few to estimate a design effect
_WEIGHTS_AT_ONCE = 500_000

K = TypeVar("K")
Interval = tuple[float, float]
_UNDEFINED = (math.nan, math.nan)


class Estimate(NamedTuple):
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def with_intervals(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """In the shape of `metrics.json`: the values, and their bounds under `intervals`."""
    values = {k: None if math.isnan(v.value) else float(v.value) for k, v in estimates.items()}
    bounds = {
        name: None if math.isnan(one.low + one.high) else [float(one.low), float(one.high)]
        for name, one in estimates.items()
    }
    return values | {"intervals": bounds}


def estimate_all(scorer: Scorer, groups: Indices) -> dict[Key, Estimate]:
    """Wilson's interval for every share, and a percentile bootstrap over groups for the rest."""
    values = scorer.score()
    rounds = bootstrap(scorer.score_rounds, groups) if len(groups) else {}
    estimates = {}
    for key, value in values.items():
        if math.isnan(value):
            low, high = _UNDEFINED
        elif key in scorer.shares:
            _, low, high = estimate_share(scorer.shares[key], groups)
        elif key.metric == "calibration_error":
            low, high = calibration_error_interval(scorer, groups)
        else:
            low, high = percentiles(rounds[key])
            if high - low < 1e-9:
                low, high = _without_resampling(key, values, scorer, groups)
        estimates[key] = Estimate(value, min(low, value), max(high, value))
    return estimates


def bootstrap(score: Callable[[Floats], Mapping[K, Floats]], groups: Indices) -> dict[K, Floats]:
    """Each score in every round. The same groups always give the same rounds."""
    blocks = list(map(score, _resampled_blocks(groups)))
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}


def resampled_weights(groups: Indices) -> Iterator[Floats]:
    """For each round, how often each image's group was drawn."""
    for block in _resampled_blocks(groups):
        yield from block


def _resampled_blocks(groups: Indices) -> Iterator[Floats]:
    members, groups = np.unique(groups, return_inverse=True)
    random, count = np.random.default_rng(0), len(members)
    step = max(1, _WEIGHTS_AT_ONCE // max(len(groups), 1))
    starts = range(0, RESAMPLES, step)
    for start in track(starts, "Bootstrap", len(starts)) if len(starts) > 1 else starts:
        drawn = random.integers(max(count, 1), size=(min(step, RESAMPLES - start), count))
        yield sums(np.ones(drawn.shape), drawn, count)[:, groups]


def percentiles(rounds: Floats) -> Interval:
    low, high = np.nanpercentile(rounds, [2.5, 97.5]).tolist()
    return low, high


def estimate_share(share: Share, groups: Indices) -> Estimate:
    """Wilson's interval, for the number of independent images that these are worth.

    That lies between the number of patients and the number of images.
    """
    value, hits = float(share.value()), share.hits[share.among]
    members, own = np.unique(groups[share.among], return_inverse=True)
    trials = float(len(members))
    if min(len(np.unique(own[hits])), len(np.unique(own[~hits]))) >= _FEW_PATIENTS:
        variance = np.sum(np.bincount(own, hits - value) ** 2) / len(hits) ** 2
        trials = min(len(hits), value * (1 - value) / max(variance, 1e-12))
    return Estimate(value, *wilson(value, trials))


def wilson(share: float, trials: float) -> Interval:
    if not trials or math.isnan(share):
        return _UNDEFINED
    centre = share + Z**2 / (2 * trials)
    half = Z * math.sqrt(share * (1 - share) / trials + Z**2 / (4 * trials**2))
    scale = 1 + Z**2 / trials
    return max(0, min(share, (centre - half) / scale)), min(1, max(share, (centre + half) / scale))


def calibration_error_interval(scorer: Scorer, groups: Indices) -> Interval:
    """Noise alone adds to the calibration error, so the lower bound takes away all that it can.

    The noise is measured by the bootstrap, and by drawing outcomes from the stated confidence.
    """
    gaps, random = scorer.calibration_gaps(np.ones(len(groups))), np.random.default_rng(1)

    def noise(weights: Floats) -> dict[str, Floats]:
        is_right = random.random(weights.shape) < scorer.confidence
        drawn = scorer.calibration_gaps(np.ones_like(weights), is_right)
        return {"resampled": scorer.calibration_gaps(weights) - gaps, "drawn": drawn}

    noises, error = bootstrap(noise, groups).values(), np.abs(gaps).sum()
    most = max(np.quantile(np.abs(one).sum(axis=1), 0.975) for one in noises)
    spread = max((one @ np.sign(gaps)).std() for one in noises)
    return (max(0, error - most), min(1, error + Z * spread)) if most else _UNDEFINED


def _without_resampling(
    key: Key, values: Mapping[Key, float], scorer: Scorer, groups: Indices
) -> Interval:
    """For a figure on which every resample agrees. Each patient counts as one trial."""

    def patients(images: Mask) -> int:
        return len(np.unique(groups[images]))

    value, support = values[key], scorer.confusion().sum(axis=1)
    if key in scorer.shares:
        return estimate_share(scorer.shares[key], groups)[1:]
    if key in scorer.rankings:
        is_positive = scorer.rankings[key].is_positive
        return wilson(value, min(patients(is_positive), patients(~is_positive)))
    if key.metric == "f1":  # a monotone function of the share of hits among all true or called
        trials = patients(np.logical_or(*scorer.shares[Key("recall", key.of_class)]))
        low, high = wilson(value / (2 - value), trials)
        return 2 * low / (1 + low), 2 * high / (1 + high)
    if key.metric == "quadratic_kappa" and value == 1:
        # The errors that Wilson's bound allows, falling as by chance.
        chance_errors = 1 - np.sum((support / support.sum()) ** 2)
        return max(-1, 1 - (1 - wilson(1, len(set(groups)))[0]) / chance_errors), 1
    scope, _, metric = key.metric.replace("balanced_accuracy", "macro_recall").partition("_")
    if scope == "stage":
        ends = [estimate_share(stage, groups)[1:] for stage in scorer.stages]
    elif scope in ("macro", "weighted"):
        keys = [Key(metric, name) for name in scorer.classes]
        ends = [_without_resampling(one, values, scorer, groups) for one in keys]
    else:
        return _UNDEFINED
    low, high = average(np.transpose(ends), support if scope == "weighted" else 1).tolist()
    return low, high
