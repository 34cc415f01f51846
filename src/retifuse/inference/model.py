"""A trained model, ready to classify."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from retifuse.datasets.classes import DR_GRADES
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.reader import Source
from retifuse.images.scan import Pixels
from retifuse.inference.intake import Picture, list_sources, prepare
from retifuse.inference.manifest import ONNX_FILE, find_model_folder, info
from retifuse.inference.predictions import Prediction
from retifuse.inference.runtime import Runtime
from retifuse.inference.volumes import summarise_volume
from retifuse.parallel import map_in_order
from retifuse.progress import track

_PIXELS_PER_BATCH = 8 * 224 * 224


class Model:
    def __init__(self, model: StrPath) -> None:
        self.folder = find_model_folder(model)
        self.manifest = info(self.folder)
        self.classes = self.manifest.classes
        self._runtime = Runtime(self.folder / ONNX_FILE)
        if self._runtime.shapes != (self.manifest.preprocessing.shape, len(self.classes)):
            raise RetifuseError(
                f"The manifest in {self.folder} does not fit its network. Copy the folder again."
            )
        self._batch_size = max(1, _PIXELS_PER_BATCH // self.manifest.preprocessing.size**2)

    def predict(self, inputs: Source | Iterable[Source]) -> list[Prediction]:
        """Classify files, folders, arrays (grey or RGB) or PIL images, in the order given.

        An input that cannot be read gets an `error` row and does not stop the others.
        """
        return [row for rows in self.predict_each(inputs) for row in rows]

    def predict_each(self, inputs: Source | Iterable[Source]) -> Iterator[list[Prediction]]:
        """The rows of one file after another, as they are ready."""
        sources = list_sources(inputs)
        prepared = map_in_order(lambda source: prepare(*source, self.manifest), sources)
        return track(self._classify(prepared), "Predicting", len(sources))

    def probabilities(self, pictures: Sequence[Pixels]) -> NDArray[np.float64]:
        """A row for each preprocessed picture."""
        logits = np.empty((len(pictures), len(self.classes)))
        for start in range(0, len(pictures), self._batch_size):
            batch = slice(start, start + self._batch_size)
            logits[batch] = self._runtime.logits(np.stack(pictures[batch]))
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(logits / self.manifest.calibration.temperature)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def _classify(self, files: Iterable[list[list[Picture]]]) -> Iterator[list[Prediction]]:
        waiting: list[list[list[Picture]]] = []
        for file in files:
            waiting.append(file)
            if sum(len(scan) for file in waiting for scan in file) >= self._batch_size:
                yield from self._answer(waiting)
                waiting = []
        yield from self._answer(waiting)

    def _answer(self, files: list[list[list[Picture]]]) -> Iterator[list[Prediction]]:
        pictures = [picture for file in files for scan in file for picture in scan]
        usable = [picture.pixels for picture in pictures if picture.pixels is not None]
        answers = iter(self.probabilities(usable).tolist())
        for file in files:
            rows: list[Prediction] = []
            for scan in file:
                own = [
                    picture.row if picture.pixels is None else self._row(picture, next(answers))
                    for picture in scan
                ]
                rows += own
                if len(own) > 1 and self.manifest.preprocessing.modality == "oct":
                    rows.append(summarise_volume(own, self.classes))
            yield rows

    def _row(self, picture: Picture, probabilities: list[float]) -> Prediction:
        row = picture.row.with_probabilities(dict(zip(self.classes, probabilities, strict=True)))
        if self.classes == DR_GRADES:
            return row.with_referral(self.manifest.thresholds.referable)
        return row


def load(model: StrPath) -> Model:
    """Open a run, or its model folder."""
    return Model(model)
