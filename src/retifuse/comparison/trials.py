"""Training each variant with each seed, and keeping its answers. Every step is resumable."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from retifuse.arrays import Floats, Indices
from retifuse.comparison.frozen import CachedStreams, Maps, Pooled, SideBySide
from retifuse.comparison.variants import Variant
from retifuse.files import replacing
from retifuse.networks.network import fusion_and_head
from retifuse.networks.specs import SMALL_VIT, FusionSpec, HeadSpec, StreamSpec
from retifuse.networks.streams import Stream
from retifuse.training import checkpoints
from retifuse.training.feeding import Examples
from retifuse.training.hardware import Hardware
from retifuse.training.loop import Stage, Trainer, infer
from retifuse.training.recipe import Recipe
from retifuse.training.stages import build_network, cached_outputs, run_stages


class Stacked:
    """The run's images, followed by those of an outside set."""

    def __init__(self, own: NDArray[Any], outside: NDArray[Any]) -> None:
        self.own, self.outside = own, outside

    def __len__(self) -> int:
        return len(self.own) + len(self.outside)

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        count = len(self.own)
        return np.stack([self.own[at] if at < count else self.outside[at - count] for at in rows])


@dataclass(frozen=True, kw_only=True)
class Trials:
    recipe: Recipe
    pool: Sequence[StreamSpec]
    streams: Sequence[Stream]  # pretrained and without attention, one for each of the pool
    examples: Examples
    scored: Indices
    hardware: Hardware
    weights: Path | None
    tune: bool
    folder: Path

    def probabilities(self, number: int, variant: Variant, seed: int) -> Floats:
        """For the scored images."""
        work = self.folder / f"variant-{number}-seed-{seed}"
        path = work.with_suffix(".npy")
        if not path.exists():
            recipe = self._seeded(variant.recipe(self.recipe, self.pool), seed)
            train = self._in_full if self.tune else self._on_frozen
            self._keep_answers(path, *train(variant, recipe, work))
            shutil.rmtree(work)
        return cast(Floats, np.load(path))

    def _in_full(self, variant: Variant, recipe: Recipe, work: Path) -> tuple[nn.Module, Any]:
        network = build_network(recipe, len(self.examples.classes), self.weights)
        run_stages(network, recipe, self.examples, self.hardware, work, title=f"{variant.name}: ")
        return self.hardware.place(network), self.examples.inputs

    def _on_frozen(self, variant: Variant, recipe: Recipe, work: Path) -> tuple[nn.Module, Any]:
        attends, seed = [spec.attention for spec in recipe.streams], recipe.training.seed
        streams = [self._frozen(at, seed) for at in variant.streams]
        caches = [
            self._cache(at, stream, seed, maps=maps)
            for at, stream, maps in zip(variant.streams, streams, attends, strict=True)
        ]
        torch.manual_seed(seed)
        width, count = sum(stream.width for stream in streams), len(self.examples.classes)
        top = fusion_and_head(width, recipe.fusion, recipe.head, count)
        module = nn.Sequential(CachedStreams(streams, attends), *top)
        examples = replace(self.examples, inputs=cast(Any, SideBySide(caches)))
        stage = Stage(number=0, name=variant.name, module=module, examples=examples)
        Trainer(stage, recipe.training, self.hardware, work).run()
        return module, examples.inputs

    def _frozen(self, at: int, seed: int) -> Stream:
        stream = self.streams[at]
        if _is_untrained(self.pool[at]):
            checkpoints.load_weights(self._from_scratch(at, seed), stream)
        self.hardware.place(stream).eval().requires_grad_(False)
        return stream

    def _from_scratch(self, at: int, seed: int) -> Path:
        """A stream without pretrained weights is trained alone, once, and frozen after that."""
        work = self.folder / f"stream-{at}-seed-{seed}"
        weights = work.with_suffix(".safetensors")
        if not weights.exists():
            spec = self.pool[at].model_copy(update={"attention": False})
            alone = self._seeded(self.recipe, seed).model_copy(
                update={"streams": (spec,), "fusion": FusionSpec(), "head": HeadSpec()}
            )
            network = build_network(alone, len(self.examples.classes))
            stage = Stage(number=0, name=spec.backbone, module=network, examples=self.examples)
            # Under the paper's head, or at its rate, Conv-ViT's ViT alone learns nothing.
            gentle = {"learning_rate": alone.training.learning_rate / 5, "warmup": 0.1}
            Trainer(stage, alone.training.model_copy(update=gentle), self.hardware, work).run()
            checkpoints.save_weights(weights, network.streams[0])
            shutil.rmtree(work)
        return weights

    def _cache(self, at: int, stream: Stream, seed: int, *, maps: bool) -> NDArray[np.float32]:
        name = f"{at}-{seed}" if _is_untrained(self.pool[at]) else str(at)
        rows = np.concatenate([self.examples.train, self.examples.val, self.scored])
        size, title = self.recipe.training.batch_size, self.pool[at].backbone
        path = self.folder / f"maps-{name}.npy"
        flat = cached_outputs(
            Maps(stream), self.examples.inputs, rows, size, self.hardware, path, title
        )
        if maps or stream.flattens or stream.is_small_vit:
            return flat
        path = self.folder / f"features-{name}.npy"
        return cached_outputs(Pooled(stream), flat, rows, size, self.hardware, path, title)

    def _keep_answers(self, path: Path, module: nn.Module, inputs: NDArray[Any]) -> None:
        outputs = infer(module, inputs, self.scored, self.recipe.training.batch_size, self.hardware)
        logits = torch.cat([output for _, output in outputs])
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, logits.double().softmax(1).numpy())

    def _seeded(self, recipe: Recipe, seed: int) -> Recipe:
        """With --tune, a recipe that would freeze its streams tunes them jointly."""
        tuning = "joint" if recipe.training.tuning == "frozen" else recipe.training.tuning
        training = recipe.training.model_copy(update={"seed": seed, "tuning": tuning})
        return recipe.model_copy(update={"training": training})


def _is_untrained(spec: StreamSpec) -> bool:
    return spec.backbone == SMALL_VIT or not spec.pretrained
