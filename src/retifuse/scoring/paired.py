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
    """A model's figure less the reference's."""

    difference: float
    low: float
    high: float
    p: float  # two-sided
    test: str
    n: int
    value: float
    reference_value: float


def differences(own: ScoredRows, reference: ScoredRows) -> list[dict[str, Any]]:
    """For the tasks that both have. Each metric is named by its place in `metrics.json`."""
    theirs = {task.name: task for task in reference.tasks[1:]}
    pairs = [(own.tasks[0], reference.tasks[0])]
    pairs += [(task, theirs[task.name]) for task in own.tasks[1:] if task.name in theirs]
    found: dict[str, Difference | None] = {}
    if all(any(task.is_screening for task in one.tasks) for one in (own, reference)):
        shared = [task for _, task in pairs]
        first, second = (
            clearing_shares(is_cleared(one.rows), reference.rows, shared)
            for one in (own, reference)
        )
        found |= {name: share_difference(first[name], second[name], own.groups) for name in first}
    for at, (task, other) in enumerate(pairs):
        lead = f"tasks.{other.name}." if at else ""
        if task.kind == other.kind == "segmentation":
            found |= {lead + k: v for k, v in _pixel_differences(own, reference, task)}
        elif (task.classes, task.referred) == (other.classes, other.referred):
            found |= {lead + k: v for k, v in _label_differences(own, reference, task, other)}
    return [{"metric": name, **one._asdict()} for name, one in found.items() if one]


def _label_differences(
    own: ScoredRows, reference: ScoredRows, task: Task, other: Task
) -> Iterator[tuple[str, Difference | None]]:
    """On the rows to which both models gave a label."""
    rows = sorted(set(own.labelled_rows(task)) & set(reference.labelled_rows(other)))
    if not rows:
        return
    first, second = own.only(rows).scorer(task), reference.only(rows).scorer(other)
    groups, is_binary = own.groups[rows], task.kind == "binary"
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
    """Among the positives or the negatives of any of them."""
    sides = (side for one in rankings for side in (one.is_positive, ~one.is_positive))
    return min((len(np.unique(groups[side])) for side in sides), default=0)


def _rankings(scorer: Scorer, key: Key) -> list[Ranking]:
    if key in scorer.rankings:
        return [scorer.rankings[key]]
    return [one for key, one in scorer.rankings.items() if key.of_class and one.is_positive.any()]


def _pixel_differences(
    own: ScoredRows, reference: ScoredRows, task: Task
) -> Iterator[tuple[str, Difference]]:
    both = own.pixel_counts(), reference.pixel_counts()
    for name in task.classes:
        if rows := [at for at in range(len(own.rows)) if all(name in one[at] for one in both)]:
            first, second = (
                partial(pixel_scores, np.array([one[at][name] for at in rows], float))
                for one in both
            )
            for metric, one in _bootstrap_differences(first, second, own.groups[rows]).items():
                yield f"per_class.{name}.{metric}", one


def share_difference(own: Share, reference: Share, groups: Indices) -> Difference | None:
    """Bonett and Price's interval, which adds one patient in favour of each model.

    The test swaps the two models within patients, in all possible ways. Where each patient has one
    image, that is McNemar's exact test.
    """
    if not (n := int(own.among.sum())):
        return None
    patients = np.unique(groups[own.among], return_inverse=True)[1]
    sizes = np.bincount(patients)
    gains = np.bincount(patients, (own.hits.astype(int) - reference.hits)[own.among]).astype(float)
    usual, value, theirs = sizes.mean(), float(own.value()), float(reference.value())
    more_gains, more_sizes = np.r_[gains, usual, -usual], np.r_[sizes, usual, usual]
    centre = gains.sum() / more_sizes.sum()
    half = Z * np.linalg.norm(more_gains - centre * more_sizes) / more_sizes.sum()
    low, high = np.clip([centre - half, centre + half], -1, 1).tolist()
    test = "McNemar" if sizes.max() == 1 else "permutation"
    return Difference(value - theirs, low, high, _sign_flip_p(gains), test, n, value, theirs)


def _sign_flip_p(gains: Floats) -> float:
    chances = np.ones(1)  # of each total of the gains that fall to one model
    sizes, counts = np.unique(np.abs(gains[gains != 0]).astype(int), return_counts=True)
    for size, count in zip(sizes.tolist(), counts.tolist(), strict=True):
        own = np.zeros(size * count + 1)
        own[::size] = np.diff(bdtr(np.arange(count + 1), count, 0.5), prepend=0)
        chances = np.convolve(chances, own)
    lesser = int(min(gains[gains > 0].sum(), -gains[gains < 0].sum()))
    return min(1.0, 2 * float(chances[: lesser + 1].sum()))


def auc_difference(
    own: Sequence[Ranking], reference: Sequence[Ranking], groups: Indices
) -> Difference | None:
    """DeLong's test, for one AUC or the mean of several. Each patient's images are summed first."""
    if _fewest_patients(own, groups) < 2:
        return None
    first, second = (np.mean([_components(r, groups) for r in one], 0) for one in (own, reference))
    value, theirs = (
        float(np.mean([r.auc(np.ones(len(groups))) for r in one])) for one in (own, reference)
    )
    gap, error = value - theirs, float(np.linalg.norm(np.bincount(groups, first - second)))
    p = float(2 * ndtr(-abs(gap) / error)) if error > 1e-12 else float(abs(gap) < 1e-12)
    low, high = max(-1, gap - Z * error), min(1, gap + Z * error)
    return Difference(gap, low, high, p, "DeLong", len(groups), value, theirs)


def _components(ranking: Ranking, groups: Indices) -> Floats:
    """DeLong's structural components, centred and scaled so that squares sum to the variance."""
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
    own: Callable[[Floats], Mapping[K, Floats]],
    reference: Callable[[Floats], Mapping[K, Floats]],
    groups: Indices,
) -> dict[K, Difference]:
    """Both models meet the same resamples. p is twice the share of them beyond zero."""
    values, theirs = own(np.ones(len(groups))), reference(np.ones(len(groups)))
    first, second, found = bootstrap(own, groups), bootstrap(reference, groups), {}
    for key in values:
        if key in theirs and not np.isnan(gap := float(values[key] - theirs[key])):
            gaps = (first[key] - second[key]).round(12)
            beyond = min(np.sum(gaps <= 0), np.sum(gaps >= 0))
            p = min(1.0, 2 * float(beyond + 1) / float(np.sum(~np.isnan(gaps)) + 1))
            pair = float(values[key]), float(theirs[key])
            found[key] = Difference(gap, *percentiles(gaps), p, "bootstrap", len(groups), *pair)
    return found
