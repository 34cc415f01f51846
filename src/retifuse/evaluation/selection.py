"""Which images of a data set may be scored with a given model."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from retifuse.arrays import Indices, Mask
from retifuse.datasets.dataset import Dataset, Sample, parse_split
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.kinship import inseparable_groups
from retifuse.datasets.ledger import Ledger
from retifuse.datasets.survey import Survey, survey
from retifuse.errors import RetifuseError
from retifuse.evaluation.history import History, Known
from retifuse.inference.model import Model

Overlap = Literal["exclude", "new-patients", "score"]
EVERYTHING = "all"


@dataclass(kw_only=True)
class Selection:
    split: str
    seen: Survey  # of all that were candidates
    copies: Indices
    history: History
    chosen: Mask
    n_excluded: int = 0
    n_seen: int | None = None  # scored although trained on; None where that cannot be known
    notes: list[str] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [self.seen.samples[at] for at in np.flatnonzero(self.chosen)]

    @property
    def groups(self) -> Indices:
        """Samples of one patient, or copies of one image, share a number."""
        return inseparable_groups(self.seen.patients, self.copies)[self.chosen]


def choose_split(dataset: Dataset, requested: str | None) -> str | None:
    """The split to take. None leaves the choice until the images have been seen."""
    if requested is None:
        listed = {sample.split for sample in (*dataset.samples, *dataset.missing)}
        return "test" if "test" in listed else None
    if requested != EVERYTHING and not parse_split(requested):
        raise RetifuseError(f"There is no split {requested!r}. Choose train, val, test or all.")
    return parse_split(requested) or EVERYTHING


def select(
    samples: list[Sample],
    model: Model,
    split: str | None,
    overlap: Overlap,
    *,
    to_calibrate: bool = False,
) -> Selection:
    """Leaves out what trained the model and, unless they are asked for, its validation images."""
    if overlap not in get_args(Overlap):
        raise RetifuseError(f"overlap is {overlap!r}. Choose from: {', '.join(get_args(Overlap))}.")
    takes_validation = to_calibrate or split in ("val", EVERYTHING) or overlap == "score"
    history, listed = History.of(model.folder), [s for s in samples if s.split == split]
    seen = survey(listed or samples, min_side=model.decode_side)
    chosen = np.ones(len(seen.samples), bool)
    if not listed:
        default = "val" if to_calibrate else "test"
        split, chosen = _from_the_runs_split(seen, history.ledger, split, default)
    copies = copy_groups(seen.appearances)
    selection = Selection(
        split=split or EVERYTHING, seen=seen, copies=copies, history=history, chosen=chosen
    )
    notes, ledger = selection.notes, history.ledger
    if ledger and not listed and (held := np.sum(ledger.splits == split)) > chosen.sum():
        notes.append(
            f"Only {chosen.sum()} of the run's {held} {split} images are here; the others are "
            "missing, changed or unreadable."
        )
    trained, tuned = history.look_up(seen.appearances, seen.patients)
    by_image = model.manifest.provenance.recipe["split"]["by"] == "image"
    _leave_out(selection, trained if takes_validation else trained | tuned, overlap, by_image)
    if ledger and split == "test" and listed and trained.image.mean() > 0.5:
        notes.append("If the run split this data anew, --split-column none takes its test split.")
    if not history.further.is_whole:
        if not (ledger or selection.n_seen):
            selection.n_seen = None
        notes.append(
            "This model, or one that it was made from, lay apart from the record of its training "
            "images, so these could not be checked against all of them. If any are among them, "
            "the figures are too good."
        )
    if not to_calibrate and (count := np.sum(selection.chosen & tuned.image)):
        notes.append(
            f"{count} scored images are the model's validation images, which set its thresholds "
            "and may have guided the choice of weights."
        )
    if not selection.chosen.any():
        raise RetifuseError(f"No image is left to score. {' '.join(notes)}")
    return selection


def _from_the_runs_split(
    seen: Survey, ledger: Ledger | None, split: str | None, default: str
) -> tuple[str, Mask]:
    """Data that names no such split may be what the run divided for itself."""
    digests = seen.appearances.digests
    in_run: dict[bytes, set[str]] = {}
    if ledger:
        for digest, name in zip(ledger.appearances.digests, ledger.splits, strict=True):
            in_run.setdefault(digest.tobytes(), set()).add(name)
    parts = [in_run.get(digest.tobytes(), set()) if digest.any() else None for digest in digests]
    if split is None:
        is_the_runs_data = all(part for part in parts if part is not None)
        names = set().union(*filter(None, parts))
        split = default if is_the_runs_data and {"train", default} <= names else EVERYTHING
    chosen = np.array([split == EVERYTHING or split in (part or ()) for part in parts], bool)
    if not chosen.any():
        raise RetifuseError(
            f"Neither the data nor the run puts any of these images in {split!r}. "
            "Use --split all to score them all."
        )
    return split, chosen


def _leave_out(selection: Selection, known: Known, overlap: Overlap, by_image: bool) -> None:
    same_image = selection.chosen & known.image
    same_patient = selection.chosen & known.patient & ~same_image
    excluded = np.zeros_like(same_image)
    notes, images, fellows = selection.notes, same_image.sum(), same_patient.sum()
    if by_image:
        notes.append("The run was split by image, not by patient, which flatters its figures.")
    if images and overlap == "score":
        notes.append(f"{images} scored images were trained on: this is not a test.")
    elif images:
        excluded |= same_image
        notes.append(
            f"{images} images were left out, as they or their copies trained or calibrated the "
            "model (--overlap score includes them)."
        )
    if fellows and overlap == "new-patients":
        notes.append(f"{fellows} images share a patient id with training, declared a coincidence.")
        same_patient = np.zeros_like(same_patient)
    elif fellows and (overlap == "score" or by_image):
        notes.append(f"{fellows} scored images are of patients that the run trained on.")
    elif fellows:
        excluded |= same_patient
        notes.append(
            f"{fellows} images were left out, as their patients trained or calibrated the model "
            "(use --overlap new-patients if another clinic merely uses the same ids)."
        )
    selection.chosen = selection.chosen & ~excluded
    selection.n_excluded = int(excluded.sum())
    selection.n_seen = int(np.sum((same_image | same_patient) & ~excluded))
