"""Classification metrics. An undefined metric is NaN, never zero.

Each image carries a weight. Weights may have a row for each round of a bootstrap, and every result
then has such rows too.
"""

import math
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


class Share(NamedTuple):
    """A proportion: the `hits` among the images that `among` selects."""

    hits: Mask
    among: Mask

    def value(self, weights: ArrayLike = 1) -> Floats:
        return average(self.hits, np.multiply(weights, self.among))


class Ranking(NamedTuple):
    """The ranked scores and true classes from which a ROC curve is made."""

    ranks: Indices  # equal scores have the same rank
    is_positive: Mask

    def counts(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the weighted numbers of positives and of negatives at each rank."""
        size = self.ranks.max(initial=0) + 1
        positives = sums(weights * self.is_positive, self.ranks, size)
        return positives, sums(weights, self.ranks, size) - positives

    def auc(self, weights: Floats) -> Floats:
        """Return the probability that a positive outranks a negative; a tie counts half."""
        positives, negatives = self.counts(weights)
        wins = np.sum(positives * (negatives.cumsum(axis=-1) - negatives / 2), axis=-1)
        return ratio(wins, positives.sum(axis=-1) * negatives.sum(axis=-1))


def ranking(scores: Floats, is_positive: Mask) -> Ranking:
    return Ranking(np.unique(scores, return_inverse=True)[1], is_positive)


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
        """By default, predict the likeliest class, refer from p = 0.5, and count all as ok."""
        self.task, self.classes = task, task.classes
        self.truth, self.probabilities = truth, probabilities
        self.predicted = probabilities.argmax(axis=1) if predicted is None else predicted
        self.is_right, everyone = self.predicted == truth, np.ones(len(truth), bool)
        self.confidence = probabilities[np.arange(len(truth)), self.predicted]
        self.bins = np.minimum(self.confidence * BINS, BINS - 1).astype(int)
        self._squared_errors = ((probabilities - np.eye(len(self.classes))[truth]) ** 2).sum(axis=1)
        self.risks, self.is_sick = task.risk(probabilities), task.is_referred[truth]
        self.stages = self._stages() if task.stages else []
        self.shares = {
            Key("accuracy"): Share(self.is_right, everyone),
            Key("weighted_recall"): Share(self.is_right, everyone),
            Key("ok_accuracy"): Share(self.is_right, everyone if is_ok is None else is_ok),
        }
        self.rankings: dict[Key, Ranking] = {}
        for at, name in enumerate(self.classes):
            actual, is_predicted = truth == at, self.predicted == at
            self.shares[Key("precision", name)] = Share(actual, is_predicted)
            self.shares[Key("recall", name)] = Share(is_predicted, actual)
            self.shares[Key("specificity", name)] = Share(~is_predicted, ~actual)
            self.rankings[Key("auc", name)] = ranking(probabilities[:, at], actual)
        if task.has_referral_cutoff or task.kind == "binary":
            prefix = "referable_" * task.has_referral_cutoff
            referred = self.risks >= 0.5 if referred is None else referred
            self.shares[Key(f"{prefix}sensitivity")] = Share(referred, self.is_sick)
            self.shares[Key(f"{prefix}specificity")] = Share(~referred, ~self.is_sick)
            self.rankings[Key(f"{prefix}auc")] = ranking(self.risks, self.is_sick)

    def curves(self) -> dict[str, list[dict[str, float]]]:
        """Return the reliability curve, and the accuracy at each coverage."""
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
        """Return the confusion matrix, with true classes in rows."""
        weights, size = np.ones(len(self.truth)) if weights is None else weights, len(self.classes)
        cells = sums(weights, self.truth * size + self.predicted, size * size)
        return cells.reshape(*weights.shape[:-1], size, size)

    def score(self, weights: Floats | None = None) -> dict[Key, float]:
        scores = self.score_rounds(np.ones(len(self.truth)) if weights is None else weights)
        return {key: float(value) for key, value in scores.items()}

    def score_rounds(self, weights: Floats) -> dict[Key, Floats]:
        matrix = self.confusion(weights)
        support, predicted = matrix.sum(axis=-1), matrix.sum(axis=-2)
        scores = {key: item.value(weights) for key, item in self.shares.items() if not key.of_class}
        scores |= {key: item.auc(weights) for key, item in self.rankings.items()}
        by_class = _class_metrics(matrix)
        by_class["auc"] = np.stack([scores[Key("auc", name)] for name in self.classes], axis=-1)
        scores[Key("balanced_accuracy")] = average(by_class["recall"], support > 0)
        scores[Key("calibration_error")] = np.abs(self.calibration_gaps(weights)).sum(axis=-1)
        scores[Key("brier")] = average(self._squared_errors, weights)
        for metric, values in by_class.items():
            counted, present = values, support > 0
            if metric == "precision":  # as in scikit-learn
                counted, present = np.nan_to_num(values), support + predicted > 0
            scores[Key(f"macro_{metric}")] = average(counted, present)
            scores.setdefault(Key(f"weighted_{metric}"), average(counted, support))
            scores |= {Key(metric, name): values[..., at] for at, name in enumerate(self.classes)}
        if self.task.kind == "ordinal":
            scores[Key("quadratic_kappa")] = _quadratic_kappa(matrix)
        if self.stages:
            recalls = np.stack([stage.value(weights) for stage in self.stages], axis=-1)
            scores[Key("stage_balanced_accuracy")] = average(recalls, 1)
        return scores

    def calibration_gaps(self, weights: Floats, is_right: Mask | None = None) -> Floats:
        """Return confidence minus accuracy in each bin, weighted by the bin's share of images."""
        gaps = self.confidence - (self.is_right if is_right is None else is_right)
        return ratio(sums(weights * gaps, self.bins, BINS), weights.sum(axis=-1, keepdims=True))

    def _stages(self) -> list[Share]:
        """Return the recall of each stage, as if all stages were equally common."""
        pairs = zip(self.predicted, self.probabilities, strict=True)
        predicted = np.array(
            [self.task.balanced_stage(self.classes[at], row) for at, row in pairs], str
        )
        actual = np.array(self.task.stages)[self.truth]
        return [
            Share(predicted == stage, actual == stage) for stage in dict.fromkeys(self.task.stages)
        ]


def _class_metrics(matrix: Floats) -> dict[str, Floats]:
    """Return the metrics of each class against all the others."""
    hits, actual, predicted = matrix.diagonal(0, -2, -1), matrix.sum(axis=-1), matrix.sum(axis=-2)
    others = actual.sum(axis=-1, keepdims=True) - actual
    return {
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, actual),
        "specificity": ratio(others - (predicted - hits), others),
        "f1": ratio(2 * hits, (actual + predicted) * (actual > 0)),
    }


def _quadratic_kappa(matrix: Floats) -> Floats:
    actual, predicted, grades = (
        matrix.sum(axis=-1),
        matrix.sum(axis=-2),
        np.arange(matrix.shape[-1]),
    )
    penalty = np.subtract.outer(grades, grades) ** 2
    observed = np.sum(penalty * matrix, axis=(-2, -1)) * actual.sum(axis=-1)
    by_chance = np.sum(actual @ penalty * predicted, axis=-1)
    return 1 - ratio(observed, by_chance * (np.count_nonzero(actual, axis=-1) > 1))


def sums(values: Floats, bins: Indices, size: int) -> Floats:
    """Like `np.bincount`, along the last axis."""
    rounds = math.prod(values.shape[:-1])
    indices = bins + size * np.arange(rounds)[:, np.newaxis]
    totals = np.bincount(indices.ravel(), values.ravel(), rounds * size)
    return totals.reshape(*values.shape[:-1], size).astype(float, copy=False)


def average(values: ArrayLike, weights: ArrayLike) -> Floats:
    """Return the weighted mean along the last axis, ignoring NaN."""
    values = np.asarray(values, float)
    counted = np.multiply(weights, ~np.isnan(values))
    return ratio(np.sum(np.nan_to_num(values) * counted, axis=-1), counted.sum(axis=-1))


def ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    return np.asarray(np.divide(part, np.where(np.equal(whole, 0), np.nan, whole)))
