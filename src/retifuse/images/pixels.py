"""Arrays of any depth and channel count, brought to 8-bit grey or RGB."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.images.levels import to_8_bits
from retifuse.images.scan import Pixels


def to_frames(stack: list[NDArray[Any]], bits: int | None = None) -> list[Pixels]:
    """Convert frames on one common scale, so that a dark B-scan stays darker than the rest."""
    stack = [_without_alpha(frame) for frame in stack]
    if all(frame.dtype == np.uint8 for frame in stack):
        return [np.ascontiguousarray(frame) for frame in stack]
    return to_8_bits(stack, bits)


def _without_alpha(frame: NDArray[Any]) -> NDArray[Any]:
    if frame.ndim == 2:
        return frame
    channels = frame.shape[2]
    colour = frame[..., :3] if channels >= 3 else frame[..., 0]
    if channels in (2, 4) and frame[..., -1].any():
        colour = colour.copy()
        colour[frame[..., -1] == 0] = 0  # whatever hides behind a transparent surround
    return colour


def to_grey(pixels: Pixels) -> Pixels:
    return pixels if pixels.ndim == 2 else cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))


def to_rgb(pixels: Pixels) -> Pixels:
    return pixels if pixels.ndim == 3 else cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))


def resize(pixels: Pixels, width: int, height: int) -> Pixels:
    """Average when shrinking, interpolate when enlarging. OpenCV averages only if both shrink."""
    shrunk = (min(width, pixels.shape[1]), min(height, pixels.shape[0]))
    small = cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA)
    return cast(Pixels, cv2.resize(small, (width, height), interpolation=cv2.INTER_LINEAR))


def is_colour(pixels: Pixels) -> bool:
    """Whether a good part of the picture is coloured, not just an icon or a drawn line."""
    if pixels.ndim == 2:
        return False
    step = max(1, min(pixels.shape[:2]) // 32)
    sample = pixels[::step, ::step]
    coloured, lit = np.mean(np.ptp(sample, axis=2) > 6), np.mean(sample.max(axis=2) > 20)
    # A small retina in a large black frame counts too, since almost all that is lit has colour.
    return bool(coloured > 0.15 or coloured > max(0.03, 0.8 * lit))
