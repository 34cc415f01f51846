"""Occlusion sensitivity: each part of the picture is hidden in turn, and also shown alone.

This needs no gradient and no feature map, so it serves every network and every stream alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Mask
from retifuse.images.preprocess import Preprocessing
from retifuse.images.scan import Pixels
from retifuse.models.manifest import Manifest
from retifuse.models.runtime import STREAM_LOGITS, Runtime, logits_name
from retifuse.tasks import Task

Map = NDArray[np.float32]

_CELLS = 36
_REFINED_CELLS = 6  # the strongest cells are tested again in quarters
_CLEAR_EFFECT = 0.3  # in log odds; a map with no greater effect stays faint


@dataclass(frozen=True)
class Evidence:
    """Maps run from 0 to 1 over the network's input. The lists are empty for a single stream."""

    whole: Map
    by_stream: list[Map]
    shares: list[float]


def find_evidence(
    runtime: Runtime, manifest: Manifest, pixels: Pixels, label: str, task: int = 0
) -> Evidence:
    height, width = pixels.shape[:2]
    rows = max(2, round(np.sqrt(_CELLS * height / width)))
    grid = (rows, max(2, _CELLS // rows))
    filler = _featureless(pixels, manifest.preprocessing)
    support = _support_for(label, manifest.tasks[task])

    def effects(pictures: list[Pixels]) -> NDArray[np.float32]:
        """Return log odds: a column for the network, and one for each fused stream."""
        outputs = runtime.run(pictures)
        parts = [outputs[logits_name(task)][:, np.newaxis]]
        if STREAM_LOGITS in outputs and not task:
            parts.append(outputs[STREAM_LOGITS])
        return support(np.concatenate(parts, axis=1))

    intact, blank = effects([pixels, filler])

    def drops(shape: tuple[int, int], cells: NDArray[np.intp]) -> Map:
        """Return each cell's effect. Hiding only would miss a lesion larger than a cell."""
        hidden = effects([_cover(pixels, filler, shape, cell) for cell in cells])
        alone = effects([_cover(filler, pixels, shape, cell) for cell in cells])
        return cast(Map, np.maximum(intact - hidden + alone - blank, 0) / 2)

    cells = np.argwhere(np.ones(grid))
    coarse = drops(grid, cells).reshape(*grid, -1)
    fine = coarse.repeat(2, axis=0).repeat(2, axis=1)
    strength = (coarse / (coarse.max(axis=(0, 1)) + 1e-6)).sum(axis=2)
    strongest = cells[np.argsort(-strength.ravel(), kind="stable")[:_REFINED_CELLS]]
    quarters = 2 * strongest[:, np.newaxis] + np.argwhere(np.ones((2, 2)))
    parts = drops((2 * grid[0], 2 * grid[1]), quarters.reshape(-1, 2)).reshape(
        len(strongest), 4, -1
    )
    parts += 0.1 * parts.max(axis=1, keepdims=True) + 1e-6
    fine[quarters[..., 0], quarters[..., 1]] *= parts / parts.mean(axis=1, keepdims=True)

    settings = manifest.preprocessing
    maps = [on_detail(fine[..., at], pixels, settings, _CLEAR_EFFECT) for at in range(len(intact))]
    gains = intact[1:] - blank[1:]
    return Evidence(maps[0], maps[1:], (gains / (np.abs(gains).sum() + 1e-9)).tolist())


def sides_of(label: str, task: Task) -> tuple[Mask, Mask]:
    """Return masks of the classes for and against a label.

    A finding is set against the normal classes, and any other label against all the rest. On an
    ordinal scale, worse grades also count for the label.
    """
    indices, index = np.arange(len(task.classes)), task.classes.index(label)
    favours = indices >= index if task.kind == "ordinal" and index else indices == index
    is_finding = task.normal and label not in task.normal
    return favours, np.isin(task.classes, task.normal) if is_finding else ~favours


def _support_for(label: str, task: Task) -> Callable[[Map], Map]:
    """Return a function from logits to the log odds for the label, as `sides_of` defines them."""
    favours, opposes = sides_of(label, task)
    total = np.logaddexp.reduce
    return lambda logits: total(logits[..., favours], -1) - total(logits[..., opposes], -1)


def _featureless(pixels: Pixels, settings: Preprocessing) -> Pixels:
    """Return a plain retina to hide parts with. Black would itself look like disease."""
    height, width = pixels.shape[:2]
    if settings.modality == "oct" and settings.normalise:  # a flattened B-scan has level layers
        return np.broadcast_to(np.median(pixels, axis=1, keepdims=True), pixels.shape).astype("u1")
    blurred = cv2.GaussianBlur(pixels, (0, 0), width / 12, sigmaY=height / 12)
    return cast(Pixels, blurred).reshape(pixels.shape)


def _cover(pixels: Pixels, patch: Pixels, grid: tuple[int, int], cell: NDArray[np.intp]) -> Pixels:
    """Replace one cell of `pixels` by `patch`, with soft edges."""
    down, across = (
        np.clip(2.2 - 2.8 * np.abs((np.arange(side) + 0.5) / side * count - at - 0.5), 0, 1)
        for side, count, at in zip(pixels.shape, grid, cell, strict=False)
    )
    cover = np.outer(down, across).astype(np.float32)
    return cast(Pixels, cv2.blendLinear(patch, pixels, cover, 1 - cover)).reshape(pixels.shape)


def on_detail(cells: Map, pixels: Pixels, settings: Preprocessing, clear_effect: float) -> Map:
    """Upsample a coarse map to the input's size, scaled from 0 to 1.

    The map stays faint if no cell reaches `clear_effect`. It is also suppressed where the picture
    has no detail, as in the vitreous.
    """
    filler = _featureless(pixels, settings)
    detail = np.atleast_3d(cv2.absdiff(pixels, filler)).mean(axis=2, dtype=np.float32)
    detail = cv2.GaussianBlur(detail, (0, 0), pixels.shape[1] / 80)
    detail = np.minimum(detail / (np.quantile(detail, 0.8) + 1e-6), 1)
    size = detail.shape[::-1]
    values = detail * cv2.resize(np.ascontiguousarray(cells), size, interpolation=cv2.INTER_CUBIC)
    return cast(Map, np.maximum(values, 0) / max(values.max(), clear_effect))
