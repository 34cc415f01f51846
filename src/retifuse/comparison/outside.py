"""An outside test set for a comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.comparison.scores import Truth
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.kinship import inseparable_groups
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.ledger import Ledger
from retifuse.datasets.loader import load_dataset
from retifuse.errors import RetifuseError
from retifuse.evaluation.history import History
from retifuse.evaluation.selection import choose_split
from retifuse.evaluation.truth import in_model_classes, merged_classes
from retifuse.files import StrPath
from retifuse.images.preprocess import Preprocessing
from retifuse.training.preparation import fill_cache


class Outside:
    """Its test split if it has one, else all of it."""

    def __init__(self, data: StrPath, classes: Sequence[str], pairs: Mapping[str, str]) -> None:
        try:
            dataset, merge = load_dataset(data), ClassMap(pairs)
            self.targets = merged_classes(dataset, classes, merge)
            self.dataset, _ = in_model_classes(
                dataset, choose_split(dataset, None), self.targets, merge
            )
        except RetifuseError as error:
            message = str(error).replace("--map", "--external-map")
            if "-column" in message:
                message += " The outside table takes no such option: rename or delete the column."
            raise RetifuseError(message) from error

    def prepare(
        self, path: Path, settings: Preprocessing, ledger: Ledger, notes: list[str]
    ) -> tuple[NDArray[Any], Indices, Truth]:
        """The images, which of them to score, and the truth of those."""
        seen = fill_cache(path, self.dataset, settings)
        own = copy_groups(seen.appearances)
        is_usable = np.array([facts.frames == 1 for facts in seen.facts])
        trained, tuned = History(ledger).look_up(seen.appearances, seen.patients)
        rows = np.flatnonzero(is_usable & ~np.any(trained | tuned, axis=0))
        if not len(rows):
            raise RetifuseError(f"{self.dataset.source} has no single, readable image that is new.")
        if left_out := len(own) - len(rows):
            notes.append(
                f"{left_out} outside images are not scored: unreadable, volumes, or of the "
                "training's images or patient ids."
            )
        samples, classes = (
            [seen.samples[at] for at in rows],
            tuple(dict.fromkeys(self.targets.values())),
        )
        truth = Truth(
            classes=classes,
            targets=np.array([classes.index(sample.label) for sample in samples]),
            groups=inseparable_groups([sample.patient for sample in samples], own[rows]),
            merging=np.eye(len(classes))[[classes.index(name) for name in self.targets.values()]],
        )
        return np.load(path, mmap_mode="r"), rows, truth
