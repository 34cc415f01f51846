"""Fitting a temperature and thresholds to validation predictions.

A threshold must meet its target at a one-sided Clopper-Pearson bound, with n = the number of
patients. A small or easy validation set therefore gives cautious values, not extreme ones.
"""

from dataclasses import dataclass
from types import EllipsisType

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv

from retifuse.arrays import Floats, Indices, Mask
from retifuse.models.classifier import softmax
from retifuse.models.manifest import TrustSettings
from retifuse.tasks import HIGHEST_CLEARED_RISK, Task, Thresholds

CONFIDENCE = 0.9
_TEMPERATURES = (0.25, 20)
_REFERRAL_WITHOUT_EVIDENCE = 0.4
_LARGE_SOURCE = 20  # a source with this many patients to refer must meet the target itself


@dataclass(frozen=True, kw_only=True)
class ValidationSet:
    """The validation images that have a label for one task."""

    logits: Floats
    truth: Indices
    weights: Floats
    groups: Indices  # a number for each patient
    sources: np.ndarray
    is_caught: Mask  # an earlier task does not clear it

    def patient_weights(self, among: Mask | EllipsisType = ...) -> Floats:
        """Return these images' weights, scaled to add up to the number of their patients."""
        weights = self.weights[among]
        return np.asarray(weights * len(np.unique(self.groups[among])) / (weights.sum() or 1))


def fit_task(
    task: Task,
    validation: ValidationSet,
    targets: TrustSettings,
    notes: list[str],
    *,
    is_main: bool,
) -> Task:
    temperature = fit_temperature(validation.logits, validation.truth, validation.patient_weights())
    probabilities, limits = softmax(validation.logits, temperature), dict[str, float]()
    if is_main:
        limits["confidence"] = _fit_confidence(
            task, probabilities, validation, targets.error_rate, notes
        )
    sick = task.is_referred[validation.truth]
    risks, weights = task.risk(probabilities)[sick], validation.patient_weights(sick)
    for_task = "" if is_main else f" for {task.name}"
    too_few = f"Too few patients need referral{for_task} ({weights.sum():.0f}) to show"
    if task.has_referral_cutoff:
        threshold, is_proven = risk_threshold(risks, weights, 1 - targets.sensitivity)
        limits["referable"] = max(
            1e-9, min(threshold, 0.5 if is_proven else _REFERRAL_WITHOUT_EVIDENCE)
        )
        if not is_proven:
            notes.append(
                f"{too_few} a sensitivity of {targets.sensitivity:.0%}, so the referral threshold "
                f"is set low, at {limits['referable']:.2g}."
            )
    if task.is_screening:
        share = task.missed_share or targets.missed_share
        risks = np.where(validation.is_caught[sick], 1, risks)
        threshold, is_proven = clearing_threshold(risks, weights, validation.sources[sick], share)
        limits["clear"] = min(threshold, limits.get("referable", 0.5))
        if not is_proven:
            notes.append(f"{too_few} a missed share of {100 * share:.3g}% or less.")
    return task.model_copy(update={"temperature": temperature, "thresholds": Thresholds(**limits)})


def _fit_confidence(
    task: Task,
    probabilities: Floats,
    validation: ValidationSet,
    error_rate: float,
    notes: list[str],
) -> float:
    labels, weights = task.decide(probabilities), validation.patient_weights()
    confidence, is_wrong = probabilities[np.arange(len(labels)), labels], labels != validation.truth
    threshold, is_proven = confidence_threshold(confidence, is_wrong, weights, error_rate)
    if not is_proven:
        notes.append(
            f"These {weights.sum():.0f} patients cannot show that at most {error_rate:.0%} of the "
            f"ok answers are wrong. Answers less than {threshold:.0%} sure are uncertain."
        )
    return threshold


def fit_temperature(logits: Floats, truth: Indices, weights: Floats) -> float:
    """Fit by maximum likelihood. Platt's targets, 1 - 1/(n + 2), prevent overconfidence."""
    smoothing = 1 / (weights.sum() + 2)
    targets = np.full(logits.shape, smoothing / (logits.shape[1] - 1))
    targets[np.arange(len(truth)), truth] = 1 - smoothing

    def loss(log_temperature: float) -> float:
        scaled = logits / np.exp(log_temperature)
        return float(weights @ (np.logaddexp.reduce(scaled, 1) - (targets * scaled).sum(axis=1)))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))


def confidence_threshold(
    confidence: Floats, is_wrong: Mask, weights: Floats, error_rate: float
) -> tuple[float, bool]:
    """Return the lowest threshold that keeps the error rate, and whether the bound proves it.

    If there are too few patients for that, the observed errors must stay within half the rate.
    """
    order = np.argsort(-confidence)
    errors, total = (np.cumsum(part[order]) for part in (weights * is_wrong, weights))
    proven = _upper_bound(errors, total) <= error_rate
    allowed = np.flatnonzero(proven if proven.any() else errors <= total * error_rate / 2)
    lowest = confidence[order[allowed[-1]]] if len(allowed) else 1 - error_rate
    # Even if no error was observed, the least confident predictions are marked as uncertain.
    floor = np.clip(np.quantile(confidence, 0.04), 0.5, 0.7)
    return min(float(max(lowest if errors[-1] else 0, floor)), 0.999), bool(proven.any())


def risk_threshold(risks: Floats, weights: Floats, missed_share: float) -> tuple[float, bool]:
    """Return the highest threshold that keeps the missed share, and whether the bound proves it.

    If there are too few patients for that, at most half of that share may lie below it.
    """
    order = np.argsort(risks)
    missed = np.cumsum(weights[order]) - weights[order]
    proven = _upper_bound(missed, weights.sum()) <= missed_share
    allowed = proven if proven.any() else missed <= weights.sum() * missed_share / 2
    return float(risks[order[allowed]][-1]) if len(risks) else 1, bool(proven.any())


def clearing_threshold(
    risks: Floats, weights: Floats, sources: np.ndarray, missed_share: float
) -> tuple[float, bool]:
    """Like `risk_threshold`, but the share must also hold in each large source.

    The threshold has a ceiling, because easy validation images say little about doubtful ones.
    """
    threshold, is_proven = risk_threshold(risks, weights, missed_share)
    for in_source in (sources == source for source in np.unique(sources)):
        if weights[in_source].sum() >= _LARGE_SOURCE:
            quantile = np.quantile(
                risks[in_source], missed_share, weights=weights[in_source], method="inverted_cdf"
            )
            threshold = min(threshold, float(quantile))
    return min(threshold, max(HIGHEST_CLEARED_RISK, 4 * missed_share)), is_proven


def _upper_bound(failures: Floats, trials: Floats | float) -> Floats:
    """Return the one-sided Clopper-Pearson upper bound of the failure rate."""
    return np.asarray(betaincinv(failures + 1, np.maximum(trials - failures, 1e-9), CONFIDENCE))
