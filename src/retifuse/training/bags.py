"""Multiple-instance learning: a label that belongs to a bag of pictures, a volume or an eye.

"Normal" is true of each picture in a bag, but a disease may show in only a few. So each epoch
learns a disease from the bag's key pictures: those in which the network so far finds it most.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retifuse.arrays import Floats, Indices, Mask
from retifuse.networks.heads import NO_LABEL
from retifuse.training.batches import TrainingData

_NARROWING = 0.4  # the share of the epochs in which the key pictures shrink from all to a few


def key_share(least: float, progress: float, data: TrainingData) -> float:
    """An untrained network cannot yet tell which pictures are the diseased ones."""
    assert data.bags
    return least if data.bags.starts_trained else float(least ** min(1, progress / _NARROWING))


def find_keys(
    data: TrainingData, rows: Indices, probabilities: Sequence[Floats], share: float
) -> Mask:
    """Mark the key pictures, by row and task. In a normal bag, they are the least normal ones."""
    assert data.bags
    bags, labels = data.bags.numbers[rows], data.targets[rows]
    own, normal = np.ones((2, *labels.shape))
    for at, (task, by_class) in enumerate(zip(data.tasks, probabilities, strict=False)):
        own[:, at] = by_class[np.arange(len(rows)), labels[:, at]]
        if task.normal:
            normal[:, at] = by_class[:, list(map(task.classes.index, task.normal))].sum(axis=1)
    # Against normal, or a slice whose disease is still taken for another would never be chosen.
    scores = np.where(_is_diseased(data)[rows], own / (normal + 1e-30), -normal)
    wanted = np.ceil(share * np.bincount(bags)[bags] - 1e-9)
    is_key = np.column_stack([ranks_in_bags(bags, task) < wanted for task in scores.T])
    return np.asarray(is_key & (labels != NO_LABEL))


def ranks_in_bags(bags: Indices, scores: Floats) -> Indices:
    """Return each score's rank in its bag. The highest score has rank 0."""
    order, ranks = np.lexsort((-scores, bags)), np.empty(len(bags), np.intp)
    ranks[order] = np.arange(len(bags)) - np.searchsorted(bags[order], bags[order])
    return ranks


def on_keys(
    data: TrainingData, draws: Indices, is_key: Mask, random: Generator
) -> tuple[TrainingData, Indices]:
    """Keep disease labels only on key pictures, and move the samples to their bags' keys.

    Half of the draws from healthy bags stay, so that all kinds of healthy picture are learnt.
    """
    assert data.bags
    is_diseased, bags = _is_diseased(data), data.bags.numbers
    is_sick = np.asarray(is_diseased.any(axis=1))
    keys = np.flatnonzero((is_key & (is_diseased | ~is_sick[:, np.newaxis])).any(axis=1))
    keys = keys[np.argsort(bags[keys], kind="stable")]
    first, end = (np.searchsorted(bags[keys], bags[draws], side) for side in ("left", "right"))
    moves = (end > first) & (is_sick[draws] | (random.random(len(draws)) < 0.5))
    draws = draws.copy()
    draws[moves] = keys[random.integers(first[moves], end[moves])]
    return replace(data, labels=np.where(is_diseased & ~is_key, NO_LABEL, data.targets)), draws


def _is_diseased(data: TrainingData) -> Mask:
    """By row and task: whether the label is any but a normal one."""
    pairs = zip(data.tasks, data.targets.T, strict=False)
    return np.column_stack(
        [
            ~np.isin(labels, [NO_LABEL, *map(task.classes.index, task.normal)])
            for task, labels in pairs
        ]
    )
