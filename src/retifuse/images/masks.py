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
    # A threshold at half the maximum ignores JPEG ringing, and also works for a mask of 0 and 1.
    return cast(Pixels, (frame > frame.max() // 2) * np.uint8(255))
