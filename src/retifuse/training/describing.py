"""The manifest of a newly trained network."""

from typing import cast

import numpy as np

from retifuse.datasets.classes import is_ordered
from retifuse.datasets.dataset import Dataset
from retifuse.datasets.ledger import Ledger
from retifuse.inference.manifest import Manifest, Provenance
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.training.export import library_versions
from retifuse.training.feeding import Examples
from retifuse.training.recipe import Recipe
from retifuse.training.start import Start


def manifest_of(
    network: Network, recipe: Recipe, examples: Examples, ledger: Ledger, origin: Provenance
) -> Manifest:
    colour_share = ledger.appearances.is_colour[examples.train].mean()
    is_graded = recipe.training.ordinal and is_ordered(examples.classes)
    return Manifest(
        classes=examples.classes,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        preprocessing=recipe.preprocessing,
        trained_on="colour" if colour_share > 0.98 else "grey" if colour_share < 0.02 else "both",
        decision="median" if is_graded else "likeliest",
        provenance=origin,
    )


def provenance_of(
    network: Network,
    recipe: Recipe,
    dataset: Dataset,
    examples: Examples,
    precision: str,
    start: Start | None,
) -> Provenance:
    licences = [cast(Stream, stream).weights_licence for stream in network.streams]
    counts = np.bincount(examples.targets[examples.train]).tolist()
    return Provenance(
        recipe=recipe.as_dict(),
        training_images=dict(zip(examples.classes, counts, strict=True)),
        class_map=dataset.class_map,
        backbone_licences={
            spec.backbone: licence
            for spec, licence in zip(recipe.exported.streams, licences, strict=True)
            if licence
        },
        started_from=start.manifest.provenance.recipe["name"] if start else "",
        terms=start.manifest.provenance.terms if start else (),
        precision=precision,
        versions=library_versions(),
    )
