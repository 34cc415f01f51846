"""Drawing a segmentation task's output as a heat map or as outlines."""

from collections.abc import Mapping, Sequence
from typing import cast

import cv2
import numpy as np

from retifuse.images.pixels import to_rgb
from retifuse.images.scan import Pixels
from retifuse.inference.occlusion import Map

# Cyan, green, violet and white first: they stand out on an orange retina.
_COLOURS = ((0, 255, 255), (60, 255, 60), (130, 130, 255), (255, 255, 255), (255, 90, 255))
_MARGIN = 1 / 170  # of the picture's side, between a lesion and its outline


def lesion_heatmap(maps: Map, risk: float) -> Map:
    """Return a heat map from 0 to 1. It fades with the risk, so a cleared eye shows no spot."""
    radius = max(1, maps.shape[2] // 64)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    spread = cv2.GaussianBlur(cv2.dilate(maps.max(axis=0), disc), (0, 0), radius / 2)
    return cast(Map, spread * np.float32(min(1, 2 * risk) ** 2))


def outlined(picture: Pixels, maps: Mapping[str, Pixels], counts: Mapping[str, int]) -> Pixels:
    """Draw an outline around each lesion, with a small margin, and a legend in a corner."""
    canvas, side = to_rgb(picture).copy(), max(picture.shape[:2])
    margin, thickness = max(2, round(side * _MARGIN)), max(1, round(side / 900))
    scale, line = max(0.33, side / 2000), max(12, round(side / 58))
    for at, (name, values) in enumerate(maps.items()):
        colour = _COLOURS[at % len(_COLOURS)]
        regions = (values > 127).view(np.uint8)
        cv2.drawContours(regions, _outlines(regions), -1, (1,), 2 * margin)  # a quick dilation
        cv2.drawContours(canvas, _outlines(regions), -1, colour, thickness, cv2.LINE_AA)
        text = f"{name.replace('_', ' ')}: {counts[name]}"
        # Bolder text is also wider, so the dark edge is the same text, shifted.
        for ink, shift in (((0, 0, 0), -1), ((0, 0, 0), 1), (colour, 0)):
            place = (line // 3 + shift, line * (at + 1) + shift)
            cv2.putText(
                canvas, text, place, cv2.FONT_HERSHEY_SIMPLEX, scale, ink, thickness, cv2.LINE_AA
            )
    return canvas


def _outlines(regions: Pixels) -> Sequence[cv2.typing.MatLike]:
    return cv2.findContours(regions, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
