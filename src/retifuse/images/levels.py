"""Converting grey levels of any range to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.errors import UnreadableImageError
from retifuse.images.scan import Pixels

SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_TOP = 2**16 - 1
_FULL_SHARE = 0.8  # levels that span this share of a bit depth are taken to use that depth
_MIN_RANGE = 31  # a narrower range is stretched no further, so that a blank picture stays blank

Deep = NDArray[np.uint16]


def to_8_bits(stack: list[NDArray[Any]], bits: int | None = None) -> list[Pixels]:
    """Convert all frames with one scale. `bits` is the depth that the file declares."""
    deep = _to_16_bits(stack)
    counts = sum((np.bincount(frame.ravel(), minlength=_TOP + 1) for frame in deep), np.int64(0))
    table = _lookup_table(np.flatnonzero(counts), deep, bits)
    lookup = np.clip(table, 0, 255).astype(np.uint8)
    return [np.ascontiguousarray(lookup[frame]) for frame in deep]


def _to_16_bits(stack: list[NDArray[Any]]) -> list[Deep]:
    lowest = float(np.min([frame.min() for frame in stack]))
    peak = float(np.max([frame.max() for frame in stack]))
    black, white = min(lowest, 0), peak
    if stack[0].dtype.kind in "bf":
        # Cubic resizing overshoots a little. NaN fails the test too.
        if not (lowest >= -0.2 * peak and np.isfinite(peak)):
            raise UnreadableImageError(
                f"pixel values run from {lowest} to {peak}; give whole numbers, "
                "or fractions from 0 to 1, without normalising them"
            )
        black, white = 0, 1 if peak < 2 else min(peak, 255) if peak < 1.2 * 255 else peak
        is_whole = _MIN_RANGE <= white <= _TOP
    else:
        is_whole = white - black <= _TOP
    gain = 1 if is_whole else _TOP / (white - black)
    return [
        np.rint((np.clip(frame.astype(float), black, white) - black) * gain).astype(np.uint16)
        for frame in stack
    ]


def _lookup_table(values: NDArray[Any], deep: list[Deep], bits: int | None) -> NDArray[Any]:
    """Map 16-bit levels to 8 bits. Files rarely state their white, so `values` decide it."""
    levels = np.arange(_TOP + 1)
    if len(values) > _MIN_RANGE and values[-1] > 2 * values[-2]:
        values = values[:-1]  # a burned-in mark or a dead pixel
    lowest, peak = int(values[0]), int(values[-1])
    black = lowest if deep[0].ndim == 2 and lowest > (1 - _FULL_SHARE) * peak else 0
    depths = sorted(depth for depth in {*SENSOR_DEPTHS, bits or 16} if peak < 2**depth)
    # An 8-bit picture that was scaled up has evenly spaced levels, however dark it is.
    steps = [step for depth in depths[::-1] for step in (2 ** (depth - 8), (2**depth - 1) / 255)]
    for step in (*steps, peak / 255):
        if step >= 3 and np.all(np.abs(np.rint(values / step) * step - values) < 1):
            return np.asarray(np.rint(levels / step))
    is_full = not black and peak >= _FULL_SHARE * 2 ** depths[0]
    if is_full and not any(_has_plateau(frame, peak) for frame in deep):
        return np.asarray(levels // 2 ** (depths[0] - 8))
    return np.asarray(np.rint((levels - black) * 255 / max(peak - black, _MIN_RANGE)))


def _has_plateau(frame: Deep, peak: int) -> bool:
    """Return whether an area is at the peak in every channel, as a white margin is."""
    return bool(np.mean((np.atleast_3d(frame) == peak).all(axis=2)) > 0.001)
