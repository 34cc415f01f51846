"""Which column of a label table holds what."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from retifuse.images.scan import parse_eye
from retifuse.tasks import MASK_PREFIX, name_key

NONE = "none"  # in place of a heading: go without that column
Places = dict[str, int]  # by role

_USUAL = {  # in order of preference
    "image": "image image_name image_path image_id id_code filename file_name file path "
    "image_file photo photograph",
    "label": "label class diagnosis retinopathy_grade dr_grade grade level dr",
    "patient": "patient patient_id patientid subject subject_id",
    "eye": "eye laterality",
    "split": "split subset partition set",
    "source": "source",
}
USUAL_LABELS = tuple(_USUAL["label"].split())
_PATIENT_HEADINGS = (  # without separators, in order of preference
    r"(patient|pat|pt|subject|subj|participant|person)(id|no|nr|num|number|code|identifier)?",
    r"(hospital|hosp|unit|nhs|chart|medicalrecord)(no|nr|num|number)|mrn|pid",
)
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

    `"none"` goes without a patient or eye column, or without the data's own split.
    """

    image: str | None = None
    label: str | Sequence[str] | None = None  # one for each task, the main one first
    patient: str | None = None
    eye: str | None = None
    split: str | None = None
    others: tuple[str, ...] = ()  # further columns to read, such as a site

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label or ())


@dataclass(frozen=True)
class WantedColumns(Columns):
    """The user's headings, with those that the tasks of a recipe or a model bring."""

    label: str | None = None
    source: str | None = None
    main_task: str = "label"
    label_choices: tuple[str, ...] = USUAL_LABELS  # tried in turn, if `label` is not given
    targets: Mapping[str, str] = field(default_factory=dict)  # further headings, by target
    all_masks: bool = False  # also every column headed `mask_<class>`

    def by_role(self) -> dict[str, str | None]:
        """Less the roles to go without."""
        return {role: heading for role in _USUAL if (heading := getattr(self, role)) != NONE}


def find_places(header: Sequence[str], columns: WantedColumns) -> Places:
    keys, named = [name_key(cell) for cell in header], columns.by_role()
    claimed = {
        name_key(heading) for heading in (*named.values(), *columns.targets.values()) if heading
    }
    places = {}
    for role, heading in named.items():
        usual = list(columns.label_choices) if role == "label" else _USUAL[role].split()
        for pattern in _PATIENT_HEADINGS if role == "patient" else ():
            usual += [key for key in keys if re.fullmatch(pattern, re.sub(r"[\W_]", "", key))]
        wanted = [name_key(heading)] if heading else [key for key in usual if key not in claimed]
        if found := [keys.index(key) for key in wanted if key in keys]:
            places[role] = found[0]
    return places


def target_places(header: Sequence[str], columns: WantedColumns) -> Places:
    """Of the further tasks and masks that the table has."""
    places = {name_key(cell): at for at, cell in enumerate(header)}
    wanted = {target: name_key(heading) for target, heading in columns.targets.items()}
    wanted |= {key: key for key in places if columns.all_masks and key.startswith(MASK_PREFIX)}
    return {target: places[key] for target, key in wanted.items() if key in places}


def readings(header: Sequence[str], columns: WantedColumns) -> dict[str, list[str]]:
    """The header by eye, if each eye has its own columns; else under ""; empty if it is none."""

    def is_header(line: Sequence[str]) -> bool:
        places = find_places(line, columns)
        return "image" in places and ("label" in places or bool(target_places(line, columns)))

    if is_header(header):
        return {"": list(header)}
    by_eye = {eye: [_for_eye(cell, eye) for cell in header] for eye in ("right", "left")}
    return by_eye if all(map(is_header, by_eye.values())) else {}


def label_rivals(header: Sequence[str], columns: WantedColumns) -> list[str]:
    """Headings of which any could be the labels'."""
    keys = [name_key(cell) for cell in header]
    taken = {"dr", *map(name_key, columns.targets.values())}
    rivals = [
        key for key in dict.fromkeys(keys) if key in columns.label_choices and key not in taken
    ]
    return rivals if len(rivals) > 1 and columns.label_choices[0] not in keys else []


def may_name_patients(heading: str, values: Iterable[str]) -> bool:
    """Whether it is headed like an id, and its values repeat, but only a few times each."""
    key = name_key(heading)
    is_an_id = _MAY_NAME_SOMEONE.search(key) and not _NAMES_SOMETHING_ELSE.search(key)
    if not (is_an_id or _NAMES_SOMEONE.search(key)):
        return False
    filled = [value for value in values if value]
    return max(5, len(filled) / 30) <= len(set(filled)) < len(filled)


def _for_eye(heading: str, eye: str) -> str:
    """`RE grade` is `grade` to the right eye, and nothing to the left."""
    words = re.findall(r"[^\W_]+", heading)
    sides = {parse_eye(word) for word in words} - {""}
    if not sides:
        return heading
    rest = (word for word in words if not parse_eye(word) and word.casefold() != "eye")
    return " ".join(rest) if sides == {eye} else ""
