"""A model for each modality, with every image sent to its own."""

from collections.abc import Sequence
from threading import Lock
from typing import overload

from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.pixels import is_colour
from retifuse.images.scan import Modality, Scan
from retifuse.inference.folder import STARTERS, STARTERS_FOLDER, find_model_folder, read_manifest
from retifuse.inference.model import Model
from retifuse.inference.predictions import columns_for
from retifuse.inference.predictor import Predictor
from retifuse.parallel import usable_cores


def modality_of(scan: Scan) -> Modality:
    """What the file says, else by colour. The model's gate then checks the guess."""
    return scan.modality or ("fundus" if is_colour(scan.frames[len(scan.frames) // 2]) else "oct")


class Router(Predictor):
    """A network is loaded when its first image comes."""

    def __init__(self, models: Sequence[StrPath]) -> None:
        self.folders, self._lock = [find_model_folder(model) for model in models], Lock()
        manifests = [read_manifest(folder) for folder in self.folders]
        modalities = [manifest.preprocessing.modality for manifest in manifests]
        if len(set(modalities)) < len(modalities):
            raise RetifuseError("Two of these models take one kind of image. Name one for each.")
        self._paths = dict(zip(modalities, self.folders, strict=True))
        self._loaded: dict[Modality, Model] = {}
        tables = [columns_for(manifest.classes) for manifest in manifests]
        self.columns = [*dict.fromkeys(name for table in tables for name in table), "modality"]
        self.batch_size = 4 * usable_cores()
        self.decode_side = max(m.preprocessing.decode_side for m in manifests)

    def model_for(self, scan: Scan) -> Model:
        return self._model(modality_of(scan))

    def models(self) -> list[Model]:
        return [self._model(modality) for modality in self._paths]

    def _model(self, modality: Modality) -> Model:
        with self._lock:
            if modality not in self._loaded:
                self._loaded[modality] = Model(self._paths[modality])
            return self._loaded[modality]


@overload
def load(model: StrPath, /) -> Model: ...
@overload
def load(*, model: StrPath) -> Model: ...
@overload
def load(*models: StrPath) -> Model | Router: ...
def load(model: StrPath | None = None, *more: StrPath) -> Model | Router:
    """Open a starter by its name, a run, or a model folder.

    Given one model for each modality, or none for the starters, each image goes to its own.
    """
    if model is not None and not more:
        return Model(model)
    return Router(
        [STARTERS_FOLDER / name for name in STARTERS] if model is None else [model, *more]
    )
