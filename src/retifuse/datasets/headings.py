"""Which column of a label table holds what."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from retifuse.tasks import MASK_PREFIX, name_key

NONE = "none"  # given in place of a heading, it means that the column is not used
Places = dict[str, int]  # column indices by role

USUAL_LABELS = (
    *"label class diagnosis retinopathy_grade dr_grade grade level dr".split(),
    *"dr_level dr_stage retinopathy icdr icdr_grade".split(),
)
_OCCASIONS = "visit|exam|examination|study|acquisition|scan|image|imaging|photo|capture|screening"
_USUAL = {  # patterns for a heading's `plain_key`, in order of preference
    "image": "image imagename imagepath imageid idcode filename file path imagefile photo "
    "photograph filepath (image|img|photo|fundus)(image|photo)?(file)?(name|path|id)?",
    "label": "",
    "patient": "patient patientid subject subjectid "
    "(patient|pat|pt|subject|subj|participant|person)(id|no|nr|num|number|code|identifier)? "
    "(hospital|hosp|unit|nhs|chart|medicalrecord)(no|nr|num|number)|mrn|pid",
    "eye": "eye laterality (which|image|imaged)?(eye|laterality|side){1,2} "
    "(eye|laterality|side)?(lr|rl|odos|osod|rele|lere|left(or)?right|right(or)?left)(eye)?",
    "date": f"date(time|taken)? ({_OCCASIONS})date(time)?|date(of)?({_OCCASIONS})",
    "split": "split subset partition set",
    "source": "source",
}
_IN_BRACKETS = re.compile(r"[(\[][^()\[\]]*[)\]]")
_LEGEND = re.compile(r"[/=,]|\w ?[-\u2013] ?\w| or |icdr|yy", re.IGNORECASE)
_NAMES_SOMEONE = re.compile(
    r"(pat(?!h)|subject|participant).*(id|name|no|nr|num|number|code|hash|key)$"
    r"|(^|_)(anon|pseudo)|^(file|clinic)_(no|nr|number)$"
)
_MAY_NAME_SOMEONE = re.compile(
    r"(^|_)(id|no|nr|num|number|code|ref|case|(sur)?name|initials)(_|$)|#|(case|study)id"
)
_NAMES_SOMETHING_ELSE = re.compile(
    "site|cent|clinic|hospital_name|device|camera|grade|reader|visit|slice|frame|scan|image|file"
    "|class|label|diag|icd|fold"
)


@dataclass(frozen=True)
class Columns:
    """The headings of a table's columns, where they are not the usual ones.

    Give `"none"` to use no patient, eye or date column, or to ignore the data's own split.
    """

    image: str | None = None
    label: str | Sequence[str] | None = None  # one for each task, the main one first
    patient: str | None = None
    eye: str | None = None
    split: str | None = None
    others: tuple[str, ...] = ()  # further columns to read, such as a site
    date: str | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or ())


@dataclass(frozen=True)
class WantedColumns(Columns):
    """The user's headings, together with those that the tasks of a recipe or model need."""

    label: str | None = None
    source: str | None = None
    main_task: str = "label"
    label_choices: tuple[str, ...] = USUAL_LABELS  # tried in turn, if `label` is not given
    targets: Mapping[str, str] = field(default_factory=dict)  # further headings, by target
    all_masks: bool = False  # also every column headed `mask_<class>`

    def by_role(self) -> dict[str, str | None]:
        """Return the heading of each role, omitting the roles set to `none`."""
        return {role: heading for role in _USUAL if (heading := getattr(self, role)) != NONE}


def without_legend(heading: str) -> str:
    """Remove a note on how to fill in the column, as in `Eye (L/R)` or `Grade (0-4)`."""
    return _IN_BRACKETS.sub(lambda note: "" if _LEGEND.search(note[0]) else note[0], heading)


@lru_cache(maxsize=4096)
def plain_key(heading: str) -> str:
    """Return a key that is equal for `Patient ID`, `patient_id`, `PatientID` and `Patient ID:`."""
    return re.sub(r"[-_.#/():*]", "", name_key(without_legend(heading)))


def places_of(header: Sequence[str], heading: str) -> list[int]:
    """Return the columns with this heading, or else those that differ only in punctuation."""
    for key in (name_key, plain_key):
        if found := [at for at, cell in enumerate(header) if cell and key(cell) == key(heading)]:
            return found
    return []


def find_places(header: Sequence[str], columns: WantedColumns) -> Places:
    """Return the column index of each role, by the user's heading or else by a usual one."""
    named = columns.by_role()
    wanted = filter(None, (*named.values(), *columns.targets.values()))
    claimed = {at for heading in wanted for at in places_of(header, heading)}
    free = ["" if at in claimed else cell for at, cell in enumerate(header)]
    keys, places = [(at, plain_key(cell)) for at, cell in enumerate(free) if cell], {}
    for role, heading in named.items():
        if heading:
            found = places_of(header, heading)
        elif role == "label":
            found = [at for choice in columns.label_choices for at in places_of(free, choice)]
        else:
            patterns = _USUAL[role].split()
            found = [at for pattern in patterns for at, key in keys if re.fullmatch(pattern, key)]
        if found:
            places[role] = found[0]
    return places


def target_headings(header: Sequence[str], columns: WantedColumns) -> dict[str, str]:
    """Return the headings of the further tasks and masks that the table has."""
    keys = map(name_key, header) if columns.all_masks else ()
    wanted = {**columns.targets, **{key: key for key in keys if key.startswith(MASK_PREFIX)}}
    return {target: heading for target, heading in wanted.items() if places_of(header, heading)}


def is_header(line: Sequence[str], columns: WantedColumns) -> bool:
    places = find_places(line, columns)
    has_labels = "label" in places or columns.label == NONE or bool(target_headings(line, columns))
    return "image" in places and has_labels


def is_label_choice(heading: str, columns: WantedColumns) -> bool:
    """Return whether this could be the main label column, if the user has named none."""
    key, claimed = plain_key(heading), map(plain_key, columns.targets.values())
    return not columns.label and key in map(plain_key, columns.label_choices) and key not in claimed


def may_name_patients(heading: str, values: Iterable[str]) -> bool:
    """Return whether a column looks like patient ids: by its heading, and by few repeats."""
    key = name_key(heading)
    is_an_id = _MAY_NAME_SOMEONE.search(key) and not _NAMES_SOMETHING_ELSE.search(key)
    if not (is_an_id or _NAMES_SOMEONE.search(key)):
        return False
    filled = [value for value in values if value]
    return max(5, len(filled) / 30) <= len(set(filled)) < len(filled)
