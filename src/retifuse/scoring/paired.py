"""Differences between two models on the same images, with intervals and tests over patients."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import bdtr, ndtr

from retifuse.arrays import Floats, Indices
from retifuse.scoring.intervals import Z, bootstrap, percentiles
from retifuse.scoring.metrics import Key, Ranking, Scorer, Share
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.screening import clearing_shares, is_cleared
from retifuse.scoring.segmentation import pixel_scores
from retifuse.tasks import Task

_OF_ANY_TASK = """referable_sensitivity referable_specificity referable_auc sensitivity specificity
auc accuracy""".split()
_OF_SEVERAL_CLASSES = "balanced_accuracy macro_f1 macro_auc quadratic_kappa".split()
_FEWEST_IN_A_CLASS = 10  # patients; with fewer, DeLong's normal approximation misleads
K = TypeVar("K")


class Difference(NamedTuple):
    """A model's metric minus the reference model's."""

    difference: float
    low: float
    high: float
    p: float  # two-sided
    test: str
    n: int
    value: float
    reference_value: float


def differences(model: ScoredRows, reference: ScoredRows) -> list[dict[str, Any]]:
    """Compare the tasks that both models have. Metrics are named by their `metrics.json` path."""
    reference_tasks = {task.name: task for task in reference.tasks[1:]}
    pairs = [(model.tasks[0], reference.tasks[0])]
    pairs += [
        (task, reference_tasks[task.name])
        for task in model.tasks[1:]
        if task.name in reference_tasks
    ]
    found: dict[str, Difference | None] = {}
    if all(any(task.is_screening for task in item.tasks) for item in (model, reference)):
        shared = [task for _, task in pairs]
        first, second = (
            clearing_shares(is_cleared(item.rows), reference.rows, shared)
            for item in (model, reference)
        )
        found |= {name: share_difference(first[name], second[name], model.groups) for name in first}
    for at, (task, other) in enumerate(pairs):
        prefix = f"tasks.{other.name}." if at else ""
        if task.kind == other.kind == "segmentation":
            found |= {prefix + k: v for k, v in _pixel_differences(model, reference, task)}
        elif (task.classes, task.referred) == (other.classes, other.referred):
            found |= {prefix + k: v for k, v in _label_differences(model, reference, task, other)}
    return [{"metric": name, **item._asdict()} for name, item in found.items() if item]


def _label_differences(
    model: ScoredRows, reference: ScoredRows, task: Task, other: Task
) -> Iterator[tuple[str, Difference | None]]:
    """Compare the classification metrics on the rows that both models labelled."""
    rows = sorted(set(model.labelled_rows(task)) & set(reference.labelled_rows(other)))
    if not rows:
        return
    first, second = model.only(rows).scorer(task), reference.only(rows).scorer(other)
    groups, is_binary = model.groups[rows], task.kind == "binary"
    resampled = _bootstrap_differences(first.score_rounds, second.score_rounds, groups)
    for key in map(Key, (*_OF_ANY_TASK, *_OF_SEVERAL_CLASSES * (not is_binary), "brier")):
        if key in first.shares and key in second.shares:
            yield key.metric, share_difference(first.shares[key], second.shares[key], groups)
        elif key.metric.endswith("auc") and key in resampled:
            yield key.metric, auc_difference(_rankings(first, key), _rankings(second, key), groups)
        else:
            yield key.metric, resampled.get(key)
    for key in () if is_binary else [Key("auc", name) for name in task.classes]:
        if _fewest_patients([first.rankings[key]], groups) >= _FEWEST_IN_A_CLASS:
            difference = auc_difference(_rankings(first, key), _rankings(second, key), groups)
            yield f"per_class.{key.of_class}.auc", difference


def _fewest_patients(rankings: Sequence[Ranking], groups: Indices) -> int:
    """Return the smallest number of patients among any ranking's positives or negatives."""
    sides = (side for ranking in rankings for side in (ranking.is_positive, ~ranking.is_positive))
    return min((len(np.unique(groups[side])) for side in sides), default=0)


def _rankings(scorer: Scorer, key: Key) -> list[Ranking]:
    if key in scorer.rankings:
        return [scorer.rankings[key]]
    return [
        ranking
        for key, ranking in scorer.rankings.items()
        if key.of_class and ranking.is_positive.any()
    ]


def _pixel_differences(
    model: ScoredRows, reference: ScoredRows, task: Task
) -> Iterator[tuple[str, Difference]]:
    both = model.pixel_counts(), reference.pixel_counts()
    for name in task.classes:
        if rows := [at for at in range(len(model.rows)) if all(name in item[at] for item in both)]:
            first, second = (
                partial(pixel_scores, np.array([item[at][name] for at in rows], float))
                for item in both
            )
            for metric, item in _bootstrap_differences(first, second, model.groups[rows]).items():
                yield f"per_class.{name}.{metric}", item


def share_difference(model: Share, reference: Share, groups: Indices) -> Difference | None:
    """Compare two shares with Bonett and Price's interval and an exact permutation test.

    The interval adds one patient in favour of each model. The test swaps the two models within
    patients; if each patient has one image, it is McNemar's exact test.
    """
    if not (n := int(model.among.sum())):
        return None
    patients = np.unique(groups[model.among], return_inverse=True)[1]
    sizes = np.bincount(patients)
    gains = np.bincount(patients, (model.hits.astype(int) - reference.hits)[model.among]).astype(
        float
    )
    mean_size, value, reference_value = sizes.mean(), float(model.value()), float(reference.value())
    more_gains, more_sizes = np.r_[gains, mean_size, -mean_size], np.r_[sizes, mean_size, mean_size]
    centre = gains.sum() / more_sizes.sum()
    half = Z * np.linalg.norm(more_gains - centre * more_sizes) / more_sizes.sum()
    low, high = np.clip([centre - half, centre + half], -1, 1).tolist()
    test = "McNemar" if sizes.max() == 1 else "permutation"
    return Difference(
        value - reference_value, low, high, _sign_flip_p(gains), test, n, value, reference_value
    )


def _sign_flip_p(gains: Floats) -> float:
    distribution = np.ones(1)  # of each total of the gains that fall to one model
    sizes, counts = np.unique(np.abs(gains[gains != 0]).astype(int), return_counts=True)
    for size, count in zip(sizes.tolist(), counts.tolist(), strict=True):
        binomial = np.zeros(size * count + 1)
        binomial[::size] = np.diff(bdtr(np.arange(count + 1), count, 0.5), prepend=0)
        distribution = np.convolve(distribution, binomial)
    lesser = int(min(gains[gains > 0].sum(), -gains[gains < 0].sum()))
    return min(1.0, 2 * float(distribution[: lesser + 1].sum()))


def auc_difference(
    model: Sequence[Ranking], reference: Sequence[Ranking], groups: Indices
) -> Difference | None:
    """Compare one AUC, or the mean of several, by DeLong's test clustered by patient."""
    if _fewest_patients(model, groups) < 2:
        return None
    first, second = (
        np.mean([_components(r, groups) for r in rankings], 0) for rankings in (model, reference)
    )
    value, reference_value = (
        float(np.mean([r.auc(np.ones(len(groups))) for r in rankings]))
        for rankings in (model, reference)
    )
    difference, error = (
        value - reference_value,
        float(np.linalg.norm(np.bincount(groups, first - second))),
    )
    p = (
        float(2 * ndtr(-abs(difference) / error))
        if error > 1e-12
        else float(abs(difference) < 1e-12)
    )
    low, high = max(-1, difference - Z * error), min(1, difference + Z * error)
    return Difference(difference, low, high, p, "DeLong", len(groups), value, reference_value)


def _components(ranking: Ranking, groups: Indices) -> Floats:
    """Return DeLong's structural components, scaled so that their squares sum to the variance."""
    ranks, is_positive = ranking
    positives, negatives = ranking.counts(np.ones(len(ranks)))
    components = np.empty(len(ranks))
    for side, others, sign in ((is_positive, negatives, 1), (~is_positive, positives, -1)):
        placements = ((others.cumsum() - others / 2) / others.sum())[ranks[side]]
        patients = len(np.unique(groups[side]))
        scale = sign * math.sqrt(patients / (patients - 1)) / side.sum()
        components[side] = scale * (placements - placements.mean())
    return components


def _bootstrap_differences(
    model: Callable[[Floats], Mapping[K, Floats]],
    reference: Callable[[Floats], Mapping[K, Floats]],
    groups: Indices,
) -> dict[K, Difference]:
    """Compare by a paired bootstrap. p is twice the share of resamples beyond zero."""
    values, reference_values = model(np.ones(len(groups))), reference(np.ones(len(groups)))
    first, second, found = bootstrap(model, groups), bootstrap(reference, groups), {}
    for key in values:
        if key in reference_values and not np.isnan(
            gap := float(values[key] - reference_values[key])
        ):
            gaps = (first[key] - second[key]).round(12)
            beyond = min(np.sum(gaps <= 0), np.sum(gaps >= 0))
            p = min(1.0, 2 * float(beyond + 1) / float(np.sum(~np.isnan(gaps)) + 1))
            pair = float(values[key]), float(reference_values[key])
            found[key] = Difference(gap, *percentiles(gaps), p, "bootstrap", len(groups), *pair)
    return found
