"""A run's record of the images it was given and the part that each one played."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.datasets.duplicates import Appearances
from retifuse.datasets.kinship import inseparable_groups
from retifuse.errors import readable
from retifuse.files import replacing

LEDGER_FILE = "ledger.npz"


@dataclass(frozen=True, kw_only=True)
class Ledger:
    splits: NDArray[np.str_]
    patients: NDArray[np.str_]
    appearances: Appearances

    def groups(self, rows: Indices) -> Indices:
        """Among these rows, one patient's images and exact copies share a number."""
        copies = np.unique(self.appearances.digests[rows], axis=0, return_inverse=True)[1]
        return inseparable_groups(self.patients[rows].tolist(), copies)

    def save(self, run: Path) -> None:
        with replacing(run / LEDGER_FILE) as scratch, scratch.open("wb") as file:
            np.savez(file, splits=self.splits, patients=self.patients, **vars(self.appearances))

    @classmethod
    def load(cls, run: Path) -> Self:
        path, remedy = run / LEDGER_FILE, "Restore it: without it no overlap can be checked."
        with readable(path, remedy), np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
            splits, patients = arrays.pop("splits"), arrays.pop("patients")
            return cls(splits=splits, patients=patients, appearances=Appearances(**arrays))
