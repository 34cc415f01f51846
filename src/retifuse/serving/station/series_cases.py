"""Keeping the files of a DICOM series, which arrive one by one, in one case."""

import json
from collections import defaultdict
from dataclasses import replace

from retifuse.inference.predictions import Prediction
from retifuse.serving.series import join_files
from retifuse.serving.station.records import IN_LIST, Records, as_json, as_named


def add_to_series(db: Records, series: str, file: str, row: Prediction, is_complete: bool) -> int:
    """Returns the id of the case that the file now belongs to."""
    query = "SELECT series, answer, case_id FROM series_files WHERE file = ?"
    if known := db.execute(query, (file,)).fetchone():
        series, answer, case_id = known
        if db.case(case_id).reading:
            return int(case_id)
        row = as_named(row, db.from_json(json.loads(answer)))
    db.execute(
        """INSERT INTO series_files (file, series, answer) VALUES (?, ?, ?)
        ON CONFLICT (file) DO UPDATE SET answer = excluded.answer""",
        (file, series, json.dumps(as_json(row) | {"place": [row.series, row.position]})),
    )
    return join_into_cases(db, series, file, is_complete)


def join_into_cases(db: Records, series: str, file: str, is_complete: bool) -> int:
    """Makes the cases of a series agree with its files. Returns the id of this file's case."""
    query = "SELECT file, answer, case_id FROM series_files WHERE series = ? ORDER BY id"
    rows, old_ids, old_files = {}, {}, defaultdict(set)
    for name, answer, case_id in db.execute(query, (series,)).fetchall():
        rows[name], old_ids[name] = db.from_json(json.loads(answer)), case_id
        old_files[case_id].add(name)
    arrival = {name: at for at, name in enumerate(rows)}
    model = rows[file].model or max(row.model for row in rows.values())
    rows = {name: _only_from(model, row) for name, row in rows.items()}
    for own in join_files(rows, is_complete=is_complete):
        names = {row.case.path.name for row in own}
        first = min(names, key=arrival.__getitem__)  # so the case keeps its id as it grows
        has_changed = old_ids[first] is None or names != old_files[old_ids[first]]
        if file in names or has_changed:
            case_id = db.save_case(first, 0, own[-1], own[:-1])
            if has_changed:
                _assign_files(db, case_id, names)
            if file in names:
                found = case_id
            else:
                db.reindex(case_id)
    return int(found)


def _assign_files(db: Records, case_id: int, files: set[str]) -> None:
    """A reading was made without some of these slices, so it counts only if it refers."""
    values = (case_id, json.dumps(sorted(files)))
    merged = f"SELECT id FROM cases WHERE id != ?1 AND file {IN_LIST.replace('?', '?2')}"
    db.execute(f"UPDATE series_files SET case_id = ? WHERE file {IN_LIST}", values)
    db.execute(f"UPDATE readings SET case_id = ?1 WHERE case_id IN ({merged})", values)
    db.execute(f"DELETE FROM cases WHERE id IN ({merged})", values)
    db.execute("UPDATE cases SET version = version + 1 WHERE id = ?", (case_id,))
    reading = db.load([case_id])[0].reading
    standing = reading.id if reading and reading.action == "refer" else 0
    query = "UPDATE readings SET is_outdated = 1 WHERE case_id = ? AND id != ?"
    db.execute(query, (case_id, standing))


def _only_from(model: str, row: Prediction) -> Prediction:
    """Removes another model's answer, since the slices of a volume must share their classes."""
    if not row.results or row.model == model:
        return row
    reason = "another model answered this slice; add it again"
    unanswered = replace(row, results={}, counts={}, referable=None, model=model)
    return replace(unanswered, status="rejected", action="retake", reason=reason)
