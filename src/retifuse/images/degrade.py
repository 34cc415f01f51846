"""Worse copies of a picture, of the kind that another device or export gives.

They stay gradable, so they keep their label.
"""

from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from retifuse.images.pixels import resize
from retifuse.images.scan import Pixels

_LARGEST_SIDE = 768


def degraded(pixels: Pixels, random: Generator, *, regrade: bool = True) -> Pixels:
    """Mirrored, cut, smaller, noisier and compressed; with `regrade`, on another grey scale."""
    height, width = pixels.shape[:2]
    left, right = (random.uniform(0, 0.05, 2) * width).astype(int)
    picture = np.ascontiguousarray(pixels[:, left : width - right][:, ::-1])
    scale = min(1, _LARGEST_SIDE / max(height, width))
    scales = scale * random.uniform(0.5 if scale * width > 400 else 0.85, 1, 2)
    picture = resize(picture, *np.maximum(8, scales * (width, height)).astype(int).tolist())
    picture = regraded(picture, random) if regrade else picture
    return compressed(noisier(picture, random, 6), int(random.integers(50, 90)))


def regraded(picture: Pixels, random: Generator, reach: float = 0.3) -> Pixels:
    """Another gamma and white balance. Black stays black and white stays white."""
    channels = np.atleast_3d(picture).shape[2]
    gammas = np.exp(random.uniform(-reach, reach) + random.uniform(-reach, reach, channels) / 3)
    table = 255 * np.linspace(0, 1, 256).reshape(256, 1, 1) ** gammas
    return cast(Pixels, cv2.LUT(picture, np.rint(table).astype(np.uint8)))


def noisier(picture: Pixels, random: Generator, most: float) -> Pixels:
    grain = random.standard_normal(picture.shape, np.float32) * random.uniform(0, most)
    return cast(Pixels, cv2.add(picture, grain, dtype=cv2.CV_8U)).reshape(picture.shape)


def compressed(picture: Pixels, quality: int) -> Pixels:
    stored = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cast(Pixels, cv2.imdecode(stored, cv2.IMREAD_UNCHANGED)).reshape(picture.shape)
