"""The workspace as tables. A reading overrides the model in each."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from retifuse.inference.predictions import WHOLE_VOLUME, columns_for
from retifuse.presets import UNGRADABLE
from retifuse.serving.station.cases import Reading, StoredCase
from retifuse.serving.station.workspace import Filter, Workspace
from retifuse.spreadsheets import write_csv

Row = dict[str, object]
LabelKind = Literal["fundus", "oct", "volumes"]
_READING_COLUMNS = ("reading", "reader", "read_at", "note")
_REFERRAL_COLUMNS = """patient issuer eye date modality finding decided_by reader read_at note
model_finding file received""".split()
_CHUNK = 500  # cases in one transaction, so that a download holds up no reading


def results(workspace: Workspace) -> bytes:
    """Every row of `predict`, with the model's own label and action in further columns."""
    cases = list(_cases(workspace, Filter(), with_slices=True))
    scales = [scale for c in cases for scale in (c.scale, c.reading and c.reading.scale) if scale]
    columns = columns_for(*{scale.model: scale.tasks for scale in scales}.values())
    columns = list(dict.fromkeys([*columns, "modality"]))
    rows = []
    for case in cases:
        for row in (*case.slices, case.answer):
            cells = row.as_row(columns) | {"model_label": row.label, "model_action": row.action}
            if case.reading:
                tasks = list(row.results)[1:]
                cells |= dict.fromkeys(("label", "action", "referable", "stage", *tasks))
                cells["confidence"] = None
                if row is case.answer:
                    cells |= _reading_cells(case.reading) | {"modality": case.modality}
            rows.append(cells | {"received": case.received})
    return _csv([*columns, *_READING_COLUMNS, "model_label", "model_action", "received"], rows)


def referrals(workspace: Workspace) -> bytes:
    """Each case to refer, of either modality. A patient's are together, the most urgent first."""
    by_patient: dict[object, list[Row]] = {}
    for case in _cases(workspace, Filter(action="refer")):
        row = case.answer.as_row(("patient", "eye", "date", "file"))
        row |= _reading_cells(case.reading) if case.reading else {}
        row |= {"issuer": case.answer.case.issuer, "modality": case.modality}
        row |= {"finding": case.title, "model_finding": case.model_title}
        row |= {"decided_by": "reader" if case.reading else "model", "received": case.received}
        by_patient.setdefault(case.patient_key, []).append(row)
    return _csv(_REFERRAL_COLUMNS, [row for rows in by_patient.values() for row in rows])


def labels(workspace: Workspace) -> dict[LabelKind, list[Row]]:
    """The reviewed cases, as tables for `train`, `evaluate` and `calibrate`.

    Volumes can be evaluated but not trained on. A row names one file, so it cannot stand for a
    part of a file, or for a volume of several files.
    """
    left_out = workspace.cases_without_own_file()
    tables: dict[LabelKind, list[Row]] = {}
    for case in _cases(workspace, Filter(reviewed=True)):
        if case.reading and case.modality and case.is_readable and case.id not in left_out:
            kind: LabelKind = "volumes" if case.answer.frame == WHOLE_VOLUME else case.modality
            row: Row = {"image": str(workspace.image_path(case)), "label": case.reading.label}
            row |= _further_labels(case.reading) | case.answer.as_row(("patient", "eye", "date"))
            row |= {"model_answer": case.answer.label, "reader": case.reading.reader}
            tables.setdefault(kind, []).append(row | {"received_as": case.answer.file})
    return tables


def label_table(workspace: Workspace, kind: LabelKind) -> bytes:
    rows = labels(workspace).get(kind, [])
    return _csv(list(dict.fromkeys(["image", "label", *(key for r in rows for key in r)])), rows)


def _cases(workspace: Workspace, wanted: Filter, with_slices: bool = False) -> Iterator[StoredCase]:
    ids = workspace.ids(wanted)
    for start in range(0, len(ids), _CHUNK):
        yield from workspace.cases(ids[start : start + _CHUNK], with_slices=with_slices)


def _reading_cells(reading: Reading) -> Row:
    main, label = reading.findings[0]
    cells: Row = {"action": reading.action, "reading": label, "reader": reading.reader}
    cells |= {"read_at": reading.time, "note": reading.note, "reason": "", "status": "rejected"}
    if label != UNGRADABLE:
        cells |= {"status": "ok", "label": label, "stage": main.stage_of(label)}
        cells["referable"] = label in main.referred if main.has_referral_cutoff else None
    return cells | _further_labels(reading)


def _further_labels(reading: Reading) -> Row:
    """An ungradable picture can show a finding, but cannot rule one out."""
    is_gradable = reading.label != UNGRADABLE
    return {
        task.name: label if is_gradable or label in task.referred else None
        for task, label in reading.findings[1:]
    }


def _csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    stream = io.StringIO()
    write_csv(stream, columns, ({name: row.get(name) for name in columns} for row in rows))
    return stream.getvalue().encode("utf-8-sig")  # Excel needs the mark to read UTF-8
