"""Clearing an OCT B-scan of what the device or the export added to it."""

from typing import cast

import cv2
import numpy as np

from retifuse.errors import RejectedImageError
from retifuse.images.pixels import resize, to_grey
from retifuse.images.scan import Pixels

WHITE = 230
INK = 180  # a drawn mark is at least this bright in some channel; stray tissue is dimmer
CORNER_SHARE = 0.25  # of the width and the height: where devices draw icons and scale bars
_GRAIN = np.ones((5, 5), np.uint8)
_HALO = np.ones((7, 7), np.uint8)  # JPEG rings this far around a hard edge


def stretched(pixels: Pixels) -> Pixels:
    """With the brightest level at white, where margins and icons are looked for."""
    peak = int(pixels.max())
    return (
        cast(Pixels, cv2.convertScaleAbs(pixels, alpha=255 / peak)) if 16 < peak < 255 else pixels
    )


def without_additions(pixels: Pixels, *, noisy: bool = False) -> Pixels:
    """The scan in grey, with margins and icons set to zero. `noisy` margins are not pure white."""
    scan = to_grey(pixels).copy()
    guide = cast(Pixels, cv2.morphologyEx(scan, cv2.MORPH_CLOSE, _GRAIN)) if noisy else scan
    cv2.subtract(scan, 255 * _white_margins(guide), dst=scan)
    scan[:2] = scan[-2:] = scan[:, :2] = scan[:, -2:] = 0  # slivers too thin to stay white
    _erase_corner_marks(scan, pixels)
    return scan


def require_content(small: Pixels, original: Pixels) -> None:
    if np.ptp(small[1:-1, 1:-1]) < 4 or np.ptp(original) < 4:
        raise RejectedImageError("no retina found: the scan is blank; export or retake it")


def clean_bscan(pixels: Pixels, width: int, height: int) -> Pixels:
    """The whole scan in grey, without margins or icons."""
    small = resize(without_additions(pixels), width, height)
    require_content(small, pixels)
    # Raising all to the noise floor makes the erased parts look like any other background.
    floor = np.uint8(np.percentile(small[small > 0], 25))
    return np.maximum(small, floor)


def _white_margins(scan: Pixels) -> Pixels:
    """White fill left by aligning the scan. It runs along an edge, which a bright layer meets."""
    margins, white = np.zeros_like(scan), scan >= WHITE
    sideways = cv2.transpose(white.view(np.uint8)).view(bool)
    for lines, canvas in ((white, margins), (sideways, margins.T)):
        for step in (1, -1):  # from either end of the rows, then of the columns
            if not lines[:, ::step][:, 0].any():
                continue
            inward = lines if step == 1 else cv2.flip(lines.view(np.uint8), 1).view(bool)
            depths = np.argmin(inward, axis=1).astype(np.float32)
            span = len(depths) // 12 | 1
            padded = cv2.copyMakeBorder(depths[np.newaxis], 0, 0, span, span, cv2.BORDER_REPLICATE)
            broad = cv2.morphologyEx(padded, cv2.MORPH_OPEN, np.ones((1, span), np.uint8))
            places = np.arange(broad.max(), dtype=np.float32)
            canvas[:, ::step][:, : len(places)] |= places < broad.T[span:-span]
    return cast(Pixels, cv2.dilate(margins, _HALO))


def _erase_corner_marks(scan: Pixels, original: Pixels) -> None:
    """Erase drawn shapes that lie wholly in a corner. The retina always reaches out of one."""
    height, width = (round(side * CORNER_SHARE) for side in scan.shape)
    background = None
    for rows, columns in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        corner = scan[::rows, ::columns][:height, :width]
        colours = original[::rows, ::columns][:height, :width]
        strongest = (colours if colours.ndim == 2 else np.maximum.reduce(cv2.split(colours))) * (
            corner > 0
        )
        if strongest.max() < INK:
            continue
        background = np.median(scan[::4, ::4]) if background is None else background
        bright = cv2.dilate((strongest > background + 40).astype(np.uint8), _HALO)
        shapes = np.asarray(cv2.connectedComponents(bright)[1], np.intp)
        is_mark = np.zeros(shapes.max() + 1, bool)
        is_mark[shapes[strongest >= INK]] = True
        is_mark[shapes[-1]] = is_mark[shapes[:, -1]] = is_mark[0] = False
        corner[is_mark[shapes]] = 0
