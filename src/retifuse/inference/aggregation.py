"""One result for each eye, visit or patient. The worst picture of the latest visit decides."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Literal, get_args

from retifuse.errors import RetifuseError
from retifuse.images.names import identify
from retifuse.images.scan import patient_key
from retifuse.inference.postprocessing import decide_action
from retifuse.inference.predictions import Prediction, TaskResult
from retifuse.inference.results import Predictions

Unit = Literal["image", "eye", "patient", "visit"]
DAYS_IN_A_VISIT = 30  # so that a retake, or the other eye a few days later, belongs to it


def check_unit(by: str) -> None:
    if by not in get_args(Unit):
        raise RetifuseError(f"by is {by!r}. Choose from: {', '.join(get_args(Unit))}.")


def sum_up(rows: Iterable[Prediction], by: Unit) -> Predictions:
    """Return a row for each eye, visit or patient, and each modality.

    `file` names the picture that decided. A volume counts by its summary. A picture with no known
    patient keeps a row of its own.
    """
    check_unit(by)
    if by == "image":
        return Predictions(rows)
    pictures = [row for row in rows if row.role != "slice"]
    return Predictions(summary for summary, _ in summaries(pictures, by))


def has_unit(patient: str, eye: str, by: Unit) -> bool:
    return bool(patient and (eye or by != "eye"))


def summaries(
    rows: Sequence[Prediction], by: Unit
) -> Iterator[tuple[Prediction, list[Prediction]]]:
    """Yield the result for each eye, visit or patient, with the rows that it is based on."""
    patients = _histories(rows, "patient") if by == "eye" else []
    current = {id(row) for *_, last in patients for row in last}
    for *earlier, latest in _histories(rows, by):
        if by == "visit":
            yield from ((worst_of(visit, by), visit) for visit in earlier)
        summary = worst_of(latest, by)
        action, notes = summary.action, [summary.reason]
        if by == "eye" and summary.label and not any(id(row) in current for row in latest):
            action = decide_action([action], is_in_doubt=True)
            notes.append("this eye has no picture from the patient's latest visit")
        referred = [row.date for visit in earlier for row in visit if row.action == "refer"]
        if referred and action != "refer":
            notes.append(f"referred on {max(referred)}")
        yield replace(summary, action=action, reason="; ".join(filter(None, notes))), latest


def _histories(rows: Sequence[Prediction], by: Unit) -> list[list[list[Prediction]]]:
    """Return the visits of each eye or patient, by modality. An id is unique to its issuer."""
    issuers = defaultdict[str, set[str]](set)
    for row in rows:
        issuers[patient_key(row.patient)] |= {row.case.issuer} - {""}
    found: defaultdict[object, list[Prediction]] = defaultdict(list)
    for at, row in enumerate(rows):
        patient = patient_key(row.patient)
        key = patient, row.case.issuer * (len(issuers[patient]) > 1), row.eye * (by == "eye")
        found[key if has_unit(row.patient, row.eye, by) else at].append(row)
    # A file that could not be read may be of either modality.
    return [
        _visits([row for row in unit if row.modality in (modality, None)])
        for unit in found.values()
        for modality in sorted({row.modality or "" for row in unit} - {""}) or [""]
    ]


def _visits(rows: Sequence[Prediction]) -> list[list[Prediction]]:
    """Group rows into visits, the earliest first.

    Rows without a date join the latest visit. If the id may be several people's, all rows do.
    """
    if _sign_of_several_people(rows):
        return [list(rows)]
    days = list(map(_day, rows))
    last_days: dict[int | None, int] = {}
    latest = last = max(filter(None, days), default=0)
    for day in sorted(filter(None, days), reverse=True):
        last_days[day] = last = last if last - day <= DAYS_IN_A_VISIT else day
    visits = defaultdict(list)
    for row, row_day in zip(rows, days, strict=True):
        visits[last_days.get(row_day, latest)].append(row)
    return [visits[day] for day in sorted(visits)]


def _day(row: Prediction) -> int | None:
    """Return the row's date as a day number. A report or other non-image does not start a visit."""
    with suppress(ValueError):
        return (
            date.fromisoformat(row.case.date).toordinal()
            if row.role != "other" or row.eye
            else None
        )
    return None


def worst_of(rows: Sequence[Prediction], by: Unit) -> Prediction:
    """Combine the rows of one eye or patient into one row, based on the most urgent picture."""
    labelled = [(row.main, row) for row in rows if row.main]
    if not labelled:
        return replace(rows[0], case=replace(rows[0].case, eye=rows[0].eye * (by == "eye")))
    graded = [row for _, row in labelled]
    worst = max(labelled, key=lambda pair: _rank(pair[0]))[1]
    ungraded = [row for row in rows if _is_left_ungraded(row, graded)]
    doubts = _doubts(worst, graded, ungraded)
    id_conflict = _sign_of_several_people(rows)
    if id_conflict:
        doubts.append(f"{id_conflict}, so this id may be several people's")
    eyes = {row.eye for row in graded} - {""}
    lacks_an_eye = by != "eye" and len(eyes) == 1
    action = decide_action(
        (row.action for row in (*graded, *ungraded)), is_in_doubt=lacks_an_eye or bool(id_conflict)
    )
    origin = [f"worst of {len(rows)} pictures"] * (len(rows) > 1)
    if lacks_an_eye:
        origin.append(f"{eyes.pop()} eye only")
    elif worst.eye and origin:
        origin.append(f"{worst.eye} eye")
    causes = [f"{row.file}: {row.reason}" for row in graded if row.action == action != worst.action]
    notes = [worst.reason, *([] if doubts else causes[:1])]
    referable = worst.referable if worst.referable is None else any(r.referable for r in graded)
    return replace(
        worst,
        case=replace(worst.case, eye=worst.eye * (by == "eye")),
        results={
            name: worst_result([row.results[name] for row in graded]) for name in worst.results
        },
        counts={name: max(row.counts[name] for row in graded) for name in worst.counts},
        status="uncertain" if doubts else worst.status,
        action=action,
        reason="; ".join(filter(None, [", ".join(origin), *notes, *doubts])),
        referable=None if ungraded and not referable else referable,
    )


def worst_result(results: Sequence[TaskResult]) -> TaskResult:
    """Return the most urgent result, rescaled to the highest risk among all the results."""
    worst, risk = max(results, key=_rank), max(result.risk for result in results)
    if not 0 < worst.risk < risk:
        return worst
    scales = {True: risk / worst.risk, False: (1 - risk) / (1 - worst.risk)}
    scaled = {
        name: p * scales[name in worst.task.referred] for name, p in worst.probabilities.items()
    }
    return replace(worst, probabilities=scaled)


def _rank(result: TaskResult) -> tuple[int, float, float]:
    return result.task.severity(result.label), result.risk, result.probabilities[result.label]


def _doubts(
    worst: Prediction, graded: Sequence[Prediction], ungraded: Sequence[Prediction]
) -> list[str]:
    """Return the reasons why the other pictures make the worst picture's label uncertain."""
    assert worst.main
    task, doubts = worst.main.task, []
    severity = task.severity(worst.main.label)
    is_most_urgent = 0 < severity == max(map(task.severity, task.classes))
    if not (is_most_urgent if worst.referable is None else worst.referable):
        doubts += [f"{row.file} got no label: {row.reason}" for row in ungraded[:1]]
        others = [row for row in graded if row is not worst and row.status != "ok"]
        doubts += [f"{row.file} is uncertain: {row.reason}" for row in others[:1]]
    # A doubtful finding must not hide a certain one that is less urgent.
    least = severity if worst.status == "ok" else min(1, severity)
    labels = {row.label or "" for row in graded} - {worst.main.label}
    if conflicting := sorted(label for label in labels if task.severity(label) >= least):
        doubts.append(f"other pictures show {', '.join(conflicting)}")
    return doubts


def _sign_of_several_people(rows: Sequence[Prediction]) -> str:
    if len({row.case.born for row in rows} - {""}) > 1:
        return "the files give different birth dates"
    names = [os.path.basename(file) for file in {row.file for row in rows if not row.case.date}]
    names = [name for name in names if identify(name).patient == rows[0].patient]
    return "one file name is in several folders" if len(set(names)) < len(names) else ""


def _is_left_ungraded(row: Prediction, graded: Sequence[Prediction]) -> bool:
    """Return whether the picture has no label, and no later retake replaces it."""
    if row.label is not None or (row.role == "other" and not row.eye):
        return False
    return not any(
        _is_retake_of(other, row) for other in graded if row.eye and other.eye == row.eye
    )


def _is_retake_of(graded: Prediction, failed: Prediction) -> bool:
    if graded.date and failed.date:
        return graded.date >= failed.date
    # A volume comes with a scanning-laser picture, often in another folder.
    return failed.role == "other" or os.path.dirname(graded.file) == os.path.dirname(failed.file)
