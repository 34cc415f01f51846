"""Images per second of both papers' networks, here and on the papers' own stack, in one run.

python benchmarks/against_keras.py CONV_VIT_RUN FUNDUS_RUN KERAS_PYTHON KERAS_SCRIPT

KERAS_SCRIPT prints a JSON line with `network`, `predict` and `train` for each network, and runs
under KERAS_PYTHON, an environment with TensorFlow. Both sides time the network alone, on random
pixels, as the median of three steps after two that warm up.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import retifuse
from retifuse.training.hardware import Hardware, pick_precision, reusing_freed_memory
from retifuse.training.loop import Examples, Stage, Trainer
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

    network, cpu = build_network(recipe, len(model.classes)), torch.device("cpu")
    hardware = Hardware(cpu, pick_precision(cpu, network, torch.from_numpy(images[:16])))
    examples = Examples(inputs=images, targets=rows % len(model.classes), train=rows, val=rows)
    stage = Stage(number=0, name="network", module=network, examples=examples)
    with tempfile.TemporaryDirectory() as folder, reusing_freed_memory():
        trainer = Trainer(stage, recipe.training, hardware, Path(folder))
        return speeds | {"train": per_second(lambda: trainer.train_step(rows), batch)}


if __name__ == "__main__":
    conv_vit, fundus, *keras_command = sys.argv[1:]
    lines = subprocess.check_output(keras_command, text=True).splitlines()
    theirs = {line["network"]: line for line in map(json.loads, lines)}
    for name, run, batch in (("conv_vit", conv_vit, 64), ("fundus_concat", fundus, 16)):
        for task, ours in measure(Path(run), batch).items():
            keras = theirs[name][task]
            result = {"retifuse": ours, "keras": keras, "ratio": round(ours / keras, 2)}
            print(json.dumps({"network": name, "task": task} | result), flush=True)
