"""Cases and readings in SQLite, and their images beside it, in one private folder.

An image is on disk before its cases are committed, and is removed after they are deleted. So a kill
can leave only a file that no case needs, which the next start removes. Files change only under
SQLite's write lock, so several servers may share a workspace.
"""

import hashlib
import json
import os
import re
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from platformdirs import user_data_path

from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.files import PARTIAL_SUFFIX, replacing, sync_folder
from retifuse.inference.predictions import Prediction, TaskResult
from retifuse.inference.series import series_key
from retifuse.models.classifier import Classifier
from retifuse.serving.series import join_files
from retifuse.serving.station.cases import Reading, Scale, StoredCase, split_into_cases
from retifuse.tasks import Task

DATABASE_FILE = "workspace.sqlite3"
_VERSION_1 = (
    "CREATE TABLE models (name TEXT PRIMARY KEY, modality TEXT NOT NULL, tasks TEXT NOT NULL)",
    # The columns from `patient` to `search` follow from the others, for the worklist's queries.
    """CREATE TABLE cases (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT NOT NULL, position INTEGER NOT NULL,
        received TEXT NOT NULL, patient TEXT, action TEXT, is_reviewed INTEGER, urgency REAL,
        search TEXT, answer TEXT NOT NULL, slices TEXT NOT NULL, UNIQUE (file, position))""",
    """CREATE TABLE readings (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        case_id INTEGER NOT NULL REFERENCES cases ON DELETE CASCADE,
        model TEXT NOT NULL REFERENCES models, labels TEXT NOT NULL, refer INTEGER NOT NULL,
        note TEXT NOT NULL, reader TEXT NOT NULL, time TEXT NOT NULL)""",
    "CREATE INDEX cases_by_patient ON cases (patient, action, is_reviewed, urgency)",
    "CREATE INDEX readings_by_case ON readings (case_id)",
)
_VERSION_2 = (
    # Each file that may be one B-scan of a volume, with its own row.
    """CREATE TABLE series_files (
        id INTEGER PRIMARY KEY, file TEXT NOT NULL UNIQUE, series TEXT NOT NULL,
        answer TEXT NOT NULL, case_id INTEGER REFERENCES cases ON DELETE SET NULL)""",
    "CREATE INDEX files_by_series ON series_files (series)",
    "CREATE INDEX files_by_case ON series_files (case_id)",
    "ALTER TABLE cases ADD COLUMN version INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE readings ADD COLUMN is_outdated INTEGER NOT NULL DEFAULT 0",
)
_MIGRATIONS = (_VERSION_1, _VERSION_2)
SCHEMA_VERSION = len(_MIGRATIONS)
_PRAGMAS = "PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON"
_ANSWER_FIELDS = (
    "status action reason referable counts quality ood_score model modality role".split()
)
_CASE_FIELDS = "name frame patient issuer eye date born".split()
_OWN_FILE = re.compile(rf"\.?[0-9a-f]{{64}}({re.escape(PARTIAL_SUFFIX)})?")
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_LOCK_SECONDS = 60


class WorkspaceError(RetifuseError):
    """The folder or its database cannot be used just now."""


class NoSuchCaseError(RetifuseError):
    pass


class ReadingConflictError(RetifuseError):
    pass


@dataclass(frozen=True)
class Filter:
    search: str = ""  # each word must be in the name, patient, eye, dates, finding or reader
    action: Literal["", "refer", "review", "retake", "clear", "none"] = ""
    reviewed: bool | None = None

    def sql(self) -> tuple[str, list[object]]:
        tests: list[tuple[str, object]] = [
            ("instr(search, ?)", word) for word in self.search.casefold().split()[:20]
        ]
        tests += [("action = ?", self.action)] * bool(self.action)
        tests += [("is_reviewed = ?", self.reviewed)] * (self.reviewed is not None)
        return " AND ".join(test for test, _ in tests) or "1", [value for _, value in tests]


def default_folder() -> Path:
    return user_data_path("retifuse", appauthor=False) / "workspace"


class Workspace:
    def __init__(self, folder: Path, models: Iterable[Classifier] = ()) -> None:
        self.folder = folder.absolute()
        self._database, self._images = self.folder / DATABASE_FILE, self.folder / "images"
        self._scales: dict[str, Scale] = {}
        self._create_folder()
        with self._transaction("IMMEDIATE") as db:
            self._check_schema(db)
            self._images.mkdir(mode=0o700, exist_ok=True)
            for model in models:
                tasks = json.dumps([task.model_dump(mode="json") for task in model.tasks])
                values = (model.name, model.modality, tasks)
                db.execute("INSERT OR IGNORE INTO models VALUES (?, ?, ?)", values)
        self._remove_unused(one.name for one in self._images.iterdir())

    @contextmanager
    def token_file(self, port: int, token: str) -> Iterator[None]:
        """Keeps a running server's token where only the owner's programs can read it."""
        path = self.folder / f"token-{port}"
        with self._reporting_faults(), replacing(path) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_text(token, encoding="ascii")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def image_path(self, case: StoredCase, index: int = 0) -> Path:
        """The file that holds the frame with this index."""
        return self._images / (case.slice_files[index] if case.slice_files else case.file)

    def size(self) -> int:
        """The bytes that the database and the images take."""
        with self._transaction("IMMEDIATE"):
            return sum(path.stat().st_size for path in (self._database, *self._images.iterdir()))

    def scale(self, model: str) -> Scale:
        with self._transaction() as db:
            return self._scale(db, model)

    def add(
        self, source: Path, rows: list[Prediction], *, is_complete: bool = True
    ) -> tuple[list[StoredCase], bool]:
        """Stores a file and its rows. Returns its cases, and whether the file is new.

        A known file keeps its name and its readings; its unread cases take the new answer.
        A B-scan of a DICOM series joins the case of that series. If the series may not be
        complete yet, that case is not cleared before `complete_series` is called.
        """
        with source.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
        if rows[0].status == "error":  # two failed copies can be equal, and still be two eyes
            digest.update(rows[0].file.encode())
        file = digest.hexdigest()
        with self._transaction("IMMEDIATE") as db:
            is_new = not _is_used(db, file)
            if not (self._images / file).is_file():
                with replacing(self._images / file) as scratch:
                    scratch.touch(mode=0o600)
                    shutil.copyfile(source, scratch)
                sync_folder(self._images)
            if key := series_key(rows):
                ids = [self._add_to_series(db, json.dumps(key), file, rows[0], is_complete)]
            else:
                ids = self._add_cases(db, file, rows)
            return [self._reindex(db, case_id) for case_id in ids], is_new

    def complete_series(self, ids: Iterable[int]) -> None:
        """Notes that all files of these cases have arrived, so that they can be cleared."""
        query = f"SELECT series, file FROM series_files WHERE case_id {_IN_LIST} GROUP BY case_id"
        with self._transaction() as db:
            found = db.execute(query, (json.dumps(list(ids)),)).fetchall()
        for series, file in found:
            with self._transaction("IMMEDIATE") as db:
                if _is_used(db, file):  # it may have been deleted meanwhile
                    self._reindex(db, self._join(db, series, file, is_complete=True))

    def case(self, case_id: int) -> StoredCase:
        with self._transaction() as db:
            return self._case(db, case_id)

    def cases(self, ids: Iterable[int], *, with_slices: bool = False) -> list[StoredCase]:
        """The cases with these ids that still exist, in the order given."""
        with self._transaction() as db:
            return self._load(db, ids, with_slices)

    def record(
        self, case_id: int, reading: Reading, replaces: int | None, version: int | None = None
    ) -> StoredCase:
        """`replaces` and `version` are the latest reading and the pictures that the reader saw."""
        reading.check()
        with self._transaction("IMMEDIATE") as db:
            case = self._case(db, case_id)
            if version not in (None, case.version):
                raise ReadingConflictError("More slices have arrived. Read this case again.")
            if case.reading == reading:  # sent again, as after a lost response
                return case
            if case.reading and case.reading.id != replaces:
                raise _conflict(case.reading)
            values = (case_id, reading.scale.model, json.dumps(reading.labels), reading.refer)
            db.execute(
                "INSERT INTO readings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)",
                (*values, reading.note, reading.reader, _now()),
            )
            return self._reindex(db, case_id)

    def undo(self, case_id: int, reading_id: int) -> StoredCase:
        """Takes back the latest reading, so that the one before it counts again."""
        with self._transaction("IMMEDIATE") as db:
            readings = self._case(db, case_id).readings
            if reading_id in [reading.id for reading in readings[:-1]]:
                raise _conflict(readings[-1])
            db.execute("DELETE FROM readings WHERE id = ? AND case_id = ?", (reading_id, case_id))
            return self._reindex(db, case_id)

    def delete(self, ids: Sequence[int]) -> int:
        """Deletes cases with their readings, and the files that no other case needs."""
        with self._transaction("IMMEDIATE") as db:
            query = f"DELETE FROM series_files WHERE case_id {_IN_LIST} RETURNING file"
            slice_files = db.execute(query, (json.dumps(ids),)).fetchall()
            query = f"DELETE FROM cases WHERE id {_IN_LIST} RETURNING file"
            files = db.execute(query, (json.dumps(ids),)).fetchall()
        self._remove_unused(file for (file,) in (*files, *slice_files))
        return len(files)

    def ids(self, wanted: Filter, *, skipped: Sequence[int] = (), limit: int = -1) -> list[int]:
        """The ids of the matching cases, the most urgent first."""
        where, values = wanted.sql()
        query = f"SELECT id FROM cases WHERE {where} AND id NOT {_IN_LIST}"
        with self._transaction() as db:
            values += [json.dumps(skipped), limit]
            return [
                id for (id,) in db.execute(f"{query} ORDER BY urgency DESC, id LIMIT ?", values)
            ]

    def counts(self, search: str = "") -> dict[tuple[str, bool], int]:
        """The numbers of cases, by action and by whether they are reviewed."""
        where, values = Filter(search).sql()
        query = f"SELECT action, is_reviewed, COUNT(*) FROM cases WHERE {where} GROUP BY 1, 2"
        with self._transaction() as db:
            return {(action, bool(seen)): n for action, seen, n in db.execute(query, values)}

    def patients(
        self, wanted: Filter, *, keep: int = 0, offset: int = 0, limit: int = -1
    ) -> tuple[list[list[StoredCase]], int]:
        """All cases of the patients with a wanted case or the case `keep`, and how many there are.

        The patient with the most urgent such case comes first.
        """
        where, values = wanted.sql()
        with self._transaction() as db:
            found = db.execute(
                f"""SELECT patient, COUNT(*) OVER () FROM cases WHERE {where} OR id = ?
                GROUP BY patient ORDER BY MAX(urgency) DESC, MIN(id) LIMIT ? OFFSET ?""",
                (*values, keep, limit, offset),
            ).fetchall()
            return [self._cases_of(db, key) for key, _ in found], found[0][1] if found else 0

    def same_patient(self, case: StoredCase) -> list[StoredCase]:
        with self._transaction() as db:
            return self._cases_of(db, case.patient_key)

    def cases_without_own_file(self) -> set[int]:
        """The cases that share their file with another case, and those of several files."""
        with self._transaction() as db:
            found = db.execute(
                """SELECT id FROM cases
                WHERE file IN (SELECT file FROM cases GROUP BY file HAVING COUNT(*) > 1)
                UNION SELECT case_id FROM series_files GROUP BY case_id HAVING COUNT(*) > 1"""
            )
            return {case_id for (case_id,) in found}

    def _add_cases(
        self, db: sqlite3.Connection, file: str, rows: Sequence[Prediction]
    ) -> list[int]:
        ids = dict(db.execute("SELECT position, id FROM cases WHERE file = ?", (file,)).fetchall())
        known = {case.id: case for case in self._load(db, ids.values())}
        for position, (answer, slices) in enumerate(split_into_cases(rows)):
            if old := known.get(ids.get(position, 0)):
                if old.reading:
                    continue
                answer, *slices = (_as_named(row, old.answer) for row in (answer, *slices))
            ids[position] = _save_case(db, file, position, answer, slices)
        return list(ids.values())

    def _add_to_series(
        self, db: sqlite3.Connection, series: str, file: str, row: Prediction, is_complete: bool
    ) -> int:
        """Returns the id of the case that the file now belongs to."""
        query = "SELECT series, answer, case_id FROM series_files WHERE file = ?"
        if known := db.execute(query, (file,)).fetchone():
            series, answer, case_id = known
            if self._case(db, case_id).reading:
                return int(case_id)
            row = _as_named(row, self._from_json(db, json.loads(answer)))
        db.execute(
            """INSERT INTO series_files (file, series, answer) VALUES (?, ?, ?)
            ON CONFLICT (file) DO UPDATE SET answer = excluded.answer""",
            (file, series, json.dumps(_as_json(row) | {"place": [row.series, row.position]})),
        )
        return self._join(db, series, file, is_complete)

    def _join(self, db: sqlite3.Connection, series: str, file: str, is_complete: bool) -> int:
        """Makes the cases of a series agree with its files. Returns the id of this file's case."""
        query = "SELECT file, answer, case_id FROM series_files WHERE series = ? ORDER BY id"
        rows, old_ids, old_files = {}, {}, defaultdict(set)
        for name, answer, case_id in db.execute(query, (series,)).fetchall():
            rows[name], old_ids[name] = self._from_json(db, json.loads(answer)), case_id
            old_files[case_id].add(name)
        arrival = {name: at for at, name in enumerate(rows)}
        model = rows[file].model or max(row.model for row in rows.values())
        rows = {name: _only_from(model, row) for name, row in rows.items()}
        for own in join_files(rows, is_complete=is_complete):
            names = {row.case.path.name for row in own}
            first = min(names, key=arrival.__getitem__)  # so the case keeps its id as it grows
            has_changed = old_ids[first] is None or names != old_files[old_ids[first]]
            if file in names or has_changed:
                case_id = _save_case(db, first, 0, own[-1], own[:-1])
                if has_changed:
                    self._assign_files(db, case_id, names)
                if file in names:
                    found = case_id
                else:
                    self._reindex(db, case_id)
        return int(found)

    def _assign_files(self, db: sqlite3.Connection, case_id: int, files: set[str]) -> None:
        """A reading was made without some of these slices, so it counts only if it refers."""
        values = (case_id, json.dumps(sorted(files)))
        merged = f"SELECT id FROM cases WHERE id != ?1 AND file {_IN_LIST.replace('?', '?2')}"
        db.execute(f"UPDATE series_files SET case_id = ? WHERE file {_IN_LIST}", values)
        db.execute(f"UPDATE readings SET case_id = ?1 WHERE case_id IN ({merged})", values)
        db.execute(f"DELETE FROM cases WHERE id IN ({merged})", values)
        db.execute("UPDATE cases SET version = version + 1 WHERE id = ?", (case_id,))
        reading = self._load(db, [case_id])[0].reading
        standing = reading.id if reading and reading.action == "refer" else 0
        query = "UPDATE readings SET is_outdated = 1 WHERE case_id = ? AND id != ?"
        db.execute(query, (case_id, standing))

    def _create_folder(self) -> None:
        with self._reporting_faults():
            if not self._database.exists():
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if {path.name for path in self.folder.iterdir()} - {DATABASE_FILE, "lost+found"}:
                    raise RetifuseError(
                        f"{self.folder} holds other files, and no {DATABASE_FILE}. "
                        "Name a new or empty folder with --workspace."
                    )
                self._database.touch(mode=0o600)
            self.folder.chmod(0o700)  # at each start, since a restored backup may be open to all
            self._database.chmod(0o600)

    def _check_schema(self, db: sqlite3.Connection) -> None:
        ((version,),) = db.execute("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise RetifuseError(
                f"{self._database} has version {version}, and this retifuse reads up to "
                f"{SCHEMA_VERSION}. Upgrade retifuse."
            )
        if not version and any(self._images.glob("*")):
            raise sqlite3.DatabaseError(f"{DATABASE_FILE} is empty, but there are images")
        for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                db.execute(statement)

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with self._reporting_faults():
            address = f"file:{quote(os.fsencode(self._database))}?mode=rw"  # never creates the file
            db = sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
            with closing(db):  # closing without a commit rolls back
                db.executescript(_PRAGMAS)
                db.execute(f"BEGIN {kind}")
                yield db
                db.commit()

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            raise WorkspaceError(
                f"The workspace {self.folder} cannot be used "
                f"({getattr(error, 'strerror', None) or error}). Check its free space and "
                "permissions, restore it from a backup, or name another with --workspace."
            ) from error

    def _remove_unused(self, files: Iterable[str]) -> None:
        with self._transaction("IMMEDIATE") as db:
            for name in filter(_OWN_FILE.fullmatch, files):
                if not _is_used(db, name):
                    (self._images / name).unlink(missing_ok=True)

    def _reindex(self, db: sqlite3.Connection, case_id: int) -> StoredCase:
        case = self._case(db, case_id)
        row, reading = case.answer, case.reading
        words = [row.file, row.patient, row.eye, row.date, case.received[:10], case.title]
        words += [case.modality or "", *([reading.reader, reading.note] if reading else [])]
        values = (case.patient_key, case.action or "none", bool(reading), case.urgency)
        db.execute(
            """UPDATE cases SET patient = ?, action = ?, is_reviewed = ?, urgency = ?, search = ?
            WHERE id = ?""",
            (*values, " ".join(words).casefold(), case_id),
        )
        return case

    def _case(self, db: sqlite3.Connection, case_id: int) -> StoredCase:
        for case in self._load(db, [case_id], with_slices=True):
            return case
        raise NoSuchCaseError("This case has been deleted.")

    def _cases_of(self, db: sqlite3.Connection, patient: str) -> list[StoredCase]:
        found = db.execute("SELECT id FROM cases WHERE patient = ?", (patient,))
        return self._load(db, [case_id for (case_id,) in found])

    def _load(
        self, db: sqlite3.Connection, ids: Iterable[int], with_slices: bool = False
    ) -> list[StoredCase]:
        order = list(ids)
        listed, readings = (json.dumps(order),), defaultdict(list)
        query = f"SELECT * FROM readings WHERE case_id {_IN_LIST} ORDER BY id"
        for id, case_id, model, labels, refer, note, reader, time, is_outdated in db.execute(
            query, listed
        ):
            reading = Reading(scale=self._scale(db, model), labels=json.loads(labels), note=note)
            readings[case_id, is_outdated].append(
                replace(reading, id=id, refer=bool(refer), reader=reader, time=time)
            )
        columns = "id, file, version, received, answer, " + ("slices" if with_slices else "'[]'")
        query, cases = f"SELECT {columns} FROM cases WHERE id {_IN_LIST}", {}
        for id, file, version, received, answer, slices in db.execute(query, listed).fetchall():
            row = self._from_json(db, json.loads(answer))
            cases[id] = StoredCase(
                id=id,
                file=file,
                version=version,
                received=received,
                answer=row,
                scale=self._scale(db, row.model) if row.model else None,
                slices=[self._from_json(db, one) for one in json.loads(slices)],
                readings=readings[id, False],
                outdated_readings=readings[id, True],
            )
        return [cases[id] for id in order if id in cases]

    def _scale(self, db: sqlite3.Connection, model: str) -> Scale:
        if model not in self._scales:
            query = "SELECT modality, tasks FROM models WHERE name = ?"
            if not (found := db.execute(query, (model,)).fetchone()):
                raise RetifuseError(f"The workspace knows no model {model!r}.")
            tasks = tuple(map(Task.model_validate, json.loads(found[1])))
            self._scales[model] = Scale(model, found[0], tasks)
        return self._scales[model]

    def _from_json(self, db: sqlite3.Connection, content: dict[str, Any]) -> Prediction:
        tasks = self._scale(db, content["model"]).questions if content["results"] else ()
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


def _as_json(row: Prediction) -> dict[str, Any]:
    """The fields are listed here, since they are part of the schema."""
    return {
        **{name: getattr(row.case, name) for name in _CASE_FIELDS},
        **{name: getattr(row, name) for name in _ANSWER_FIELDS},
        "path": row.case.path.name,
        "flags": row.flags,
        "results": {name: [one.label, one.probabilities] for name, one in row.results.items()},
    }


def _save_case(
    db: sqlite3.Connection,
    file: str,
    position: int,
    answer: Prediction,
    slices: Sequence[Prediction],
) -> int:
    """Inserts or updates it, and returns its id."""
    texts = json.dumps(_as_json(answer)), json.dumps(list(map(_as_json, slices)))
    ((case_id,),) = db.execute(
        """INSERT INTO cases (file, position, received, answer, slices) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (file, position)
        DO UPDATE SET answer = excluded.answer, slices = excluded.slices RETURNING id""",
        (file, position, _now(), *texts),
    )
    return int(case_id)


def _is_used(db: sqlite3.Connection, file: str) -> bool:
    query = "SELECT 1 FROM cases WHERE file = ? UNION SELECT 1 FROM series_files WHERE file = ?"
    return bool(db.execute(query, (file, file)).fetchone())


def _as_named(row: Prediction, first: Prediction) -> Prediction:
    """A new answer, with the name and the patient under which the file was first added."""
    return replace(row, case=replace(first.case, frame=row.frame))


def _only_from(model: str, row: Prediction) -> Prediction:
    """Removes another model's answer, since the slices of a volume must share their classes."""
    if not row.results or row.model == model:
        return row
    reason = "another model answered this slice; add it again"
    unanswered = replace(row, results={}, counts={}, referable=None, model=model)
    return replace(unanswered, status="rejected", action="retake", reason=reason)


def _conflict(latest: Reading) -> ReadingConflictError:
    return ReadingConflictError(
        f"{latest.reader} has meanwhile read this case as {latest.title}. Nothing was changed."
    )


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
