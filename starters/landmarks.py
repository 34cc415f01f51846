"""Rough places of the optic disc and the macula, to label and spoil training photographs.

The photograph is cropped to its retina. A place runs from -1 at the left edge to 1 at the right.
"""

import cv2
import numpy as np

_SIDE = 32
_DISC_TO_MACULA = 0.65  # in a field of 45 degrees
_CENTRED = 0.3  # a disc this near the middle may have the macula on either side


def _green(photo):
    return cv2.resize(photo[..., 1], (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype("f4")


def disc_place(photo):
    """The place of the brightest spot."""
    green = _green(photo)
    lit = (green > 0.3 * np.median(green)).astype("f4")
    detail = cv2.blur(green, (3, 3)) - cv2.blur(green, (9, 9)) / (cv2.blur(lit, (9, 9)) + 0.01)
    return 2 * (1.5 + detail[10:22, 1:-1].max(axis=0).argmax()) / _SIDE - 1


def macula_place(photo):
    """Beside the disc: towards the middle, or on the darker side of a disc in the middle."""
    disc = disc_place(photo)
    sides = [-np.sign(disc)] if abs(disc) > _CENTRED else [-1, 1]
    places = [np.clip(disc + side * _DISC_TO_MACULA, -0.75, 0.75) for side in sides]
    return min(places, key=lambda place: brightness_at(photo, place))


def brightness_at(photo, place):
    """As a share of the retina's typical brightness."""
    green, column = _green(photo), round((1 + place) * _SIDE / 2)
    return green[14:19, column - 2 : column + 2].mean() / max(1, np.median(green[4:-4, 4:-4]))
