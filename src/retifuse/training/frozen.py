"""Training on frozen streams, whose outputs are computed once and kept on disk."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from retifuse.arrays import Indices
from retifuse.networks.streams import Stream
from retifuse.progress import track
from retifuse.training import distributed
from retifuse.training.batches import split_into_batches
from retifuse.training.caches import mapped_array
from retifuse.training.hardware import Hardware
from retifuse.training.loop import infer

_BATCH = 16


class _FlatMaps(nn.Module):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def forward(self, images: Tensor) -> Tensor:
        return self.stream.feature_map(images).flatten(1)


class SideBySide:
    """Several cached arrays, read as one."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        self.parts = parts

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.concatenate([part[rows] for part in self.parts], axis=1)


class CachedStreams(nn.ModuleList):
    """Takes each stream's features or, where it has attention to learn, its feature map."""

    def __init__(
        self, streams: Sequence[Stream], attention: Sequence[nn.Module | None], *, normalise: bool
    ) -> None:
        super().__init__(layer for layer in attention if layer)
        self._streams = list(zip(streams, attention, strict=True))  # frozen, so no submodules
        self._widths = [math.prod(s.map_shape) if layer else s.width for s, layer in self._streams]
        self._normalise = normalise

    def forward(self, cached: Tensor) -> Tensor:
        parts = zip(torch.split(cached, self._widths, 1), self._streams, strict=True)
        features = [
            stream.pool(layer(torch.unflatten(part, 1, stream.map_shape))) if layer else part
            for part, (stream, layer) in parts
        ]
        if self._normalise:  # or the stream with the largest values would drown the others
            features = [functional.layer_norm(one, one.shape[1:]) for one in features]
        return torch.cat(features, dim=1)


def cached_outputs(
    stream: Stream,
    inputs: NDArray[Any],
    rows: Indices,
    hardware: Hardware,
    path: Path,
    *,
    maps: bool,
) -> NDArray[np.float32]:
    """Freezes the stream's backbone, and gives its features or its feature maps for these rows."""
    hardware.place(stream).eval().backbone.requires_grad_(False)
    if distributed.is_rank_zero() and not path.exists():
        width = math.prod(stream.map_shape) if maps else stream.width
        outputs = infer(_FlatMaps(stream) if maps else stream, inputs, rows, _BATCH, hardware)
        with mapped_array(path, np.float32, (len(inputs), width)) as cache:
            for batch, output in track(outputs, "Features", len(split_into_batches(rows, _BATCH))):
                cache[0][batch] = output.float().cpu().numpy()
    distributed.barrier()
    return cast(NDArray[np.float32], np.load(path, mmap_mode="r"))
