"""The stages of a training: the whole network at once, or streams first and then the head."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from retifuse.arrays import Indices
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.progress import track
from retifuse.training import team
from retifuse.training.caches import mapped_array
from retifuse.training.feeding import Examples
from retifuse.training.hardware import Hardware
from retifuse.training.loop import Stage, Trainer, batches, infer
from retifuse.training.recipe import Recipe


def build_network(recipe: Recipe, class_count: int, weights: Path | None = None) -> Network:
    torch.manual_seed(recipe.training.seed)
    streams = [Stream(spec, recipe.preprocessing.shape[:2], weights) for spec in recipe.streams]
    return Network(streams, recipe.fusion, recipe.head, class_count)


def run_stages(
    network: Network,
    recipe: Recipe,
    examples: Examples,
    hardware: Hardware,
    folder: Path,
    title: str = "",
) -> list[dict[str, Any]]:
    """Train `network` in place, and return a record of each epoch."""
    settings = recipe.training
    history: list[dict[str, Any]] = []

    def run(number: int, name: str, module: nn.Module, examples: Examples) -> None:
        stage = Stage(number=number, name=title + name, module=module, examples=examples)
        history.extend(Trainer(stage, settings, hardware, folder).run())

    if settings.tuning == "joint":
        run(0, "network", network, examples)
        return history
    if settings.tuning == "separate":
        for number, (spec, stream) in enumerate(zip(recipe.streams, network.streams, strict=True)):
            torch.manual_seed(settings.seed)
            output = nn.Linear(cast(Stream, stream).width, len(examples.classes))
            alone = nn.Sequential(stream, nn.Dropout(recipe.head.dropout), output)
            run(number, f"stream {number + 1} ({spec.backbone})", alone, examples)
    rows, path = np.concatenate([examples.train, examples.val]), folder / "features.npy"
    size = settings.batch_size
    features = cached_outputs(
        network.streams, examples.inputs, rows, size, hardware, path, "Features"
    )
    top = nn.Sequential(network.fusion, network.head)
    run(len(recipe.streams), "head", top, replace(examples, inputs=features))
    return history


def distil(
    teacher: Network,
    student: Network,
    recipe: Recipe,
    examples: Examples,
    hardware: Hardware,
    folder: Path,
) -> list[dict[str, Any]]:
    """The teacher answers for the very pictures that the student sees, augmented as they are."""
    stage = Stage(
        number=len(recipe.streams) + 1,
        name=f"student ({recipe.exported.streams[0].backbone})",
        module=student,
        examples=examples,
        teacher=(hardware.place(teacher), recipe.student) if recipe.student else None,
    )
    return Trainer(stage, recipe.exported.training, hardware, folder).run()


def cached_outputs(
    module: nn.Module,
    inputs: NDArray[Any],
    rows: Indices,
    batch_size: int,
    hardware: Hardware,
    path: Path,
    title: str,
) -> NDArray[np.float32]:
    """What a finished module makes of these inputs, computed once for all later epochs."""
    if team.is_leader() and not path.exists():
        module = hardware.place(module)
        width = next(infer(module, inputs, rows[:1], 1, hardware))[1].shape[1]
        outputs = infer(module, inputs, rows, min(batch_size, 16), hardware)
        count = len(batches(rows, min(batch_size, 16)))
        with mapped_array(path, np.float32, (len(inputs), width)) as cache:
            for batch, output in track(outputs, title, count):
                cache[0][batch] = output.numpy()
    team.wait()
    return cast(NDArray[np.float32], np.load(path, mmap_mode="r"))
