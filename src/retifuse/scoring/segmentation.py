"""Pixel metrics of a segmentation task, with intervals over patients."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Floats, Indices, Mask
from retifuse.scoring.intervals import Estimate, bootstrap, percentiles, with_intervals
from retifuse.scoring.metrics import ratio

PIXEL_METRICS = ("aupr", "dice")
_LEVELS = 256
PixelCounts = Mapping[str, Indices]  # by class: probability histograms outside and inside the mask


def count_pixels(probabilities: NDArray[np.float32], mask: Mask) -> Indices:
    levels = np.minimum(probabilities * _LEVELS, _LEVELS - 1).astype(np.intp)
    return np.bincount((levels + _LEVELS * mask).ravel(), minlength=2 * _LEVELS).reshape(2, -1)


def segmentation_metrics(
    classes: Sequence[str], images: Sequence[PixelCounts], groups: Indices
) -> dict[str, Any]:
    """Return each class's metrics, pooled over the pixels of all images that have its mask."""
    figures, bounds = {}, {}
    for name in classes:
        rows = [at for at, image in enumerate(images) if name in image]
        counts = np.array([images[at][name] for at in rows], float).reshape(-1, 2, _LEVELS)
        estimates = dict.fromkeys(PIXEL_METRICS, Estimate())
        if counts[:, 1].any():
            rounds = bootstrap(partial(pixel_scores, counts), groups[rows])
            for metric, value in pixel_scores(counts, np.ones(len(rows))).items():
                low, high = percentiles(rounds[metric])
                estimates[metric] = Estimate(float(value), *(low, high) * (low < high))
        figures[name] = {"n": len(rows)} | with_intervals(estimates)
        bounds[name] = figures[name].pop("intervals")
    return {"n": sum(map(bool, images)), "per_class": figures, "intervals": {"per_class": bounds}}


def pixel_scores(counts: Floats, weights: Floats) -> dict[str, Floats]:
    """Return the average precision, and the Dice score at a probability of 0.5."""
    outside, inside = (weights @ counts[:, side, ::-1] for side in (0, 1))
    false, true, half = outside.cumsum(axis=-1), inside.cumsum(axis=-1), _LEVELS // 2 - 1
    precision, marked = true / np.maximum(true + false, 1), true[..., -1]
    predicted = true[..., half] + false[..., half]
    return {
        "aupr": ratio(np.sum(precision * inside, axis=-1), marked),
        "dice": ratio(2 * true[..., half], (predicted + marked) * (marked > 0)),
    }
