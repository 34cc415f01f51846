"""Mosaic augmentation: a picture tiled from crops around the lesions of several others.

Masks are few, and most of a photograph shows no lesion. A mosaic holds many, of every class.
"""

from itertools import pairwise, product

import numpy as np
from numpy.random import Generator

from retifuse.arrays import Indices
from retifuse.images.scan import Pixels

_TILES_A_SIDE = 4


def lesion_mosaic(
    pictures: Pixels, masks: Pixels, choices: Indices, random: Generator
) -> tuple[Pixels, Pixels]:
    """Each row of `choices` is the place of a picture, and the place of its mask."""
    mosaic, mosaic_mask = np.empty_like(pictures[0]), np.empty_like(masks[0])
    size = np.array(mosaic.shape[:2])
    edges = (np.linspace(0, side, _TILES_A_SIDE + 1).astype(int) for side in size)
    for (top, bottom), (left, right) in product(*map(pairwise, edges)):
        row, place = random.choice(choices)
        tile = np.array([bottom - top, right - left])
        corner = _point_in_a_lesion(masks[place], random) - random.uniform(0.2, 0.8, 2) * tile
        down, across = corner.astype(int).clip(0, size - tile)
        crop = np.s_[down : down + tile[0], across : across + tile[1]]
        mosaic[top:bottom, left:right] = pictures[row][crop]
        mosaic_mask[top:bottom, left:right] = masks[place][crop]
    return mosaic, mosaic_mask


def _point_in_a_lesion(mask: Pixels, random: Generator) -> Indices:
    """Return a point of a random class in the mask, or any point if the mask is empty."""
    for kind in random.permutation(mask.shape[2]):
        if len(places := np.flatnonzero(mask[..., kind] > 0)):
            return np.array(divmod(random.choice(places), mask.shape[1]))
    return random.integers(mask.shape[:2])
