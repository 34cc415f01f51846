"""Headers that give each eye its own columns, in one row or in two."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from retifuse.datasets.headings import (
    WantedColumns,
    find_places,
    is_label_choice,
    plain_key,
    without_legend,
)
from retifuse.images.scan import parse_eye

EYES = ("right", "left")
_SUBJECTS = ("eye", "image", "img", "photo", "fundus", "file", "grade", "label", "dr")
_WORD_BREAK = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    rf"|(?i:(?:(?<=^left)|(?<=^right)|(?<=^o[ds]))(?={'|'.join(_SUBJECTS)}))"
    rf"|(?i:(?:{'|'.join(f'(?<={word})' for word in _SUBJECTS)})(?=(?:left|right|o[ds])$))"
)


def split_eye(text: str) -> tuple[str, str]:
    """Split a heading or cell into its eye and its other words: `GradeOD` is right and Grade."""
    words = re.findall(r"[^\W_]+", _WORD_BREAK.sub(" ", without_legend(text)))
    named = [word for word in words if parse_eye(word)]
    named = [word for word in named if len(word) > 1] or named  # `LE R grade` is of the left eye
    if len(eyes := set(map(parse_eye, named))) != 1:
        return "", text
    return eyes.pop(), " ".join(w for w in words if w not in named and w.casefold() != "eye")


def eye_in(cell: str) -> str:
    """Return the eye if the cell names nothing else, as in `R`, `Right eye` or `Right (OD)`."""
    eye, rest = split_eye(cell)
    return parse_eye(cell) or ("" if rest else eye)


def headers_by_eye(header: Sequence[str], columns: WantedColumns) -> dict[str, list[str]]:
    """Return a header for each eye, or nothing unless each eye has an image column.

    A shared column such as `Grade` may hold the worse eye's grade, so it is used as the label only
    if the user names it.
    """
    pairs, by_eye = list(map(split_eye, header)), {}
    for eye in EYES:
        of_eye = [rest if side == eye else "" for side, rest in pairs]
        if "image" not in (places := find_places(of_eye, columns)):
            return {}
        shared = ["" if side or is_label_choice(rest, columns) else rest for side, rest in pairs]
        taken = set(map(plain_key, of_eye))
        shared = ["" if plain_key(heading) in taken else heading for heading in shared]
        for role, at in find_places(shared, columns).items():
            shared[at] = "" if role in places else shared[at]
        if "patient" not in find_places(shared, columns):  # a row is a patient
            is_named = columns.patient is not None
            shared = ["patient" if plain_key(h) == "id" and not is_named else h for h in shared]
        by_eye[eye] = [specific or common for specific, common in zip(of_eye, shared, strict=True)]
    return by_eye


def stacked(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """Merge two header rows. An upper heading also covers the empty cells to its right."""
    header, group = [], ""
    for above, below in zip_longest(upper, lower, fillvalue=""):
        group = above or group
        is_of_an_eye = eye_in(below) or (eye_in(group) and (above or lower.count(below) > 1))
        header.append(f"{group} {below}" if below and is_of_an_eye else below or above)
    return header
