"""Which images of a data set may be scored with a given model."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices
from retifuse.datasets.dataset import Dataset, Sample, parse_split
from retifuse.datasets.duplicates import Appearances, copy_groups
from retifuse.datasets.ledger import LEDGER_FILE, Ledger
from retifuse.datasets.splits import inseparable_groups
from retifuse.datasets.survey import Survey, survey
from retifuse.errors import RetifuseError
from retifuse.inference.manifest import MODEL_FOLDER
from retifuse.inference.model import Model

Overlap = Literal["exclude", "new-patients", "score"]
EVERYTHING = "all"


@dataclass(kw_only=True)
class Selection:
    split: str
    samples: list[Sample]
    groups: Indices  # samples of one patient, or copies of one image, share a number
    seen: Survey  # of all that were candidates
    copies: Indices
    n_excluded: int = 0
    n_seen: int | None = None  # scored although trained on; None where that cannot be known
    notes: list[str] = field(default_factory=list)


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
    own_default: str = "test",
) -> Selection:
    """`own_default` is the split to take from data that the run itself has divided."""
    if overlap not in get_args(Overlap):
        raise RetifuseError(f"overlap is {overlap!r}. Choose from: {', '.join(get_args(Overlap))}.")
    listed = [sample for sample in samples if sample.split == split]
    seen = survey(listed or samples, min_side=model.manifest.preprocessing.decode_side)
    folder = model.folder.resolve()
    is_in_run = folder.name == MODEL_FOLDER and (folder.parent / LEDGER_FILE).is_file()
    ledger = Ledger.load(folder.parent) if is_in_run else None
    chosen = np.ones(len(seen.samples), bool)
    if not listed:
        split, chosen = _from_the_runs_split(seen, ledger, split, own_default)

    known = [ledger.appearances] if ledger else []
    copies = copy_groups(Appearances.joined([seen.appearances, *known]))
    patients = [sample.patient for sample in seen.samples]
    own_copies, run_copies = np.split(copies, [len(patients)])
    groups = inseparable_groups(patients, own_copies)
    selection = Selection(
        split=split or EVERYTHING, samples=seen.samples, groups=groups, seen=seen, copies=own_copies
    )
    if ledger and not listed and (held := np.sum(ledger.splits == split)) > chosen.sum():
        selection.notes.append(
            f"Only {chosen.sum()} of the run's {held} {split} images are here; the others are "
            "missing, changed or unreadable."
        )
    origin = model.manifest.provenance
    if origin.started_from and ledger:
        selection.notes.append(
            f"The run went on from a trained model ({origin.started_from}), against whose "
            "training set these images could not be checked."
        )
    if ledger is None:
        selection.notes.append(
            "This is a starter, or a model folder apart from its run, so these images could not be "
            "checked against those that trained or calibrated it. If any did, the figures are too "
            "good."
        )
    else:
        trained = ledger.splits == "train"
        same_image = chosen & np.isin(own_copies, run_copies[trained])
        same_patient = ledger.knows(patients, trained)
        by_image = origin.recipe["split"]["by"] == "image"
        same_patient &= chosen & ~same_image
        chosen &= ~_handle_overlap(selection, same_image, same_patient, overlap, by_image=by_image)
        tuned = np.sum(chosen & np.isin(own_copies, run_copies[ledger.splits == "val"]))
        if tuned and own_default != "val":
            selection.notes.append(
                f"{tuned} scored images are the run's validation images, which set its "
                "thresholds and may have guided the choice of weights."
            )
    if not chosen.any():
        raise RetifuseError(f"No image is left to score. {' '.join(selection.notes)}")
    selection.samples = [seen.samples[index] for index in np.flatnonzero(chosen)]
    selection.groups = groups[chosen]
    return selection


def _from_the_runs_split(
    seen: Survey, ledger: Ledger | None, split: str | None, own_default: str
) -> tuple[str, NDArray[np.bool_]]:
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
        split = own_default if is_the_runs_data and {"train", own_default} <= names else EVERYTHING
    chosen = np.array([split == EVERYTHING or split in (part or ()) for part in parts], bool)
    if not chosen.any():
        raise RetifuseError(
            f"Neither the data nor the run puts any of these images in {split!r}. "
            "Use --split all to score them all."
        )
    return split, chosen


def _handle_overlap(
    selection: Selection,
    same_image: NDArray[np.bool_],
    same_patient: NDArray[np.bool_],
    overlap: Overlap,
    *,
    by_image: bool,
) -> NDArray[np.bool_]:
    """Say what overlaps with the training set, and return what must be left out."""
    excluded = np.zeros_like(same_image)
    notes, images, fellows = selection.notes, same_image.sum(), same_patient.sum()
    if by_image:
        notes.append("The run was split by image, not by patient, which flatters its figures.")
    if images and overlap == "score":
        notes.append(f"{images} scored images were trained on: this is not a test.")
    elif images:
        excluded |= same_image
        notes.append(
            f"{images} images were left out, as the run trained on them or on copies "
            "(--overlap score includes them)."
        )
    if fellows and overlap == "new-patients":
        notes.append(f"{fellows} images share a patient id with training, declared a coincidence.")
        same_patient = np.zeros_like(same_patient)
    elif fellows and (overlap == "score" or by_image):
        notes.append(f"{fellows} scored images are of patients that the run trained on.")
    elif fellows:
        excluded |= same_patient
        notes.append(
            f"{fellows} images were left out, as the run trained on their patients "
            "(use --overlap new-patients if another clinic merely uses the same ids)."
        )
    selection.n_excluded = int(excluded.sum())
    selection.n_seen = int(np.sum((same_image | same_patient) & ~excluded))
    return excluded
