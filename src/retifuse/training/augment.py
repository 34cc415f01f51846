"""Augmentation that imitates other devices, operators and file exports."""

from collections.abc import Callable, Sequence
from typing import cast

import cv2
import numpy as np
from numpy.random import Generator

from retifuse.arrays import Indices
from retifuse.images.degrade import compressed, noisier
from retifuse.images.illumination import NEUTRAL, correct_illumination, with_colour
from retifuse.images.pixels import resize
from retifuse.images.scan import Pixels
from retifuse.networks.heads import NO_LABEL
from retifuse.presets import DRUSEN, NEOVASCULARISATION, OEDEMA, OTHER_DISEASE
from retifuse.tasks import PRESENT, Task
from retifuse.training import synthetic
from retifuse.training.recipe import TrainingSettings

SMALL_SCALE = 0.75
_HYALOID_SHARE = 0.2  # so that a line above the retina does not pass for a membrane
_FLIP_AXES = {"vertical": 0, "horizontal": 1}


def augmented(
    picture: Pixels,
    mask: Pixels,
    labels: Indices,
    tasks: Sequence[Task],
    settings: TrainingSettings,
    is_small: bool,
    random: Generator,
) -> tuple[Pixels, Pixels]:
    """Return the augmented picture and mask. A synthetic finding changes `labels` in place."""
    if is_small:
        height, width = (round(side * SMALL_SCALE) for side in picture.shape[:2])
        picture = np.atleast_3d(resize(picture, width, height))
        shape = (height, width, mask.shape[2])
        mask = resize(mask, width, height).reshape(shape) if mask.any() else np.zeros(shape, "u1")
    for flip in settings.flips:
        if random.random() < 0.5:
            picture, mask = (np.flip(one, _FLIP_AXES[flip]).copy() for one in (picture, mask))
    if labels[0] != NO_LABEL and picture.shape[2] == 1 and not mask.size:
        picture = _with_drawn_findings(picture, labels, tasks, settings, random)
        if settings.drawn_other_disease and random.random() < _HYALOID_SHARE:
            picture = synthetic.with_hyaloid(picture, random)
    if not settings.other_devices:
        return picture, mask
    return (augment_photograph if picture.shape[2] == 3 else augment_bscan)(picture, mask, random)


def _with_drawn_findings(
    scan: Pixels,
    labels: Indices,
    tasks: Sequence[Task],
    settings: TrainingSettings,
    random: Generator,
) -> Pixels:
    """Maybe paint a synthetic finding, if one of the tasks has a class for it."""
    classes, names = tasks[0].classes, [task.name for task in tasks]
    other_share = settings.drawn_other_disease * (OTHER_DISEASE in names[1:])

    def label_as_other_disease() -> None:
        other = names.index(OTHER_DISEASE)
        labels[0], labels[other] = NO_LABEL, tasks[other].classes.index(PRESENT)

    if classes[labels[0]] == OEDEMA and random.random() < settings.drawn_oedema:
        return synthetic.with_oedema(scan, random, cysts=False)
    if classes[labels[0]] == OEDEMA and other_share and random.random() < other_share:
        label_as_other_disease()
        return synthetic.with_hole_in_oedema(scan, random)
    pairs = zip(tasks, labels, strict=False)
    if any(label != NO_LABEL and task.classes[label] not in task.normal for task, label in pairs):
        return scan
    shares = [
        settings.drawn_oedema * (OEDEMA in classes),
        settings.drawn_drusen * (DRUSEN in classes),
        other_share,
        settings.drawn_cnv * (NEOVASCULARISATION in classes),
    ]
    finding = np.searchsorted(np.cumsum(shares), random.random(), side="right")
    if finding == 2:
        label_as_other_disease()
        return synthetic.with_other_disease(scan, random)
    if settings.off_centre and random.random() < settings.off_centre:
        scan = synthetic.off_centre(scan, random)
    if finding == 0:
        labels[0] = classes.index(OEDEMA)
        return synthetic.with_oedema(scan, random, cysts=True)
    if finding == 1:
        labels[0] = classes.index(DRUSEN)
        return synthetic.with_drusen(scan, random)
    if finding == 3:
        labels[0] = classes.index(NEOVASCULARISATION)
        return synthetic.with_neovascularisation(scan, random)
    return scan


def augment_photograph(photo: Pixels, mask: Pixels, random: Generator) -> tuple[Pixels, Pixels]:
    """Vary the rotation, the field of view, the frame, the colours and the sharpness."""
    size, fill = photo.shape[1::-1], [NEUTRAL] * 3
    if random.random() < 0.3:
        photo = _with_dust(photo, random)
    if random.random() < 0.15:
        photo = _from_a_poor_file(photo, random)
    zoom = _around_one(random, 0.15) * 1.05
    matrix = cv2.getRotationMatrix2D((0, 0), random.uniform(0, 360), zoom)[:, :2]
    matrix = np.diag([random.choice([-1, 1]), _around_one(random, 0.15)]) @ matrix
    centre = np.array(size) / 2
    warp = np.c_[matrix, centre - matrix @ centre + random.uniform(-0.04, 0.04, 2) * size]
    photo = cast(Pixels, cv2.warpAffine(photo, warp, size, flags=cv2.INTER_CUBIC, borderValue=fill))
    mask = _each_class(mask, lambda one: cv2.warpAffine(one, warp, size))
    # The frame's shape tells the camera, and in many data sets the camera tells the grade.
    if random.random() < 0.5:
        frame = np.zeros(photo.shape[:2], np.uint8)
        radii = np.round(random.uniform(0.46, 0.62, 2) * size).astype(int).tolist()
        cv2.ellipse(frame, centre.astype(int).tolist(), radii, 0, 0, 360, (1,), -1)
        photo[frame == 0] = fill
        mask = _each_class(mask, lambda one: one * frame)
    gains = _around_one(random, 0.3) * np.exp(random.uniform(-1, 1, 3) * (0.35, 0.1, 0.5))
    mixing = np.diag(gains) + random.normal(0, 0.06, (3, 3))
    photo = cast(Pixels, cv2.transform(photo, np.c_[mixing, fill - mixing @ fill]))
    return _as_another_export(photo, random, noise=4), mask


def _from_a_poor_file(photo: Pixels, random: Generator) -> Pixels:
    """Imitate a small or heavily compressed file. Correcting the light amplifies its blocks."""
    height, width = photo.shape[:2]
    is_flat = cv2.inRange(photo, (NEUTRAL,) * 3, (NEUTRAL,) * 3)
    inside = 255 - cv2.morphologyEx(is_flat, cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    colour = random.uniform((110, 55, 15), (210, 120, 70)) * _around_one(random, 0.3)
    scale = np.exp(random.uniform(-0.8, 0.5))
    stored = resize(with_colour(photo, colour), round(scale * width), round(scale * height))
    stored = resize(compressed(stored, int(random.integers(8, 60))), width, height)
    return correct_illumination(cast(Pixels, cv2.bitwise_and(stored, stored, mask=inside)))


def _each_class(mask: Pixels, transform: Callable[[Pixels], np.ndarray]) -> Pixels:
    return (
        np.dstack([transform(cast(Pixels, one)) for one in cv2.split(mask)]) if mask.any() else mask
    )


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


def augment_bscan(scan: Pixels, mask: Pixels, random: Generator) -> tuple[Pixels, Pixels]:
    """Vary the field, scale, curve, grey levels and speckle, and add shadows and an optic disc."""
    height, width = scan.shape[:2]
    across, down = np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, np.newaxis]
    # A wider field shows more periphery, for which the scan's own edges are stretched out.
    field = np.exp(random.uniform(-0.2, 0.7))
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
    levels *= _around_one(random, 0.5) ** np.clip(5 * (depth - 0.35), 0, 1)  # the choroid
    if random.random() < 0.5:
        speckle = random.standard_normal(levels.shape, np.float32)
        speckle = cv2.GaussianBlur(speckle, (0, 0), random.uniform(0.2, 0.9))
        levels *= 1 + random.uniform(0, 0.25) * speckle / speckle.std()
    if random.random() < 0.3:
        levels = cv2.GaussianBlur(levels, (0, 0), 0.5 + 1.3 * random.random() ** 2)
    levels += random.uniform(-0.05, 0.08)
    scan = (255 * levels).clip(0, 255).astype(np.uint8).reshape(scan.shape)
    mask = _each_class(mask, lambda one: cv2.remap(one, *places, cv2.INTER_LINEAR))
    return _as_another_export(scan, random, noise=25), mask


def _bump(places: np.ndarray, centre: float, reach: float) -> np.ndarray:
    return np.asarray(np.exp(-0.5 * ((places - centre) / reach) ** 2))


def _as_another_export(picture: Pixels, random: Generator, *, noise: float) -> Pixels:
    """Randomly blur or sharpen the picture, add noise, and compress it."""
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
