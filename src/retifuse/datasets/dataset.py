"""Labelled images, as a folder or a table lists them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from retifuse.errors import RetifuseError

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PROBLEMS_SHOWN = 25  # of each kind

ProblemKind = Literal["missing_file", "unknown_label", "empty_class", "bad_row"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    path: Path
    name: str  # the path within the data set, for reports
    label: str
    patient: str = ""
    eye: str = ""
    split: str = ""
    others: tuple[str, ...] = ()  # the cells of the further columns that were asked for
    stand_in: str = ""  # for the patient id, if neither table nor file has one
    row: str = ""  # where a table lists it, as in "labels.csv row 12"

    @property
    def place(self) -> str:
        return self.row or self.name


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    message: str
    file: str = ""
    split: str = ""  # if it concerns no other


@dataclass(frozen=True, kw_only=True)
class Dataset:
    source: Path
    layout: str
    samples: list[Sample]
    missing: list[Sample] = field(default_factory=list)  # listed, but not on disk
    problems: list[Problem] = field(default_factory=list)
    class_map: dict[str, str] = field(default_factory=dict)  # already applied to the labels
    graded: bool = False  # the layout guarantees that labels are DR grades

    def without_split(self) -> Self:
        return replace(
            self,
            samples=[replace(sample, split="") for sample in self.samples],
            missing=[replace(sample, split="") for sample in self.missing],
            problems=[replace(problem, split="") for problem in self.problems],
        )

    def require_sound(self, *, tolerate: Collection[ProblemKind] = ()) -> None:
        """Raise one error that lists every problem."""
        problems = [problem for problem in self.problems if problem.kind not in tolerate]
        if not problems:
            return
        lines = [f"{self.source} has {len(problems)} problem(s):"]
        for kind in dict.fromkeys(problem.kind for problem in problems):
            messages = [problem.message for problem in problems if problem.kind == kind]
            lines += [f"  {message}" for message in messages[:_PROBLEMS_SHOWN]]
            if more := len(messages[_PROBLEMS_SHOWN:]):
                lines.append(f"  and {more} more of this kind; `retifuse audit -o FILE` lists all")
        raise RetifuseError("\n".join(lines))


def parse_split(text: str) -> str:
    """`train`, `val` or `test` from any usual spelling, else empty."""
    return _SPLIT_SPELLINGS.get(re.sub(r"[ _-]?set$", "", text.strip().casefold()), "")


def list_some(items: list[str], shown: int = 10) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more
