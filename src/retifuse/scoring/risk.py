"""How good a probability of referable disease is: its calibration and its net benefit."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from retifuse.arrays import Floats, Indices, Mask
from retifuse.scoring.intervals import Estimate, Z, estimate_share
from retifuse.scoring.metrics import Share

_MOST_BINS, _FEWEST_IN_A_BIN = 10, 20
_THRESHOLDS = np.arange(1, 51) / 100
_LEAST_RISK = 1e-7  # about the precision of float32


def calibration_line(risks: Floats, is_sick: Mask, groups: Indices) -> dict[str, Estimate]:
    """Return the calibration slope and intercept, by logistic regression on the log odds.

    The intercept is fitted with the slope fixed at 1.
    """
    x, slope, intercept = logit(np.clip(risks, _LEAST_RISK, 1 - _LEAST_RISK)), None, None
    if is_sick.any() and not is_sick.all():
        ones = np.ones((len(x), 1))
        intercept = _last_coefficient(ones, x, is_sick, groups)
        # Where a threshold separates the two sides, the best slope is infinite.
        if x[is_sick].min() < x[~is_sick].max() and x[~is_sick].min() < x[is_sick].max():
            slope = _last_coefficient(np.c_[ones, x], 0 * x, is_sick, groups)
    return {
        "calibration_slope": slope or Estimate(),
        "calibration_intercept": intercept or Estimate(),
    }


def _last_coefficient(design: Floats, offset: Floats, outcome: Mask, groups: Indices) -> Estimate:
    """Fit a logistic regression, and return its last coefficient with a Wald interval.

    The interval uses the larger of the usual and the cluster-robust variance.
    """

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        odds = design @ coefficients + offset
        return np.sum(np.logaddexp(0, odds) - outcome * odds), (expit(odds) - outcome) @ design

    fitted = minimize(loss, np.zeros(design.shape[1]), jac=True, method="BFGS").x
    risks = expit(design @ fitted + offset)
    inverse = np.linalg.pinv(design.T * (risks * (1 - risks)) @ design)[-1]
    influence = np.bincount(groups, (outcome - risks) * (design @ inverse))
    half = Z * np.sqrt(max(inverse[-1], influence @ influence))
    return Estimate(fitted[-1], fitted[-1] - half, fitted[-1] + half)


def calibration_curve(risks: Floats, is_sick: Mask, groups: Indices) -> list[dict[str, float]]:
    """Return the predicted and the observed risk, in bins of about equal size."""
    count = min(_MOST_BINS, max(4, len(risks) // _FEWEST_IN_A_BIN))
    edges = np.quantile(risks, np.arange(1, count) / count) if len(risks) else risks
    bins = np.searchsorted(edges, risks)
    points: list[dict[str, float]] = []
    for in_bin in (bins == at for at in np.unique(bins)):
        observed, low, high = estimate_share(Share(is_sick, in_bin), groups)
        n, risk = int(in_bin.sum()), float(risks[in_bin].mean())
        points.append({"n": n, "risk": risk, "observed": observed, "low": low, "high": high})
    return points


def decision_curve(
    risks: Floats, is_cleared: Mask, is_sick: Mask, prevalence: float | None
) -> list[dict[str, float]]:
    """Return the net benefit of referring by risk, by action, or everyone (Vickers and Elkin)."""
    if is_sick.all() or not is_sick.any():
        return []
    rate = float(is_sick.mean()) if prevalence is None else prevalence

    def benefit(referred: Mask, threshold: float) -> float:
        needless = (1 - rate) * referred[~is_sick].mean()
        return float(rate * referred[is_sick].mean() - needless * threshold / (1 - threshold))

    return [
        {
            "threshold": threshold,
            "risk": benefit(risks >= threshold, threshold),
            "action": benefit(~is_cleared, threshold),
            "refer_all": benefit(np.ones_like(is_sick), threshold),
        }
        for threshold in _THRESHOLDS.tolist()
    ]
