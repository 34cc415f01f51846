"""The rows of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from pydantic import ValidationError

from retifuse.errors import RetifuseError
from retifuse.networks.specs import FusionSpec, StreamSpec
from retifuse.tasks import Task, classification_tasks
from retifuse.training.recipe import Recipe

Kind = Literal["full", "subset", "fusion", "attention", "vote", "segmentation", "comparator"]


@dataclass(frozen=True)
class Variant:
    name: str
    kind: Kind
    streams: tuple[int, ...]  # indices into the recipe's streams, followed by the comparators
    fusion: FusionSpec
    toggled: tuple[int, ...] = ()  # streams whose attention is the opposite of the recipe's

    def specs(self, pool: Sequence[StreamSpec]) -> tuple[StreamSpec, ...]:
        return tuple(
            pool[at].model_copy(update={"attention": pool[at].attention != (at in self.toggled)})
            for at in self.streams
        )

    def tasks(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Return the variant's tasks. Only the recipe's first stream can do segmentation."""
        has_masks = self.kind != "segmentation" and self.streams[0] == 0
        return tasks if has_masks else classification_tasks(tasks)

    def recipe(self, base: Recipe, pool: Sequence[StreamSpec]) -> Recipe:
        return base.model_copy(update={"streams": self.specs(pool), "fusion": self.fusion})


def stream_pool(recipe: Recipe, against: Sequence[str]) -> list[StreamSpec]:
    """Return the recipe's streams and the comparators, which pool like the first stream."""
    try:
        others = [StreamSpec(backbone=name, pool=recipe.streams[0].pool) for name in against]
    except ValidationError:
        raise RetifuseError(f"--against takes timm names, not {list(against)}.") from None
    return [*recipe.streams, *dict.fromkeys(others)]


def list_variants(
    recipe: Recipe, pool: Sequence[StreamSpec], cnns: Sequence[int], masks: Task | None = None
) -> list[Variant]:
    """List the variants, the full model first. `cnns` are the recipe's convolutional streams."""
    names, full = _short_names(pool), tuple(range(len(recipe.streams)))

    def named(streams: Sequence[int]) -> str:
        return " + ".join(names[at] for at in streams)

    subsets = [part for count in range(len(full) - 1, 0, -1) for part in combinations(full, count)]
    variants = [Variant(named(full), "full", full, recipe.fusion)]
    variants += [Variant(named(part), "subset", part, recipe.fusion) for part in subsets]
    if len(full) > 1:
        method = "sum" if recipe.fusion.method == "concat" else "concat"
        other = recipe.fusion.model_copy(update={"method": method})
        variants.append(Variant(f"{named(full)}, {method}", "fusion", full, other))
    # Conv-ViT's Table 6: each CNN, the CNNs together, and all streams under either fusion.
    attended = {full, tuple(cnns), *((at,) for at in cnns)} if cnns else set()
    change = "without attention" if any(pool[at].attention for at in cnns) else "with attention"
    variants += [
        Variant(f"{v.name}, {change}", "attention", v.streams, v.fusion, tuple(cnns))
        for v in variants
        if v.streams in attended
    ]
    if len(full) > 1:
        variants.append(Variant("majority vote", "vote", full, recipe.fusion))
    if masks:
        name = f"{named(full)}, without {masks.name}"
        variants.append(Variant(name, "segmentation", full, recipe.fusion))
    others = range(len(full), len(pool))
    return variants + [Variant(names[at], "comparator", (at,), recipe.fusion) for at in others]


def _short_names(pool: Sequence[StreamSpec]) -> list[str]:
    names = [spec.backbone.partition(".")[0] for spec in pool]
    return [name if names.count(name) == 1 else f"{name} #{at}" for at, name in enumerate(names, 1)]
