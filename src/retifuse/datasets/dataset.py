"""Labelled images, as a folder or a table lists them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from retifuse.errors import RetifuseError
from retifuse.images.names import identify
from retifuse.images.scan import Scan
from retifuse.presets import names_another_finding
from retifuse.tasks import MASK_PREFIX, NOT_ASSESSED, Task, name_key

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PROBLEMS_SHOWN = 25  # for each remedy

ProblemKind = Literal["missing_file", "unknown_label", "empty_class", "bad_row"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """An image or a frame, with its patient, its eye and its true labels."""

    name: str  # as reports and rows show it
    path: Path = Path()
    frame: int | str | None = None  # from 1, or `all` for a volume; None for a single picture
    patient: str = ""
    issuer: str = ""  # of the patient's id
    eye: str = ""
    date: str = ""  # as YYYYMMDD
    born: str = ""  # see `Scan.born`
    # A label for each task, the main one first, and a path under each mask column.
    targets: Mapping[str, str] = field(default_factory=dict)
    split: str = ""
    source: str = ""  # the data set
    others: tuple[str, ...] = ()  # the cells of the further columns that were asked for
    stand_in: str = ""  # replaces the patient id if neither the table nor the file has one
    has_name_pattern: bool = False  # if so, the common forms of a path are not tried for the id
    row: str = ""  # where a table lists it, as in "labels.csv row 12"

    @property
    def label(self) -> str:
        """The main task's label."""
        return next(iter(self.targets.values()), NOT_ASSESSED)

    @property
    def masks(self) -> dict[str, Path]:
        """The paths of the masks, by column."""
        further = list(self.targets.items())[1:]
        return {key: Path(cell) for key, cell in further if key.startswith(MASK_PREFIX)}

    def identity(self) -> dict[str, Any]:
        """Return the fields that a prediction needs, as JSON data."""
        names = "name frame patient issuer eye date born stand_in has_name_pattern".split()
        return {name: getattr(self, name) for name in names}

    def with_identity(self, scan: Scan) -> Self:
        """Fill in the patient, eye and date: the user's first, then the header's or path's."""
        named = identify(self.name)
        in_path = "" if self.has_name_pattern else named.patient
        return replace(
            self,
            patient=self.patient or (scan.patient if scan.has_header else in_path) or self.stand_in,
            issuer=self.issuer or ("" if self.patient else scan.issuer),
            eye=self.eye or scan.eye or named.eye,
            date=self.date or scan.date or named.date,
            born=scan.born,
        )

    @property
    def place(self) -> str:
        return self.row or self.name


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    cause: str
    remedy: str  # in lower case; problems with the same remedy are listed together
    file: str = ""
    split: str = ""  # set if the problem concerns only this split

    @property
    def message(self) -> str:
        return f"{self.cause}; {self.remedy}"


@dataclass(frozen=True, kw_only=True)
class Dataset:
    source: Path | str
    layout: str
    cases: list[Case]
    missing: list[Case] = field(default_factory=list)  # listed, but not on disk
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on labels that could be read in two ways
    class_map: dict[str, str] = field(default_factory=dict)  # already applied to the labels
    graded: bool = False  # the layout guarantees that the main labels are DR grades
    label_heading: str = ""  # the heading of the main task's column in each table
    columns: list[str] = field(default_factory=list)  # the headings of its tables
    tasks: tuple[Task, ...] = ()  # set once the labels have been converted to classes

    @property
    def grades_another_finding(self) -> bool:
        """Whether the heading says that the main labels are not DR grades."""
        return names_another_finding(self.label_heading)

    def without_split(self) -> Self:
        return replace(
            self,
            cases=[replace(case, split="") for case in self.cases],
            missing=[replace(case, split="") for case in self.missing],
            problems=[replace(problem, split="") for problem in self.problems],
        )

    def require_sound(self, *, tolerate: Collection[ProblemKind] = ()) -> None:
        """Raise one error that lists all problems, grouped by their remedy."""
        causes = defaultdict(list)
        for problem in self.problems:
            if problem.kind not in tolerate:
                causes[problem.remedy].append(problem.cause)
        if not causes:
            return
        lines = [f"{self.source} cannot be used as it is."]
        for remedy, listed in causes.items():
            lines.append(f"{remedy[0].upper()}{remedy[1:]}:")
            lines += [f"  {cause}" for cause in listed[:_PROBLEMS_SHOWN]]
            if more := len(listed[_PROBLEMS_SHOWN:]):
                lines.append(f"  and {more} more; `retifuse audit -o FILE.json` lists all")
        raise RetifuseError("\n".join(lines))


def parse_split(text: str) -> str:
    """Return `train`, `val` or `test` for any usual spelling, and otherwise an empty string."""
    return _SPLIT_SPELLINGS.get(re.sub("_?set$", "", name_key(text)), "")


def list_some(items: list[str], shown: int = 10) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more
