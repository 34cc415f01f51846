"""Segmentation masks, from a file to the geometry of a picture or of a network's input."""

from functools import reduce
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from retifuse.errors import UnreadableImageError
from retifuse.images.limits import MAX_FRAME_PIXELS
from retifuse.images.reader import read_scans
from retifuse.images.scan import Pixels

_SHAPE_TOLERANCE = 0.02


def read_mask(path: Path, picture: Pixels) -> Pixels:
    """0 or 255. It may be larger or smaller than its picture, but must have the same shape."""
    try:
        frame = reduce(cv2.max, cv2.split(read_scans(path, min_side=MAX_FRAME_PIXELS)[0].frames[0]))
    except UnreadableImageError as error:
        raise UnreadableImageError(f"its mask {path.name}: {error}") from error
    own, wanted = (one.shape[1] / one.shape[0] for one in (frame, picture))
    if abs(own / wanted - 1) > _SHAPE_TOLERANCE:
        raise UnreadableImageError(
            f"its mask {path.name} is {frame.shape[1]} x {frame.shape[0]} pixels, which is another "
            "shape than the picture's; give a mask of the whole picture"
        )
    # Half of the brightest level sets a JPEG's ringing aside, and keeps a mask of ones.
    return cast(Pixels, (frame > frame.max() // 2) * np.uint8(255))
