"""Reading and writing the cases of a workspace, within one transaction."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.inference.predictions import Prediction, TaskResult
from retifuse.serving.station.cases import Reading, Scale, StoredCase, split_into_cases
from retifuse.tasks import Task

_ANSWER_FIELDS = (
    "status action reason referable counts quality ood_score model modality role".split()
)
_CASE_FIELDS = "name frame patient issuer eye date born".split()
IN_LIST = "IN (SELECT value FROM json_each(?))"


class NoSuchCaseError(RetifuseError):
    pass


class Records:
    """`scales` keeps each model's scale from one transaction to the next."""

    def __init__(self, connection: sqlite3.Connection, scales: dict[str, Scale]) -> None:
        self.execute, self._scales = connection.execute, scales

    def add_cases(self, file: str, rows: Sequence[Prediction]) -> list[int]:
        query = "SELECT position, id FROM cases WHERE file = ?"
        ids = dict(self.execute(query, (file,)).fetchall())
        known = {case.id: case for case in self.load(ids.values())}
        for position, (answer, slices) in enumerate(split_into_cases(rows)):
            if old := known.get(ids.get(position, 0)):
                if old.reading:
                    continue
                answer, *slices = (as_named(row, old.answer) for row in (answer, *slices))
            ids[position] = self.save_case(file, position, answer, slices)
        return list(ids.values())

    def save_case(
        self, file: str, position: int, answer: Prediction, slices: Sequence[Prediction]
    ) -> int:
        """Inserts or updates the case, and returns its id."""
        texts = json.dumps(as_json(answer)), json.dumps(list(map(as_json, slices)))
        ((case_id,),) = self.execute(
            """INSERT INTO cases (file, position, received, answer, slices) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (file, position)
            DO UPDATE SET answer = excluded.answer, slices = excluded.slices RETURNING id""",
            (file, position, now(), *texts),
        )
        return int(case_id)

    def is_used(self, file: str) -> bool:
        query = "SELECT 1 FROM cases WHERE file = ? UNION SELECT 1 FROM series_files WHERE file = ?"
        return bool(self.execute(query, (file, file)).fetchone())

    def reindex(self, case_id: int) -> StoredCase:
        case = self.case(case_id)
        row, reading = case.answer, case.reading
        words = [row.file, row.patient, row.eye, row.date, case.received[:10], case.title]
        words += [case.modality or "", *([reading.reader, reading.note] if reading else [])]
        values = (case.patient_key, case.action or "none", bool(reading), case.urgency)
        self.execute(
            """UPDATE cases SET patient = ?, action = ?, is_reviewed = ?, urgency = ?, search = ?
            WHERE id = ?""",
            (*values, " ".join(words).casefold(), case_id),
        )
        return case

    def case(self, case_id: int) -> StoredCase:
        for case in self.load([case_id], with_slices=True):
            return case
        raise NoSuchCaseError("This case has been deleted.")

    def cases_of(self, patient: str) -> list[StoredCase]:
        found = self.execute("SELECT id FROM cases WHERE patient = ?", (patient,))
        return self.load([case_id for (case_id,) in found])

    def load(self, ids: Iterable[int], with_slices: bool = False) -> list[StoredCase]:
        order = list(ids)
        listed, readings = (json.dumps(order),), defaultdict(list)
        query = f"SELECT * FROM readings WHERE case_id {IN_LIST} ORDER BY id"
        for id, case_id, model, labels, refer, note, reader, time, is_outdated in self.execute(
            query, listed
        ):
            reading = Reading(scale=self.scale(model), labels=json.loads(labels), note=note)
            readings[case_id, is_outdated].append(
                replace(reading, id=id, refer=bool(refer), reader=reader, time=time)
            )
        columns = "id, file, version, received, answer, " + ("slices" if with_slices else "'[]'")
        query, cases = f"SELECT {columns} FROM cases WHERE id {IN_LIST}", {}
        for id, file, version, received, answer, slices in self.execute(query, listed).fetchall():
            row = self.from_json(json.loads(answer))
            cases[id] = StoredCase(
                id=id,
                file=file,
                version=version,
                received=received,
                answer=row,
                scale=self.scale(row.model) if row.model else None,
                slices=[self.from_json(one) for one in json.loads(slices)],
                readings=readings[id, False],
                outdated_readings=readings[id, True],
            )
        return [cases[id] for id in order if id in cases]

    def scale(self, model: str) -> Scale:
        if model not in self._scales:
            query = "SELECT modality, tasks FROM models WHERE name = ?"
            if not (found := self.execute(query, (model,)).fetchone()):
                raise RetifuseError(f"The workspace knows no model {model!r}.")
            tasks = tuple(map(Task.model_validate, json.loads(found[1])))
            self._scales[model] = Scale(model, found[0], tasks)
        return self._scales[model]

    def from_json(self, content: dict[str, Any]) -> Prediction:
        tasks = self.scale(content["model"]).questions if content["results"] else ()
        series, position = content.get("place", ("", ()))
        return Prediction(
            case=Case(
                path=Path(content.get("path", "")), **{name: content[name] for name in _CASE_FIELDS}
            ),
            series=series,
            position=tuple(position),
            flags=tuple(content.get("flags", ())),
            results={t.name: TaskResult(t, *content["results"][t.name]) for t in tasks},
            **{name: content[name] for name in _ANSWER_FIELDS},
        )


def as_json(row: Prediction) -> dict[str, Any]:
    """The fields are listed here, since they are part of the schema."""
    return {
        **{name: getattr(row.case, name) for name in _CASE_FIELDS},
        **{name: getattr(row, name) for name in _ANSWER_FIELDS},
        "path": row.case.path.name,
        "flags": row.flags,
        "results": {name: [one.label, one.probabilities] for name, one in row.results.items()},
    }


def as_named(row: Prediction, first: Prediction) -> Prediction:
    """A new answer, with the name and the patient under which the file was first added."""
    return replace(row, case=replace(first.case, frame=row.frame))


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
