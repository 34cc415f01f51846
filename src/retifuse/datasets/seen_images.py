"""Perceptual hashes of the images used to train or calibrate a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices, Mask
from retifuse.datasets.duplicates import CODE_BYTES, Codes, ImageHashes, codes_of, matching_codes
from retifuse.errors import readable
from retifuse.files import replacing


@dataclass(frozen=True, kw_only=True)
class SeenImages:
    codes: Codes = field(default_factory=lambda: np.empty((0, CODE_BYTES), np.uint8))
    patients: NDArray[np.str_] = field(default_factory=lambda: np.empty(0, str))
    # False for validation and calibration images.
    is_trained: Mask = field(default_factory=lambda: np.empty(0, bool))
    is_whole: bool = True  # false if some of the model's images are not recorded

    @classmethod
    def of(
        cls, images: ImageHashes, rows: Indices, patients: Sequence[str], *, trained: bool
    ) -> Self:
        rows = rows[images.is_read[rows]]
        return cls(
            codes=codes_of(images.fingerprints, rows),
            patients=np.array(patients, str)[rows],
            is_trained=np.full(len(rows), trained),
        )

    def __add__(self, other: "SeenImages") -> "SeenImages":
        return SeenImages(
            codes=np.r_[self.codes, other.codes],
            patients=np.r_[self.patients, other.patients],
            is_trained=np.r_[self.is_trained, other.is_trained],
            is_whole=self.is_whole and other.is_whole,
        )

    def part(self, *, trained: bool) -> "SeenImages":
        rows = self.is_trained == trained
        return SeenImages(
            codes=self.codes[rows],
            patients=self.patients[rows],
            is_trained=self.is_trained[rows],
            is_whole=self.is_whole,
        )

    def contains(self, images: ImageHashes) -> Mask:
        """Return a mask of the given images that are recorded here, or are copies of such."""
        return matching_codes(images, self.codes)

    def save(self, path: Path) -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        remedy = "Restore it: without it no overlap can be checked."
        with readable(path, remedy), np.load(path, allow_pickle=False) as file:
            return cls(**{**file, "is_whole": bool(file["is_whole"])})
