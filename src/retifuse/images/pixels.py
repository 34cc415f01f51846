"""Arrays of any depth and channel count, brought to 8-bit grey or RGB."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.errors import UnreadableImageError
from retifuse.images.scan import Pixels

SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_MARK = 2**16 - 1  # burned-in white or a dead pixel, whatever the depth of the rest


def to_frames(stack: list[NDArray[Any]], bits: int | None = None) -> list[Pixels]:
    """Convert frames on one common scale, so that a dark B-scan stays darker than the rest."""
    stack = [_without_alpha(frame) for frame in stack]
    if all(frame.dtype == np.uint8 for frame in stack):
        return [np.ascontiguousarray(frame) for frame in stack]
    lowest = np.min([frame.min() for frame in stack])
    peak = np.max([frame.max() for frame in stack])
    is_fraction = stack[0].dtype.kind in "bf" and peak < 2
    overshoot = 0.2 * peak if stack[0].dtype.kind == "f" else 0  # as cubic resizing leaves
    if not (lowest >= -overshoot and peak < 2**16):  # also false for NaN
        raise UnreadableImageError(
            f"pixel values run from {lowest} to {peak}; give whole numbers from 0 to 65535, "
            "or fractions from 0 to 1, without normalising them"
        )
    if is_fraction:
        return [_clipped(np.rint(frame * np.float32(255))) for frame in stack]
    if stack[0].dtype.kind == "f" and peak < 1.2 * 255:
        return [_clipped(np.rint(frame)) for frame in stack]
    stack = [np.maximum(frame, 0).astype(np.uint16) for frame in stack]
    shift = (bits or _bits_in_use(stack)) - 8
    return [_clipped(frame >> shift) for frame in stack]


def _clipped(frame: NDArray[Any]) -> Pixels:
    return np.ascontiguousarray(np.clip(frame, 0, 255), np.uint8)


def _bits_in_use(stack: list[NDArray[Any]]) -> int:
    """Files rarely say that only 12 of their 16 bits are used, so the brightest pixel tells."""
    unmarked = [frame[frame < _MARK] for frame in stack[:: max(1, len(stack) // 16)]]
    peak = max(frame.max(initial=0, where=frame < _MARK) for frame in stack)
    values = np.flatnonzero(np.bincount(np.concatenate(unmarked)))
    fitting = [bits for bits in SENSOR_DEPTHS if peak < 2**bits]
    for bits in reversed(fitting):
        # A dark 8-bit picture that was widened gives itself away by its even steps.
        if any(_on_steps(values, step) for step in (2 ** (bits - 8), (2**bits - 1) / 255)):
            return bits
    return fitting[0]


def _on_steps(values: NDArray[Any], step: float) -> bool:
    return bool(np.all(np.abs(np.rint(values / step) * step - values) < 1))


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
    return bool(np.mean(np.ptp(pixels[::step, ::step], axis=2) > 6) > 0.15)
