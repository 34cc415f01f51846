"""A temperature and thresholds from validation answers.

Weights add up to the number of independent patients. Each aim must be met by a one-sided
confidence bound, so that a small or easy validation set gives careful values, not extreme ones.
"""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv

from retifuse.arrays import Floats, Indices, Mask

CONFIDENCE = 0.9
_TEMPERATURES = (0.25, 20)
_REFERRAL_RANGE = (0.02, 0.8)
_WITHOUT_EVIDENCE = 0.4


def fit_temperature(logits: Floats, truth: Indices, weights: Floats) -> float:
    """By likelihood, with Platt's targets: n right answers show 1 - 1/(n + 2), not certainty."""
    doubt = 1 / (weights.sum() + 2)
    targets = np.full(logits.shape, doubt / (logits.shape[1] - 1))
    targets[np.arange(len(truth)), truth] = 1 - doubt

    def loss(power: float) -> float:
        cooled = logits / np.exp(power)
        return float(weights @ (np.logaddexp.reduce(cooled, 1) - (targets * cooled).sum(axis=1)))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))


def confidence_threshold(
    confidence: Floats, is_wrong: Mask, weights: Floats, error_rate: float
) -> tuple[float, bool]:
    """The lowest threshold above which errors stay within the rate, and whether the data show it.

    Where they are too few to show it, the errors seen must stay within half the rate.
    """
    order = np.argsort(-confidence)
    errors, total = (np.cumsum(part[order]) for part in (weights * is_wrong, weights))
    proven = _upper_bound(errors, total) <= error_rate
    allowed = np.flatnonzero(proven if proven.any() else errors <= total * error_rate / 2)
    lowest = confidence[order[allowed[-1]]] if len(allowed) else 1 - error_rate
    # Even without an error in sight, the least sure answers deserve a look.
    floor = np.clip(np.quantile(confidence, 0.04), 0.5, 0.7)
    return min(float(max(lowest if errors[-1] else 0, floor)), 0.999), bool(proven.any())


def referral_threshold(chances: Floats, weights: Floats, sensitivity: float) -> tuple[float, bool]:
    """The highest threshold that keeps the sensitivity, given the referable eyes' chances.

    Where they are too few to show it, it misses at most half the allowed share of them.
    """
    order = np.argsort(chances)
    missed = np.cumsum(weights[order]) - weights[order]
    proven = _upper_bound(missed, weights.sum()) <= 1 - sensitivity
    if proven.any():
        return float(np.clip(chances[order[proven][-1]], *_REFERRAL_RANGE)), True
    allowed = chances[order[missed <= weights.sum() * (1 - sensitivity) / 2]]
    threshold = allowed[-1] if len(allowed) else _WITHOUT_EVIDENCE
    return float(np.clip(threshold, _REFERRAL_RANGE[0], _WITHOUT_EVIDENCE)), False


def _upper_bound(failures: Floats, trials: Floats | float) -> Floats:
    """Clopper and Pearson's."""
    return np.asarray(betaincinv(failures + 1, np.maximum(trials - failures, 1e-9), CONFIDENCE))
