"""A prediction, and how rows of them are written."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TextIO

from retifuse.datasets.classes import DR_GRADES, FIRST_REFERABLE_GRADE

Status = Literal["ok", "uncertain", "rejected", "error"]

WHOLE_VOLUME = "all"
_FIELDS = ("file", "frame", "patient", "eye", "status", "label", "confidence", "reason")
_DIGITS = 7  # all that float32 has


@dataclass(frozen=True, kw_only=True)
class Prediction:
    file: str
    frame: int | str | None = None  # from 1, or WHOLE_VOLUME; None for a single picture
    patient: str = ""
    eye: str = ""
    status: Status = "ok"
    label: str | None = None
    confidence: float | None = None
    reason: str = ""
    referable: bool | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)

    def with_probabilities(self, probabilities: Mapping[str, float]) -> Self:
        label = max(probabilities, key=probabilities.__getitem__)
        confidence = probabilities[label]
        return replace(self, label=label, confidence=confidence, probabilities=probabilities)

    def with_referral(self, threshold: float) -> Self:
        """For five DR grades: whether moderate or worse is likely enough to refer."""
        referable_grades = DR_GRADES[FIRST_REFERABLE_GRADE:]
        chance = sum(self.probabilities[name] for name in referable_grades)
        judged = replace(self, referable=chance >= threshold)
        if judged.referable == (self.label in referable_grades):
            return judged
        reason = f"the likeliest grade is {self.label}, yet referable DR has p = {chance:.2f}"
        return replace(judged, status="uncertain", reason=reason)

    def as_row(self, classes: Sequence[str]) -> dict[str, object]:
        row = {name: getattr(self, name) for name in _FIELDS}
        if tuple(classes) == DR_GRADES:
            row["referable"] = self.referable
        row |= {f"p_{name}": self.probabilities.get(name) for name in classes}
        return {
            key: float(f"{v:.{_DIGITS}g}") if isinstance(v, float) else v for key, v in row.items()
        }


def columns_for(classes: Sequence[str]) -> list[str]:
    return list(Prediction(file="").as_row(classes))


def write_jsonl(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> None:
    for row in rows:
        stream.write(json.dumps(row) + "\n")
