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
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from platformdirs import user_data_path

from retifuse.errors import RetifuseError
from retifuse.files import PARTIAL_SUFFIX, replacing, sync_folder
from retifuse.inference.predictions import Prediction
from retifuse.inference.series import series_key
from retifuse.models.classifier import Classifier
from retifuse.serving.station.cases import Reading, Scale, StoredCase
from retifuse.serving.station.records import IN_LIST, Records, now
from retifuse.serving.station.schema import MIGRATIONS, SCHEMA_VERSION
from retifuse.serving.station.series_cases import add_to_series, join_into_cases

DATABASE_FILE = "workspace.sqlite3"
_PRAGMAS = "PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON"
_OWN_FILE = re.compile(rf"\.?[0-9a-f]{{64}}({re.escape(PARTIAL_SUFFIX)})?")
_LOCK_SECONDS = 60


class WorkspaceError(RetifuseError):
    """The folder or its database cannot be used just now."""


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
            return db.scale(model)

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
            is_new = not db.is_used(file)
            if not (self._images / file).is_file():
                with replacing(self._images / file) as scratch:
                    scratch.touch(mode=0o600)
                    shutil.copyfile(source, scratch)
                sync_folder(self._images)
            if key := series_key(rows):
                ids = [add_to_series(db, json.dumps(key), file, rows[0], is_complete)]
            else:
                ids = db.add_cases(file, rows)
            return [db.reindex(case_id) for case_id in ids], is_new

    def complete_series(self, ids: Iterable[int]) -> None:
        """Notes that all files of these cases have arrived, so that they can be cleared."""
        query = f"SELECT series, file FROM series_files WHERE case_id {IN_LIST} GROUP BY case_id"
        with self._transaction() as db:
            found = db.execute(query, (json.dumps(list(ids)),)).fetchall()
        for series, file in found:
            with self._transaction("IMMEDIATE") as db:
                if db.is_used(file):  # it may have been deleted meanwhile
                    db.reindex(join_into_cases(db, series, file, is_complete=True))

    def case(self, case_id: int) -> StoredCase:
        with self._transaction() as db:
            return db.case(case_id)

    def cases(self, ids: Iterable[int], *, with_slices: bool = False) -> list[StoredCase]:
        """The cases with these ids that still exist, in the order given."""
        with self._transaction() as db:
            return db.load(ids, with_slices)

    def record(
        self, case_id: int, reading: Reading, replaces: int | None, version: int | None = None
    ) -> StoredCase:
        """`replaces` and `version` are the latest reading and the pictures that the reader saw."""
        reading.check()
        with self._transaction("IMMEDIATE") as db:
            case = db.case(case_id)
            if version not in (None, case.version):
                raise ReadingConflictError("More slices have arrived. Read this case again.")
            if case.reading == reading:  # sent again, as after a lost response
                return case
            if case.reading and case.reading.id != replaces:
                raise _conflict(case.reading)
            values = (case_id, reading.scale.model, json.dumps(reading.labels), reading.refer)
            db.execute(
                "INSERT INTO readings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)",
                (*values, reading.note, reading.reader, now()),
            )
            return db.reindex(case_id)

    def undo(self, case_id: int, reading_id: int) -> StoredCase:
        """Takes back the latest reading, so that the one before it counts again."""
        with self._transaction("IMMEDIATE") as db:
            readings = db.case(case_id).readings
            if reading_id in [reading.id for reading in readings[:-1]]:
                raise _conflict(readings[-1])
            db.execute("DELETE FROM readings WHERE id = ? AND case_id = ?", (reading_id, case_id))
            return db.reindex(case_id)

    def delete(self, ids: Sequence[int]) -> int:
        """Deletes cases with their readings, and the files that no other case needs."""
        with self._transaction("IMMEDIATE") as db:
            query = f"DELETE FROM series_files WHERE case_id {IN_LIST} RETURNING file"
            slice_files = db.execute(query, (json.dumps(ids),)).fetchall()
            query = f"DELETE FROM cases WHERE id {IN_LIST} RETURNING file"
            files = db.execute(query, (json.dumps(ids),)).fetchall()
        self._remove_unused(file for (file,) in (*files, *slice_files))
        return len(files)

    def ids(self, wanted: Filter, *, skipped: Sequence[int] = (), limit: int = -1) -> list[int]:
        """The ids of the matching cases, the most urgent first."""
        where, values = wanted.sql()
        query = f"SELECT id FROM cases WHERE {where} AND id NOT {IN_LIST}"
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
            return [db.cases_of(key) for key, _ in found], found[0][1] if found else 0

    def same_patient(self, case: StoredCase) -> list[StoredCase]:
        with self._transaction() as db:
            return db.cases_of(case.patient_key)

    def cases_without_own_file(self) -> set[int]:
        """The cases that share their file with another case, and those of several files."""
        with self._transaction() as db:
            found = db.execute(
                """SELECT id FROM cases
                WHERE file IN (SELECT file FROM cases GROUP BY file HAVING COUNT(*) > 1)
                UNION SELECT case_id FROM series_files GROUP BY case_id HAVING COUNT(*) > 1"""
            )
            return {case_id for (case_id,) in found}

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

    def _check_schema(self, db: Records) -> None:
        ((version,),) = db.execute("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise RetifuseError(
                f"{self._database} has version {version}, and this retifuse reads up to "
                f"{SCHEMA_VERSION}. Upgrade retifuse."
            )
        if not version and any(self._images.glob("*")):
            raise sqlite3.DatabaseError(f"{DATABASE_FILE} is empty, but there are images")
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                db.execute(statement)

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[Records]:
        with self._reporting_faults():
            address = f"file:{quote(os.fsencode(self._database))}?mode=rw"  # never creates the file
            db = sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
            with closing(db):  # closing without a commit rolls back
                db.executescript(_PRAGMAS)
                db.execute(f"BEGIN {kind}")
                yield Records(db, self._scales)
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
                if not db.is_used(name):
                    (self._images / name).unlink(missing_ok=True)


def _conflict(latest: Reading) -> ReadingConflictError:
    return ReadingConflictError(
        f"{latest.reader} has meanwhile read this case as {latest.title}. Nothing was changed."
    )
