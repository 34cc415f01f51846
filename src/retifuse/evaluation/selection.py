"""Which images of a data set may be scored with a given model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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


@dataclass(frozen=True)
class Candidates(Generic[T]):
    """A model, the cases in its classes, and a function to run on each decoded file."""

    model: Classifier
    cases: list[Case]
    observe: Callable[[int, Case, list[Scan]], T]

    @property
    def decode_side(self) -> int:
        return self.model.manifest.preprocessing.decode_side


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
    """Return the split to use. None leaves the choice until the images have been read."""
    if requested is None:
        listed = {case.split for case in (*dataset.cases, *dataset.missing)}
        return "test" if "test" in listed else None
    if requested != EVERYTHING and not parse_split(requested):
        raise RetifuseError(f"There is no split {requested!r}. Choose train, val, test or all.")
    return parse_split(requested) or EVERYTHING


def select(
    models: Sequence[Candidates[T]],
    split: str | None,
    overlap: Overlap,
    *,
    to_calibrate: bool = False,
) -> list[Selection[T]]:
    """Select the images that trained none of the models.

    Validation images are left out too, unless they are asked for. All models have the same files.
    Each file is observed as it is decoded, unless a run's split already excludes it.
    """
    if overlap not in get_args(Overlap):
        raise RetifuseError(f"overlap is {overlap!r}. Choose from: {', '.join(get_args(Overlap))}.")
    selectors = [_Selector(model, split, to_calibrate) for model in models]
    index = _index(models[0].cases, selectors)
    copies = copy_groups(index.hashes)
    selections = [selector.select(index, copies, overlap) for selector in selectors]
    common = np.logical_and.reduce([selection.chosen for selection in selections])
    if not common.any():
        notes = dict.fromkeys(note for selection in selections for note in selection.notes)
        raise RetifuseError(f"No image is left to score. {' '.join(notes)}")
    for selector, selection in zip(selectors, selections, strict=True):
        selector.finish(selection, common)
    return selections


class _Selector(Generic[T]):
    def __init__(self, candidates: Candidates[T], split: str | None, to_calibrate: bool) -> None:
        self.candidates, self._split, self._to_calibrate = candidates, split, to_calibrate
        self._default = "val" if to_calibrate else "test"
        self._provenance = TrainingProvenance.of(candidates.model.folder)
        self._is_listed = any(case.split == split for case in candidates.cases)
        record = None if self._is_listed else self._provenance.split_record
        self._in_run = record.splits_by_digest() if record else {}
        self._parts: dict[int, set[str]] = {}  # of the run's split, for each readable image
        self._observations: dict[int, T] = {}

    def visit(self, at: int, scans: list[Scan], digest: bytes) -> None:
        self._parts[at] = parts = self._in_run.get(digest, set())
        if self._split == EVERYTHING or not parts or (self._split or self._default) in parts:
            self._observations[at] = self.candidates.observe(at, self.candidates.cases[at], scans)

    def select(self, index: DatasetIndex, copies: Indices, overlap: Overlap) -> Selection[T]:
        pairs = zip(index.cases, self.candidates.cases, strict=True)
        index = replace(
            index, cases=[replace(case, targets=labelled.targets) for case, labelled in pairs]
        )
        split, chosen = self._split or EVERYTHING, np.ones(len(index.cases), bool)
        if not self._is_listed:
            split, chosen = _from_the_runs_split(
                self._parts, len(chosen), self._split, self._default
            )
        selection = Selection(
            split=split,
            index=index,
            copies=copies,
            provenance=self._provenance,
            chosen=chosen,
            observations=self._observations,
        )
        notes, record = selection.notes, self._provenance.split_record
        if record and self._in_run and (held := np.sum(record.splits == split)) > chosen.sum():
            notes.append(
                f"Only {chosen.sum()} of the run's {held} {split} images are here; the others are "
                "missing, changed or unreadable."
            )
        trained, validated = self._provenance.look_up(index.hashes, index.patients)
        takes_validation = self._split in ("val", EVERYTHING) or overlap == "score"
        known = trained if takes_validation or self._to_calibrate else trained | validated
        by_image = self.candidates.model.manifest.provenance.recipe["split"]["by"] == "image"
        _leave_out(selection, known, overlap, by_image)
        if record and split == "test" and self._is_listed and trained.image.mean() > 0.5:
            notes.append(
                "If the run split this data anew, --split-column none takes its test split."
            )
        _note_unknown_images(selection)
        if not self._to_calibrate and (count := np.sum(selection.chosen & validated.image)):
            notes.append(
                f"{count} scored images are the model's validation images, which set its "
                "thresholds and may have guided the choice of weights."
            )
        return selection

    def finish(self, selection: Selection[T], common: Mask) -> None:
        """Keep the images that every model may be scored on, and observe any that were skipped."""
        if count := int(np.sum(selection.chosen & ~common)):
            selection.n_excluded += count
            selection.notes.append(
                f"{count} images were left out, as another of the models may not be scored on them."
            )
        selection.chosen, candidates = common, self.candidates
        readable = set(selection.index.readable.tolist())
        for at in readable.intersection(selection.rows) - self._observations.keys():
            scans = usable_scans(
                read_scans(candidates.cases[at].path, min_side=candidates.decode_side)
            )
            self._observations[at] = candidates.observe(at, candidates.cases[at], scans)


def _index(cases: list[Case], selectors: Sequence[_Selector[T]]) -> DatasetIndex:
    """Read the files, and give each model the pixels that `predict` would give it.

    So a file is decoded once, unless it is a large JPEG that one model takes at a smaller scale.
    """
    largest = max(selector.candidates.decode_side for selector in selectors)
    again: list[list[int]] = [[] for _ in selectors]

    def visit(at: int, scans: list[Scan], digest: bytes) -> None:
        shorter = min(scans[0].frames[0].shape[:2]) if scans[0].is_scalable else 0
        for selector, rows in zip(selectors, again, strict=True):
            if (side := selector.candidates.decode_side) < largest and shorter >= 2 * side:
                rows.append(at)
            else:
                selector.visit(at, scans, digest)

    def revisit(number: int, at: int, scans: list[Scan], digest: bytes) -> None:
        selectors[number].visit(again[number][at], scans, digest)

    index = index_cases(cases, min_side=largest, visit=visit, title="Predicting")
    for number, rows in enumerate(again):
        if rows:
            side, subset = selectors[number].candidates.decode_side, [cases[at] for at in rows]
            index_cases(subset, min_side=side, visit=partial(revisit, number), title="Predicting")
    return index


def _note_unknown_images(selection: Selection[T]) -> None:
    if selection.provenance.further.is_whole:
        return
    if not (selection.provenance.split_record or selection.n_seen):
        selection.n_seen = None
    selection.notes.append(
        "This model, or one that it was made from, was separated from the record of its training "
        "images, so these could not be checked against all of them. If any are among them, "
        "the figures are too optimistic."
    )


def _from_the_runs_split(
    parts: Mapping[int, set[str]], count: int, split: str | None, default: str
) -> tuple[str, Mask]:
    """Select images by the run's own split, for data that does not list the requested one."""
    if split is None:
        is_the_runs_data = all(parts.values()) and {"train", default} <= set().union(
            *parts.values()
        )
        split = default if is_the_runs_data else EVERYTHING
    chosen = np.array([split in (EVERYTHING, *parts.get(at, ())) for at in range(count)], bool)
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
        notes.append(
            "The run was split by image, not by patient, so its figures are too optimistic."
        )
    if images and overlap == "score":
        notes.append(f"{images} scored images were trained on: this is not a test.")
    elif images:
        excluded |= same_image
        notes.append(
            f"{images} images were left out, as they or their copies trained or calibrated the "
            "model (--overlap score includes them)."
        )
    if others and overlap == "new-patients":
        notes.append(
            f"{others} images share a patient id with training, but count as new patients."
        )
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
