"""Groups of images that a split must keep together: one patient's images, and copies.

A group that is inferred from file paths is never used as a patient id, so a wrong one does no harm.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.dataset import Case
from retifuse.datasets.duplicates import linked_groups
from retifuse.images.scan import patient_key

_BEFORE_THE_EYE = re.compile(
    r"(.*?\d.*?)(?<![a-z])(?:o[ds]|[lr]e?|left|right)(?![a-z])", re.IGNORECASE
)
_FEWEST_GROUPS = 10  # fewer groups are more likely devices or batches than patients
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


def count_patients(patients: Iterable[str]) -> int:
    return len(set(map(patient_key, patients)) - {""})


def with_inferred_groups(cases: Sequence[Case], groups: Indices) -> Indices:
    """Also join names like `17_OD.png` and `17_OS.png`, and folders that could be patients'."""
    paths = [[""] if case.patient else case.name.split("/") for case in cases]
    candidates = [[_id_before_eye(path[-1]) for path in paths]]
    for at in range(max(map(len, paths), default=0) - 1):
        candidates.append([path[at] if at < len(path) - 1 else "" for path in paths])
    labels = np.array([case.label for case in cases])
    for keys in candidates:
        if len(set(keys) - {""}) >= _FEWEST_GROUPS:
            joined = inseparable_groups(keys, groups)
            groups = joined if _can_be_split(joined, groups, labels) else groups
    return groups


def _id_before_eye(file_name: str) -> str:
    return match[1] if (match := _BEFORE_THE_EYE.match(file_name)) else ""


def _can_be_split(joined: Indices, before: Indices, labels: np.ndarray) -> bool:
    largest = max(_LARGEST_SHARE * len(joined), np.bincount(before).max())
    return np.bincount(joined).max() <= largest and all(
        len(set(joined[labels == name]))
        >= min(_FEWEST_IN_A_CLASS, len(set(before[labels == name])))
        for name in set(labels)
    )
