"""A model for each modality, with every image sent to its own."""

from collections.abc import Mapping
from threading import Lock
from typing import overload

from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.pixels import is_colour
from retifuse.images.scan import Modality, Scan
from retifuse.inference.manifest import STARTERS, find_model_folder, info
from retifuse.inference.model import Model
from retifuse.inference.predictions import columns_for
from retifuse.inference.predictor import Predictor
from retifuse.parallel import usable_cores


def modality_of(scan: Scan) -> Modality:
    """What the file says, else by colour. The model's gate then checks the guess."""
    return scan.modality or ("fundus" if is_colour(scan.frames[len(scan.frames) // 2]) else "oct")


class Router(Predictor):
    """A network is loaded when its first image comes."""

    def __init__(self, models: Mapping[Modality, StrPath]) -> None:
        self._paths = {modality: find_model_folder(path) for modality, path in models.items()}
        self.folders, self._lock = list(self._paths.values()), Lock()
        self._loaded: dict[Modality, Model] = {}
        manifests = [info(folder) for folder in self.folders]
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
    paths = STARTERS if model is None else (model, *more)
    by_modality = {info(path).preprocessing.modality: path for path in paths}
    if len(by_modality) < len(paths):
        raise RetifuseError("Two of these models take the same kind of image. Name one for each.")
    return Router(by_modality)
