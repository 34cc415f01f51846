"""Which images an epoch shows, and in what form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.images.pixels import resize
from retifuse.training.augment import as_another_camera, as_another_scanner
from retifuse.training.oedema import with_oedema
from retifuse.training.recipe import TrainingSettings

_FLIP_AXES = {"vertical": 1, "horizontal": 2}
SMALL_SCALE = 0.7


@dataclass(frozen=True, kw_only=True)
class Examples:
    inputs: NDArray[Any]  # images or features, mapped from disk
    classes: tuple[str, ...]
    targets: Indices
    train: Indices
    val: Indices


def epoch_order(examples: Examples, balance: float, random: Generator) -> Indices:
    """Rare classes are shown more often and common ones in turns, so that no image is discarded."""
    rows = random.permutation(examples.train)
    if not balance:
        return rows
    targets = examples.targets[rows]
    shares = np.cumsum(np.bincount(targets)[targets] ** -float(balance))
    evenly = (np.arange(len(rows)) + random.random()) / len(rows) * shares[-1]
    return random.permutation(rows[np.searchsorted(shares, evenly)])


def training_batch(
    examples: Examples,
    rows: Indices,
    settings: TrainingSettings,
    progress: float,
    random: Generator,
) -> tuple[NDArray[Any], Indices]:
    """`progress` runs from 0 to 1 over the stage."""
    inputs, targets = examples.inputs[rows], examples.targets[rows]
    if inputs.ndim != 4:  # features
        return inputs, targets
    if progress < settings.small_first:
        height, width = (round(side * SMALL_SCALE) for side in inputs.shape[1:3])
        inputs = np.stack([np.atleast_3d(resize(picture, width, height)) for picture in inputs])
    for flip in settings.flips:
        chosen = random.random(len(rows)) < 0.5
        inputs[chosen] = np.flip(inputs[chosen], _FLIP_AXES[flip])
    imitate = as_another_camera if inputs.shape[3] == 3 else as_another_scanner
    can_draw = settings.drawn_oedema and {"NORMAL", "DME"} <= set(examples.classes)
    for at, picture in enumerate(inputs):
        label = examples.classes[targets[at]]
        if can_draw and label in ("NORMAL", "DME") and random.random() < settings.drawn_oedema:
            picture = with_oedema(picture, random, cysts=label == "NORMAL")
            targets[at] = examples.classes.index("DME")
        inputs[at] = imitate(picture, random) if settings.other_devices else picture
    return inputs, targets
