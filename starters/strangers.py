"""Pictures that are no retina, to train the input checks."""

import string
from functools import cache

import cv2
import numpy as np
from skimage import data

from retifuse.images.degrade import noisier
from retifuse.images.pixels import resize, to_rgb

SIDE = 256
# The cases that come inside scikit-image; all are in the public domain or CC0.
_PHOTOS = """astronaut brick camera cell chelsea clock coffee coins grass gravel horse
hubble_deep_field immunohistochemistry rocket shepp_logan_phantom text""".split()


@cache
def _photo(name):
    picture = getattr(data, name)()
    return to_rgb(picture if picture.dtype == np.uint8 else (255 * picture).astype(np.uint8))


def stranger(random):
    draw = (_crop, _crop, _crop, _shapes, _clouds, _document)[random.integers(6)]
    picture = np.ascontiguousarray(draw(random))
    if random.random() < 0.4:  # in a retina's colours
        picture = (picture * random.uniform((0.8, 0.3, 0.05), (1, 0.6, 0.35))).astype(np.uint8)
    if random.random() < 0.5:  # in a photograph's frame, a scan's band or an ultrasound's fan
        picture = (picture * _frame(random)[..., np.newaxis]).astype(np.uint8)
    return noisier(picture, random, 12) if random.random() < 0.3 else picture


def _crop(random):
    photo = _photo(random.choice(_PHOTOS))
    height, width = (random.uniform(0.25, 1, 2) * photo.shape[:2]).astype(int)
    top, left = random.integers(np.array(photo.shape[:2]) - (height, width) + 1)
    crop = resize(np.ascontiguousarray(photo[top : top + height, left : left + width]), SIDE, SIDE)
    return np.rot90(crop, random.integers(4))


def _shapes(random):
    picture = np.full((SIDE, SIDE, 3), random.integers(256, size=3), np.uint8)
    for _ in range(int(np.exp(random.uniform(0, 5.5)))):
        colour, place = random.integers(256, size=3).tolist(), random.integers(SIDE, size=2)
        radii = np.exp(random.uniform(1, 4.5, 2)).astype(int)
        if random.random() < 0.6:
            cv2.ellipse(picture, place.tolist(), radii.tolist(), 0, 0, 360, colour, -1)
        else:
            cv2.rectangle(picture, (place - radii).tolist(), (place + radii).tolist(), colour, -1)
    return cv2.GaussianBlur(picture, (0, 0), random.uniform(0.3, 2))


def _clouds(random):
    roughness, channels = random.uniform(-1.2, 0.6), random.choice([1, 3])
    field = sum(
        cv2.resize(random.normal(size=(n, n, channels)), (SIDE, SIDE)) * n**roughness
        for n in (2, 4, 8, 16, 32, 64, 128, 256)
    )
    levels = random.uniform(40, 180) + random.uniform(15, 70) * field / field.std()
    return to_rgb(levels.clip(0, 255).astype(np.uint8))


def _document(random):
    page = np.full((2 * SIDE, 2 * SIDE, 3), random.integers(200, 256), np.uint8)
    size = random.uniform(0.3, 1.2)
    for row in range(30, 2 * SIDE, int(random.uniform(30, 80) * size)):
        text = "".join(random.choice(list(string.ascii_letters + " " * 9), random.integers(5, 90)))
        cv2.putText(page, text, (20, row), cv2.FONT_HERSHEY_SIMPLEX, size, (0, 0, 0))
    return resize(page if random.random() < 0.7 else 255 - page, SIDE, SIDE)


def _frame(random):
    down, across = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    return (
        np.hypot(across, down) < random.uniform(0.8, 1.15),
        np.hypot(across, down) < random.uniform(0.8, 1.15),
        np.abs(down - random.uniform(-0.3, 0.3)) < random.uniform(0.2, 0.6),
        (np.abs(across) < 0.7 * (down + 1.1)) & (np.hypot(across, down + 1) < 1.9),
    )[random.integers(4)]
