"""A head for each kind of task. Each owns its loss."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from retifuse.tasks import Task

NO_LABEL = -1
_MAP_WIDTH = 32
_TOP_CELLS = (1, 4, 16, 64, 256)
_LEAST_AREA = 0.002  # as a share of the map; it limits the weight of a cell in the loss


class ClassificationHead(nn.Linear):
    """For categorical, ordinal and binary tasks: a logit for each class."""

    def __init__(self, width: int, task: Task) -> None:
        super().__init__(width, len(task.classes))
        self.task = task

    def loss(self, logits: Tensor, labels: Tensor, ordinal_weight: float) -> Tensor:
        """Return each image's loss. It is zero for an image with `NO_LABEL`."""
        loss = functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="none")
        if self.task.kind == "ordinal" and ordinal_weight:
            # The ranked probability score: a miss by three grades costs more than a miss by one.
            at_most = torch.arange(logits.shape[1], device=logits.device) >= labels[:, None]
            misfit = (logits.softmax(1).cumsum(1) - at_most.float()).square().sum(1)
            loss = loss + ordinal_weight * misfit * (labels != NO_LABEL)
        return self.task.weight * loss


class SegmentationHead(nn.Module):
    """A map of logits for each class, at half the input's size, from a CNN's finer feature maps.

    The highest values of each map are summarised as evidence for the classification heads.
    """

    evidence_width = 32

    def __init__(self, channels: Sequence[int], task: Task) -> None:
        super().__init__()
        self.task, count = task, len(task.classes)
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _MAP_WIDTH)) for width in channels
        )
        output = nn.Conv2d(_MAP_WIDTH, 4 * count, 1)
        nn.init.constant_(cast(Tensor, output.bias), -6)
        self.decoder = nn.Sequential(
            nn.ReLU(), nn.Conv2d(_MAP_WIDTH, _MAP_WIDTH, 3, padding=1), nn.ReLU(), output
        )
        self.summary = nn.Sequential(
            nn.Linear(count * len(_TOP_CELLS), self.evidence_width), nn.GELU()
        )

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The maps and their evidence. `pyramid` runs from the finest level to the coarsest."""
        *finer, merged = (
            lateral(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for lateral, level in zip(self.lateral, pyramid, strict=True)
        )
        for level in reversed(finer):
            merged = level + functional.interpolate(merged, level.shape[2:], mode="bilinear")
        maps = functional.pixel_shuffle(self.decoder(merged).float(), 2)
        cells = functional.max_pool2d(maps, 2).flatten(2)
        strongest = cells.topk(min(_TOP_CELLS[-1], cells.shape[2])).values
        means = torch.cat([strongest[..., :count].mean(2) for count in _TOP_CELLS], dim=1)
        return maps, self.summary(means / 4)

    def loss(self, maps: Tensor, masks: Tensor, is_assessed: Tensor) -> Tensor:
        """Return each image's cross-entropy, plus the Dice loss of the classes that it shows.

        Both are relative to the class's area, so that microaneurysms count as much as haemorrhages.
        """
        masks = functional.adaptive_max_pool2d(masks, (maps.shape[2], maps.shape[3]))
        found, area = maps.sigmoid(), masks.sum((2, 3))
        dice = 2 * (found * masks).sum((2, 3)) / (found.sum((2, 3)) + area + 1)
        by_class = map_cross_entropy(maps, masks) + (1 - dice) * (area > 0)
        return self.task.weight * (by_class * is_assessed).sum(1)


def map_cross_entropy(maps: Tensor, masks: Tensor) -> Tensor:
    """Return the cross-entropy by image and class, relative to the class's area in the mask."""
    pixels = functional.binary_cross_entropy_with_logits(maps, masks, reduction="none")
    return pixels.mean((2, 3)) / (masks.mean((2, 3)) + _LEAST_AREA)
