"""Blacking out everything but the retina, so that reports show no burned-in name."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.errors import RejectedImageError
from retifuse.images.bscan import require_content, without_additions
from retifuse.images.composite import bare_bscan
from retifuse.images.encoding import at_most
from retifuse.images.fundus import SEARCH_SIDE, lit_parts
from retifuse.images.pixels import resize, to_rgb
from retifuse.images.scan import Modality, Pixels

_COLUMNS, _ROWS = 256, 256  # of the copy in which a B-scan's retina is looked for
_ROW = np.arange(_ROWS)[:, np.newaxis]


def retina_only(frame: Pixels, modality: Modality) -> Pixels:
    """Return the frame, black outside the retina. Text on the retina itself remains."""
    part = frame if modality == "fundus" else bare_bscan(frame)[0]
    mask = _fundus_mask(part) if modality == "fundus" else _bscan_mask(part)
    (rows, columns), inside = part.shape[:2], np.zeros(frame.shape[:2], bool)
    inside[:rows, -columns:] = cv2.resize(255 * mask.astype(np.uint8), (columns, rows)) > 127
    return frame * (inside if frame.ndim == 2 else inside[..., np.newaxis])


def _fundus_mask(frame: Pixels) -> NDArray[Any]:
    photo = at_most(to_rgb(frame), SEARCH_SIDE)
    border = np.concatenate([photo[0], photo[-1], photo[:, 0], photo[:, -1]])
    # Strokes vanish: light ones on a dark surround, or dark ones on a light surround.
    is_light = np.median(border.min(axis=1)) > 127
    plain = cv2.morphologyEx(photo, cv2.MORPH_CLOSE if is_light else cv2.MORPH_OPEN, _box(5, 5))
    lit = np.zeros(photo.shape[:2], np.uint8)
    cv2.drawContours(lit, lit_parts(cast(Pixels, plain)), -1, (1,), cv2.FILLED)
    # An opening with a large disc keeps the circle, and drops a label that touches it.
    depth = _distance(lit)
    radius = 0.5 * min(depth.max(), min(lit.shape) / 2)
    opened = (_distance(depth < radius) <= radius) & (lit > 0)
    hull = np.zeros_like(lit)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(opened.astype(np.uint8))), (1,))
    return _distance(hull) > 0.01 * max(lit.shape)


def _bscan_mask(frame: Pixels) -> NDArray[Any]:
    """Mask each column from the retina's surface to a little below its brightest layers."""
    scan = resize(without_additions(frame, noisy=True), _COLUMNS, _ROWS)
    require_content(scan, frame)
    scan[cv2.morphologyEx(scan, cv2.MORPH_OPEN, _box(5, 9)) >= 245] = 0  # a white box or margin
    plain = cv2.blur(cv2.morphologyEx(scan, cv2.MORPH_OPEN, _box(3, 5)), (5, 3))
    path = _brightest_path(plain)
    along = plain[path, np.arange(_COLUMNS)]
    background = np.percentile(plain[plain > 0], 30) if plain.any() else 0
    contrast = np.median(along) - background
    tissue = (plain > background + 0.2 * contrast).astype(np.uint8)
    band = _parts_along(cv2.morphologyEx(tissue, cv2.MORPH_OPEN, _box(3, 9)), path)
    if contrast < 10 or band.any(axis=0).mean() < 0.4:
        raise RejectedImageError(
            "no retina found: no band of tissue crosses the scan; export or retake it"
        )
    # Haze in the vitreous and the glow below the choroid are dim, and may reach far.
    top, bottom = _extent(band, path)
    bright_top, bright_bottom = _extent(band & (plain > background + 0.4 * contrast), path)
    top, bottom = np.maximum(top, bright_top - 16), np.minimum(bottom, bright_bottom + 12)
    return np.asarray((top - 3 <= _ROW) & (np.maximum(bottom, path + 6) >= _ROW))


def _brightest_path(scan: NDArray[Any]) -> NDArray[np.intp]:
    """Return a row for each column, along the brightest layer that crosses the whole scan."""
    gains = np.minimum(scan, np.percentile(scan, 97)).T.astype(np.float32)
    totals = [gains[0]]
    for gain in gains[1:]:
        totals.append(gain + cv2.dilate(totals[-1][np.newaxis], _box(1, 5))[0])
    path = [int(totals[-1].argmax())]
    for total in totals[-2::-1]:
        start = max(0, path[-1] - 2)
        path.append(start + int(total[start : path[-1] + 3].argmax()))
    return np.array(path[::-1])


def _parts_along(tissue: NDArray[Any], path: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return the connected areas on the path, or just above it as in a detached retina."""
    labels = np.asarray(cv2.connectedComponents(tissue)[1])
    near = labels[(path - 24 <= _ROW) & (path >= _ROW)]
    return np.isin(labels, np.unique(near[near > 0]))


def _extent(band: NDArray[Any], path: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the band's first and last row in each column, smoothed."""
    band = band | (path == _ROW)
    height = _ROWS - band.argmax(axis=0)[np.newaxis].astype(np.float32)
    depth = _ROWS - 1 - band[::-1].argmax(axis=0)[np.newaxis].astype(np.float32)
    # A notch in the surface is often a cyst with a thin roof; a spike may be a letter that touches.
    bridged = cv2.morphologyEx(height, cv2.MORPH_CLOSE, _box(1, 37))
    top = _ROWS - cv2.morphologyEx(bridged, cv2.MORPH_OPEN, _box(1, 15))
    trimmed = cv2.morphologyEx(depth, cv2.MORPH_OPEN, _box(1, 41))
    return top[0], cv2.morphologyEx(trimmed, cv2.MORPH_CLOSE, _box(1, 21))[0]


def _box(rows: int, columns: int) -> Pixels:
    return np.ones((rows, columns), np.uint8)


def _distance(mask: NDArray[Any]) -> NDArray[Any]:
    """Return each pixel's distance to the outside of the mask, ignoring the frame's edge."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
