"""Heidelberg's picture export, which has the infrared image to the left of the B-scan."""

import numpy as np

from retifuse.images.bscan import WHITE
from retifuse.images.pixels import is_colour, to_grey
from retifuse.images.scan import Pixels
from retifuse.images.window import Window

_STEP = 10  # the smallest drop in grey level that counts as an edge
_MIN_SEAM_SHARE = 0.45  # of its rows; the retina and the choroid hide the rest of the seam


def find_bscan(frame: Pixels) -> Window | None:
    """Return the B-scan's box in such an export, or None for any other picture.

    The infrared image is a lit square in the top left corner. It ends in a straight seam against
    the B-scan's dark background. A bar with the date may lie below both.
    """
    height, width = frame.shape[:2]
    first, last = max(16, round(0.7 * height)), min(height + 4, round(0.7 * width))
    if first >= last:
        return None
    sides, rows = np.arange(first, last), np.arange(0, height, 1 + height // 256)
    strip = to_grey(frame[rows, first - 1 : last + 1]).astype(np.int16)
    is_edge = (strip[:, :-2] - strip[:, 2:] > _STEP) & (strip[:, :-2] < WHITE)
    shares = np.mean(is_edge, axis=0, where=rows[:, np.newaxis] < sides)
    if shares.max() < _MIN_SEAM_SHARE:
        return None
    grey = to_grey(frame)[rows].astype(np.int16)
    # Two neighbouring columns match the seam. Take the one with the sharper drop.
    near = sides[shares >= 0.8 * shares.max()]
    side = int(near[np.argmax(np.median(grey[:, near - 1] - grey[:, near], axis=0))])
    infrared, bscan = np.hsplit(grey[rows < side], [side])
    vitreous = np.percentile(bscan, 30)
    is_lit = np.percentile(infrared, 25) > vitreous + _STEP and np.median(infrared) < WHITE
    if not is_lit or vitreous > 0.6 * np.median(infrared):
        return None
    return Window(left=side / width, width=1 - side / width, height=min(1, side / height))


def bare_bscan(frame: Pixels) -> tuple[Pixels, Window]:
    """Return the B-scan and its box. For any other picture, that is the whole frame."""
    if not (box := find_bscan(frame)):
        return frame, Window()
    height, width = frame.shape[:2]
    return np.ascontiguousarray(frame[: round(box.height * height), round(box.left * width) :]), box


def is_photograph(frame: Pixels) -> bool:
    """Return whether the frame is in colour, ignoring an export's green scan lines."""
    right_half = frame[:, frame.shape[1] // 2 :]
    return is_colour(frame) and (is_colour(right_half) or is_colour(bare_bscan(frame)[0]))
