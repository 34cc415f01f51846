"""Heidelberg's picture export, which has the infrared image to the left of the B-scan."""

import numpy as np

from retifuse.images.bscan import WHITE
from retifuse.images.pixels import to_grey
from retifuse.images.scan import Pixels
from retifuse.images.window import Window

_STEP = 10  # the least fall in grey level that counts as an edge
_MIN_SEAM_SHARE = 0.45  # of its rows; the retina and the choroid hide the rest of the seam


def find_bscan(frame: Pixels) -> Window | None:
    """The B-scan's box in such an export, or None for any other picture.

    The infrared image is a lit square in the top left corner. It ends in a straight seam against
    the B-scan's dark background. A bar with the date may lie below both.
    """
    grey = to_grey(frame).astype(np.int16)
    height, width = grey.shape
    sides = np.arange(max(16, round(0.7 * height)), min(height + 4, round(0.7 * width)))
    if not len(sides):
        return None
    falls = grey[:, sides - 1] - grey[:, sides + 1]
    in_square = np.arange(height)[:, np.newaxis] < sides
    shares = np.mean((falls > _STEP) & (grey[:, sides - 1] < WHITE), axis=0, where=in_square)
    if shares.max() < _MIN_SEAM_SHARE:
        return None
    # Two neighbouring places straddle the seam. The sharper fall tells which it is.
    near = sides[shares >= 0.8 * shares.max()]
    side = int(near[np.argmax(np.median(grey[:, near - 1] - grey[:, near], axis=0))])
    infrared, bscan = grey[:side, :side], grey[:side, side:]
    vitreous = np.percentile(bscan, 30)
    is_lit = np.percentile(infrared, 25) > vitreous + _STEP and np.median(infrared) < WHITE
    if not is_lit or vitreous > 0.6 * np.median(infrared):
        return None
    return Window(left=side / width, width=1 - side / width, height=min(1, side / height))
