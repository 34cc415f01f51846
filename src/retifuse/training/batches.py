"""The training data, the sampler that orders an epoch, and augmented batches."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from retifuse.arrays import Floats, Indices, Mask
from retifuse.networks.heads import NO_LABEL
from retifuse.tasks import Task, classification_tasks, segmentation_task
from retifuse.training.augment import augmented
from retifuse.training.mosaic import lesion_mosaic
from retifuse.training.recipe import TrainingSettings

_POOLED_SHARE = 0.15  # of a source's class shares, so that a class that it lacks stays possible
_DRAWS_FROM_A_BAG = 8  # in each epoch, at most


class Masks(NamedTuple):
    pixels: NDArray[np.uint8]  # of the images that have any: height, width and class
    places: Indices  # each image's place in `pixels`, or NO_LABEL
    is_assessed: Mask  # by image and class

    def alike(self, row: int, among: Indices) -> Indices:
        """Return the images with masks of the same classes as `row`, and their mask indices."""
        rows = among[(self.is_assessed[among] == self.is_assessed[row]).all(axis=1)]
        return np.column_stack([rows, self.places[rows]])


class Bags(NamedTuple):
    numbers: Indices  # the pictures that share a label, as a volume's do, share a number
    starts_trained: bool = False  # the network goes on from a model of this kind of image


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    inputs: NDArray[Any]  # images or features, mapped from disk
    tasks: tuple[Task, ...]
    labels: Indices  # by image and classification task; NO_LABEL where not assessed
    masks: Masks | None = None
    bags: Bags | None = None
    sources: NDArray[np.str_]
    train: Indices
    val: Indices

    def class_counts(self, task: int, rows: Indices, weights: Floats | None = None) -> Floats:
        size = len(self.tasks[task].classes) + 1
        weights = self.draws[rows] if weights is None else weights
        return np.bincount(self.labels[rows, task] - NO_LABEL, weights, size)[1:].astype(float)

    @cached_property
    def draws(self) -> Floats:
        """How often an epoch shows each picture, before any balancing."""
        if not self.bags:
            return np.ones(len(self.labels))
        return np.minimum(1, _DRAWS_FROM_A_BAG / np.bincount(self.bags.numbers)[self.bags.numbers])

    @cached_property
    def is_normal(self) -> Mask:
        """The images that the main task calls normal, and no other task diseased."""
        is_normal = self.labels[:, 0] != NO_LABEL
        for at, task in enumerate(classification_tasks(self.tasks)):
            if task.normal or not at:
                allowed = [NO_LABEL, *map(task.classes.index, task.normal)]
                is_normal &= np.isin(self.labels[:, at], allowed)
        return np.asarray(is_normal)

    @cached_property
    def targets(self) -> Indices:
        """The labels, with the empty cells filled that `absent_when_normal` allows."""
        targets = self.labels.copy()
        for at, task in enumerate(classification_tasks(self.tasks)):
            if task.absent_when_normal and task.normal:
                is_implied = self.is_normal & (targets[:, at] == NO_LABEL)
                targets[is_implied, at] = task.classes.index(task.normal[0])
        return targets


class Sampler:
    """Rare classes are shown more often and common ones in turns, so that no image is discarded."""

    def __init__(self, data: TrainingData, settings: TrainingSettings) -> None:
        self._data, rows = data, data.train
        self.epoch_size = settings.images_per_epoch or round(data.draws[rows].sum())
        self.weights = np.ones(len(data.labels))
        for task, labels in enumerate(data.labels.T):
            counts = np.maximum(data.class_counts(task, rows), 1)
            rarity = np.where(labels == NO_LABEL, 1, counts.max() / counts[labels])
            self.weights = np.maximum(self.weights, rarity**settings.balance)
        self.weights *= data.draws
        self.weights *= [settings.source_weights.get(name, 1) for name in data.sources.tolist()]
        if data.masks and (has_mask := data.masks.places != NO_LABEL)[rows].any():
            share = np.average(has_mask[rows], weights=self.weights[rows])
            if share < (wanted := settings.mask_share):
                self.weights[has_mask] *= wanted / (1 - wanted) * (1 - share) / share

    def epoch_order(self, random: Generator) -> Indices:
        rows = random.permutation(self._data.train)
        if not np.ptp(self.weights[rows]) and self.epoch_size == len(rows):
            return rows
        shares = np.cumsum(self.weights[rows])
        evenly = (np.arange(self.epoch_size) + random.random()) / self.epoch_size * shares[-1]
        return random.permutation(rows[np.searchsorted(shares, evenly)])

    def priors(self, task: int, *, adjusted: bool) -> Floats:
        """The class shares that the trained network's probabilities assume."""
        rows = self._data.train
        counts = self._data.class_counts(task, rows, None if adjusted else self.weights[rows])
        return np.asarray(np.maximum(counts, 0.5) / np.maximum(counts, 0.5).sum())

    def logit_offsets(self, task: int) -> Floats:
        """Return, by image and class, the log ratio of its source's sampled shares to the priors.

        They are added in training only, so the network gains nothing by recognising the camera.
        """
        data, priors = self._data, self.priors(task, adjusted=True)
        offsets = np.zeros((len(data.labels), len(priors)))
        labelled = data.train[data.targets[data.train, task] != NO_LABEL]
        for source in np.unique(data.sources[labelled]):
            rows = labelled[data.sources[labelled] == source]
            drawn = np.bincount(data.targets[rows, task], self.weights[rows], len(priors))
            shares = (1 - _POOLED_SHARE) * drawn / drawn.sum() + _POOLED_SHARE * priors
            offsets[data.sources == source] = np.log(shares / priors)
        return offsets


class Batch(NamedTuple):
    rows: Tensor
    inputs: Tensor
    labels: Tensor
    masks: Tensor  # from 0 to 255, channels last; no channel without a segmentation task
    has_mask: Tensor  # by image and class


def split_into_batches(rows: Indices, size: int, least: int = 2) -> list[Indices]:
    """Nearly equal batches of at most `size`, but never of one, which batch norm cannot take."""
    return np.array_split(rows, max(1, min(math.ceil(len(rows) / size), len(rows) // least)))


def training_batch(
    data: TrainingData,
    rows: Indices,
    settings: TrainingSettings,
    progress: float,
    random: Generator,
) -> Batch:
    """`progress` runs from 0 to 1 over the stage."""
    inputs, labels = data.inputs[rows], data.targets[rows]
    masks, has_mask = _masks_of(data, rows, inputs.shape[1:3])
    if data.masks and settings.mosaics:
        is_mosaic = random.random(len(rows)) < settings.mosaics
        is_mosaic &= (data.masks.places[rows] != NO_LABEL) & (labels == NO_LABEL).all(axis=1)
        for at in np.flatnonzero(is_mosaic):
            choices = data.masks.alike(rows[at], data.train)
            inputs[at], masks[at] = lesion_mosaic(data.inputs, data.masks.pixels, choices, random)
    if inputs.ndim == 4:  # images, not features
        pairs = [
            augmented(*one, data.tasks, settings, progress < settings.small_first, random)
            for one in zip(inputs, masks, labels, strict=True)
        ]
        inputs, masks = (np.stack(part) for part in zip(*pairs, strict=True))
    return Batch(*map(torch.from_numpy, (rows, inputs, labels, masks, has_mask)))


def _masks_of(
    data: TrainingData, rows: Indices, size: tuple[int, ...]
) -> tuple[NDArray[np.uint8], Mask]:
    task, masks = segmentation_task(data.tasks), data.masks
    if not (task and masks):
        return np.zeros((len(rows), *size, 0), np.uint8), np.zeros((len(rows), 0), bool)
    places, pixels = masks.places[rows], np.zeros((len(rows), *masks.pixels.shape[1:]), np.uint8)
    pixels[places != NO_LABEL] = masks.pixels[places[places != NO_LABEL]]
    is_implied = data.is_normal[rows] & task.absent_when_normal
    return pixels, masks.is_assessed[rows] | is_implied[:, np.newaxis]
