"""Training each variant with each seed, and keeping its probabilities. Every step is resumable."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from retifuse.arrays import Floats, Indices
from retifuse.comparison.variants import Variant
from retifuse.files import replacing
from retifuse.networks.backbones import Weights
from retifuse.networks.layers import MapAttention
from retifuse.networks.network import Network
from retifuse.networks.specs import SMALL_VIT, FusionSpec, HeadSpec, StreamSpec
from retifuse.networks.streams import Stream
from retifuse.training import checkpoints
from retifuse.training.batches import TrainingData
from retifuse.training.frozen import CachedStreams, SideBySide, cached_outputs
from retifuse.training.hardware import Hardware
from retifuse.training.loop import Stage, Trainer, infer
from retifuse.training.recipe import Recipe
from retifuse.training.stages import build_network, run_stages


class Stacked:
    """The run's images, followed by those of an external set."""

    def __init__(self, first: NDArray[Any], second: NDArray[Any]) -> None:
        self.first, self.second = first, second

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        count = len(self.first)
        return np.stack([self.first[at] if at < count else self.second[at - count] for at in rows])


@dataclass(frozen=True, kw_only=True)
class Trials:
    recipe: Recipe
    pool: Sequence[StreamSpec]
    streams: Sequence[Stream]  # pretrained and without attention, one for each of the pool
    data: TrainingData
    scored: Indices
    hardware: Hardware
    weights: Weights
    tune: bool
    folder: Path

    def probabilities(self, number: int, variant: Variant, seed: int) -> Floats:
        """Train the variant unless it is done, and return its probabilities for `scored`."""
        work = self.folder / f"variant-{number}-seed-{seed}"
        path = work.with_suffix(".npy")
        if not path.exists():
            recipe = self._seeded(variant.recipe(self.recipe, self.pool), seed)
            train = self._in_full if self.tune else self._on_frozen
            self._save_probabilities(path, *train(variant, recipe, work))
            shutil.rmtree(work)
        return cast(Floats, np.load(path))

    def _in_full(self, variant: Variant, recipe: Recipe, work: Path) -> tuple[Network, Any]:
        network = build_network(recipe, variant.tasks(self.data.tasks), self.weights)
        run_stages(network, recipe, self.data, self.hardware, work, title=f"{variant.name}: ")
        return self.hardware.place(network), self.data.inputs

    def _on_frozen(self, variant: Variant, recipe: Recipe, work: Path) -> tuple[Network, Any]:
        streams, seed = [self.streams[at] for at in variant.streams], recipe.training.seed
        specs = list(zip(variant.streams, recipe.streams, strict=True))
        caches = [self._cache(at, seed, maps=spec.attention) for at, spec in specs]
        torch.manual_seed(seed)
        attention = [
            MapAttention(self.streams[at].map_shape[0]) if spec.attention else None
            for at, spec in specs
        ]
        network = Network(streams, recipe.fusion, recipe.head, self.data.tasks)
        network = network.with_streams(CachedStreams(streams, attention, normalise=True))
        data = replace(self.data, inputs=cast(Any, SideBySide(caches)))
        stage = Stage(number=0, name=variant.name, network=network, data=data)
        Trainer(stage, recipe.training, self.hardware, work).run()
        return network, data.inputs

    def _from_scratch(self, at: int, seed: int) -> Path:
        """Train a stream that has no pretrained weights, once, and return its weights file."""
        work = self.folder / f"stream-{at}-seed-{seed}"
        weights = work.with_suffix(".safetensors")
        if not weights.exists():
            spec = self.pool[at].model_copy(update={"attention": False})
            alone = self._seeded(self.recipe, seed).model_copy(
                update={"streams": (spec,), "fusion": FusionSpec(), "head": HeadSpec()}
            )
            network = build_network(alone, self.data.tasks)
            stage = Stage(number=0, name=spec.backbone, network=network, data=self.data)
            # Under the paper's head, or at its rate, Conv-ViT's ViT alone learns nothing.
            gentle = {"learning_rate": alone.training.learning_rate / 5, "warmup": 0.1}
            Trainer(stage, alone.training.model_copy(update=gentle), self.hardware, work).run()
            checkpoints.save_weights(weights, network.streams[0])
            shutil.rmtree(work)
        return weights

    def _cache(self, at: int, seed: int, *, maps: bool) -> NDArray[np.float32]:
        stream, name = self.streams[at], f"{'maps' if maps else 'features'}-{at}"
        if _is_untrained(self.pool[at]):
            checkpoints.load_weights(self._from_scratch(at, seed), stream)
            name += f"-{seed}"
        rows = np.concatenate([self.data.train, self.data.val, self.scored])
        path = self.folder / f"{name}.npy"
        return cached_outputs(stream, self.data.inputs, rows, self.hardware, path, maps=maps)

    def _save_probabilities(self, path: Path, network: Network, inputs: NDArray[Any]) -> None:
        outputs = infer(
            network, inputs, self.scored, self.recipe.training.batch_size, self.hardware
        )
        logits = torch.cat([output.logits[0].cpu() for _, output in outputs])
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, logits.double().softmax(1).numpy())

    def _seeded(self, recipe: Recipe, seed: int) -> Recipe:
        """Set the seed. With --tune, a recipe with frozen streams tunes them jointly."""
        tuning = "joint" if recipe.training.tuning == "frozen" else recipe.training.tuning
        training = recipe.training.model_copy(update={"seed": seed, "tuning": tuning})
        return recipe.model_copy(update={"training": training})


def _is_untrained(spec: StreamSpec) -> bool:
    return spec.backbone == SMALL_VIT or not spec.pretrained
