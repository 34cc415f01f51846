import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retifuse.networks.heads import NO_LABEL, SegmentationHead
from retifuse.presets import DR_GRADES
from retifuse.tasks import Task
from retifuse.training.batches import Masks, TrainingData, training_batch
from retifuse.training.recipe import TrainingSettings

LESIONS = Task(name="lesions", kind="segmentation", classes=("small", "large"))
GRADED, ONE_MASK, VALIDATION = 2, 3, 4


def masked_data(random, side):
    """Each picture has one lesion. Its channels hold its number and its two masks."""
    masks = np.zeros((5, side, side, 2), np.uint8)
    for mask in masks:
        mask[(*random.integers(side, size=2), random.integers(2))] = 255
    numbers = np.broadcast_to(np.arange(5, dtype=np.uint8).reshape(5, 1, 1, 1), (5, side, side, 1))
    is_assessed, labels = np.ones((5, 2), bool), np.full((5, 1), NO_LABEL)
    is_assessed[ONE_MASK, 0], labels[GRADED] = False, 3
    return TrainingData(
        inputs=np.concatenate([numbers, masks], axis=3),
        tasks=(DR_GRADES, LESIONS),
        labels=labels,
        masks=Masks(masks, np.arange(5), is_assessed),
        sources=np.full(5, ""),
        train=np.arange(VALIDATION),
        val=np.array([VALIDATION]),
    )


@given(st.integers(0, 2**32), st.integers(32, 70))
def test_each_tile_of_a_mosaic_has_a_lesion_and_its_own_mask(seed, side):
    data = masked_data(random := np.random.default_rng(seed), side)
    batch = training_batch(data, np.array([0, GRADED]), TrainingSettings(mosaics=1), 1, random)
    (mosaic, graded), masks = batch.inputs.numpy(), batch.masks.numpy()
    assert np.array_equal(mosaic[..., 1:], masks[0])
    assert masks[0].sum() == 16 * 255
    assert not np.isin(mosaic[..., 0], [ONE_MASK, VALIDATION]).any()
    assert np.array_equal(graded, data.inputs[GRADED])


def test_missing_small_lesions_costs_about_as_much_as_missing_large_ones():
    masks = torch.zeros(1, 2, 512, 512)
    masks[0, 0, ::64, ::64] = masks[0, 1, :100, :100] = 1
    head, nothing_found = SegmentationHead([8], LESIONS), torch.full((1, 2, 256, 256), -9.0)
    small, large = (head.loss(nothing_found, masks, only[None]).item() for only in torch.eye(2))
    assert small > large / 3
    assert head.loss(nothing_found, 0 * masks, torch.ones(1, 2)) == pytest.approx(0, abs=0.2)
