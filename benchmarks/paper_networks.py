"""Images per second of a run's network alone, on random pixels. speed.py calls this.

python benchmarks/paper_networks.py RUN BATCH

Like the Keras script, it gives the median of three steps after two that warm up.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import retifuse
from retifuse.training.batches import TrainingData, training_batch
from retifuse.training.hardware import Hardware, pick_precision
from retifuse.training.loop import Stage, Trainer
from retifuse.training.memory import managing_memory
from retifuse.training.recipe import load_recipe
from retifuse.training.stages import build_network


def per_second(step: Callable[[], object], batch: int) -> float:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return round(batch / float(np.median(seconds[2:])), 1)


def measure(run: Path, batch: int) -> dict[str, float]:
    model, recipe = retifuse.load(run), load_recipe(run / "recipe.toml")
    random, rows = np.random.default_rng(0), np.arange(batch)
    images = random.integers(256, size=(batch, *recipe.preprocessing.shape), dtype=np.uint8)
    speeds = {"predict": per_second(lambda: model.probabilities(list(images)), batch)}

    network, cpu = build_network(recipe, model.tasks), torch.device("cpu")
    hardware = Hardware(cpu, pick_precision(cpu, network, torch.from_numpy(images[:16])))
    data = TrainingData(
        inputs=images,
        tasks=model.tasks,
        labels=rows[:, np.newaxis] % len(model.classes),
        sources=np.full(batch, ""),
        train=rows,
        val=rows,
    )
    stage = Stage(number=0, name="network", network=network, data=data)

    def step() -> None:
        trainer.train_step(training_batch(data, rows, recipe.training, 1, random), batch)

    with tempfile.TemporaryDirectory() as folder, managing_memory():
        trainer = Trainer(stage, recipe.training, hardware, Path(folder))
        return speeds | {"train": per_second(step, batch)}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]))))
