"""Variants on frozen streams, whose feature maps are computed once for all of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from retifuse.arrays import Indices
from retifuse.networks.layers import MapAttention
from retifuse.networks.streams import Stream


class Maps(nn.Module):
    """A stream up to its last feature map, flat."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def forward(self, images: Tensor) -> Tensor:
        return self.stream.feature_map(images).flatten(1)


class Pooled(nn.Module):
    """The rest of the stream: from that flat map to its features."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def forward(self, flat: Tensor) -> Tensor:
        return self.stream.pool(torch.unflatten(flat, 1, self.stream.map_shape))


class SideBySide:
    """Several cached arrays, read as one."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        self.parts = parts

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.concatenate([part[rows] for part in self.parts], axis=1)


class CachedStreams(nn.Module):
    """Takes each stream's features or, where it has attention to learn, its feature map."""

    def __init__(self, streams: Sequence[Stream], attends: Sequence[bool]) -> None:
        super().__init__()
        self._streams = list(zip(streams, attends, strict=True))  # frozen, so no submodules
        self.widths = [math.prod(s.map_shape) if on else s.width for s, on in self._streams]
        self.attention = nn.ModuleList(
            MapAttention(s.map_shape[0]) if on else nn.Identity() for s, on in self._streams
        )

    def forward(self, cached: Tensor) -> Tensor:
        parts = zip(torch.split(cached, self.widths, 1), self._streams, self.attention, strict=True)
        features = [
            stream.pool(attention(torch.unflatten(part, 1, stream.map_shape))) if attends else part
            for part, (stream, attends), attention in parts
        ]
        # A frozen stream cannot adapt its scale, and the loudest would drown the others.
        return torch.cat([functional.layer_norm(one, one.shape[1:]) for one in features], dim=1)
