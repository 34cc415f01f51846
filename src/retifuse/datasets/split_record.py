"""A run's record of its images, and of the part of the split that each one is in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.datasets.duplicates import ImageHashes
from retifuse.datasets.groups import inseparable_groups
from retifuse.errors import readable
from retifuse.files import replacing

SPLIT_RECORD_FILE = "ledger.npz"


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    splits: NDArray[np.str_]
    patients: NDArray[np.str_]
    hashes: ImageHashes

    def groups(self, rows: Indices) -> Indices:
        """Return a group number for each row. A patient's images and exact copies share one."""
        copies = np.unique(self.hashes.digests[rows], axis=0, return_inverse=True)[1]
        return inseparable_groups(self.patients[rows].tolist(), copies)

    def splits_by_digest(self) -> dict[bytes, set[str]]:
        parts: dict[bytes, set[str]] = {}
        for digest, name in zip(self.hashes.digests, self.splits, strict=True):
            parts.setdefault(digest.tobytes(), set()).add(name)
        return parts

    def save(self, run: Path) -> None:
        with replacing(run / SPLIT_RECORD_FILE) as scratch, scratch.open("wb") as file:
            np.savez(file, splits=self.splits, patients=self.patients, **vars(self.hashes))

    @classmethod
    def load(cls, run: Path) -> Self:
        path, remedy = run / SPLIT_RECORD_FILE, "Restore it: without it no overlap can be checked."
        with readable(path, remedy), np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
            splits, patients = arrays.pop("splits"), arrays.pop("patients")
            return cls(splits=splits, patients=patients, hashes=ImageHashes(**arrays))
