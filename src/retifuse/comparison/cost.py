"""What a variant costs to run: its parts are measured once, and added up."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from retifuse.comparison.variants import Variant
from retifuse.networks.layers import MapAttention
from retifuse.networks.network import Network
from retifuse.networks.specs import StreamSpec
from retifuse.networks.streams import Stream
from retifuse.tasks import Task
from retifuse.training.frozen import CachedStreams
from retifuse.training.recipe import Recipe

BATCH = 8


class Cost(NamedTuple):
    """The cost of predicting one image."""

    parameters: float
    macs: float
    seconds: float


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(*np.sum(costs, axis=0).tolist())


class Costs:
    def __init__(
        self,
        recipe: Recipe,
        pool: Sequence[StreamSpec],
        streams: Sequence[Stream],
        tasks: Sequence[Task],
    ) -> None:
        self._recipe, self._pool, self._streams, self._tasks = recipe, pool, streams, tasks
        self._images = images = torch.zeros(BATCH, *recipe.preprocessing.shape, dtype=torch.uint8)
        self._of_streams = [measure(stream, images) for stream in streams]

    def of(self, variant: Variant) -> Cost:
        parts = [self._of_streams[at] for at in variant.streams]
        for at, spec in zip(variant.streams, variant.specs(self._pool), strict=True):
            if spec.attention:
                shape = self._streams[at].map_shape
                parts.append(measure(MapAttention(shape[0]), torch.zeros(BATCH, *shape)))
        streams = [self._streams[at] for at in variant.streams]
        network = Network(streams, variant.fusion, self._recipe.head, variant.tasks(self._tasks))
        if network.segmentation:  # it works on a stream's inner maps, so the two are measured whole
            return total([*parts[len(streams) :], measure(network, self._images)])
        top = network.with_streams(CachedStreams(streams, [None] * len(streams), normalise=False))
        return total([*parts, measure(top, torch.zeros(BATCH, sum(network.widths)))])


def measure(module: nn.Module, batch: Tensor) -> Cost:
    """Measure on the CPU in float32. Fused attention is off, as the counter cannot see it."""
    module.cpu().eval().requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(batch[:1])
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        module(batch)
        seconds.append((time.perf_counter() - started) / len(batch))
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Cost(parameters, counter.get_total_flops() / 2, min(seconds))
