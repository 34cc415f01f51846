"""Fine-tuning a trained model, with the same tasks and classes or with others."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from safetensors.torch import load_file
from torch import Tensor

from retifuse.errors import RetifuseError, readable
from retifuse.files import StrPath, file_digest
from retifuse.models.folder import (
    COPY_AGAIN,
    STARTERS_FOLDER,
    WEIGHTS_FILE,
    find_model_folder,
    info,
)
from retifuse.models.migrations import migrate_weights
from retifuse.models.provenance import TrainingProvenance
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.presets import match_class
from retifuse.tasks import Task, classification_tasks, name_key, segmentation_task
from retifuse.training.recipe import Recipe, load_recipe, make_recipe
from retifuse.training.stages import build_network

_SHARED = ("streams.", "fusion.", "trunk.")


class BaseModel:
    """The model that `--from` names."""

    def __init__(self, model: StrPath) -> None:
        self.manifest = info(model)
        self._weights: Path = find_model_folder(model) / WEIGHTS_FILE
        if not self._weights.is_file():
            raise RetifuseError(f"{self._weights} is missing. {COPY_AGAIN}")
        self.seen = TrainingProvenance.of(self._weights.parent).all_images()

    def recipe(self, overrides: Mapping[str, object]) -> Recipe:
        """The model's recipe, without the settings that belong to its own data."""
        stored = Recipe(**self.manifest.provenance.recipe).exported.as_dict()
        stored["tasks"] = [task | {"optional": True} for task in stored["tasks"]]
        stored["split"] |= {"folds": None, "fold_column": None}
        stored["training"] |= {"label_unit": "image"}
        if self._is_starter():  # its schedule is only that of its last stage
            stored["training"] = load_recipe(stored["name"]).as_dict()["training"]
        for key in ("images_per_epoch", "source_weights"):
            stored["training"].pop(key, None)
        return make_recipe(stored, overrides, self.manifest.name)

    def digest(self) -> str:
        return file_digest(self._weights)

    def _is_starter(self) -> bool:
        """Also true of a calibrated copy of a starter."""
        packaged = STARTERS_FOLDER / self.manifest.preprocessing.modality / WEIGHTS_FILE
        return self.digest() == file_digest(packaged)

    def network(self, recipe: Recipe, tasks: Sequence[Task]) -> Network:
        """Tasks and classes that the model knows keep their weights; new ones start at random."""
        offline = tuple(spec.model_copy(update={"pretrained": False}) for spec in recipe.streams)
        network = build_network(recipe.model_copy(update={"streams": offline}), tasks)
        with readable(self._weights, COPY_AGAIN):
            stored, own = migrate_weights(load_file(self._weights)), network.state_dict()
        masks = [
            task and task.classes for task in map(segmentation_task, (tasks, self.manifest.tasks))
        ]
        kept = (*_SHARED, "segmentation.") if masks[0] == masks[1] else _SHARED
        shapes = [
            {k: v.shape for k, v in one.items() if k.startswith(kept)} for one in (stored, own)
        ]
        modality = self.manifest.preprocessing.modality
        if shapes[0] != shapes[1] or recipe.preprocessing.modality != modality:
            raise RetifuseError(
                f"The recipe's modality, streams, fusion or head do not fit {self._weights}. "
                "Leave out --recipe to take the model's own."
            )
        self._copy_heads(stored, own, tasks)
        network.load_state_dict(own | {name: stored[name] for name in shapes[0]})
        for spec, stream in zip(
            recipe.streams, cast(Sequence[Stream], network.streams), strict=True
        ):
            stream.weights_licence = self.manifest.provenance.backbone_licences.get(spec.backbone)
            stream.weights_file = self.manifest.provenance.backbone_files.get(spec.backbone)
        return network

    def _copy_heads(
        self, stored: Mapping[str, Tensor], own: Mapping[str, Tensor], tasks: Sequence[Task]
    ) -> None:
        """A head may gain or lose the columns for a segmentation task's evidence."""
        known = classification_tasks(self.manifest.tasks)
        places = {name_key(task.name): at for at, task in enumerate(known)}
        for at, task in enumerate(classification_tasks(tasks)):
            if (place := places.get(name_key(task.name), None if at else 0)) is None:
                continue
            for row, label in enumerate(task.classes):
                if match := match_class(label, known[place]):
                    old = known[place].classes.index(match)
                    weights, trained = (
                        own[f"heads.{at}.weight"][row],
                        stored[f"heads.{place}.weight"][old],
                    )
                    weights.zero_()[: len(trained)] = trained[: len(weights)]
                    own[f"heads.{at}.bias"][row] = stored[f"heads.{place}.bias"][old]
