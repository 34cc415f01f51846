"""Opening models, and predicting with them from Python."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import overload

from retifuse.files import StrPath
from retifuse.images.reader import Source
from retifuse.inference.overlays import overlay_writers
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor
from retifuse.inference.sources import Sources
from retifuse.models.classifier import Classifier
from retifuse.models.folder import STARTERS, STARTERS_FOLDER
from retifuse.progress import track


class _Predicting:
    predictor: Predictor

    @property
    def columns(self) -> list[str]:
        """Of its rows in a table."""
        return self.predictor.columns

    def predict(
        self,
        inputs: Source | Iterable[Source],
        *,
        heatmaps: StrPath | None = None,
        lesions: StrPath | None = None,
        name_pattern: str | None = None,
    ) -> list[Prediction]:
        """Classify files, folders, arrays (grey or RGB) or PIL images, in the order given.

        An input that cannot be read gets an `error` row and does not stop the others.
        `heatmaps` and `lesions` are folders for the overlays of each labelled picture.
        """
        files = self.predict_each(
            inputs, heatmaps=heatmaps, lesions=lesions, name_pattern=name_pattern
        )
        return [row for rows in files for row in rows]

    def predict_each(
        self,
        inputs: Source | Iterable[Source],
        *,
        heatmaps: StrPath | None = None,
        lesions: StrPath | None = None,
        name_pattern: str | None = None,
    ) -> Iterator[list[Prediction]]:
        """The rows of one file after another, as they are ready."""
        sources = Sources(inputs, name_pattern)
        files = self.predictor.predict_cases(sources)
        for writer in overlay_writers(self.predictor, heatmaps, lesions):
            files = map(writer.add, (source for _, source in sources), files)
        return track(files, "Predicting", len(sources))


class Model(Classifier, _Predicting):
    """One trained model, ready to predict."""

    def __init__(self, model: StrPath) -> None:
        super().__init__(model)
        self.predictor = Predictor([self])


class Router(_Predicting):
    """A model for each modality, with every image sent to its own."""

    def __init__(self, models: Iterable[StrPath]) -> None:
        self.predictor = Predictor(list(models))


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
    starters: list[Path] = [STARTERS_FOLDER / name for name in STARTERS]
    return Router(starters if model is None else [model, *more])
