"""The images that trained or calibrated a model, and their overlap with other images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Mask
from retifuse.datasets.duplicates import ImageHashes, copy_groups
from retifuse.datasets.seen_images import SeenImages
from retifuse.datasets.split_record import SPLIT_RECORD_FILE, SplitRecord
from retifuse.images.scan import patient_key
from retifuse.models.folder import MODEL_FOLDER, model_digest, read_manifest

_SUFFIX = ".seen.npz"


def record_path(model_folder: Path, digest: str = "") -> Path:
    """Return where the model's seen images are recorded.

    The record is beside the folder, so that the folder holds no patient data. With the model's
    digest in its name, it is still found after the folder is renamed.
    """
    folder = model_folder.resolve()
    return folder.with_name(".".join(filter(None, [folder.name, digest])) + _SUFFIX)


class Overlaps(NamedTuple):
    image: Mask  # the image, or a copy of it, is known
    patient: Mask

    def __or__(self, other: "Overlaps") -> "Overlaps":
        return Overlaps(self.image | other.image, self.patient | other.patient)


@dataclass(frozen=True)
class TrainingProvenance:
    split_record: SplitRecord | None = None  # of its run
    further: SeenImages = field(default_factory=SeenImages)

    @classmethod
    def of(cls, model_folder: Path) -> Self:
        folder = model_folder.resolve()
        is_in_run = folder.name == MODEL_FOLDER and (folder.parent / SPLIT_RECORD_FILE).is_file()
        is_whole = is_in_run and not read_manifest(folder).provenance.started_from
        records = [*folder.parent.glob(f"*.{model_digest(folder)}{_SUFFIX}"), record_path(folder)]
        record = next(filter(Path.is_file, records), None)
        further = SeenImages.load(record) if record else SeenImages(is_whole=is_whole)
        return cls(SplitRecord.load(folder.parent) if is_in_run else None, further)

    def all_images(self) -> SeenImages:
        """Return all recorded images, for a model that is derived from this one."""
        seen, split_record = self.further, self.split_record
        if not split_record:
            return seen
        patients = split_record.patients.tolist()
        for part in ("train", "val"):
            rows = np.flatnonzero(split_record.splits == part)
            seen += SeenImages.of(split_record.hashes, rows, patients, trained=part == "train")
        return seen

    def look_up(self, images: ImageHashes, patients: Sequence[str]) -> tuple[Overlaps, Overlaps]:
        """Return the overlaps with the training images, and with validation or calibration."""
        ids = np.array(patients, str)
        parts = (self.further.part(trained=trained) for trained in (True, False))
        found = [overlaps_with(part, images, patients) for part in parts]
        if split_record := self.split_record:
            copies = copy_groups(ImageHashes.joined([images, split_record.hashes]))
            of_images, of_run = np.split(copies, [len(ids)])
            for at, rows in enumerate(
                (split_record.splits == "train", split_record.splits == "val")
            ):
                found[at] |= Overlaps(
                    np.isin(of_images, of_run[rows]), _among(ids, split_record.patients[rows])
                )
        return found[0], found[1]


def overlaps_with(seen: SeenImages, images: ImageHashes, patients: Sequence[str]) -> Overlaps:
    ids, same = np.array(patients, str), seen.contains(images)
    # A starter's record has no patient ids, so those of the matching images are used.
    return Overlaps(same, _among(ids, np.r_[seen.patients, ids[same]]))


def _among(patients: NDArray[np.str_], known: NDArray[np.str_]) -> Mask:
    keys = set(map(patient_key, known.tolist())) - {""}
    return np.array([patient_key(patient) in keys for patient in patients.tolist()], bool)
