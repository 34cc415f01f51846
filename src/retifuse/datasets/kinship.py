"""Images without a patient id that look, by their paths, like one person's.

A guess makes no id. It only keeps them on one side of a split, which is harmless if it is wrong.
"""

import re
from collections.abc import Sequence

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.dataset import Sample
from retifuse.datasets.duplicates import linked_groups
from retifuse.images.scan import patient_key

_BEFORE_THE_EYE = re.compile(
    r"(.*?\d.*?)(?<![a-z])(?:o[ds]|[lr]e?|left|right)(?![a-z])", re.IGNORECASE
)
_FEWEST_KIN = 10  # fewer are sooner devices or batches
_FEWEST_IN_A_CLASS = 3  # one for each split
_LARGEST_SHARE = 0.2


def inseparable_groups(patients: Sequence[str], copies: Indices) -> Indices:
    """Join images by patient and by copy; a copy filed under two patients joins those too."""
    firsts: dict[str | int, int] = {}
    links = [
        (index, firsts.setdefault(key, index))
        for index, keys in enumerate(zip(map(patient_key, patients), copies.tolist(), strict=True))
        for key in keys
        if key != ""
    ]
    return linked_groups(len(patients), np.array(links, np.intp).reshape(-1, 2))


def with_kin(samples: Sequence[Sample], groups: Indices) -> Indices:
    """Also join names like `17_OD.png` and `17_OS.png`, and folders that could be patients'."""
    paths = [[""] if sample.patient else sample.name.split("/") for sample in samples]
    readings = [[_before_the_eye(path[-1]) for path in paths]]
    for at in range(max(map(len, paths), default=0) - 1):
        readings.append([path[at] if at < len(path) - 1 else "" for path in paths])
    labels = np.array([sample.label for sample in samples])
    for keys in readings:
        if len(set(keys) - {""}) >= _FEWEST_KIN:
            joined = inseparable_groups(keys, groups)
            groups = joined if _can_be_split(joined, groups, labels) else groups
    return groups


def _before_the_eye(file_name: str) -> str:
    return match[1] if (match := _BEFORE_THE_EYE.match(file_name)) else ""


def _can_be_split(joined: Indices, before: Indices, labels: np.ndarray) -> bool:
    largest = max(_LARGEST_SHARE * len(joined), np.bincount(before).max())
    return np.bincount(joined).max() <= largest and all(
        len(set(joined[labels == name]))
        >= min(_FEWEST_IN_A_CLASS, len(set(before[labels == name])))
        for name in set(labels)
    )
