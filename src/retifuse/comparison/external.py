"""An external test set for a comparison."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.comparison.scores import Truth
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.groups import inseparable_groups
from retifuse.datasets.header import NoHeaderError
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.loader import Data, load_dataset
from retifuse.datasets.split_record import SplitRecord
from retifuse.errors import RetifuseError
from retifuse.evaluation.selection import choose_split
from retifuse.evaluation.truth import in_model_classes, merge_classes
from retifuse.images.preprocess import Preprocessing
from retifuse.models.provenance import TrainingProvenance
from retifuse.tasks import Task
from retifuse.training.preparation import fill_caches
from retifuse.training.run import IMAGE_CACHE


class ExternalSet:
    """An external data set: its test split if it has one, and otherwise all of it."""

    def __init__(self, data: Data, task: Task, pairs: Mapping[str, str]) -> None:
        class_map = ClassMap(pairs, "--external-map")
        try:
            dataset = load_dataset(data, None, [task])
        except NoHeaderError as error:
            remedy = "The external table takes no such option: rename the column."
            raise RetifuseError(f"{error} {remedy}") from error
        self.merge = merge_classes(dataset, task, class_map)
        self.dataset, _ = in_model_classes(
            dataset, choose_split(dataset, None), self.merge, class_map
        )

    def prepare(
        self, folder: Path, settings: Preprocessing, record: SplitRecord, notes: list[str]
    ) -> tuple[NDArray[Any], Indices, Truth]:
        """Return the preprocessed images, the rows to score, and their truth."""
        index, _ = fill_caches(folder, self.dataset, settings)
        copies = copy_groups(index.hashes)
        is_usable = np.array([facts.frames == 1 for facts in index.facts])
        trained, validated = TrainingProvenance(record).look_up(index.hashes, index.patients)
        rows = np.flatnonzero(is_usable & ~np.any(trained | validated, axis=0))
        if not len(rows):
            raise RetifuseError(f"{self.dataset.source} has no single, readable image that is new.")
        if left_out := len(copies) - len(rows):
            notes.append(
                f"{left_out} external images are not scored: unreadable, volumes, or of the "
                "training's images or patient ids."
            )
        cases, classes = [index.cases[at] for at in rows], self.merge.scored.classes
        truth = Truth(
            task=self.merge.scored,
            targets=np.array([classes.index(case.label) for case in cases]),
            groups=inseparable_groups([case.patient for case in cases], copies[rows]),
            merging=np.eye(len(classes))[
                [classes.index(name) for name in self.merge.targets.values()]
            ],
        )
        return np.load(folder / IMAGE_CACHE, mmap_mode="r"), rows, truth
