"""Streams, then fusion, then the head: every recipe is this one network."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from retifuse.networks.layers import dense_layers
from retifuse.networks.specs import FusionSpec, HeadSpec
from retifuse.networks.streams import Stream


class Streams(nn.ModuleList):
    """Every stream's features, side by side."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([stream(images) for stream in self], dim=1)


class Network(nn.Module):
    def __init__(
        self, streams: Sequence[Stream], fusion: FusionSpec, head: HeadSpec, class_count: int
    ) -> None:
        super().__init__()
        self.streams = Streams(streams)
        self.widths = [stream.width for stream in streams]
        self.fusion, self.head = fusion_and_head(sum(self.widths), fusion, head, class_count)

    def forward(self, images: Tensor) -> Tensor:
        return cast(Tensor, self.head(self.fusion(self.streams(images))))


def fusion_and_head(
    width: int, fusion: FusionSpec, head: HeadSpec, class_count: int
) -> tuple[nn.Module, nn.Sequential]:
    if fusion.method == "concat":
        return nn.Identity(), _head(head, width, class_count)
    # Projecting each stream and adding up is one linear map of the concatenation.
    return nn.Linear(width, fusion.width), _head(head, fusion.width, class_count)


def _head(spec: HeadSpec, width: int, class_count: int) -> nn.Sequential:
    widths = (width, *spec.hidden)
    layers = [*dense_layers(widths, nn.ReLU), nn.Dropout(spec.dropout)]
    for block in spec.blocks:
        widths = (widths[-1], *block)
        layers += [nn.BatchNorm1d(widths[0]), *dense_layers(widths, nn.ReLU)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], class_count))
