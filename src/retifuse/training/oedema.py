"""Early diabetic macular oedema, drawn onto flattened B-scans.

Public sets hold mostly gross oedema. A screening clinic sees a few small cysts and exudates.
"""

import cv2
import numpy as np
from numpy.random import Generator

from retifuse.images.scan import Pixels


def with_oedema(scan: Pixels, random: Generator, *, cysts: bool) -> Pixels:
    """A swelling with cysts and perhaps exudates; without `cysts`, exudates alone."""
    levels = scan[..., 0].astype(np.float32)
    height, width = levels.shape
    centre, reach = random.uniform(0.25, 0.75) * width, random.uniform(0.03, 0.12) * width
    columns, rows = np.meshgrid(np.arange(width, dtype="f4"), np.arange(height, dtype="f4"))
    inner, outer = _layers(levels, int(centre))
    if cysts:
        swelling = 1 + random.uniform(0.1, 0.6) * np.exp(-0.5 * ((columns - centre) / reach) ** 2)
        source = np.where(rows < outer, outer - (outer - rows) / swelling, rows).astype("f4")
        levels = np.asarray(cv2.remap(levels, columns, source, cv2.INTER_LINEAR))
        inner = outer - (outer - inner) * float(swelling.max())

    def blobs(count: int, smallest: float, largest: float, tall: float) -> np.ndarray:
        mask = np.zeros_like(levels)
        for _ in range(count):
            place = (
                random.normal(centre, 0.7 * reach),
                outer - random.uniform(0.1, 0.55) * (outer - inner),
            )
            size = random.uniform(smallest, largest) * width / 320
            cv2.ellipse(mask, (place, (size, size * random.uniform(0.7, tall)), 0), (1,), -1)
        return np.asarray(cv2.GaussianBlur(mask, (0, 0), 0.7) * (rows < outer))

    if cysts:
        levels *= 1 - random.uniform(0.6, 0.95) * blobs(int(random.integers(2, 9)), 2.5, 8, 1.6)
    if not cysts or random.random() < 0.6:
        exudates = blobs(int(random.integers(2, 14)), 1.5, random.uniform(2.5, 8), 1.1)
        levels *= np.exp(-random.uniform(0.05, 0.25) * exudates.cumsum(axis=0))  # their shadows
        levels += (random.uniform(200, 255) - levels) * exudates
    return levels.clip(0, 255).astype(np.uint8).reshape(scan.shape)


def _layers(levels: np.ndarray, column: int) -> tuple[float, float]:
    """The rows of the retina's surface, and just above the bright outer bands."""
    height = len(levels)
    profile = levels[:, max(0, column - 8) : column + 8].mean(axis=1)
    start = round(0.5 * height)
    outer = start + float(np.argmax(profile[start : round(0.8 * height)])) - 0.06 * height
    return min(float(np.argmax(profile > 70)), outer - 0.08 * height), outer
