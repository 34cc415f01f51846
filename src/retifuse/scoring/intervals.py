"""95 % confidence intervals that account for several images of one patient."""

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
    """Return the values, with their bounds under `intervals`, as in `metrics.json`."""
    values = {k: None if math.isnan(v.value) else float(v.value) for k, v in estimates.items()}
    bounds = {
        name: None
        if math.isnan(estimate.low + estimate.high)
        else [float(estimate.low), float(estimate.high)]
        for name, estimate in estimates.items()
    }
    return values | {"intervals": bounds}


def estimate_all(scorer: Scorer, groups: Indices) -> dict[Key, Estimate]:
    """Return each metric with an interval: Wilson's for a share, else a cluster bootstrap's."""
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
    """Return each score in every bootstrap round. The same groups give the same rounds."""
    blocks = list(map(score, _resampled_blocks(groups)))
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}


def resampled_weights(groups: Indices) -> Iterator[Floats]:
    """Yield, for each round, how often each image's group was drawn."""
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
    """Return the share with Wilson's interval at the effective sample size.

    That size lies between the number of patients and the number of images.
    """
    value, hits = float(share.value()), share.hits[share.among]
    members, patient = np.unique(groups[share.among], return_inverse=True)
    trials = float(len(members))
    if min(len(np.unique(patient[hits])), len(np.unique(patient[~hits]))) >= _FEW_PATIENTS:
        variance = np.sum(np.bincount(patient, hits - value) ** 2) / len(hits) ** 2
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
    """Return an interval for the expected calibration error.

    Noise alone inflates this error, so the lower bound subtracts the largest likely noise. The
    noise is measured by the bootstrap, and by drawing outcomes from the stated confidence.
    """
    gaps, random = scorer.calibration_gaps(np.ones(len(groups))), np.random.default_rng(1)

    def noise(weights: Floats) -> dict[str, Floats]:
        is_right = random.random(weights.shape) < scorer.confidence
        drawn = scorer.calibration_gaps(np.ones_like(weights), is_right)
        return {"resampled": scorer.calibration_gaps(weights) - gaps, "drawn": drawn}

    noises, error = bootstrap(noise, groups).values(), np.abs(gaps).sum()
    largest_noise = max(np.quantile(np.abs(rounds).sum(axis=1), 0.975) for rounds in noises)
    spread = max((rounds @ np.sign(gaps)).std() for rounds in noises)
    return (
        (max(0, error - largest_noise), min(1, error + Z * spread)) if largest_noise else _UNDEFINED
    )


def _without_resampling(
    key: Key, values: Mapping[Key, float], scorer: Scorer, groups: Indices
) -> Interval:
    """Return an interval for a metric that is equal in all resamples, with n = the patients."""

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
        # Assume as many errors as Wilson's bound allows, distributed as by chance.
        chance_errors = 1 - np.sum((support / support.sum()) ** 2)
        return max(-1, 1 - (1 - wilson(1, len(set(groups)))[0]) / chance_errors), 1
    scope, _, metric = key.metric.replace("balanced_accuracy", "macro_recall").partition("_")
    if scope == "stage":
        bounds = [estimate_share(stage, groups)[1:] for stage in scorer.stages]
    elif scope in ("macro", "weighted"):
        keys = [Key(metric, name) for name in scorer.classes]
        bounds = [_without_resampling(class_key, values, scorer, groups) for class_key in keys]
    else:
        return _UNDEFINED
    low, high = average(np.transpose(bounds), support if scope == "weighted" else 1).tolist()
    return low, high
