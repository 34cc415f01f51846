"""Degraded copies of a picture, like those from another device or export.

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
    """Mirror, crop, shrink, add noise and compress. `regrade` also changes the gamma."""
    height, width = pixels.shape[:2]
    left, right = (random.uniform(0, 0.05, 2) * width).astype(int)
    picture = np.ascontiguousarray(pixels[:, left : width - right][:, ::-1])
    scale = min(1, _LARGEST_SIDE / max(height, width))
    scales = scale * random.uniform(0.5 if scale * width > 400 else 0.85, 1, 2)
    picture = resize(picture, *np.maximum(8, scales * (width, height)).astype(int).tolist())
    picture = regraded(picture, random) if regrade else picture
    return compressed(noisier(picture, random, 6), int(random.integers(50, 90)))


def regraded(picture: Pixels, random: Generator, strength: float = 0.3) -> Pixels:
    """Change the gamma and white balance at random. Black and white stay as they are."""
    channels = np.atleast_3d(picture).shape[2]
    gammas = np.exp(
        random.uniform(-strength, strength) + random.uniform(-strength, strength, channels) / 3
    )
    table = 255 * np.linspace(0, 1, 256).reshape(256, 1, 1) ** gammas
    return cast(Pixels, cv2.LUT(picture, np.rint(table).astype(np.uint8)))


def noisier(picture: Pixels, random: Generator, max_sigma: float) -> Pixels:
    noise = random.standard_normal(picture.shape, np.float32) * random.uniform(0, max_sigma)
    return cast(Pixels, cv2.add(picture, noise, dtype=cv2.CV_8U)).reshape(picture.shape)


def compressed(picture: Pixels, quality: int) -> Pixels:
    stored = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cast(Pixels, cv2.imdecode(stored, cv2.IMREAD_UNCHANGED)).reshape(picture.shape)
