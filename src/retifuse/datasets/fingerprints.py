"""A small picture of an image's fine detail, which survives re-saving and resizing.

All retinas share their coarse shape, so ordinary perceptual hashes confuse different eyes. What
tells eyes apart is fine: the vessels of a photograph, the layers and speckle of a B-scan.
"""

from contextlib import suppress
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.errors import RejectedImageError
from retifuse.images.fundus import crop_to_retina
from retifuse.images.pixels import is_colour, resize, to_grey
from retifuse.images.scan import Pixels

SIDE = 48
LENGTH = SIDE * SIDE
Fingerprints = NDArray[np.int8]  # the last axis has LENGTH values

_WORK_SIDE = 4 * SIDE
_NOISE = 0.15  # in grey levels: detail fainter than this is not amplified


def fingerprint(pixels: Pixels) -> Fingerprints:
    grey = to_grey(pixels)
    if is_colour(pixels) or _is_round(grey):
        with suppress(RejectedImageError):
            grey = _inside_of_retina(to_grey(crop_to_retina(pixels)))
    small = cv2.resize(grey.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    detail = cv2.GaussianBlur(small, (0, 0), 0.6) - cv2.GaussianBlur(small, (0, 0), 1.2)
    # Even out the contrast, or a few strong edges that all eyes share would decide the match.
    detail /= np.sqrt(cv2.GaussianBlur(detail * detail, (0, 0), 2) + _NOISE**2)
    return cast(Fingerprints, np.rint(24 * detail).astype(np.int8).ravel())


def mirrored(fingerprints: Fingerprints) -> Fingerprints:
    """Return the fingerprints of the same pictures, flipped from left to right."""
    return fingerprints.reshape(-1, SIDE, SIDE)[..., ::-1].reshape(fingerprints.shape)


def similarity(first: Fingerprints, second: Fingerprints) -> NDArray[np.float32]:
    """Return the cosine similarity of matching rows. It is 0 for a blank picture."""
    a, b = first.astype(np.float32), second.astype(np.float32)
    lengths = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return cast(NDArray[np.float32], np.vecdot(a, b) / np.maximum(lengths, 1))


def _is_round(grey: Pixels) -> bool:
    """Detect a red-free photograph: it is dark in each corner, and lit in the middle."""
    coarse = resize(grey[:: max(1, len(grey) // 96), :: max(1, len(grey) // 96)], 16, 16)
    return bool(coarse[3:13, 5:11].min() > 2 * int(coarse[::15, ::15].max()) + 10)


def _inside_of_retina(grey: Pixels) -> Pixels:
    """Crop a square inside the retina. Moments place it more stably than a bounding box."""
    small = resize(grey, _WORK_SIDE, _WORK_SIDE)
    weight = np.minimum(small, 0.6 * np.median(small) + 1).astype(np.float32)
    moments = cv2.moments(weight)
    mass = max(moments["m00"], 1)
    centre = np.array([moments["m10"], moments["m01"]]) / mass
    half_side = 1.4 * np.sqrt(np.array([moments["mu20"], moments["mu02"]]) / mass)
    to_source = np.column_stack([np.diag(2 * half_side / _WORK_SIDE), centre - half_side])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cast(Pixels, cv2.warpAffine(small, to_source, small.shape, flags=flags))
