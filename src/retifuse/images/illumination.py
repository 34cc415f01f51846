"""A fundus photograph without its lighting and its camera's colour."""

from typing import cast

import cv2
import numpy as np

from retifuse.images.scan import Pixels

NEUTRAL = 128  # the level of plain retina, and of all that lies outside it
_COARSE_SIDE = 56
_LIGHT_SIGMA = 2.2  # in coarse pixels: about a third of an optic disc
_RIM = 0.016  # of the side; the edge of the field is a camera's signature
_TYPICAL_CONTRAST = 0.06
_GAIN = 15  # grey levels for one typical deviation
# The offsets keep the noise of a nearly black channel, mostly the blue, from being blown up.
_OFFSETS, _LEVELS = np.array([16, 16, 48]), np.arange(256).reshape(256, 1, 1)
_LOGARITHMS = np.log(_OFFSETS[:, np.newaxis] + np.arange(256), dtype=np.float32)


def correct_illumination(photo: Pixels) -> Pixels:
    """Each pixel's ratio to its surroundings, in a cropped photograph that is black outside.

    Lighting and white balance multiply, so ratios cancel them and leave vessels and lesions.
    """
    height, width = photo.shape[:2]
    lit = cv2.inRange(photo, (0, 0, 0), (1, 1, 1)) == 0
    rim = np.ones((2 * round(_RIM * width) + 1,) * 2, np.uint8)
    inside = cv2.erode(lit.astype(np.uint8), rim, borderValue=(0,))

    def blurred(picture: np.ndarray) -> np.ndarray:
        coarse = cv2.resize(picture, (_COARSE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(coarse, (0, 0), _LIGHT_SIGMA)

    weight, details = inside.astype(np.float32), []
    coverage = blurred(weight) + 1e-6
    for channel, logarithm in zip(cv2.split(photo), _LOGARITHMS, strict=True):
        levels: np.ndarray = cv2.LUT(channel, logarithm)
        levels *= weight
        levels -= cv2.resize(blurred(levels) / coverage, (width, height))
        levels *= weight
        details.append(levels)
    # Only half-way to one contrast: a hazy picture must not turn into loud noise.
    contrast = 1.25 * cv2.mean(np.abs(details[1]), inside)[0]
    scale = _GAIN / np.sqrt(max(contrast, 0.01) * _TYPICAL_CONTRAST)
    channels = [cv2.addWeighted(one, scale, one, 0, NEUTRAL, dtype=cv2.CV_8U) for one in details]
    return cast(Pixels, cv2.merge(channels))


def with_colour(corrected: Pixels, colour: np.ndarray) -> Pixels:
    """The reverse: an evenly lit photograph of typical contrast, whose retina has this colour."""
    ratios = np.exp((_LEVELS - NEUTRAL) * _TYPICAL_CONTRAST / _GAIN)
    table = np.clip((colour + _OFFSETS) * ratios - _OFFSETS, 2, 255)
    return cast(Pixels, cv2.LUT(corrected, table.astype(np.uint8)))
