"""The stages of a training: the whole network at once, or streams first and then the heads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from retifuse.arrays import Indices
from retifuse.networks.backbones import Weights
from retifuse.networks.network import Network
from retifuse.networks.specs import FusionSpec, HeadSpec
from retifuse.networks.streams import Stream
from retifuse.tasks import Task
from retifuse.training.batches import TrainingData
from retifuse.training.frozen import CachedStreams, SideBySide, cached_outputs
from retifuse.training.hardware import Hardware
from retifuse.training.loop import Stage, Trainer
from retifuse.training.recipe import Recipe

History = list[dict[str, Any]]  # a record of each epoch


def build_network(recipe: Recipe, tasks: Sequence[Task], weights: Weights = None) -> Network:
    torch.manual_seed(recipe.training.seed)
    streams = [Stream(spec, recipe.preprocessing.shape[:2], weights) for spec in recipe.streams]
    return Network(streams, recipe.fusion, recipe.head, tasks)


def run_stages(
    network: Network,
    recipe: Recipe,
    data: TrainingData,
    hardware: Hardware,
    folder: Path,
    title: str = "",
    shared: tuple[Path, Indices] | None = None,
) -> History:
    """Train `network` in place.

    `shared` is a folder and rows for the features of frozen streams, which serve every fold.
    """
    settings, streams = recipe.training, cast(Sequence[Stream], network.streams)
    history: History = []

    def run(number: int, name: str, network: Network, data: TrainingData) -> None:
        stage = Stage(number=number, name=title + name, network=network, data=data)
        history.extend(Trainer(stage, settings, hardware, folder).run())

    if settings.tuning == "joint":
        run(0, "network", network, data)
        return history
    own = folder, np.concatenate([data.train, data.val])
    home, rows = shared if shared and settings.tuning == "frozen" else own
    attention, caches = [], []
    for number, (spec, stream) in enumerate(zip(recipe.streams, streams, strict=True)):
        if settings.tuning == "separate":
            torch.manual_seed(settings.seed)
            alone = Network(
                [stream], FusionSpec(), HeadSpec(dropout=recipe.head.dropout), data.tasks
            )
            run(number, f"stream {number + 1} ({spec.backbone})", alone, data)
        attends = spec.attention and settings.tuning == "frozen"
        attention.append(stream.attention if attends else None)
        path = home / f"features-{number}.npy"
        caches.append(cached_outputs(stream, data.inputs, rows, hardware, path, maps=attends))
    top = network.with_streams(CachedStreams(streams, attention, normalise=False))
    run(len(streams), "head", top, replace(data, inputs=cast(Any, SideBySide(caches))))
    return history


def distil(
    teacher: Network,
    student: Network,
    recipe: Recipe,
    data: TrainingData,
    hardware: Hardware,
    folder: Path,
    title: str = "",
) -> History:
    """Train the student. The teacher sees the same augmented pictures as the student."""
    stage = Stage(
        number=len(recipe.streams) + 1,
        name=f"{title}student ({recipe.exported.streams[0].backbone})",
        network=student,
        data=data,
        teacher=(hardware.place(teacher), recipe.student) if recipe.student else None,
    )
    return Trainer(stage, recipe.exported.training, hardware, folder).run()
