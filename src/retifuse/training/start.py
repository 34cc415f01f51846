"""Going on from a trained model, with the same classes or others."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors.torch import load_file

from retifuse.datasets.classes import match_class
from retifuse.errors import RetifuseError, readable
from retifuse.evaluation.history import History
from retifuse.files import StrPath
from retifuse.inference.folder import COPY_AGAIN, WEIGHTS_FILE, find_model_folder, info
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.training.recipe import Recipe, make_recipe
from retifuse.training.stages import build_network


class Start:
    def __init__(self, model: StrPath) -> None:
        self.manifest = info(model)
        self._weights: Path = find_model_folder(model) / WEIGHTS_FILE
        if not self._weights.is_file():
            raise RetifuseError(f"{self._weights} is missing. {COPY_AGAIN}")
        self.learnt = History.of(self._weights.parent).passed_on()

    def recipe(self, overrides: Mapping[str, object]) -> Recipe:
        stored = Recipe(**self.manifest.provenance.recipe).exported
        return make_recipe(stored.as_dict(), overrides, stored.name)

    def digest(self) -> str:
        with self._weights.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def network(self, recipe: Recipe, classes: Sequence[str]) -> Network:
        """Classes that the model knows keep their output; new ones start at random."""
        offline = tuple(spec.model_copy(update={"pretrained": False}) for spec in recipe.streams)
        network = build_network(recipe.model_copy(update={"streams": offline}), len(classes))
        with readable(self._weights, COPY_AGAIN):
            stored, own = load_file(self._weights), network.state_dict()
        output = f"head.{len(network.head) - 1}."
        shapes = [
            {name: t.shape[name.startswith(output) :] for name, t in tensors.items()}
            for tensors in (stored, own)
        ]
        if (
            shapes[0] != shapes[1]
            or recipe.preprocessing.modality != self.manifest.preprocessing.modality
        ):
            raise RetifuseError(
                f"The recipe's modality, streams, fusion or head do not fit {self._weights}. "
                "Leave out --recipe to take the model's own."
            )
        for name in (f"{output}weight", f"{output}bias"):
            trained, stored[name] = stored[name], own[name]
            for row, label in enumerate(classes):
                if known := match_class(label, self.manifest.classes):
                    stored[name][row] = trained[self.manifest.classes.index(known)]
        network.load_state_dict(stored)
        for spec, stream in zip(recipe.streams, network.streams, strict=True):
            assert isinstance(stream, Stream)
            stream.weights_licence = self.manifest.provenance.backbone_licences.get(spec.backbone)
        return network
