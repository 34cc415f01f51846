"""A model folder, opened: its preprocessing, its input check and its network."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Floats
from retifuse.errors import RejectedImageError, RetifuseError
from retifuse.files import StrPath
from retifuse.images.composite import is_photograph
from retifuse.images.preprocess import check_modality, prepare_picture
from retifuse.images.scan import Pixels, Scan
from retifuse.images.window import Window
from retifuse.models.folder import CLASSES_FILE, COPY_AGAIN, find_model_folder, info, model_digest
from retifuse.models.input_check import InputCheck, Verdict, thumbnail
from retifuse.models.ood import Features, MahalanobisDetector
from retifuse.models.runtime import (
    CLASS_MAPS,
    FEATURES,
    LOGITS,
    MAPS,
    Runtime,
    logits_name,
    network_file,
)
from retifuse.tasks import classification_tasks, segmentation_task


@dataclass(frozen=True)
class Input:
    pixels: Pixels  # for the network
    thumbnail: Pixels  # for the input check
    window: Window = field(default_factory=Window)  # where `pixels` lie in the original


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What the network makes of one picture."""

    logits: list[NDArray[np.float32]]  # for each classification task
    embedding: Features | None  # format 1 has none
    distance: float | None = None  # of the embedding, from the nearest class of the training data
    maps: NDArray[np.float32] | None = None  # logits, by segmentation class, row and column
    counts: dict[str, int] = field(default_factory=dict)  # of each class's regions in the maps
    class_maps: NDArray[np.float32] | None = None  # for the classes of one task after another

    def map_probabilities(self) -> NDArray[np.float32]:
        assert self.maps is not None
        return np.asarray((1 + np.tanh(self.maps / 2)) / 2, np.float32)


def softmax(logits: NDArray[np.floating], temperature: float = 1) -> Floats:
    odds = np.exp((logits - logits.max(axis=-1, keepdims=True)).astype(float) / temperature)
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))


class Classifier:
    def __init__(self, model: StrPath) -> None:
        self.folder = find_model_folder(model)
        self.manifest = manifest = info(self.folder)
        self.name = f"{manifest.name} {model_digest(self.folder)}"
        self.tasks, self.classes = manifest.tasks, manifest.classes
        self.segmentation = segmentation_task(self.tasks)
        self.modality, checks = manifest.preprocessing.modality, manifest.checks
        self.runtime = Runtime(self.folder / network_file(manifest))
        tasks = enumerate(classification_tasks(self.tasks))
        self._shapes = {logits_name(at): (len(task.classes),) for at, task in tasks}
        if self.runtime.input_shape != manifest.preprocessing.shape or any(
            self.runtime.output_shapes.get(name) != shape for name, shape in self._shapes.items()
        ):
            raise RetifuseError(f"{self.folder} has another network's manifest. {COPY_AGAIN}")
        self.check = InputCheck(self.folder, self.modality, checks) if "kind" in checks else None
        has_detector = "classes" in checks
        self.ood = MahalanobisDetector.load(self.folder / CLASSES_FILE) if has_detector else None

    def preprocess(self, frame: Pixels, scan: Scan) -> Input:
        """Raises `RejectedImageError` for what the network must not be given."""
        check_modality(scan, self.manifest.preprocessing)
        prepared = prepare_picture(frame, self.manifest.preprocessing)
        kind, trained_on = "colour" if is_photograph(frame) else "grey", self.manifest.trained_on
        if trained_on not in (kind, "both"):
            raise RejectedImageError(
                f"this picture is {kind}, and the model knows only {trained_on} "
                f"{self.modality} images; use a model for this kind"
            )
        return Input(prepared.pixels, thumbnail(prepared.retina, self.modality), prepared.window)

    def verdict(self, picture: Input) -> Verdict:
        return self.check.verdict(self.check.run(picture.thumbnail)) if self.check else Verdict()

    def run(self, pictures: Sequence[Pixels]) -> list[Outputs]:
        """For each preprocessed picture."""
        arrays = self.runtime.run(pictures)
        if not all(np.isfinite(arrays[name]).all() for name in self._shapes):
            raise RetifuseError(f"The network in {self.folder} gives no numbers. {COPY_AGAIN}")
        return [
            Outputs(
                logits=[arrays[name][at] for name in self._shapes],
                embedding=arrays[FEATURES][at] if FEATURES in arrays else None,
                distance=float(self.ood.distance(arrays[FEATURES][[at]])[0]) if self.ood else None,
                maps=arrays[MAPS][at] if MAPS in arrays else None,
                counts=self._count_regions(arrays[MAPS][at]) if MAPS in arrays else {},
                class_maps=arrays[CLASS_MAPS][at] if CLASS_MAPS in arrays else None,
            )
            for at in range(len(pictures))
        ]

    def probabilities(self, pictures: Sequence[Pixels]) -> Floats:
        """Of the main task: a row for each preprocessed picture."""
        return softmax(self.runtime.run(pictures)[LOGITS], self.tasks[0].temperature)

    def segment(self, frame: Pixels, width: int, height: int) -> dict[str, NDArray[np.float32]]:
        """Each segmentation class's probabilities over the whole frame, at this size."""
        prepared = prepare_picture(frame, self.manifest.preprocessing)
        (outputs,) = self.run([prepared.pixels])
        maps = zip(outputs.counts, outputs.map_probabilities(), strict=True)
        return {name: prepared.window.put_back(values, width, height) for name, values in maps}

    def _count_regions(self, maps: NDArray[np.float32]) -> dict[str, int]:
        names = self.segmentation.classes if self.segmentation else ()
        found = (maps > 0).astype(np.uint8)
        return {
            name: cv2.connectedComponents(one)[0] - 1
            for name, one in zip(names, found, strict=True)
        }
