"""Preprocessed pictures as another device, operator or export would have given them."""

from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from retifuse.images.degrade import compressed, noisier
from retifuse.images.illumination import NEUTRAL
from retifuse.images.scan import Pixels


def as_another_camera(photo: Pixels, random: Generator) -> Pixels:
    """Any rotation, another field of view and frame, colour response and sharpness."""
    size, fill = photo.shape[1::-1], [NEUTRAL] * 3
    if random.random() < 0.3:
        photo = _with_dust(photo, random)
    zoom = _around_one(random, 0.15) * 1.05
    matrix = cv2.getRotationMatrix2D((0, 0), random.uniform(0, 360), zoom)[:, :2]
    matrix = np.diag([random.choice([-1, 1]), _around_one(random, 0.15)]) @ matrix
    centre = np.array(size) / 2
    shift = centre - matrix @ centre + random.uniform(-0.04, 0.04, 2) * size
    photo = cast(
        Pixels,
        cv2.warpAffine(photo, np.c_[matrix, shift], size, flags=cv2.INTER_CUBIC, borderValue=fill),
    )
    # The frame's shape tells the camera, and in many data sets the camera tells the grade.
    if random.random() < 0.5:
        frame = np.zeros(photo.shape[:2], np.uint8)
        radii = np.round(random.uniform(0.46, 0.62, 2) * size).astype(int).tolist()
        cv2.ellipse(frame, centre.astype(int).tolist(), radii, 0, 0, 360, (1,), -1)
        photo[frame == 0] = fill
    gains = _around_one(random, 0.3) * np.exp(random.uniform(-1, 1, 3) * (0.35, 0.1, 0.5))
    mixing = np.diag(gains) + random.normal(0, 0.06, (3, 3))
    photo = cast(Pixels, cv2.transform(photo, np.c_[mixing, fill - mixing @ fill]))
    return _as_another_export(photo, random, noise=4)


def _with_dust(photo: Pixels, random: Generator) -> Pixels:
    """Dirt on a lens is out of focus and, unlike a lesion, has no colour of its own."""
    down, across = (np.linspace(0, 1, side) for side in photo.shape[:2])
    change = np.zeros(photo.shape, np.float32)
    for _ in range(random.integers(1, 12)):
        (row, column), reach = random.uniform(0.15, 0.85, 2), random.uniform(0.006, 0.018)
        rows, columns = np.abs(down - row) < 3 * reach, np.abs(across - column) < 3 * reach
        spot = np.outer(_bump(down[rows], row, reach), _bump(across[columns], column, reach))
        colour = random.uniform(-22, 22) * random.uniform(0.7, 1.1, 3)
        change[np.ix_(rows, columns)] += spot[..., np.newaxis] * colour
    return cast(Pixels, cv2.add(photo, change, dtype=cv2.CV_8U))


def as_another_scanner(scan: Pixels, random: Generator) -> Pixels:
    """Another width of field, scale, curve, grey scale and speckle; shadows and an optic disc."""
    height, width = scan.shape[:2]
    across, down = np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, np.newaxis]
    # A wider field shows more periphery, for which the scan's own edges are stretched out.
    field = np.exp(random.uniform(-0.2, 0.55))
    source = field * (across + random.uniform(-0.15, 0.15)) * random.choice([-1, 1])
    beyond = np.maximum(np.abs(source) - 0.98, 0)
    source = np.sign(source) * (
        np.minimum(np.abs(source), 0.98) - 0.15 * np.abs(np.sin(6 * beyond))
    )
    bend = np.polyval(random.uniform(-1, 1, 4) * (0.08, 0.15, 0.12, 0.12), across)
    depth = (down + bend) * np.exp(random.uniform(-0.3, 0.25))
    disc = _bump(across, random.choice([-1, 1]) * random.uniform(0.65, 1), 0.13)
    disc *= random.random() < 0.35
    if disc.any():
        cup = disc**6 * random.uniform(0, 1.2)
        depth = depth / (1 + disc * random.uniform(0.2, 0.9)) + disc * random.uniform(0, 0.2) - cup
    columns, rows = np.broadcast_arrays((source + 1) * (width - 1), (depth + 1) * (height - 1))
    places = (columns / 2).astype(np.float32), (rows / 2).astype(np.float32)
    levels: np.ndarray = cv2.remap(scan, *places, cv2.INTER_LINEAR).astype(np.float32) / 255
    if disc.any():  # where the layers end
        unlayered = cv2.blur(levels, (3, height // 6)) * (1.5 - np.clip(depth + 0.3, 0, 1.2))
        levels += (unlayered - levels) * np.minimum(1, 2 * disc**2)

    for _ in range(random.integers(4)):  # of vessels and floaters
        shadow = _bump(across, random.uniform(-1, 1), random.uniform(0.005, 0.04))
        levels *= 1 - random.uniform(0, 0.6) * shadow * (depth > random.uniform(-0.6, -0.1))
    tilt_across, tilt_down = random.uniform(-0.35, 0.35, 2)
    levels = levels ** _around_one(random, 0.45) * _around_one(random, 0.2)
    levels *= np.exp(tilt_across * across + tilt_down * down)
    if random.random() < 0.5:
        speckle = random.standard_normal(levels.shape, np.float32)
        levels *= 1 + random.uniform(0, 0.2) * speckle
    if random.random() < 0.3:
        levels = cv2.GaussianBlur(levels, (0, 0), random.uniform(0.5, 1.3))
    levels += random.uniform(-0.05, 0.08)
    scan = (255 * levels).clip(0, 255).astype(np.uint8).reshape(scan.shape)
    return _as_another_export(scan, random, noise=25)


def _bump(places: np.ndarray, centre: float, reach: float) -> np.ndarray:
    return np.asarray(np.exp(-0.5 * ((places - centre) / reach) ** 2))


def _as_another_export(picture: Pixels, random: Generator, *, noise: float) -> Pixels:
    """Softer or sharper, noisier, and compressed."""
    shape = picture.shape
    if random.random() < 0.5:
        soft = cv2.GaussianBlur(picture, (0, 0), random.uniform(0.5, 1.1))
        softness = random.uniform(-1, 1)
        picture = cast(Pixels, cv2.addWeighted(picture, 1 - softness, soft, softness, 0))
    if random.random() < 0.3:
        picture = noisier(picture, random, noise)
    if random.random() < 0.3:
        picture = compressed(picture, int(random.integers(50, 95)))
    return picture.reshape(shape)


def _around_one(random: Generator, reach: float) -> float:
    return float(np.exp(random.uniform(-reach, reach)))
