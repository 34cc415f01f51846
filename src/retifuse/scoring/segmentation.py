"""Pixel metrics of a segmentation task, with intervals over patients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Floats, Indices, Mask
from retifuse.scoring.intervals import resampled_weights

_LEVELS = 256
PixelCounts = Mapping[str, Indices]  # by class: outside and inside its mask, by probability


def count_pixels(probabilities: NDArray[np.float32], mask: Mask) -> Indices:
    levels = np.minimum(probabilities * _LEVELS, _LEVELS - 1).astype(np.intp)
    return np.bincount((levels + _LEVELS * mask).ravel(), minlength=2 * _LEVELS).reshape(2, -1)


def segmentation_metrics(
    classes: Sequence[str], images: Sequence[PixelCounts], groups: Indices
) -> dict[str, Any]:
    """For each class, the pixels of all images that have its mask are pooled."""
    figures, bounds = dict[str, Any](), dict[str, Any]()
    for name in classes:
        rows = [at for at, image in enumerate(images) if name in image]
        counts = np.array([images[at][name] for at in rows], float).reshape(-1, 2, _LEVELS)
        estimates = _scores(counts.sum(axis=0))
        figures[name], bounds[name] = {"n": len(rows)}, {}
        weights = resampled_weights(groups[rows]) if counts[:, 1].any() else ()
        rounds = [_scores(np.tensordot(one, counts, 1)) for one in weights]
        for metric, value in estimates.items():
            values = [one[metric] for one in rounds]
            figures[name][metric] = None if math.isnan(value) else value
            bounds[name][metric] = (
                np.nanpercentile(values, [2.5, 97.5]).tolist() if rounds else None
            )
    return {"n": sum(map(bool, images)), "per_class": figures, "intervals": {"per_class": bounds}}


def _scores(counts: Floats) -> dict[str, float]:
    """The area under the precision-recall curve, as average precision; Dice at even odds."""
    false, true = counts[:, ::-1].cumsum(axis=1)
    if not true[-1]:
        return {"aupr": math.nan, "dice": math.nan}
    precision, half = true / np.maximum(true + false, 1), _LEVELS // 2 - 1
    return {
        "aupr": float(precision @ counts[1, ::-1] / true[-1]),
        "dice": float(2 * true[half] / (true[half] + false[half] + true[-1])),
    }
