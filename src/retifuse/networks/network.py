"""Streams, then fusion, then a head for each task: every recipe is this one network."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from retifuse.networks.heads import ClassificationHead, SegmentationHead
from retifuse.networks.layers import dense_layers
from retifuse.networks.specs import FusionSpec, HeadSpec
from retifuse.networks.streams import Stream
from retifuse.tasks import Task, classification_tasks, segmentation_task


class NetworkOutputs(NamedTuple):
    logits: list[Tensor]  # for each classification task
    embedding: Tensor  # what those heads take
    maps: Tensor | None


class Streams(nn.ModuleList):
    """Concatenates the features of all streams."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([stream(images) for stream in self], dim=1)


class Network(nn.Module):
    def __init__(
        self, streams: Sequence[Stream], fusion: FusionSpec, head: HeadSpec, tasks: Sequence[Task]
    ) -> None:
        super().__init__()
        self.streams: nn.ModuleList = Streams(streams)
        self.widths = [stream.width for stream in streams]
        width = sum(self.widths)
        # Projecting each stream and adding up is one linear map of the concatenation.
        self.fusion = nn.Linear(width, fusion.width) if fusion.method == "sum" else nn.Identity()
        self.trunk, width = _trunk(head, fusion.width if fusion.method == "sum" else width)
        masks = segmentation_task(tasks)
        width += SegmentationHead.evidence_width if masks else 0
        self.heads = nn.ModuleList(
            ClassificationHead(width, task) for task in classification_tasks(tasks)
        )
        self.segmentation = (
            SegmentationHead(streams[0].pyramid_channels(), masks) if masks else None
        )

    def forward(self, images: Tensor) -> NetworkOutputs:
        return self.classify(*self.encode(images))

    def encode(self, images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The streams' features, and any segmentation with its evidence."""
        if not self.segmentation:
            return self.streams(images), None
        first, *others = self.streams
        features, pyramid = cast(Stream, first).with_pyramid(images)
        features = torch.cat([features, *(stream(images) for stream in others)], dim=1)
        return features, self.segmentation(pyramid)

    def classify(self, features: Tensor, local: tuple[Tensor, Tensor] | None) -> NetworkOutputs:
        embedding = self.trunk(self.fusion(features))
        if local:
            embedding = torch.cat([embedding, local[1]], dim=1)
        logits = [head(embedding).float() for head in self.heads]
        return NetworkOutputs(logits, embedding, local[0] if local else None)

    def with_streams(self, streams: nn.ModuleList) -> Self:
        """A network that shares all other layers with this one."""
        other = copy.copy(self)
        other._modules = self._modules | {"streams": streams}
        return other


def _trunk(spec: HeadSpec, width: int) -> tuple[nn.Sequential, int]:
    """The layers that all heads share, and their output's width."""
    widths = (width, *spec.hidden)
    layers = [*dense_layers(widths, nn.ReLU), nn.Dropout(spec.dropout)]
    for block in spec.blocks:
        widths = (widths[-1], *block)
        layers += [nn.BatchNorm1d(widths[0]), *dense_layers(widths, nn.ReLU)]
    return nn.Sequential(*layers), widths[-1]
