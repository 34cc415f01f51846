"""Class names: the standard ones, and when two spellings mean the same class."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache

OCT_CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
DR_GRADES = ("NO_DR", "MILD", "MODERATE", "SEVERE", "PDR")
DR_STAGES = ("NO_DR", "NPDR", "PDR")
FIRST_REFERABLE_GRADE = 2
UNGRADABLE = "UNGRADABLE"

_HEALTHY = ("normal", "no_dr", "no_dme", "healthy", "control", "no_disease")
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


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Equal for `No DR`, `no-dr` and `NO_DR`, and for `2` and `2.0`; not for `DR+` and `DR-`."""
    text = unicodedata.normalize("NFKC", name).strip().casefold()
    if re.fullmatch(r"\d{1,6}([.,]\d+)?(e\+?0*\d)?", text):
        number = float(text.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "_", text).removesuffix(".")


def dr_name(label: str) -> str | None:
    """The standard name of a DR grade or stage, however it is written."""
    return _DR_SPELLINGS.get(re.sub("(diabetic_)?retinopathy$", "dr", name_key(label)))


def is_standard_class(name: str) -> bool:
    return bool(dr_name(name) or match_class(name, OCT_CLASSES))


def is_ungradable(label: str) -> bool:
    return name_key(label) in ("ungradable", "ungradeable", "u/g")


def match_class(label: str, classes: Sequence[str]) -> str | None:
    """The class that a label means. Grades 1 to 3 are NPDR to a three-class DR model."""
    for name in classes:
        if name_key(name) == name_key(label):
            return name
    grade = dr_name(label)
    if tuple(classes) == DR_STAGES and grade in DR_GRADES[1:4]:
        return "NPDR"
    return grade if is_ordered(classes) and grade in classes else None


def are_dr_labels(labels: Collection[str]) -> bool:
    """Whether labels span the DR scale. Bare 0, 1, 2 could be any three classes, so do not."""
    names = {dr_name(label) for label in labels}
    return None not in names and {"NO_DR", "PDR"} < names


def is_ordered(classes: Sequence[str]) -> bool:
    return tuple(classes) in (DR_GRADES, DR_STAGES)


def healthy_class(classes: Sequence[str]) -> str | None:
    return next((name for name in classes if name_key(name) in _HEALTHY), None)


def severity(label: str, classes: Sequence[str]) -> int:
    """How urgent a class is. Users' own classes are all alike, except for the normal one."""
    if is_ordered(classes):
        return classes.index(label)
    if set(classes) <= set(OCT_CLASSES):
        return ("NORMAL", "DRUSEN", "DME", "CNV").index(label)
    return int(healthy_class(classes) not in (label, None))
