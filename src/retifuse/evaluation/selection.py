"""Which images of a data set may be scored with a given model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar, get_args

import numpy as np

from retifuse.arrays import Indices, Mask
from retifuse.datasets.dataset import Case, Dataset, parse_split
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.groups import inseparable_groups
from retifuse.datasets.index import DatasetIndex, index_cases, usable_scans
from retifuse.errors import RetifuseError
from retifuse.images.reader import read_scans
from retifuse.images.scan import Scan
from retifuse.models.classifier import Classifier
from retifuse.models.provenance import Overlaps, TrainingProvenance

Overlap = Literal["exclude", "new-patients", "score"]
EVERYTHING = "all"


T = TypeVar("T")


@dataclass(kw_only=True)
class Selection(Generic[T]):
    split: str
    index: DatasetIndex  # of all that were candidates
    copies: Indices
    provenance: TrainingProvenance
    chosen: Mask
    observations: dict[int, T]  # of the readable images, by their place in the index
    n_excluded: int = 0
    n_seen: int | None = None  # scored although trained on; None where that cannot be known
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[int]:
        return list(np.flatnonzero(self.chosen).tolist())

    @property
    def cases(self) -> list[Case]:
        return [self.index.cases[at] for at in self.rows]

    @property
    def groups(self) -> Indices:
        """Cases of one patient, or copies of one image, share a number."""
        return inseparable_groups(self.index.patients, self.copies)[self.chosen]


def choose_split(dataset: Dataset, requested: str | None) -> str | None:
    """The split to take. None leaves the choice until the images have been read."""
    if requested is None:
        listed = {case.split for case in (*dataset.cases, *dataset.missing)}
        return "test" if "test" in listed else None
    if requested != EVERYTHING and not parse_split(requested):
        raise RetifuseError(f"There is no split {requested!r}. Choose train, val, test or all.")
    return parse_split(requested) or EVERYTHING


def select(
    cases: list[Case],
    model: Classifier,
    split: str | None,
    overlap: Overlap,
    observe: Callable[[int, Case, list[Scan]], T],
    *,
    to_calibrate: bool = False,
) -> Selection[T]:
    """Leaves out what trained the model and, unless they are asked for, its validation images.

    `observe` gets each file as it is decoded, unless the run's split already rules it out.
    """
    if overlap not in get_args(Overlap):
        raise RetifuseError(f"overlap is {overlap!r}. Choose from: {', '.join(get_args(Overlap))}.")
    takes_validation = to_calibrate or split in ("val", EVERYTHING) or overlap == "score"
    provenance, listed = TrainingProvenance.of(model.folder), [c for c in cases if c.split == split]
    cases, record, default = (
        listed or cases,
        provenance.split_record,
        "val" if to_calibrate else "test",
    )
    in_run = record.splits_by_digest() if record and not listed else {}
    side, observations = model.manifest.preprocessing.decode_side, dict[int, T]()

    def visit(at: int, scans: list[Scan], digest: bytes) -> None:
        if split == EVERYTHING or (split or default) in in_run.get(digest, {split or default}):
            observations[at] = observe(at, cases[at], scans)

    index = index_cases(cases, min_side=side, visit=visit, title="Predicting")
    chosen = np.ones(len(cases), bool)
    if not listed:
        split, chosen = _from_the_runs_split(index, in_run, split, default)
    selection = Selection(
        split=split or EVERYTHING,
        index=index,
        copies=copy_groups(index.hashes),
        provenance=provenance,
        chosen=chosen,
        observations=observations,
    )
    notes = selection.notes
    if record and not listed and (held := np.sum(record.splits == split)) > chosen.sum():
        notes.append(
            f"Only {chosen.sum()} of the run's {held} {split} images are here; the others are "
            "missing, changed or unreadable."
        )
    trained, tuned = provenance.look_up(index.hashes, index.patients)
    by_image = model.manifest.provenance.recipe["split"]["by"] == "image"
    _leave_out(selection, trained if takes_validation else trained | tuned, overlap, by_image)
    if record and split == "test" and listed and trained.image.mean() > 0.5:
        notes.append("If the run split this data anew, --split-column none takes its test split.")
    _note_unknown_images(selection)
    if not to_calibrate and (count := np.sum(selection.chosen & tuned.image)):
        notes.append(
            f"{count} scored images are the model's validation images, which set its thresholds "
            "and may have guided the choice of weights."
        )
    if not selection.chosen.any():
        raise RetifuseError(f"No image is left to score. {' '.join(notes)}")
    for at in set(selection.rows) & set(index.readable.tolist()) - observations.keys():
        observations[at] = observe(
            at, cases[at], usable_scans(read_scans(cases[at].path, min_side=side))
        )
    return selection


def _note_unknown_images(selection: Selection[T]) -> None:
    if selection.provenance.further.is_whole:
        return
    if not (selection.provenance.split_record or selection.n_seen):
        selection.n_seen = None
    selection.notes.append(
        "This model, or one that it was made from, lay apart from the record of its training "
        "images, so these could not be checked against all of them. If any are among them, "
        "the figures are too good."
    )


def _from_the_runs_split(
    index: DatasetIndex, in_run: Mapping[bytes, set[str]], split: str | None, default: str
) -> tuple[str, Mask]:
    """Data that names no such split may be what the run divided for itself."""
    digests = index.hashes.digests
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


def _leave_out(selection: Selection[T], known: Overlaps, overlap: Overlap, by_image: bool) -> None:
    same_image = selection.chosen & known.image
    same_patient = selection.chosen & known.patient & ~same_image
    excluded = np.zeros_like(same_image)
    notes, images, others = selection.notes, same_image.sum(), same_patient.sum()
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
    if others and overlap == "new-patients":
        notes.append(f"{others} images share a patient id with training, declared a coincidence.")
        same_patient = np.zeros_like(same_patient)
    elif others and (overlap == "score" or by_image):
        notes.append(f"{others} scored images are of patients that the run trained on.")
    elif others:
        excluded |= same_patient
        notes.append(
            f"{others} images were left out, as their patients trained or calibrated the model "
            "(use --overlap new-patients if another clinic merely uses the same ids)."
        )
    selection.chosen = selection.chosen & ~excluded
    selection.n_excluded = int(excluded.sum())
    selection.n_seen = int(np.sum((same_image | same_patient) & ~excluded))
