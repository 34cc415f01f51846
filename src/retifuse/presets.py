"""The standard scales and their spellings. No other module knows a class by its name."""

import re
from collections.abc import Collection, Sequence

from retifuse.tasks import ABSENT, BINARY_CLASSES, PRESENT, Task, name_key

DR_GRADES = Task(
    name="dr",
    kind="ordinal",
    preset="dr",
    classes=("NO_DR", "MILD", "MODERATE", "SEVERE", "PDR"),
    normal=("NO_DR",),
    referred=("MODERATE", "SEVERE", "PDR"),
    stages=("NO_DR", "NPDR", "NPDR", "NPDR", "PDR"),
)
DR_STAGES = Task(
    name="dr",
    kind="ordinal",
    preset="dr",
    classes=("NO_DR", "NPDR", "PDR"),
    normal=("NO_DR",),
    referred=("NPDR", "PDR"),
)
OCT_CLASSES = Task(
    name="label",
    kind="categorical",
    classes=("CNV", "DME", "DRUSEN", "NORMAL"),
    normal=("NORMAL",),
    referred=("CNV", "DME", "DRUSEN"),
    urgency=("NORMAL", "DRUSEN", "DME", "CNV"),
)
SCALES = (OCT_CLASSES, DR_GRADES, DR_STAGES)
OEDEMA, DRUSEN = "DME", "DRUSEN"
OTHER_DISEASE = "other_disease"
UNGRADABLE = "UNGRADABLE"

_HEALTHY = ("normal", "no_dr", "no_dme", "healthy", "control", "no_disease")
_YES_OR_NO = {
    **dict.fromkeys("0 false no n absent negative neg".split(), ABSENT),
    **dict.fromkeys("1 true yes y present positive pos".split(), PRESENT),
}
_DR_SPELLINGS = {
    spelling: name
    for name, spellings in {
        "NO_DR": "0 no_dr nodr normal healthy no_apparent_dr",
        "MILD": "1 mild mild_dr mild_npdr",
        "MODERATE": "2 moderate moderate_dr moderate_npdr mod mod_dr mod_npdr",
        "SEVERE": "3 severe severe_dr severe_npdr",
        "PDR": "4 pdr proliferative proliferative_dr proliferate_dr",
        "NPDR": "npdr",
    }.items()
    for spelling in spellings.split()
}
_OTHER_FINDING = re.compile(
    r"edema|maculopathy|glaucoma|cataract|drusen|myopi|hypertens|quality"
    r"|(?<![a-z])(dme|dmo|csme|amd|rop)(?![a-z])"
)
_DR_CODES = {
    "MILD": ("312903003", "Mild nonproliferative diabetic retinopathy"),
    "MODERATE": ("312904009", "Moderate nonproliferative diabetic retinopathy"),
    "SEVERE": ("312905005", "Severe nonproliferative diabetic retinopathy"),
    "PDR": ("59276001", "Proliferative diabetic retinopathy"),
}
_DISPLAY_NAMES = {
    "no_dr": "No DR",
    "npdr": "NPDR",
    "pdr": "Proliferative DR",
    "dr": "Diabetic retinopathy",
    "dme": "Macular oedema",
    "cnv": "CNV",
    "drusen": "Drusen",
    "normal": "Normal",
    "ungradable": "Ungradable",
    ABSENT: "Absent",
    PRESENT: "Present",
}
_DR_DISPLAY_NAMES = {"MILD": "Mild NPDR", "MODERATE": "Moderate NPDR", "SEVERE": "Severe NPDR"}
_OEDEMA_CODE = ("312912001", "Diabetic macular edema")


def task_for(classes: Sequence[str], name: str = "label") -> Task:
    """A standard scale if the classes are one; else unordered, with any class named as healthy."""
    classes = tuple(classes)
    for scale in (DR_GRADES, DR_STAGES):
        if classes == scale.classes:
            return scale
    if classes == BINARY_CLASSES:
        return binary_task(name)
    normal = tuple(one for one in classes if name_key(one) in _HEALTHY)[:1]
    is_oct = set(classes) <= set(OCT_CLASSES.classes)
    return Task(
        name=name,
        kind="categorical",
        classes=classes,
        normal=normal,
        referred=tuple(one for one in classes if normal and one not in normal),
        urgency=tuple(one for one in OCT_CLASSES.urgency if is_oct and one in classes),
    )


def binary_task(name: str) -> Task:
    return Task(
        name=name, kind="binary", classes=BINARY_CLASSES, normal=(ABSENT,), referred=(PRESENT,)
    )


def yes_or_no(label: str) -> str | None:
    """The class of a binary task that a label means."""
    return _YES_OR_NO.get(name_key(label))


def dr_name(label: str) -> str | None:
    """The standard name of a DR grade or stage, however it is written."""
    return _DR_SPELLINGS.get(re.sub("(diabetic_)?retinopathy$", "dr", name_key(label)))


def dr_scale(labels: Collection[str], preferred: Task = DR_GRADES) -> Task:
    """The preferred scale, unless the labels are stages already."""
    return DR_STAGES if "NPDR" in map(dr_name, labels) else preferred


def are_dr_labels(labels: Collection[str]) -> bool:
    """Whether labels span the DR scale. Bare 0, 1, 2 could be any three classes, so do not."""
    names = {dr_name(label) for label in labels}
    return None not in names and {"NO_DR", "PDR"} < names


def names_another_finding(heading: str) -> bool:
    """Whether a column with this heading grades something other than DR."""
    return bool(_OTHER_FINDING.search(heading.casefold()))


def names_oedema(task_name: str) -> bool:
    return bool(re.search(r"edema|maculopathy|(?<![a-z])(dme|dmo|csme)", task_name.casefold()))


def is_standard_class(name: str) -> bool:
    return any(match_class(name, scale) for scale in SCALES)


def is_ungradable(label: str) -> bool:
    return name_key(label) in ("ungradable", "ungradeable", "u/g")


def match_class(label: str, task: Task) -> str | None:
    """The class that a label means. Grades 1 to 3 are NPDR to a three-class DR model."""
    for name in task.classes:
        if name_key(name) == name_key(label):
            return name
    if task.kind == "binary":
        return yes_or_no(label)
    if task.preset != "dr" or not (grade := dr_name(label)):
        return None
    if grade in task.classes:
        return grade
    return DR_GRADES.stage_of(grade) if grade in DR_GRADES.classes else None


def display_name(name: str, task: Task | None = None) -> str:
    """A class of `task`, or a task's own name, in words for a reader."""
    if task and task.preset == "dr" and name in _DR_DISPLAY_NAMES:
        return _DR_DISPLAY_NAMES[name]
    words = name.replace("_", " ")
    return _DISPLAY_NAMES.get(name_key(name), words.capitalize() if words.islower() else words)


def snomed_code(task: Task, label: str) -> tuple[str, str] | None:
    """The SNOMED CT code of a finding, and its meaning."""
    finding = task.name if task.kind == "binary" and label == PRESENT else label
    if name_key(finding) == name_key(OEDEMA):
        return _OEDEMA_CODE
    return _DR_CODES.get(label) if task.preset == "dr" else None
