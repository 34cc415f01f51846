"""Shortcuts: properties of the files that predict the class without showing any disease."""

from collections.abc import Iterator

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.index import DatasetIndex

_MIN_GAIN = 0.15  # of the way from chance to perfect
_MIN_STANDARD_ERRORS = 3


def describe_shortcuts(index: DatasetIndex, groups: Indices, task: str) -> Iterator[str]:
    """Yield a warning for each property that predicts the class, by two-fold cross-validation."""
    read = np.array([at for at in index.readable if index.cases[at].targets.get(task)], np.intp)
    facts = [index.facts[at] for at in read]
    classes, labels = np.unique([index.cases[i].targets[task] for i in read], return_inverse=True)
    if len(classes) < 2:
        return
    properties = {  # each has one or more encodings; the most predictive is reported
        "picture size": [
            ["{} x {}".format(*fact.size) for fact in facts],
            [f"about {2 ** round(np.log2(fact.size).mean())} a side" for fact in facts],
        ],
        "file type": [[index.cases[at].path.suffix.lower() or "none" for at in read]],
        "colour": [["colour" if index.hashes.is_colour[i] else "grey" for i in read]],
        "frame shape": [[f"{round(fact.surround_share * 20) * 5} % black" for fact in facts]],
    }
    halves = np.random.default_rng(0).integers(2, size=groups.max() + 1)[groups[read]]
    chance = 1 / len(classes)
    independent = [len(set(groups[read][labels == label])) for label in range(len(classes))]
    noise = np.sqrt(sum(chance * (1 - chance) / count for count in independent)) / len(classes)
    threshold = chance + max(_MIN_GAIN * (1 - chance), _MIN_STANDARD_ERRORS * noise)
    for name, encodings in properties.items():
        coded = [np.unique(values, return_inverse=True) for values in encodings]
        scores = [_balanced_accuracy(codes, labels, halves) for _, codes in coded]
        score, (kinds, codes) = max(scores), coded[np.argmax(scores)]
        if score < threshold:
            continue
        counts = _cross_table(codes, labels, (len(kinds), len(classes)))
        excess = counts - np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        kind, label = np.unravel_index(excess.argmax(), excess.shape)
        yield (
            f"The {name} alone predicts the class with a balanced accuracy of {score:.2f} "
            f"(chance is {chance:.2f}): of the {counts[kind].sum()} images that are "
            f"{kinds[kind]}, {counts[kind, label]} are {classes[label]}. A model can learn the "
            "device instead of the disease; test it on another clinic's images."
        )


def _balanced_accuracy(codes: Indices, labels: Indices, halves: Indices) -> float:
    shape = (codes.max() + 1, labels.max() + 1)
    right = np.zeros(len(labels), bool)
    for held_out in (halves == 0, halves == 1):
        counts = _cross_table(codes[~held_out], labels[~held_out], shape)
        guesses = (counts / np.maximum(counts.sum(axis=0), 1)).argmax(axis=1)
        right[held_out] = guesses[codes[held_out]] == labels[held_out]
    return float(np.mean(np.bincount(labels, right) / np.bincount(labels)))


def _cross_table(codes: Indices, labels: Indices, shape: tuple[int, int]) -> Indices:
    counts = np.zeros(shape, np.intp)
    np.add.at(counts, (codes, labels), 1)
    return counts
