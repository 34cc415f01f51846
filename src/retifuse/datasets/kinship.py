"""Images without a patient id that look, by their paths, like one person's.

A guess makes no id. It only keeps them on one side of a split, which is harmless if it is wrong.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from retifuse.datasets.dataset import Sample

_BEFORE_THE_EYE = re.compile(
    r"(.*?\d.*?)(?<![a-z])(?:o[ds]|[lr]e?|left|right)(?![a-z])", re.IGNORECASE
)
_FEWEST_KIN = 10  # fewer are sooner devices or batches
_FEWEST_IN_A_CLASS = 3  # one for each split
_LARGEST_SHARE = 0.2


def guess_kin(samples: Sequence[Sample]) -> list[str]:
    """A key for each sample, shared by its likely kin; empty where nothing suggests any.

    They come from the outermost folder that could be a patient's, else from names like `17_OD.png`.
    """
    paths = [[] if sample.patient else sample.name.split("/") for sample in samples]
    depth = max(map(len, paths), default=0) - 1
    readings = [[path[at] if at < len(path) - 1 else "" for path in paths] for at in range(depth)]
    readings.append([_before_the_eye(path[-1]) if path else "" for path in paths])
    plausible = (keys for keys in readings if _could_be_patients(keys, samples))
    return [key.casefold() for key in next(plausible, [""] * len(samples))]


def _before_the_eye(file_name: str) -> str:
    return match[1] if (match := _BEFORE_THE_EYE.match(file_name)) else ""


def _could_be_patients(keys: Sequence[str], samples: Sequence[Sample]) -> bool:
    sizes, by_class = Counter(filter(None, keys)), defaultdict[str, set[object]](set)
    for at, (key, sample) in enumerate(zip(keys, samples, strict=True)):
        by_class[sample.label].add(key or at)
    counts = Counter(sample.label for sample in samples)
    return (
        len(sizes) >= _FEWEST_KIN
        and 1 < max(sizes.values()) <= _LARGEST_SHARE * len(samples)
        and all(len(own) >= min(_FEWEST_IN_A_CLASS, counts[of]) for of, own in by_class.items())
    )
