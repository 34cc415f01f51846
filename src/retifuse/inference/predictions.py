"""A prediction, and how rows of them are written."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TextIO

from retifuse.datasets.classes import DR_GRADES
from retifuse.images.scan import Modality

Status = Literal["ok", "uncertain", "rejected", "error"]

WHOLE_VOLUME = "all"
_FIELDS = ("file", "frame", "patient", "eye", "status", "label", "confidence", "reason")
HEATMAP_COLUMNS = ("heatmap", "stream_shares")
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
    stage: str | None = None  # five grades in three classes: NO_DR, NPDR or PDR
    probabilities: Mapping[str, float] = field(default_factory=dict)
    modality: Modality | None = None  # of the model that the picture was sent to
    role: Literal["picture", "slice", "other"] = "picture"  # `other` objects are no image
    flags: tuple[str, ...] = ()  # the doubts in `reason` that concern the picture itself
    date: str = ""  # of a DICOM study, as YYYYMMDD
    born: str = ""  # as in a `Scan`
    heatmap: str = ""  # the path of its overlay, if one was asked for
    stream_shares: str = ""  # with it, for a fused model

    def as_row(self, columns: Sequence[str]) -> dict[str, object]:
        values = (
            self.probabilities.get(name[2:]) if name.startswith("p_") else getattr(self, name)
            for name in columns
        )
        rounded = (float(f"{v:.{_DIGITS}g}") if isinstance(v, float) else v for v in values)
        return dict(zip(columns, rounded, strict=True))


def from_json(fields: dict[str, Any]) -> Prediction:
    return replace(Prediction(**fields), flags=tuple(fields["flags"]))


def columns_for(classes: Sequence[str]) -> list[str]:
    chances = [f"p_{name}" for name in classes]
    if tuple(classes) == DR_GRADES:
        return [*_FIELDS, "referable", *chances, "stage"]
    return [*_FIELDS, *chances]


def write_jsonl(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> None:
    for row in rows:
        stream.write(json.dumps(row) + "\n")
