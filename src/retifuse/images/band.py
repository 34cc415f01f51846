"""The retina of a B-scan, cut out flat, at one scale and one contrast whatever the device."""

from typing import cast

import cv2
import numpy as np

from retifuse.images.bscan import require_content, without_additions
from retifuse.images.pixels import resize
from retifuse.images.scan import Pixels
from retifuse.images.window import Window

_COLUMNS, _ROWS = 48, 256  # of the copy in which the retina is looked for
_POWERS = np.vander((np.arange(_COLUMNS) + 0.5) / _COLUMNS, 3)
_ABOVE, _BELOW = 2.0, 1.2  # the window around the outer retina, in thicknesses of the band


def flatten_bscan(pixels: Pixels, width: int, height: int) -> tuple[Pixels, Window]:
    scan = without_additions(pixels, noisy=True)
    narrow = resize(scan, width, len(scan))
    coarse = resize(narrow, _COLUMNS, _ROWS)
    require_content(coarse, pixels)
    band = _find_band(coarse)
    rows = int(np.clip(round(height / band.height), 1, len(scan)))
    across, down = np.arange(width), (np.arange(height)[:, np.newaxis] + 0.5) / height
    tops, depths = band.top(across / width) * rows - 0.5, down * band.height * rows
    places = np.tile(across.astype(np.float32), (height, 1)), np.add(tops, depths, dtype=np.float32)
    flat = cv2.remap(resize(narrow, width, rows), *places, cv2.INTER_LINEAR)
    return _full_contrast(cast(Pixels, flat)), band


def _find_band(coarse: Pixels) -> Window:
    """A parabola follows the eye's curve and the scan's tilt, but not a lesion's bulge."""
    smooth = cv2.GaussianBlur(np.sqrt(coarse, dtype=np.float32), (3, 0), 0.7, sigmaY=2)
    # Layers show as edges, however bright a device makes the vitreous or the choroid.
    edges = np.abs(np.gradient(smooth, axis=0))
    # An edge against pure black is that of a margin, unless tissue lies on its other side.
    is_real = cv2.erode(coarse, np.ones((13, 3), np.uint8), borderValue=(255,)) > 0
    is_real |= cv2.dilate(coarse, np.ones((13, 1), np.uint8)) > _quantile(coarse, 0.85)
    edges = edges * is_real
    edges[:6] = edges[-6:] = 0
    strong = _quantile(edges, 0.96) + 1e-6
    tissue = np.clip(edges / strong - 0.42, 0, 0.5) + 1e-6
    mass = tissue.cumsum(axis=0)
    inner, outer, deepest = (
        np.argmax(mass >= share * mass[-1], axis=0) / _ROWS for share in (0.1, 0.75, 0.9)
    )
    presence = np.minimum(1, mass[-1] / _quantile(mass[-1], 0.75))
    thickness = _quantile((deepest - inner)[presence >= 0.5], 0.5)
    thickness = max(thickness, 0.03)
    weights = presence
    for _ in range(3):
        weighted = _POWERS.T * weights**2
        curve = np.linalg.solve(weighted @ _POWERS, weighted @ outer)
        misfit = (outer - _POWERS @ curve) / thickness
        weights = presence / np.sqrt(1 + (4 * misfit) ** 2)
    curve[-1] -= _ABOVE * thickness
    return Window(upper_edge=tuple(curve), height=(_ABOVE + _BELOW) * thickness)


def _full_contrast(flat: Pixels) -> Pixels:
    """The vitreous becomes black, the brightest layer nearly white, and the retina mid-grey."""
    smooth = cv2.blur(flat, (5, 3))[::2, ::4]
    real = smooth[smooth > 0]
    floor, peak = (_quantile(real, 0.15), _quantile(real, 0.99)) if real.size else (0, 1)
    # Where a device clips the vitreous to black, what is left to measure is all tissue.
    floor = min(floor, _quantile(smooth[len(smooth) // 8 : len(smooth) // 3], 0.7))
    levels = np.maximum(np.arange(256) - floor, 0) / max(peak - floor, 8)
    retina = smooth[round(0.4 * len(smooth)) : round(0.65 * len(smooth))]
    middle = np.clip(levels[round(_quantile(retina, 0.6))], 0.15, 0.75)
    levels = 220 * levels ** (np.log(0.47) / np.log(middle))
    return cast(Pixels, cv2.LUT(flat, levels.clip(0, 255).astype(np.uint8)))


def _quantile(values: np.ndarray, share: float) -> float:
    """The nearest rank. On so few values, NumPy's own spends most of its time getting ready."""
    rank = round(share * (values.size - 1))
    return float(np.partition(values.astype(np.float32), rank, axis=None)[rank])
