"""The standard scales and their spellings. No other module knows a class by its name."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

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
NEOVASCULARISATION, OEDEMA, DRUSEN = "CNV", "DME", "DRUSEN"
OTHER_DISEASE = "other_disease"
UNGRADABLE = "UNGRADABLE"

_HEALTHY = (
    "normal",
    "healthy",
    "control",
    "no_disease",
    "no_dr",
    "no_dme",
)  # in order of preference
_YES_OR_NO = {
    **dict.fromkeys("0 false no n absent negative neg m0".split(), ABSENT),
    **dict.fromkeys("1 true yes y present positive pos m1".split(), PRESENT),
}
# Patterns for each DR grade's wording, after the words in `_DR_FILLERS` are removed.
_DR_WORDINGS = {
    "NO_DR": "no|non|none|nil|normal|healthy|absent|no abnormalit(y|ies)",
    "MILD": "mild( npdr)?",
    "MODERATE": "mod(erate)?( npdr)?",
    "SEVERE": "(very )?sev(ere)?( npdr)?",
    "PDR": "((early|high risk|advanced) )?pdr",
    "NPDR": "npdr",
}
_DR_FILLERS = "dr diabetic retinopathy apparent visible signs of grade level icdr".split()
_NAMES_DR = re.compile(r"retinopath|proliferat|(?<![a-z])(no|n?p|ic)?dr(?![a-z])")
_NEUTRAL_HEADING = re.compile(  # it says who graded which eye, but not for what
    "(label|class|diagnosis|grade|grading|level|stage|severity|score|category|target|result|ground"
    "|truth|true|gt|final|consensus|adjudicated|reference|gold|standard|grader|reader|rater|expert"
    "|left|right|re|le|od|os|worst|worse|eye|image|id|of|s|dr|icdr|etdr)*"
)
_OTHER_DISEASE = re.compile(
    r"edema|maculopathy|glaucoma|cataract|drusen|myopi|hypertens|prematur|other.disease"
    r"|degenerat|sickle|(?<![a-z])(dme|dmo|csme|ar?md|rop|areds|locs)(?![a-z])"
)
_SEVERITIES = {
    **dict.fromkeys(("none", "no", "normal", "absent", "healthy"), 0),
    **{word: rank for rank, word in enumerate(("minimal", "mild", "moderate", "severe"), 1)},
}
# R0 to R4 and M0 to M2 are the UK screening grades. R3S is stable, and R3A active.
_NUMBERED = re.compile(r"(?P<scale>r|m|grade|stage|level)_?(?P<number>\d)(?P<kind>[as]?)")
_FIRST_REFERRED_R_GRADE = 2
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
    """Return the task that these class names imply.

    It is ordinal if the names form a known scale. Otherwise it is categorical, and a class with a
    name such as `healthy` is the normal one.
    """
    classes = tuple(classes)
    for scale in (DR_GRADES, DR_STAGES):
        is_part = classes == tuple(label for label in scale.classes if label in classes)
        if is_part and len(classes) > 2 and classes[0] in scale.normal:
            return _part_of(scale, classes)
    if classes == BINARY_CLASSES:
        return binary_task(name)
    normal = tuple(label for key in _HEALTHY for label in classes if name_key(label) == key)[:1]
    if len(classes) == 2 and not normal:
        normal = tuple(filter(_denies_disease, classes))[:1]
    is_oct = set(classes) <= set(OCT_CLASSES.classes)
    task = Task(
        name=name,
        kind="categorical",
        classes=classes,
        normal=normal,
        referred=tuple(label for label in classes if normal and label not in normal),
        urgency=tuple(label for label in OCT_CLASSES.urgency if is_oct and label in classes),
    )
    if not (order := stated_order(classes)):
        return task
    r_grades = [label for label in order if re.match(r"r_?\d", name_key(label))]
    referred = (label for label in r_grades if _rank(label)[1] >= _FIRST_REFERRED_R_GRADE)
    return task.with_order(order, next(referred, None))


def stated_order(classes: Collection[str]) -> tuple[str, ...]:
    """Return the classes mildest first if their names give an order, as `R0` to `R3` do."""
    ranks = {_rank(name): name for name in classes}
    scales = {scale for scale, _ in ranks}
    is_one_scale = len(scales) == 1 and "" not in scales and len(ranks) == len(classes) > 1
    if not is_one_scale or min(ranks)[1] != 0:
        return ()
    return tuple(ranks[rank] for rank in sorted(ranks))


def _rank(name: str) -> tuple[str, float]:
    """Return the scale that a name belongs to, and its position on that scale."""
    if match := _NUMBERED.fullmatch(key := name_key(name)):
        return match["scale"], int(match["number"]) + {"": 0, "s": 0.1, "a": 0.2}[match["kind"]]
    return ("severity", _SEVERITIES[key]) if key in _SEVERITIES else ("", 0)


def _part_of(scale: Task, names: Collection[str | None]) -> Task:
    classes = tuple(name for name in scale.classes if name in names)
    return scale.model_copy(
        update={
            "classes": classes,
            "normal": tuple(name for name in scale.normal if name in names),
            "referred": tuple(name for name in scale.referred if name in names) or classes[-1:],
            "stages": tuple(filter(None, map(scale.stage_of, classes))),
        }
    )


def binary_task(name: str) -> Task:
    return Task(
        name=name, kind="binary", classes=BINARY_CLASSES, normal=(ABSENT,), referred=(PRESENT,)
    )


def yes_or_no(label: str) -> str | None:
    """Return the binary class that a label such as `yes` or `0` means, or None."""
    return _YES_OR_NO.get(name_key(label))


@lru_cache(maxsize=4096)
def dr_name(label: str) -> str | None:
    """Return the standard name of a DR grade or stage, however it is written.

    If a label has both a number and words, the words decide, because some scales count from 1.
    """
    text = re.sub(r"non[\W_]*proliferative", "npdr", name_key(label))
    text = re.sub("proliferat(iv)?e", "pdr", text)
    text = re.sub(r"(?<=[a-z])(?=\d|dr$)(?<!p)(?<!ic)", " ", text)  # NoDR, Grade2
    words = re.findall(r"^-|[^\s_:=.,()\[\]\u2013\u2014-]+", text)
    numbers = [word for word in words if word.isdecimal()]
    rest = dict.fromkeys(word for word in words if word not in (*numbers, *_DR_FILLERS))
    if len(numbers) > 1 or not (rest or numbers):
        return None
    if not rest:
        return dict(zip("01234", DR_GRADES.classes, strict=True)).get(numbers[0])
    wording = " ".join(rest)
    return next((name for name, form in _DR_WORDINGS.items() if re.fullmatch(form, wording)), None)


def dr_scale(labels: Collection[str], preferred: Task = DR_GRADES) -> Task:
    """Return the three DR stages if a label is NPDR, and otherwise the preferred scale."""
    return DR_STAGES if "NPDR" in map(dr_name, labels) else preferred


def dr_task(labels: Collection[str], heading: str = "", preferred: Task = DR_GRADES) -> Task | None:
    """Return the DR task that the labels belong to, or None.

    The labels must span the whole scale, or they or their heading must name DR in words. The bare
    numbers 0 to 3 could belong to any scale, and so could 0 to 4 under an unknown heading.
    """
    names, scale = {dr_name(label) for label in labels}, dr_scale(labels, preferred)
    if None in names or names_another_finding(heading):
        return None
    worded = [key for key in map(name_key, labels) if not key.isdigit()]
    is_named = _NAMES_DR.search(" ".join([*worded, heading.casefold()]))
    if {"NO_DR", "PDR"} < names:
        return scale if is_named or _is_neutral(heading) else None
    has_spellings = len(set(map(name_key, labels))) > len(names)
    if worded and is_named and (len(names) > 2 or has_spellings):
        return _part_of(scale, {match_class(label, scale) for label in labels})
    return None


def _is_neutral(heading: str) -> bool:
    """Return true for `level`, `Grader B` and `RE grade (0-4)`, but not for `Scheie grade`."""
    words = re.findall(r"[^\W\d_]{2,}", re.sub(r"[(\[]\d.*", "", heading.casefold()))
    return bool(_NEUTRAL_HEADING.fullmatch("".join(words)))


def names_dr(heading: str) -> bool:
    return bool(_NAMES_DR.search(heading.casefold())) and not names_another_finding(heading)


def names_a_disease(heading: str) -> bool:
    return names_dr(heading) or bool(_OTHER_DISEASE.search(heading.casefold()))


def names_another_finding(heading: str) -> bool:
    """Return whether a column with this heading grades something other than DR."""
    return bool(_OTHER_DISEASE.search(heading.casefold())) or "quality" in heading.casefold()


def names_health(heading: str) -> bool:
    """Return whether `yes` is the good answer under this heading, as under `healthy`."""
    key = name_key(heading).removeprefix("is_")
    return key in (*_HEALTHY, "gradable", "gradeable") or _denies_disease(key)


def _denies_disease(name: str) -> bool:
    """Return true for `No glaucoma` and `non-referable`, but not for `Non-proliferative DR`."""
    key = name_key(name)
    if re.fullmatch(r"no[nt]?_?referable(_dr)?|disease_free", key):
        return True
    denied = re.fullmatch(r"(?:no|without)_(?!of_)(.+)|(.+)_free", key)
    return bool(denied and names_a_disease(denied[1] or denied[2]))


def says_absent(label: str) -> bool:
    return yes_or_no(label) == ABSENT or name_key(label) in ("none", "nil")


def names_oedema(task_name: str) -> bool:
    return bool(re.search(r"edema|maculopathy|(?<![a-z])(dme|dmo|csme)", task_name.casefold()))


def is_standard_class(name: str) -> bool:
    return any(match_class(name, scale) for scale in SCALES)


def is_ungradable(label: str) -> bool:
    forms = r"(un|no[nt]_?)(grade?|assess)able|u/g"
    return bool(re.fullmatch(rf"(\d[\W_]+)?({forms})", name_key(label)))


def match_class(label: str, task: Task) -> str | None:
    """Return the class that a label means, or None. With three DR classes, 1 to 3 are NPDR."""
    key = name_key(label)
    for name in task.classes:
        if name_key(name) == key:
            return name
    if task.kind == "binary":
        finding = name_key(task.name)
        return yes_or_no(label) or {finding: PRESENT, f"no_{finding}": ABSENT}.get(key)
    if task.preset != "dr" or not (grade := dr_name(label)):
        return None
    stage = DR_GRADES.stage_of(grade) if grade in DR_GRADES.classes else grade
    return next((name for name in (grade, stage) if name in task.classes), None)


def display_name(name: str, task: Task | None = None) -> str:
    """Return a readable name for a class of `task`, or for a task."""
    if task and task.preset == "dr" and name in _DR_DISPLAY_NAMES:
        return _DR_DISPLAY_NAMES[name]
    words = name.replace("_", " ")
    return _DISPLAY_NAMES.get(name_key(name), words.capitalize() if words.islower() else words)


def covered_by(label: str, task: Task) -> list[str]:
    """Return the task's classes that a broader label, such as `AMD`, includes."""
    wet, dry = ("CNV",), ("DRUSEN",)
    terms = {"amd": wet + dry, "armd": wet + dry, "wet_amd": wet, "namd": wet, "dry_amd": dry}
    return [name for name in terms.get(name_key(label), ()) if name in task.classes]


def snomed_code(task: Task, label: str) -> tuple[str, str] | None:
    """Return the SNOMED CT code of a finding and its meaning, or None."""
    finding = task.name if task.kind == "binary" and label == PRESENT else label
    if name_key(finding) == name_key(OEDEMA):
        return _OEDEMA_CODE
    return _DR_CODES.get(label) if task.preset == "dr" else None
