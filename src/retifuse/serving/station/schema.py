"""The tables of a workspace's database. Each version adds to the one before."""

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
MIGRATIONS = (_VERSION_1, _VERSION_2)
SCHEMA_VERSION = len(MIGRATIONS)
