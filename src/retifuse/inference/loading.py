"""Opening models, and predicting with them from Python."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import overload

from retifuse.files import StrPath
from retifuse.inference.embedding import Embeddings, embeddings_of
from retifuse.inference.overlay_writer import OverlayWriter
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor
from retifuse.inference.results import Predictions, warn_of_shift
from retifuse.inference.series import join_series
from retifuse.inference.sources import Inputs, Sources
from retifuse.models.classifier import Classifier
from retifuse.models.folder import STARTERS, STARTERS_FOLDER
from retifuse.progress import track


class _Predicting:
    predictor: Predictor

    @property
    def columns(self) -> list[str]:
        """The columns of this model's table of predictions."""
        return self.predictor.columns

    def predict(
        self,
        inputs: Inputs,
        *,
        heatmaps: StrPath | None = None,
        lesions: StrPath | None = None,
        name_pattern: str | None = None,
    ) -> Predictions:
        """Classify files, folders, tables, arrays (grey or RGB) or PIL images, in the order given.

        An input that cannot be read gets an `error` row and does not stop the others.
        `heatmaps` and `lesions` are folders for the overlays of each labelled picture.
        """
        files = self.predict_each(
            inputs, heatmaps=heatmaps, lesions=lesions, name_pattern=name_pattern
        )
        return Predictions((row for rows in files for row in rows), self.columns)

    def predict_each(
        self,
        inputs: Inputs,
        *,
        heatmaps: StrPath | None = None,
        lesions: StrPath | None = None,
        name_pattern: str | None = None,
    ) -> Iterator[list[Prediction]]:
        """Yield the rows of each file or DICOM series as soon as they are ready."""
        sources, predictor = Sources(inputs, name_pattern), self.predictor
        worker = OverlayWriter(predictor, heatmaps, lesions) if heatmaps or lesions else predictor
        files = track(worker.predict_cases(sources), "Predicting", len(sources))
        return warn_of_shift(predictor, (rows for _, rows in join_series(enumerate(files))))

    def embed(self, inputs: Inputs) -> Embeddings:
        """Return the embedding of each picture that gets a label."""
        return embeddings_of(self.predictor, Sources(inputs))


class Model(Classifier, _Predicting):
    """One trained model, ready to predict."""

    def __init__(self, model: StrPath) -> None:
        super().__init__(model)
        self.predictor = Predictor([self])


class Router(_Predicting):
    """Holds a model for each modality, and sends each image to the matching one."""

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

    Given one model for each modality, or none for the starters, each image goes to the
    matching model.
    """
    if model is not None and not more:
        return Model(model)
    starters: list[Path] = [STARTERS_FOLDER / name for name in STARTERS]
    return Router(starters if model is None else [model, *more])
