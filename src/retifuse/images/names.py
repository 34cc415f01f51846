"""Reading the patient, eye and date from a file's path. An unclear value is left empty."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from retifuse.errors import RetifuseError
from retifuse.images.scan import parse_eye, parse_patient


class PathIdentity(NamedTuple):
    patient: str = ""
    eye: str = ""
    date: str = ""  # as YYYYMMDD


_GAP = r"[-_. ]"
_EYE = rf"(?:left|right|o\.?[ds]|[lr][et]?)(?:{_GAP}?eye)?"
_DATE = rf"(?:19|20)\d\d{_GAP}?\d\d{_GAP}?\d\d"
_FIELDS = {"patient": "[^/]+?", "eye": _EYE, "date": _DATE}
_EXAMPLE = "Write a pattern such as '{patient}_{eye}' or '{patient}/{date}/{eye}_*'."

_KERMANY = re.compile(r"(?:CNV|DME|DRUSEN|NORMAL)-(\d+)-\d+", re.I)
_BIOBANK = re.compile(r"([^\W_]+)_(2101[5-8])_\d_\d+(?:[-_].*)?")
_BIOBANK_EYES = {"21015": "left", "21016": "right", "21017": "left", "21018": "right"}

# A word of its own, or, if it is spelt out, one that follows a number: `17_R`, `17OD`.
_EYE_WORD = re.compile(rf"(?:(?<![^-_. (])|(?<=\d)(?=o[ds]|left|right)){_EYE}(?![^\W\d_])", re.I)
_NO_EYE = re.compile(r"(top|bottom|upper|lower|rot[a-z]*|flip[a-z]*|shift[a-z]*)$", re.I)
_DATE_WORD = re.compile(rf"(?<![^-_. ]){_DATE}(?:[-_T ]?\d{{6}})?(?![^-_. ])")
_PICTURE_WORD = r"(?:image|img|photo|scan|bscan|slice|fundus|retina|cfp|oct|colou?r|macula|disc)"
_DETAILS = re.compile(rf"(?:(?:{_GAP}+|^)(?:\(\d+\)|\d{{1,3}}|{_PICTURE_WORD}\d*))*{_GAP}*", re.I)

_PATIENT_WORD = r"(?:p|pt|pat|patient|pid|mrn|sub|subj|subject|participant|case|id)"
_NAMED_ID = re.compile(rf"{_PATIENT_WORD}{_GAP}?(?P<number>\d+)", re.I)
_OTHER_ID = re.compile(r"(?:(?P<prefix>[a-z]{1,4})[-_]?)?(?P<number>\d+)", re.I)
_NO_ID_PREFIXES = frozenset(
    "i im img dsc dscf dscn dcim pic pict pxl scan shot snap file copy crop tmp out data page "
    "oct cfp fa ir slo eye disc cam f fov deg v vis t day wk week mon year yr exam no num "
    "test val dev set fold part run exp site r m dr npdr pdr dme cnv amd csr mh".split()
)


def compile_pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern of `{patient}`, `{eye}`, `{date}` and `*` that matches a path's end."""
    parts = [part for part in re.split(r"(\{[^{}]*\}|\*)", text.replace("\\", "/")) if part]
    if problem := _pattern_problem(parts):
        raise RetifuseError(f"The name pattern '{text}' {problem}. {_EXAMPLE}")
    pieces = [_part_as_regex(parts, index) for index in range(len(parts))]
    start = "" if parts[0].startswith("/") else "(?:^|/)"
    return re.compile(f"{start}{''.join(pieces)}$", re.I)


def identify(path: str, pattern: re.Pattern[str] | None = None) -> PathIdentity:
    """Return the patient, eye and date in the path, by `pattern` or else by the common forms."""
    path = re.sub(r"\.\w+$", "", path.replace("\\", "/"))
    if pattern is None:
        *folders, stem = path.split("/")
        return _of_public_set(folders, stem) or _of_common_form(folders, stem)
    fields = match.groupdict() if (match := pattern.search(path)) else {}
    patient, eye, day = (fields.get(name, "") for name in PathIdentity._fields)
    return PathIdentity(parse_patient(patient), _eye(eye), _iso_date(day))


def _pattern_problem(parts: list[str]) -> str:
    fields = {f"{{{name}}}" for name in _FIELDS}
    for part in parts:
        if part not in fields and {"{", "}"} & set(part):
            return f"has '{part}', and the only fields are {{patient}}, {{eye}} and {{date}}"
    if not fields & set(parts):
        return "has no field"
    if re.search(r"\*\*|\*\{patient\}|\{patient\}\*", "".join(parts)):
        return "needs a character such as _ between * and {patient}, or between two *"
    if re.search(r"(\.(\*|jpe?g|png|tiff?|bmp|webp|dcm|vol|e2e)|/)$", "".join(parts), re.I):
        return "must end with the file's name, without its extension"
    return ""


def _part_as_regex(parts: list[str], index: int) -> str:
    part, name = parts[index], parts[index][1:-1]
    if not part.startswith("{"):
        return "[^/]*" if part == "*" else re.escape(part)
    if part in parts[:index]:
        return f"(?P={name})"
    # An eye must be a word of its own: the `l` of `normal` does not mean left.
    free = ("*", "{patient}") if name == "eye" else ()
    before = "(?<![a-z])" if index and parts[index - 1] in free else ""
    after = "(?![a-z])" if index + 1 < len(parts) and parts[index + 1] in free else ""
    return f"{before}(?P<{name}>{_FIELDS[name]}){after}"


def _of_public_set(folders: list[str], stem: str) -> PathIdentity | None:
    if match := _KERMANY.fullmatch(stem):
        return PathIdentity(match[1])
    for name in (stem, *folders[-1:]):  # UK Biobank's OCT comes as a folder of B-scans
        if match := _BIOBANK.fullmatch(name):
            return PathIdentity(match[1], _BIOBANK_EYES[match[2]])
    return None


def _of_common_form(folders: list[str], stem: str) -> PathIdentity:
    """Parse `ID_EYE`, `ID/EYE` or `ID/EYE/NUMBER`, with an optional date or retake number."""
    dates = [_iso_date(word) for word in _DATE_WORD.findall(stem)]
    if any(dates):
        stem = _DATE_WORD.sub("", stem)
    eyes = _eyes_in(stem)
    folder_eye = ""
    while folders and (_DATE_WORD.fullmatch(folders[-1]) or _eye(folders[-1])):
        name, folders = folders[-1], folders[:-1]
        if not (_eye(name) or _iso_date(name)):  # eight digits, but no date
            folders = [*folders, name]
            break
        folder_eye, dates = folder_eye or _eye(name), [*dates, _iso_date(name)]
    day = next(filter(None, dates), "")
    if len(eyes) == 1:
        head, tail = stem[: eyes[0].start()].strip("-_. "), stem[eyes[0].end() :]
        eye = _eye(eyes[0][0]) if folder_eye in ("", _eye(eyes[0][0])) else ""
        return PathIdentity(_patient(head, folders) if _DETAILS.fullmatch(tail) else "", eye, day)
    if not eyes and folder_eye and (folder_id := _folder_id(folders)) and _DETAILS.fullmatch(stem):
        return PathIdentity(folder_id, folder_eye, day)
    return PathIdentity(date=day)


def _eyes_in(stem: str) -> list[re.Match[str]]:
    """Find the words for an eye. `R` or `le` counts only at the end, or before a counter."""
    found = []
    for match in _EYE_WORD.finditer(stem):
        head, tail = stem[: match.start()].strip("-_. "), stem[match.end() :]
        is_clear = re.match("left|right|od|os", match[0], re.I) or (
            _DETAILS.fullmatch(tail) and not tail[:1].isdigit()  # `R2` is a grade
        )
        if is_clear and not _NO_EYE.search(head):
            found.append(match)
    return found


def _patient(head: str, folders: list[str]) -> str:
    """Return the id before the eye, or the folder's id if the file name has none."""
    folder_id = _folder_id(folders)
    name = re.sub(rf"(?:{_GAP}+{_PICTURE_WORD})+$", "", head, flags=re.I)
    if _NAMED_ID.fullmatch(folder_id) and (_DETAILS.fullmatch(head) or _is_short_date(name)):
        return folder_id  # in `P7/1_OD`, 1 is a counter
    others = [folder_id, *filter(_NAMED_ID.fullmatch, folders[-2:])]
    if name.isdecimal() and any(_contradicts(other, name) for other in others):
        return ""
    if _is_id(name):
        return name
    return folder_id if _DETAILS.fullmatch(head) else ""


def _contradicts(folder_id: str, number: str) -> bool:
    """Return whether the folder may be the patient's, and the file's number something else.

    A short or round number in a folder's name is more likely a grade, a batch or a picture size.
    """
    digits = re.sub(r"\D", "", folder_id)
    if not digits or digits.lstrip("0") == number.lstrip("0"):
        return False
    is_plain = len(digits) < 3 or any(int(digits[-5:]) % unit == 0 for unit in (32, 100))
    is_counter = len(folder_id) > 2 and len(number.lstrip("0")) < 2
    return is_counter or _is_short_date(number) or not is_plain or bool(_NAMED_ID.match(folder_id))


def _is_short_date(text: str) -> bool:
    """Return whether this is six digits that form a date, in any usual order."""
    a, b, c = text[:2], text[2:4], text[4:]
    orders = (a + b + c, c + b + a, c + a + b)
    return len(text) == 6 and text.isdecimal() and any(_iso_date(f"20{ymd}") for ymd in orders)


def _folder_id(folders: list[str]) -> str:
    parent, name = ["", "", *folders][-2:]
    if _NAMED_ID.fullmatch(name):
        return name
    is_grade_year_or_size = re.fullmatch(r"\d|[a-z]\d|(19|20)\d\d|224|256|384|512|1024", name, re.I)
    # Inside another id's folder, the number could be a visit or a series.
    return name if _is_id(name) and not is_grade_year_or_size and not _is_id(parent) else ""


def _is_id(text: str) -> bool:
    if _NAMED_ID.fullmatch(text):
        return True
    match = _OTHER_ID.fullmatch(text)
    if not match or (match["prefix"] or "").casefold() in _NO_ID_PREFIXES:
        return False
    digits = match["number"]
    day, month, year = digits[:2], digits[2:4], digits[4:8]
    orders = (digits[:8], year + month + day, year + day + month)
    return not (len(digits) in (8, 12, 14) and any(map(_iso_date, orders)))


def _eye(text: str) -> str:
    return parse_eye(re.sub(r"[-_]", " ", text))


def _iso_date(text: str) -> str:
    digits = re.sub(r"\D", "", text)[:8]
    with suppress(ValueError):
        if 1900 <= date.fromisoformat(digits).year < 2100:
            return digits
    return ""
