"""A trained model, ready to classify."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retifuse.arrays import Floats
from retifuse.errors import RejectedImageError, RetifuseError
from retifuse.files import StrPath
from retifuse.images.pixels import is_colour
from retifuse.images.preprocess import check_modality, prepare_picture
from retifuse.images.scan import Pixels, Scan
from retifuse.inference.cloud import Cloud
from retifuse.inference.folder import CLASSES_FILE, COPY_AGAIN, find_model_folder, info
from retifuse.inference.gate import Gate
from retifuse.inference.judging import UNFAMILIAR, judge, softmax
from retifuse.inference.predictions import Prediction, columns_for
from retifuse.inference.predictor import Picture, Predictor
from retifuse.inference.runtime import FEATURES, LOGITS, Runtime, network_file


class Model(Predictor):
    def __init__(self, model: StrPath) -> None:
        self.folder = find_model_folder(model)
        self.manifest = manifest = info(self.folder)
        self.classes, self.columns = manifest.classes, columns_for(manifest.classes)
        self.folders = [self.folder]
        self.runtime = Runtime(self.folder / network_file(manifest))
        shapes = self.runtime.input_shape, self.runtime.output_shapes.get(LOGITS)
        if shapes != (manifest.preprocessing.shape, (len(self.classes),)):
            raise RetifuseError(f"{self.folder} has another network's manifest. {COPY_AGAIN}")
        self.decode_side = manifest.preprocessing.decode_side
        self.batch_size = self.runtime.batch_size
        modality, checks = manifest.preprocessing.modality, manifest.checks
        self._gate = Gate(self.folder, modality, checks) if "kind" in checks else None
        self.familiar = Cloud.load(self.folder / CLASSES_FILE) if "classes" in checks else None

    def model_for(self, scan: Scan) -> "Model":
        return self

    def models(self) -> list["Model"]:
        return [self]

    def probabilities(self, pictures: Sequence[Pixels]) -> Floats:
        """A row for each preprocessed picture."""
        return softmax(self.runtime.run(pictures)[LOGITS], self.manifest.calibration.temperature)

    def admit(self, row: Prediction, frame: Pixels, scan: Scan) -> Picture:
        """The network's input. Raises `RejectedImageError` for what it must not be given."""
        check_modality(scan, self.manifest.preprocessing)
        prepared = prepare_picture(frame, self.manifest.preprocessing)
        self.check_colour(frame)
        flags = self._gate.flags(prepared.retina) if self._gate else ()
        return Picture(replace(row, flags=flags), prepared.pixels)

    def check_colour(self, frame: Pixels) -> None:
        kind, trained_on = "colour" if is_colour(frame) else "grey", self.manifest.trained_on
        if trained_on not in (kind, "both"):
            raise RejectedImageError(
                f"this picture is {kind}, and the model knows only {trained_on} "
                f"{self.manifest.preprocessing.modality} images; use a model for this kind"
            )

    def answer(self, pictures: Sequence[Picture]) -> None:
        """Complete the rows of admitted pictures."""
        outputs = self.runtime.run([p.pixels for p in pictures if p.pixels is not None])
        if not np.isfinite(outputs[LOGITS]).all():
            raise RetifuseError(f"The network in {self.folder} gives no numbers. {COPY_AGAIN}")
        probabilities = softmax(outputs[LOGITS], self.manifest.calibration.temperature)
        known = self.familiar.holds(outputs[FEATURES]) if self.familiar else np.ones(len(pictures))
        for picture, chances, is_known in zip(pictures, probabilities, known, strict=True):
            flags = picture.row.flags if is_known else (*picture.row.flags, UNFAMILIAR)
            row = replace(picture.row, flags=flags)
            picture.row = judge(row, self.classes, chances, self.manifest)
