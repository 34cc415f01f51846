"""One answer for each eye or patient. The worst picture counts."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, get_args

from retifuse.datasets.classes import severity
from retifuse.datasets.layouts import patient_and_eye
from retifuse.errors import RetifuseError
from retifuse.inference.predictions import Prediction

Unit = Literal["image", "eye", "patient"]


def check_unit(by: str) -> None:
    if by not in get_args(Unit):
        raise RetifuseError(f"by is {by!r}. Choose from: {', '.join(get_args(Unit))}.")


def sum_up(rows: Iterable[Prediction], by: Unit) -> list[Prediction]:
    """A row for each eye or patient, and modality; `file` names the picture that decided.

    A volume counts by its summary. A picture of no known patient stands alone.
    """
    check_unit(by)
    rows = list(rows)
    if by == "image":
        return rows
    rows = [row for row in rows if row.role != "slice"]
    return [worst_of([rows[at] for at in unit], by) for unit in units(rows, by)]


def has_unit(patient: str, eye: str, by: Unit) -> bool:
    return bool(patient and (eye or by == "patient"))


def units(rows: Sequence[Prediction], by: Unit) -> list[list[int]]:
    """The rows of each eye or patient."""
    found: defaultdict[object, list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        is_known = by != "image" and has_unit(row.patient, row.eye, by)
        found[(row.patient.lower(), row.eye if by == "eye" else "") if is_known else at].append(at)
    # A file that could not be read may be of either modality.
    return [
        [at for at in unit if rows[at].modality in (modality, None)]
        for unit in found.values()
        for modality in sorted({rows[at].modality or "" for at in unit} - {""}) or [""]
    ]


def worst_of(rows: Sequence[Prediction], by: Unit) -> Prediction:
    if len(rows) == 1:
        seen = (
            f"{rows[0].eye} eye only" if by == "patient" and rows[0].eye and rows[0].label else ""
        )
        reason = "; ".join(filter(None, [seen, rows[0].reason]))
        return replace(rows[0], eye="" if by == "patient" else rows[0].eye, reason=reason)
    labelled = [row for row in rows if row.label is not None]
    eye = rows[0].eye if by == "eye" else ""
    if not labelled:
        return replace(rows[0], eye=eye)
    classes = tuple(labelled[0].probabilities)

    def rank(row: Prediction) -> tuple[int, bool, float]:
        return severity(row.label or "", classes), row.status == "ok", row.confidence or 0

    worst = max(labelled, key=rank)
    gaps = [row for row in rows if _is_a_gap(row, labelled)]
    referable = any(row.referable for row in labelled) if worst.referable is not None else None
    doubts = [worst.reason] if worst.status != "ok" else []
    gravest = max(severity(name, classes) for name in classes)
    is_settled = 0 < gravest == rank(worst)[0] if worst.referable is None else worst.referable
    if not is_settled:  # another picture could still change what is to be done
        doubts += [f"{row.file} got no label: {row.reason}" for row in gaps[:1]]
        others = [row for row in labelled if row is not worst and row.status != "ok"]
        doubts += [f"{row.file} is uncertain: {row.reason}" for row in others[:1]]
        referable = None if gaps and not referable else referable
    # A doubtful finding must not hide a sure one of less urgency.
    least = rank(worst)[0] if worst.status == "ok" else min(1, rank(worst)[0])
    if rivals := {row.label for row in labelled if rank(row)[0] >= least} - {worst.label}:
        doubts.append(f"other pictures show {', '.join(sorted(map(str, rivals)))}")
    if sign := _sign_of_several_people(rows):
        doubts.append(f"{sign}, so this id may be several people's")
    source = f"worst of {len(rows)} pictures" + (f", {worst.eye} eye" if worst.eye else "")
    if by == "patient" and worst.eye and all(row.eye == worst.eye for row in labelled):
        source += " only"
    status: Literal["uncertain", "ok"] = "uncertain" if doubts else "ok"
    reason = "; ".join([source, *doubts])
    return replace(worst, eye=eye, status=status, reason=reason, referable=referable)


def _sign_of_several_people(rows: Sequence[Prediction]) -> str:
    if len({row.born for row in rows} - {""}) > 1:
        return "the files give different birth dates"
    names = [os.path.basename(file) for file in {row.file for row in rows}]
    names = [name for name in names if patient_and_eye(name)[0] == rows[0].patient]
    return "one file name is in several folders" if len(set(names)) < len(names) else ""


def _is_a_gap(row: Prediction, labelled: Sequence[Prediction]) -> bool:
    """A picture without a label that no retake makes up for. An earlier visit's is no retake."""
    if row.label is not None or (row.role == "other" and not row.eye):
        return False
    same_eye = [one for one in labelled if row.eye and one.eye == row.eye]
    return not any(_makes_up_for(one, row) for one in same_eye)


def _makes_up_for(graded: Prediction, failed: Prediction) -> bool:
    if graded.date and failed.date:
        return graded.date >= failed.date
    # A volume comes with a scanning-laser picture, often in another folder.
    return failed.role == "other" or os.path.dirname(graded.file) == os.path.dirname(failed.file)
