"""The figures of each variant, and paired intervals on its difference from the full model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retifuse.arrays import Floats, Indices
from retifuse.scoring.intervals import RESAMPLES, resampled_weights
from retifuse.scoring.metrics import Key, Scorer
from retifuse.tasks import Task

Rows = Sequence[Mapping[str, Any]]  # as in comparison.csv

REFERENCE = "reference"
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
_OVERALL = """accuracy macro_f1 macro_auc quadratic_kappa referable_auc macro_precision
weighted_precision weighted_recall weighted_f1""".split()
_BY_CLASS = ("precision", "recall", "f1")


@dataclass(frozen=True, kw_only=True)
class Truth:
    task: Task
    targets: Indices
    groups: Indices
    merging: Floats  # from the trained classes to these


def vote(members: Sequence[Floats]) -> Floats:
    """Return each class's share of the votes. The mean probability only breaks ties."""
    ballots = [np.eye(member.shape[-1])[member.argmax(axis=-1)] for member in members]
    return np.asarray(
        (np.sum(ballots, axis=0) + np.mean(members, axis=0) / 2) / (len(members) + 0.5)
    )


def score_variants(probabilities: Floats, truth: Truth) -> list[dict[str, object]]:
    """Score `probabilities`, by variant, seed, image and class, against the first variant.

    Each round of the bootstrap draws patients, the same for every variant, and seeds.
    """
    merged = probabilities @ truth.merging
    seeds = merged.shape[1]
    is_right = merged.argmax(axis=-1) == truth.targets
    random, rounds = np.random.default_rng(1), np.empty((RESAMPLES, len(merged)))
    for row, weights in zip(rounds, resampled_weights(truth.groups), strict=True):
        by_seed = _balanced_accuracy(is_right, truth.targets, weights)
        row[:] = np.take_along_axis(by_seed, random.integers(seeds, size=by_seed.shape), 1).mean(1)
    estimates = _balanced_accuracy(is_right, truth.targets, np.ones(len(truth.targets)))
    return [
        _paired(estimates[at], estimates[0], rounds[:, at], rounds[:, 0], is_reference=at == 0)
        | _other_figures(merged[at], truth)
        for at in range(len(merged))
    ]


def _balanced_accuracy(is_right: np.ndarray, targets: Indices, weights: Floats) -> Floats:
    support = np.bincount(targets, weights)
    shares = weights / np.where(support > 0, support, 1)[targets] / np.count_nonzero(support)
    return np.asarray(is_right @ shares)


def _paired(
    by_seed: Floats,
    reference: Floats,
    rounds: Floats,
    reference_rounds: Floats,
    *,
    is_reference: bool,
) -> dict[str, object]:
    low, high = np.percentile(rounds, [2.5, 97.5]).tolist()
    difference_low, difference_high = (
        np.percentile(rounds - reference_rounds, [2.5, 97.5]).round(9).tolist()
    )
    finding = BETTER if difference_low > 0 else WORSE if difference_high < 0 else UNCLEAR
    return {
        "balanced_accuracy": float(by_seed.mean()),
        "balanced_accuracy_low": low,
        "balanced_accuracy_high": high,
        "seed_sd": float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None,
        "difference": float(by_seed.mean() - reference.mean()),
        "difference_low": difference_low,
        "difference_high": difference_high,
        "verdict": REFERENCE if is_reference else finding,
    }


def _other_figures(by_seed: Floats, truth: Truth) -> dict[str, object]:
    scores = [Scorer(truth.task, truth.targets, item).score() for item in by_seed]
    keys = {name: Key(name) for name in _OVERALL if Key(name) in scores[0]}
    keys |= {f"{name}_{of}": Key(name, of) for of in truth.task.classes for name in _BY_CLASS}
    means = {column: float(np.mean([item[key] for item in scores])) for column, key in keys.items()}
    return {"n": len(truth.targets)} | {k: None if math.isnan(v) else v for k, v in means.items()}
