"""Reading segmentation masks."""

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
_MOST_EXACT_LEVELS = 16  # with more, the faintest levels may be compression noise


def read_mask(path: Path, picture: Pixels) -> Pixels:
    """Return the mask as 0 or 255. It may have any size, but needs its picture's aspect ratio."""
    try:
        frame = reduce(cv2.max, cv2.split(read_scans(path, min_side=MAX_FRAME_PIXELS)[0].frames[0]))
    except UnreadableImageError as error:
        raise UnreadableImageError(f"its mask {path.name}: {error}") from error
    aspect, wanted = (image.shape[1] / image.shape[0] for image in (frame, picture))
    if abs(aspect / wanted - 1) > _SHAPE_TOLERANCE:
        raise UnreadableImageError(
            f"its mask {path.name} is {frame.shape[1]} x {frame.shape[0]} pixels, which is another "
            "shape than the picture's; give a mask of the whole picture"
        )
    if _has_faint_regions(cast(Pixels, frame)):
        raise UnreadableImageError(
            f"its mask {path.name} has regions of several grey levels, like a label map; give "
            "each class a mask of its own, white on the lesion and black elsewhere"
        )
    # A threshold at half the maximum ignores JPEG ringing, and also works for a mask of 0 and 1.
    return cast(Pixels, (frame > frame.max() // 2) * np.uint8(255))


def _has_faint_regions(frame: Pixels) -> bool:
    """Return whether the threshold would drop a flat area. Soft edges and ringing are not flat."""
    levels = np.flatnonzero(cv2.calcHist([frame], [0], None, [256], [0, 256]))
    if len(levels) < 3:
        return False
    noise = levels[-1] // 4 if len(levels) > _MOST_EXACT_LEVELS else 0
    is_flat = cv2.morphologyEx(frame, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    return bool((is_flat & (frame > max(levels[0], noise)) & (frame <= levels[-1] // 2)).any())
