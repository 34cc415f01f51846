"""A prediction: a case, and a result for each task. Only the writers flatten it into a row."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

from retifuse.datasets.dataset import Case
from retifuse.images.scan import Modality
from retifuse.tasks import PRESENT, Task, classification_tasks

Status = Literal["ok", "uncertain", "rejected", "error"]
Action = Literal["refer", "review", "retake", "clear"]
WHOLE_VOLUME = "all"
HEATMAP_COLUMNS = ("heatmap", "stream_shares")
LESION_COLUMNS = ("lesion_picture",)
_FIRST_COLUMNS = ("file", "frame", "patient", "eye", "status", "label", "confidence", "reason")
_LATER_COLUMNS = ("action", "date", "model", "quality", "ood_score")
_OPTIONAL_COLUMNS = (*HEATMAP_COLUMNS, *LESION_COLUMNS, "referable", "stage", "modality", "role")
COMMON_COLUMNS = {*_FIRST_COLUMNS, *_LATER_COLUMNS, *_OPTIONAL_COLUMNS}
_DIGITS = 7  # the precision of float32


@dataclass(frozen=True)
class TaskResult:
    task: Task = field(repr=False)
    label: str
    probabilities: Mapping[str, float]

    @property
    def risk(self) -> float:
        """The total probability of the referred classes."""
        return min(1.0, sum(self.probabilities[name] for name in self.task.referred))

    @property
    def finding(self) -> Action | None:
        """The action that this task alone calls for, or None if it has no normal class."""
        limits = self.task.thresholds
        if not self.task.is_screening:
            return None
        if self.risk >= limits.referable:
            return "refer"
        return (
            "clear"
            if self.risk < limits.clear and self.label not in self.task.referred
            else "review"
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    case: Case
    results: Mapping[str, TaskResult] = field(default_factory=dict)  # the main task's first
    counts: Mapping[str, int] = field(default_factory=dict)  # regions by segmentation class
    status: Status = "ok"
    action: Action | None = "retake"  # None for a label from a model without a normal class
    reason: str = ""
    referable: bool | None = None  # by the main task, if it has findings too mild to refer
    flags: tuple[str, ...] = ()  # the doubts in `reason` that concern the picture itself
    quality: float | None = None
    ood_score: float | None = None  # above 1, the retina is unlike the training data
    model: str = ""
    modality: Modality | None = None  # of the model that the picture was sent to
    role: Literal["picture", "slice", "other"] = "picture"  # `other` is a refused object
    heatmap: str = ""  # the path of its overlay, if one was asked for
    stream_shares: str = ""  # each stream's share of a fused model's decision
    lesions: str = ""  # the path of its lesion outlines, if they were asked for
    series: str = ""  # this field and the next two are copied from the `Scan`
    position: tuple[int, ...] = ()
    series_length: int = 0

    def __repr__(self) -> str:
        names = "file frame patient eye action status label confidence reason".split()
        values = ((name, getattr(self, name)) for name in names)
        shown = (
            f"{name}={round(value, 3) if isinstance(value, float) else value!r}"
            for name, value in values
            if value not in (None, "")
        )
        return f"Prediction({', '.join(shown)})"

    @property
    def file(self) -> str:
        return self.case.name

    @property
    def frame(self) -> int | str | None:
        return self.case.frame

    @property
    def patient(self) -> str:
        return self.case.patient

    @property
    def eye(self) -> str:
        return self.case.eye

    @property
    def date(self) -> str:
        """The date as YYYY-MM-DD."""
        return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", self.case.date)

    @property
    def main(self) -> TaskResult | None:
        return next(iter(self.results.values()), None)

    @property
    def label(self) -> str | None:
        return self.main.label if self.main else None

    @property
    def probabilities(self) -> Mapping[str, float]:
        return self.main.probabilities if self.main else {}

    @property
    def confidence(self) -> float | None:
        return self.probabilities.get(self.label or "")

    @property
    def stage(self) -> str | None:
        return self.main.task.stage_of(self.main.label) if self.main else None

    @property
    def lesion_picture(self) -> str:
        return self.lesions

    def as_row(self, columns: Sequence[str]) -> dict[str, object]:
        cells: dict[str, object] = {f"p_{name}": p for name, p in self.probabilities.items()}
        cells |= {f"n_{name}": count for name, count in self.counts.items()}
        for result in list(self.results.values())[1:]:
            values: list[object] = [result.label, *result.probabilities.values()]
            if result.task.kind == "binary":
                values = [result.label == PRESENT, result.probabilities[PRESENT]]
            cells.update(zip(_task_columns(result.task), values, strict=True))
        row = {
            key: getattr(self, key) if key in COMMON_COLUMNS else cells.get(key) for key in columns
        }
        return {k: float(f"{v:.{_DIGITS}g}") if isinstance(v, float) else v for k, v in row.items()}

    def as_json(self) -> dict[str, Any]:
        """Return JSON data from which `from_json` rebuilds the prediction."""
        return vars(self) | {
            "case": self.case.identity(),
            "results": [[result.label, result.probabilities] for result in self.results.values()],
        }


def from_json(content: dict[str, Any], tasks: Mapping[Modality, Sequence[Task]]) -> Prediction:
    classifying = classification_tasks(tasks[content["modality"]]) if content["results"] else ()
    pairs = zip(classifying, content["results"], strict=True)
    rebuilt: dict[str, Any] = {
        "case": Case(**content["case"]),
        "results": {task.name: TaskResult(task, *result) for task, result in pairs},
        "flags": tuple(content["flags"]),
        "position": tuple(content["position"]),
    }
    return Prediction(**content | rebuilt)


def columns_for(*models: Sequence[Task]) -> list[str]:
    """Return the table's columns for these models, each given as its tasks."""
    columns = list(_FIRST_COLUMNS)
    for main, *_ in models:
        columns += ["referable"] * main.has_referral_cutoff
        columns += [*(f"p_{name}" for name in main.classes), *["stage"] * bool(main.stages)]
    columns += [*["modality"] * (len(models) > 1), *_LATER_COLUMNS]
    columns += [name for _, *further in models for task in further for name in _task_columns(task)]
    return list(dict.fromkeys(columns))


def _task_columns(task: Task) -> list[str]:
    if task.kind == "segmentation":
        return [f"n_{name}" for name in task.classes]
    if task.kind == "binary":
        return [task.name, f"p_{task.name}"]
    return [task.name, *(f"p_{task.name}_{name}" for name in task.classes)]


def write_jsonl(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> None:
    for row in rows:
        stream.write(json.dumps(row) + "\n")
