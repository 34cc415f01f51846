"""The JSON that the page shows. Wording, order and actions are decided here, not in the page."""

import re
from collections.abc import Sequence
from typing import Any

from retifuse.inference.predictions import Prediction, TaskResult
from retifuse.presets import UNGRADABLE, display_name
from retifuse.serving.station.cases import (
    Reading,
    Scale,
    StoredCase,
    action_for,
    finding_name,
    patient_action,
)
from retifuse.serving.station.workspace import Filter, Workspace
from retifuse.tasks import Task

Json = dict[str, Any]
PATIENTS_PER_PAGE = 50
_CASES_PER_PATIENT = 40
_NOT_GRADED, _NOT_CLEARED = "Not graded", "Not cleared"
_EYES = ("right", "left", "")  # in the order in which eye clinics list them


def worklist(workspace: Workspace, wanted: Filter, *, keep: int, page: int) -> Json:
    """A page of patients, and for each filter the number of cases that choosing it would show."""
    patients, total = workspace.patients(
        wanted, keep=keep, offset=page * PATIENTS_PER_PAGE, limit=PATIENTS_PER_PAGE
    )
    counts = workspace.counts(wanted.search)
    by_action = dict.fromkeys(("refer", "review", "retake", "clear", "none"), 0)
    by_state = {"unreviewed": 0, "reviewed": 0}
    for (action, is_reviewed), count in counts.items():
        by_action[action] += count * (wanted.reviewed in (None, is_reviewed))
        by_state["reviewed" if is_reviewed else "unreviewed"] += count * (
            wanted.action in ("", action)
        )
    return {
        "patients": [patient(cases, keep) for cases in patients],
        "pages": -(-total // PATIENTS_PER_PAGE),
        "counts": by_action | by_state,
        "folder": str(workspace.folder),
        "is_empty": not (counts or wanted.search),
    }


def patient(cases: Sequence[StoredCase], keep: int) -> Json:
    """A patient's cases, the latest visit first. If too many, the most urgent unread ones."""
    shown = sorted(cases, key=lambda one: (one.id != keep, bool(one.reading), -one.urgency))
    shown = shown[:_CASES_PER_PATIENT]
    shown.sort(key=lambda one: (_EYES.index(one.answer.eye), one.id))
    shown.sort(key=lambda one: one.answer.date or "latest", reverse=True)
    who = cases[0].answer.case
    action, reason = patient_action(cases) if who.patient else (None, "")
    return {
        "id": who.patient,
        "issuer": who.issuer,
        "action": action,
        "reason": reason,
        "cases": list(map(summary, shown)),
        "more": len(cases) - len(shown),
    }


def summary(case: StoredCase) -> Json:
    frame = case.answer.frame
    return {
        "id": case.id,
        "name": case.answer.file + f" (frame {frame})" * isinstance(frame, int),
        "eye": case.answer.eye,
        "date": case.answer.date,
        "modality": case.modality,
        "title": case.title,
        "action": case.action,
        "is_reviewed": bool(case.reading),
        "version": case.version,
        "model_action": case.answer.action,
    }


def detail(workspace: Workspace, case: StoredCase, served: Sequence[Scale]) -> Json:
    answer, proposal = case.answer, case.proposal
    # The first scale of each modality is offered, and the first of all is chosen.
    offered = [case.reading and case.reading.scale, answer.modality and case.scale]
    offered += sorted(served, key=lambda scale: scale.modality)
    scales: dict[str, Scale] = {}
    for scale in offered:
        if scale:
            scales.setdefault(scale.modality, scale)
    notes = [_reason(answer), _median_note(answer.main)]
    notes += [
        f"{one.reader} read this case as {one.title} before all of its slices had arrived. "
        "That reading no longer counts."
        for one in case.outdated_readings[-1:]
        if not case.reading
    ]
    return summary(case) | {
        "received": case.received,
        "patient": patient(workspace.same_patient(case), case.id),
        "model": {
            "name": answer.model,
            "title": case.model_title,
            "action": answer.action,
            "is_uncertain": answer.status == "uncertain",
            "notes": list(filter(None, notes)),
            "probabilities": {name: one.probabilities for name, one in answer.results.items()},
            "lesions": {display_name(name): count for name, count in answer.counts.items()},
        },
        "proposal": proposal and _reading(proposal),
        "readings": list(map(_reading, case.readings)),
        "scales": list(map(_scale, scales.values())),
        **_volume(case),
    }


def _reading(reading: Reading) -> Json:
    names = ("id", "labels", "refer", "note", "reader", "time", "title", "action")
    return {"model": reading.scale.model} | {name: getattr(reading, name) for name in names}


def _scale(scale: Scale) -> Json:
    def choices(task: Task, *more: str) -> list[Json]:
        return [
            {"label": name, "title": finding_name(task, name), "action": action_for(task, name)}
            for name in (*sorted(task.classes, key=task.severity), *more)
        ]

    tasks = [
        {
            "name": task.name,
            "title": display_name(task.name),
            "is_binary": task.kind == "binary",
            "choices": choices(task, *[UNGRADABLE] * (at == 0)),
        }
        for at, task in enumerate(scale.questions)
    ]
    return {"model": scale.model, "modality": scale.modality, "tasks": tasks}


def _volume(case: StoredCase) -> Json:
    """The slices, the legend of their marks (least urgent first), and the slice to show first.

    A finding has the same `colour` number in every volume. Other marks have no colour.
    """
    views = [StoredCase(answer=row, scale=case.scale) for row in case.slices]
    names = list(map(_mark, views))
    findings = [
        finding_name(task, label)
        for task in (case.scale.questions if case.scale else ())
        for label in sorted(task.classes, key=task.severity, reverse=True)
        if label not in task.normal
    ]
    marks = [name for name in (_NOT_GRADED, _NOT_CLEARED, *reversed(findings)) if name in names]
    slices = [
        {
            "title": view.title,
            "reason": _reason(view.answer),
            "confidence": view.answer.confidence,
            "mark": marks.index(name) if name else None,
        }
        for view, name in zip(views, names, strict=True)
    ]
    start = max(
        (at for at, name in enumerate(names) if name in findings),
        key=lambda at: (case.slices[at].label == case.answer.label, views[at].urgency),
        default=len(slices) // 2,  # the fovea, as a rule
    )
    colours = {name: at for at, name in enumerate(findings)}
    legend = [{"title": name, "colour": colours.get(name)} for name in marks]
    return {"slices": slices, "marks": legend, "start": start}


def _mark(view: StoredCase) -> str:
    """A slice's first finding. Empty if it is normal and cleared."""
    if not (proposal := view.proposal):
        return _NOT_GRADED
    found = [(task, label) for task, label in proposal.findings if label not in task.normal]
    return finding_name(*found[0]) if found else _NOT_CLEARED * (view.action != "clear")


def _reason(row: Prediction) -> str:
    """The row's reason as a sentence, with readable names for classes and tasks."""
    words = {
        name: display_name(name, result.task)
        for result in row.results.values()
        for name in (result.task.classes if result.task.kind != "binary" else (result.task.name,))
        if not name.isdigit()  # it might be the number of a slice
    }
    text = re.sub(r"\w+", lambda word: words.get(word[0], word[0]), row.reason)
    return text and f"{text[0].upper()}{text[1:]}."


def _median_note(result: TaskResult | None) -> str:
    if not result or result.task.decision != "median":
        return ""
    task, by_class = result.task, result.probabilities
    likeliest = max(task.classes, key=by_class.__getitem__)
    if likeliest == result.label:
        return ""
    at = task.classes.index(result.label)
    is_milder = task.classes.index(likeliest) < at
    side = task.classes[at:] if is_milder else task.classes[: at + 1]
    label = display_name(result.label, task)
    return (
        f"{display_name(likeliest, task)} has the longest bar, but {label} or "
        f"{'worse' if is_milder else 'milder'} is more likely than not "
        f"({sum(by_class[name] for name in side):.0%}). The model gives this median grade, "
        "because it is less often wrong by several grades."
    )
