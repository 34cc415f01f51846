"""Classification metrics. Each image carries a weight, which makes a bootstrap round cheap.

An undefined metric is NaN, never zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from retifuse.arrays import Floats, Indices, Mask
from retifuse.datasets.classes import DR_GRADES, FIRST_REFERABLE_GRADE, is_ordered

CLASS_METRICS = ("precision", "recall", "specificity", "f1", "auc")
BINS = 10  # of equal width, for calibration
_STAGE_OF_GRADE = np.array([0, 1, 1, 1, 2])


class Key(NamedTuple):
    metric: str
    of_class: str | None = None


class Scorer:
    def __init__(
        self,
        classes: Sequence[str],
        truth: Indices,
        probabilities: Floats,
        *,
        predicted: Indices | None = None,
        referred: Mask | None = None,
        stages: Indices | None = None,
        is_ok: Mask | None = None,
    ) -> None:
        """By default the likeliest class is predicted, even odds refer, and every answer is ok."""
        self.classes, self.truth, self.probabilities = tuple(classes), truth, probabilities
        self.predicted = probabilities.argmax(axis=1) if predicted is None else predicted
        self.is_ok = np.ones(len(truth), bool) if is_ok is None else is_ok
        self._stages = stages
        self.is_right = self.predicted == truth
        self.confidence = probabilities[np.arange(len(truth)), self.predicted]
        self._bins = np.minimum(self.confidence * BINS, BINS - 1).astype(int)
        self._squared_errors = ((probabilities - np.eye(len(classes))[truth]) ** 2).sum(axis=1)
        self._ranks = [_ranks(column) for column in probabilities.T]
        referable_chance = probabilities[:, FIRST_REFERABLE_GRADE:].sum(axis=1)
        self._referable_ranks = _ranks(referable_chance)
        self._referred = referable_chance >= 0.5 if referred is None else referred

    def curves(self) -> dict[str, list[dict[str, float]]]:
        """Accuracy in each band of confidence, and among the surest answers."""
        bands = (self._bins == band for band in np.unique(self._bins))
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
            Key("calibration_error"): self._calibration_error(weights),
            Key("brier"): average(self._squared_errors, weights),
        }
        for metric, values in by_class.items():
            scores[Key(f"macro_{metric}")] = average(values, support > 0)
            scores[Key(f"weighted_{metric}")] = average(values, support)
            scores |= {Key(metric, name): float(values[at]) for at, name in enumerate(self.classes)}
        if is_ordered(self.classes):
            scores[Key("quadratic_kappa")] = quadratic_kappa(matrix)
        if self.classes == DR_GRADES:
            sick = self.truth >= FIRST_REFERABLE_GRADE
            scores[Key("referable_sensitivity")] = average(self._referred, weights * sick)
            scores[Key("referable_specificity")] = average(~self._referred, weights * ~sick)
            scores[Key("referable_auc")] = _auc(self._referable_ranks, sick, weights)
            recalls = [average(hits, weights * among) for among, hits in self.by_stage()]
            scores[Key("stage_balanced_accuracy")] = average(recalls, np.ones(len(recalls)))
        return scores

    def by_stage(self) -> list[tuple[Mask, Mask]]:
        """For five grades in three classes: who is of each, and who was called so."""
        called = _STAGE_OF_GRADE[self.predicted] if self._stages is None else self._stages
        return [(_STAGE_OF_GRADE[self.truth] == stage, called == stage) for stage in range(3)]

    def _calibration_error(self, weights: Floats) -> float:
        gaps = np.bincount(self._bins, weights * (self.confidence - self.is_right))
        return float(_ratio(np.abs(gaps).sum(), weights.sum()))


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
