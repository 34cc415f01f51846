"""A temperature and thresholds from validation predictions.

Weights add up to the number of independent patients. Each aim must be met by a one-sided
confidence bound, so that a small or easy validation set gives careful values, not extreme ones.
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
_FEWEST_IN_A_SOURCE = 20  # patients to refer, for the missed share to be held there too


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The validation images that have a label for one task."""

    logits: Floats
    truth: Indices
    weights: Floats
    groups: Indices  # a number for each patient
    sources: np.ndarray
    is_caught: Mask  # an earlier task does not clear it

    def patient_weights(self, among: Mask | EllipsisType = ...) -> Floats:
        """Of these images, scaled to add up to the number of their patients."""
        weights = self.weights[among]
        return np.asarray(weights * len(np.unique(self.groups[among])) / (weights.sum() or 1))


def fit_task(
    task: Task, evidence: Evidence, aims: TrustSettings, notes: list[str], *, is_main: bool
) -> Task:
    temperature = fit_temperature(evidence.logits, evidence.truth, evidence.patient_weights())
    probabilities, limits = softmax(evidence.logits, temperature), dict[str, float]()
    if is_main:
        limits["confidence"] = _fit_confidence(
            task, probabilities, evidence, aims.error_rate, notes
        )
    sick = task.is_referred[evidence.truth]
    risks, weights = task.risk(probabilities)[sick], evidence.patient_weights(sick)
    reason = "" if is_main else f" for {task.name}"
    few = f"Too few patients need referral{reason} ({weights.sum():.0f}) to show"
    if task.has_referral_cutoff:
        threshold, is_shown = risk_threshold(risks, weights, 1 - aims.sensitivity)
        limits["referable"] = max(
            1e-9, min(threshold, 0.5 if is_shown else _REFERRAL_WITHOUT_EVIDENCE)
        )
        if not is_shown:
            notes.append(
                f"{few} a sensitivity of {aims.sensitivity:.0%}, so the referral threshold is set "
                f"low, at {limits['referable']:.2g}."
            )
    if task.is_screening:
        share = task.missed_share or aims.missed_share
        risks = np.where(evidence.is_caught[sick], 1, risks)
        threshold, is_shown = clearing_threshold(risks, weights, evidence.sources[sick], share)
        limits["clear"] = min(threshold, limits.get("referable", 0.5))
        if not is_shown:
            notes.append(f"{few} a missed share of {100 * share:.3g}% or less.")
    return task.model_copy(update={"temperature": temperature, "thresholds": Thresholds(**limits)})


def _fit_confidence(
    task: Task, probabilities: Floats, evidence: Evidence, error_rate: float, notes: list[str]
) -> float:
    labels, weights = task.decide(probabilities), evidence.patient_weights()
    confidence, is_wrong = probabilities[np.arange(len(labels)), labels], labels != evidence.truth
    threshold, is_shown = confidence_threshold(confidence, is_wrong, weights, error_rate)
    if not is_shown:
        notes.append(
            f"These {weights.sum():.0f} patients cannot show that at most {error_rate:.0%} of the "
            f"ok answers are wrong. Answers less than {threshold:.0%} sure are uncertain."
        )
    return threshold


def fit_temperature(logits: Floats, truth: Indices, weights: Floats) -> float:
    """By likelihood, with Platt's targets: n right answers show 1 - 1/(n + 2), not certainty."""
    doubt = 1 / (weights.sum() + 2)
    targets = np.full(logits.shape, doubt / (logits.shape[1] - 1))
    targets[np.arange(len(truth)), truth] = 1 - doubt

    def loss(power: float) -> float:
        scaled = logits / np.exp(power)
        return float(weights @ (np.logaddexp.reduce(scaled, 1) - (targets * scaled).sum(axis=1)))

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


def risk_threshold(risks: Floats, weights: Floats, missed_share: float) -> tuple[float, bool]:
    """The highest threshold with at most this share of the sick below it, and if data show that.

    Where they are too few to show it, at most half of that share may lie below it.
    """
    order = np.argsort(risks)
    missed = np.cumsum(weights[order]) - weights[order]
    proven = _upper_bound(missed, weights.sum()) <= missed_share
    allowed = proven if proven.any() else missed <= weights.sum() * missed_share / 2
    return float(risks[order[allowed]][-1]) if len(risks) else 1, bool(proven.any())


def clearing_threshold(
    risks: Floats, weights: Floats, sources: np.ndarray, missed_share: float
) -> tuple[float, bool]:
    """The same, with the share also kept in each large source.

    It has a ceiling, since easy validation images say little about the doubtful ones.
    """
    threshold, is_shown = risk_threshold(risks, weights, missed_share)
    for own in (sources == source for source in np.unique(sources)):
        if weights[own].sum() >= _FEWEST_IN_A_SOURCE:
            quantile = np.quantile(
                risks[own], missed_share, weights=weights[own], method="inverted_cdf"
            )
            threshold = min(threshold, float(quantile))
    return min(threshold, max(HIGHEST_CLEARED_RISK, 4 * missed_share)), is_shown


def _upper_bound(failures: Floats, trials: Floats | float) -> Floats:
    """Clopper and Pearson's."""
    return np.asarray(betaincinv(failures + 1, np.maximum(trials - failures, 1e-9), CONFIDENCE))
