"""Classification metrics. Each image carries a weight, which makes a bootstrap round cheap.

An undefined metric is NaN, never zero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from retifuse.arrays import Floats, Indices, Mask
from retifuse.tasks import Task

CLASS_METRICS = ("precision", "recall", "specificity", "f1", "auc")
BINS = 10  # of equal width, for calibration


class Key(NamedTuple):
    metric: str
    of_class: str | None = None


class Scorer:
    def __init__(
        self,
        task: Task,
        truth: Indices,
        probabilities: Floats,
        *,
        predicted: Indices | None = None,
        referred: Mask | None = None,
        is_ok: Mask | None = None,
    ) -> None:
        """By default the likeliest class is predicted, even odds refer, and every answer is ok."""
        self.task, self.classes, self.truth, self.probabilities = (
            task,
            task.classes,
            truth,
            probabilities,
        )
        self.predicted = probabilities.argmax(axis=1) if predicted is None else predicted
        self.is_ok = np.ones(len(truth), bool) if is_ok is None else is_ok
        self.is_right = self.predicted == truth
        self.confidence = probabilities[np.arange(len(truth)), self.predicted]
        self.bins = np.minimum(self.confidence * BINS, BINS - 1).astype(int)
        self._squared_errors = ((probabilities - np.eye(len(self.classes))[truth]) ** 2).sum(axis=1)
        self._ranks = [_ranks(column) for column in probabilities.T]
        self.risks, self.is_sick = task.risk(probabilities), task.is_referred[truth]
        self._risk_ranks = _ranks(self.risks)
        self.referred = self.risks >= 0.5 if referred is None else referred
        self.by_stage = self._by_stage() if task.stages else []

    def curves(self) -> dict[str, list[dict[str, float]]]:
        """Accuracy in each band of confidence, and among the surest answers."""
        bands = (self.bins == band for band in np.unique(self.bins))
        order = np.argsort(-self.confidence, kind="stable")
        counts = np.unique(np.ceil(np.linspace(0.05, 1, 20) * len(order) - 1e-9).astype(int))
        return {
            "reliability": [
                {
                    "n": int(band.sum()),
                    "confidence": float(self.confidence[band].mean()),
                    "accuracy": float(self.is_right[band].mean()),
                }
                for band in bands
            ],
            "accuracy_by_coverage": [
                {
                    "n": count,
                    "coverage": count / len(order),
                    "confidence": float(self.confidence[order[count - 1]]),
                    "accuracy": float(self.is_right[order[:count]].mean()),
                }
                for count in counts[counts > 0].tolist()
            ],
        }

    def confusion(self, weights: Floats | None = None) -> Floats:
        """True classes in rows, predicted ones in columns."""
        size = len(self.classes)
        cells = np.bincount(self.truth * size + self.predicted, weights, minlength=size * size)
        return cells.reshape(size, size).astype(float)

    def score(self, weights: Floats | None = None) -> dict[Key, float]:
        weights = np.ones(len(self.truth)) if weights is None else weights
        matrix = self.confusion(weights)
        support = matrix.sum(axis=1)
        by_class = class_metrics(matrix)
        by_class["auc"] = np.array(
            [_auc(ranks, self.truth == index, weights) for index, ranks in enumerate(self._ranks)]
        )
        scores = {
            Key("accuracy"): float(_ratio(matrix.trace(), matrix.sum())),
            Key("balanced_accuracy"): average(by_class["recall"], support > 0),
            Key("ok_accuracy"): average(self.is_right, weights * self.is_ok),
            Key("calibration_error"): float(np.abs(self.calibration_gaps(weights)).sum()),
            Key("brier"): average(self._squared_errors, weights),
        }
        for metric, values in by_class.items():
            # As in scikit-learn, a class that is never predicted counts with a precision of zero.
            counted = np.nan_to_num(values) if metric == "precision" else values
            scores[Key(f"macro_{metric}")] = average(counted, support > 0)
            scores[Key(f"weighted_{metric}")] = average(counted, support)
            scores |= {Key(metric, name): float(values[at]) for at, name in enumerate(self.classes)}
        if self.task.kind == "ordinal":
            scores[Key("quadratic_kappa")] = quadratic_kappa(matrix)
        if self.task.has_referral_cutoff or self.task.kind == "binary":
            lead, sick = "referable_" * self.task.has_referral_cutoff, self.is_sick
            scores[Key(f"{lead}sensitivity")] = average(self.referred, weights * sick)
            scores[Key(f"{lead}specificity")] = average(~self.referred, weights * ~sick)
            scores[Key(f"{lead}auc")] = _auc(self._risk_ranks, sick, weights)
        if recalls := [average(hits, weights * among) for among, hits in self.by_stage]:
            scores[Key("stage_balanced_accuracy")] = average(recalls, np.ones(len(recalls)))
        return scores

    def calibration_gaps(self, weights: Floats, is_right: Mask | None = None) -> Floats:
        """Confidence less accuracy in each band, times the band's share of the images."""
        gaps = self.confidence - (self.is_right if is_right is None else is_right)
        return _ratio(np.bincount(self.bins, weights * gaps, BINS), weights.sum())

    def _by_stage(self) -> list[tuple[Mask, Mask]]:
        """For each stage: who is of it, and who is called so in the balanced reading."""
        pairs = zip(self.predicted, self.probabilities, strict=True)
        called = np.array(
            [self.task.balanced_stage(self.classes[at], own) for at, own in pairs], str
        )
        actual = np.array(self.task.stages)[self.truth]
        return [(actual == stage, called == stage) for stage in dict.fromkeys(self.task.stages)]


def class_metrics(matrix: Floats) -> dict[str, Floats]:
    """Each class against all the others."""
    hits, actual, called = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    others = matrix.sum() - actual
    return {
        "precision": _ratio(hits, called),
        "recall": _ratio(hits, actual),
        "specificity": _ratio(others - (called - hits), others),
        "f1": _ratio(2 * hits, (actual + called) * (actual > 0)),
    }


def quadratic_kappa(matrix: Floats) -> float:
    if np.count_nonzero(matrix.sum(axis=1)) < 2:
        return float("nan")
    grades = np.arange(len(matrix))
    penalty = np.subtract.outer(grades, grades) ** 2
    by_chance = np.outer(matrix.sum(axis=1), matrix.sum(axis=0)) / matrix.sum()
    return float(1 - (penalty * matrix).sum() / (penalty * by_chance).sum())


def average(values: ArrayLike, weights: ArrayLike) -> float:
    """The weighted mean of the values that are defined."""
    values, weights = np.asarray(values, float), np.asarray(weights, float)
    defined = ~np.isnan(values)
    return float(_ratio(np.sum(values[defined] * weights[defined]), weights[defined].sum()))


def _auc(ranks: Indices, is_positive: Mask, weights: Floats) -> float:
    """The chance that a positive outranks a negative; a tie counts half."""
    positives = np.bincount(ranks, weights * is_positive)
    negatives = np.bincount(ranks, weights * ~is_positive)
    wins = np.sum(positives * (negatives.cumsum() - negatives / 2))
    return float(_ratio(wins, positives.sum() * negatives.sum()))


def _ranks(scores: Floats) -> Indices:
    return np.unique(scores, return_inverse=True)[1]


def _ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    return np.asarray(np.divide(part, np.where(np.equal(whole, 0), np.nan, whole)))
