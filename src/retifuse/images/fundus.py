"""Finding the retina in a fundus photograph."""

from typing import cast

import cv2
import numpy as np

from retifuse.errors import RejectedImageError
from retifuse.images.encoding import at_most
from retifuse.images.pixels import to_rgb
from retifuse.images.scan import Pixels
from retifuse.images.window import Window

SEARCH_SIDE = 320  # the outline is looked for in a copy no larger than this
MIN_RETINA_SHARE = 0.03
_SQUARE = np.ones((3, 3), np.uint8)


def crop_to_retina(pixels: Pixels) -> Pixels:
    return find_retina(pixels)[0]


def find_retina(pixels: Pixels) -> tuple[Pixels, Window]:
    """The smallest box around the retina, with all else in it (surround, time stamp) black."""
    photo = to_rgb(pixels)
    height, width = photo.shape[:2]
    region = _retina_region(at_most(photo, SEARCH_SIDE))
    full = cv2.resize(region, (width, height), interpolation=cv2.INTER_LINEAR)
    inside = cv2.threshold(full, 127, 255, cv2.THRESH_BINARY)[1]
    left, top, box_width, box_height = cv2.boundingRect(inside)
    box = np.s_[top : top + box_height, left : left + box_width]
    window = Window(left / width, box_width / width, (top / height,), box_height / height)
    return cast(Pixels, cv2.bitwise_and(photo[box], photo[box], mask=inside[box])), window


def equalise_green(photo: Pixels, clip_limit: float, tiles: int) -> Pixels:
    """CLAHE on the channel where vessels and lesions show best. Red and blue are kept."""
    result = photo.copy()
    result[..., 1] = cv2.createCLAHE(clip_limit, (tiles, tiles)).apply(photo[..., 1].copy())
    return result


def _retina_region(photo: Pixels) -> Pixels:
    """A convex mask, so that a dark macula or an overexposed rim stays inside."""
    region = np.zeros(photo.shape[:2], np.uint8)
    cv2.fillConvexPoly(region, cv2.convexHull(np.concatenate(lit_parts(photo))), (255,))
    return region


def lit_parts(photo: Pixels) -> list[np.ndarray]:
    """The outlines of the large areas that differ from the surround."""
    red, green, blue = cv2.split(photo)
    brightness = cv2.max(cv2.max(red, green), blue)
    surround = _light_surround(photo)
    brightness[surround > 0] = 0
    corner_level = min(float(np.median(_corner_colours(brightness))), 20)
    bright_level = float(np.percentile(brightness[::4, ::4], 90))
    threshold = corner_level + np.clip(0.06 * (bright_level - corner_level), 2, 10)
    lit = (brightness > threshold).astype(np.uint8)
    # Opening removes text and noise, and cuts them loose where they touch the retina.
    reach = max(3, round(0.04 * min(lit.shape)) | 1)
    lit = cast(Pixels, cv2.morphologyEx(lit, cv2.MORPH_OPEN, np.ones((reach, reach), np.uint8)))
    outlines, _ = cv2.findContours(lit, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(outline) for outline in outlines]
    if not outlines or max(areas) < MIN_RETINA_SHARE * lit.size:
        raise RejectedImageError("no retina found: the picture is blank or too dark; retake it")
    # A shadow can cut the retina in parts; a label in a corner is far smaller than any of them.
    return [outline for outline, area in zip(outlines, areas, strict=True) if area > max(areas) / 5]


def _light_surround(photo: Pixels) -> Pixels:
    """A flat white or grey surround, where the corners show one."""
    corners = _corner_colours(photo)
    colour = np.median(corners, axis=0)
    agreeing = np.abs(corners - colour).max(axis=1) <= 4
    if colour.max() <= 20 or np.ptp(colour) > 8 or agreeing.sum() < 3:
        return np.zeros(photo.shape[:2], np.uint8)
    alike = cv2.inRange(photo, colour - 12, colour + 12)
    return cast(Pixels, cv2.dilate(alike, _SQUARE))  # takes in the blend at its edge


def _corner_colours(picture: np.ndarray) -> np.ndarray:
    side = max(2, min(picture.shape[:2]) // 40)
    ends = (slice(side), slice(-side, None))
    patches = np.array([picture[rows, columns] for rows in ends for columns in ends])
    return np.median(patches, axis=(1, 2))
