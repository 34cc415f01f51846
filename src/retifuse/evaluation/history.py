"""What a model has learnt from, and which of some other images that includes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Mask
from retifuse.datasets.duplicates import Appearances, copy_groups
from retifuse.datasets.exposure import Exposure
from retifuse.datasets.ledger import LEDGER_FILE, Ledger
from retifuse.images.scan import patient_key
from retifuse.inference.folder import MODEL_FOLDER, model_digest, read_manifest

_SUFFIX = ".seen.npz"


def record_path(model_folder: Path, digest: str = "") -> Path:
    """Beside the folder, which itself holds nothing about any patient.

    With the model's digest in its name, it still belongs to that model when folders are renamed.
    """
    folder = model_folder.resolve()
    return folder.with_name(".".join(filter(None, [folder.name, digest])) + _SUFFIX)


class Known(NamedTuple):
    image: Mask  # it, or a copy
    patient: Mask

    def __or__(self, other: "Known") -> "Known":
        return Known(self.image | other.image, self.patient | other.patient)


@dataclass(frozen=True)
class History:
    ledger: Ledger | None = None  # of its run
    further: Exposure = field(default_factory=Exposure)

    @classmethod
    def of(cls, model_folder: Path) -> Self:
        folder = model_folder.resolve()
        is_in_run = folder.name == MODEL_FOLDER and (folder.parent / LEDGER_FILE).is_file()
        is_whole = is_in_run and not read_manifest(folder).provenance.started_from
        records = [*folder.parent.glob(f"*.{model_digest(folder)}{_SUFFIX}"), record_path(folder)]
        record = next(filter(Path.is_file, records), None)
        further = Exposure.load(record) if record else Exposure(is_whole=is_whole)
        return cls(Ledger.load(folder.parent) if is_in_run else None, further)

    def passed_on(self) -> Exposure:
        """All of it, for a model that is made from this one."""
        exposure, ledger = self.further, self.ledger
        if not ledger:
            return exposure
        for part in ("train", "val"):
            rows, patients = np.flatnonzero(ledger.splits == part), ledger.patients.tolist()
            exposure += Exposure.of(ledger.appearances, rows, patients, trained=part == "train")
        return exposure

    def look_up(self, images: Appearances, patients: Sequence[str]) -> tuple[Known, Known]:
        """What was trained on, and what served for validation or calibration."""
        ids = np.array(patients, str)
        found = []
        for trained in (True, False):
            part = self.further.part(trained=trained)
            same = part.holds(images)
            # A starter's record has no ids, but these images bring their own.
            found.append(Known(same, _among(ids, np.r_[part.patients, ids[same]])))
        if ledger := self.ledger:
            copies = copy_groups(Appearances.joined([images, ledger.appearances]))
            own, runs = np.split(copies, [len(ids)])
            for at, rows in enumerate((ledger.splits == "train", ledger.splits == "val")):
                found[at] |= Known(np.isin(own, runs[rows]), _among(ids, ledger.patients[rows]))
        return found[0], found[1]


def _among(patients: NDArray[np.str_], known: NDArray[np.str_]) -> Mask:
    keys = set(map(patient_key, known.tolist())) - {""}
    return np.array([patient_key(patient) in keys for patient in patients.tolist()], bool)
