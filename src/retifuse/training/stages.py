"""The stages of a training: the whole network at once, or streams first and then the head."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.lib.format import open_memmap
from numpy.typing import NDArray
from torch import nn

from retifuse.files import replacing
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.progress import track
from retifuse.training.hardware import Hardware
from retifuse.training.loop import Examples, Stage, Trainer, batches, infer
from retifuse.training.recipe import Recipe


def build_network(recipe: Recipe, class_count: int, weights: Path | None = None) -> Network:
    torch.manual_seed(recipe.training.seed)
    streams = [Stream(spec, recipe.preprocessing.size, weights) for spec in recipe.streams]
    return Network(streams, recipe.fusion, recipe.head, class_count)


def run_stages(
    network: Network, recipe: Recipe, examples: Examples, hardware: Hardware, folder: Path
) -> list[dict[str, Any]]:
    """Train `network` in place, and return a record of each epoch."""
    settings = recipe.training
    history: list[dict[str, Any]] = []

    def run(number: int, name: str, module: nn.Module, examples: Examples) -> None:
        stage = Stage(number=number, name=name, module=module, examples=examples)
        history.extend(Trainer(stage, settings, hardware, folder).run())

    if settings.tuning == "joint":
        run(0, "network", network, examples)
        return history
    if settings.tuning == "separate":
        class_count = int(examples.targets.max()) + 1
        for number, (spec, stream) in enumerate(zip(recipe.streams, network.streams, strict=True)):
            torch.manual_seed(settings.seed)
            output = nn.Linear(cast(Stream, stream).width, class_count)
            alone = nn.Sequential(stream, nn.Dropout(recipe.head.dropout), output)
            run(number, f"stream {number + 1} ({spec.backbone})", alone, examples)
    features = _features(network, examples, settings.batch_size, hardware, folder / "features.npy")
    top = nn.Sequential(network.fusion, network.head)
    run(len(recipe.streams), "head", top, replace(examples, inputs=features))
    return history


def _features(
    network: Network, examples: Examples, batch_size: int, hardware: Hardware, path: Path
) -> NDArray[np.float32]:
    """What the finished streams make of each image, computed once for all the head's epochs."""
    if not path.exists():
        rows = np.concatenate([examples.train, examples.val])
        width = sum(cast(Stream, stream).width for stream in network.streams)
        streams = hardware.place(network.streams)
        outputs = infer(streams, examples.inputs, rows, batch_size, hardware)
        with replacing(path) as scratch:
            features = open_memmap(scratch, "w+", np.float32, (len(examples.inputs), width))
            for batch, output in track(outputs, "Features", len(batches(rows, batch_size))):
                features[batch] = output.numpy()
            del features  # Windows cannot rename a mapped file
    return cast(NDArray[np.float32], np.load(path, mmap_mode="r"))
