"""A stored case: the model's answer, the readings that override it, and the resulting action."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from retifuse.errors import RetifuseError
from retifuse.images.scan import Modality, patient_key
from retifuse.inference.aggregation import sum_up
from retifuse.inference.postprocessing import decide_action
from retifuse.inference.predictions import WHOLE_VOLUME, Action, Prediction, TaskResult
from retifuse.presets import UNGRADABLE, binary_task, display_name
from retifuse.tasks import ABSENT, PRESENT, Task, classification_tasks

ACTIONS: tuple[Action | None, ...] = ("refer", "review", None, "retake", "clear")  # by urgency
_GRADED = TaskResult(binary_task("graded"), ABSENT, {ABSENT: 1, PRESENT: 0})


@dataclass(frozen=True)
class Scale:
    """A model's grading scale. It is stored, so that cases stay readable without the model."""

    model: str
    modality: Modality
    tasks: tuple[Task, ...]

    @property
    def questions(self) -> tuple[Task, ...]:
        """The tasks that a reader answers, the main one first."""
        return classification_tasks(self.tasks)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A person's labels, by task. The main one may be UNGRADABLE."""

    scale: Scale
    labels: Mapping[str, str]
    refer: bool = False  # for a reason that no task covers
    note: str = ""
    reader: str = ""
    time: str = field(default="", compare=False)
    id: int = field(default=0, compare=False)

    def check(self) -> None:
        """Raises unless each task has one of its classes."""
        main, *further = self.scale.questions
        allowed = {main.name: (*main.classes, UNGRADABLE)} | {t.name: t.classes for t in further}
        if self.labels.keys() != allowed.keys():
            raise RetifuseError(f"A reading needs a label for each of: {', '.join(allowed)}.")
        for name, classes in allowed.items():
            if self.labels[name] not in classes:
                raise RetifuseError(f"The label for {name} must be one of: {', '.join(classes)}.")

    @property
    def findings(self) -> list[tuple[Task, str]]:
        return [(task, self.labels[task.name]) for task in self.scale.questions]

    @property
    def label(self) -> str:
        return self.findings[0][1]

    @property
    def action(self) -> Action | None:
        """A referable finding counts even on an ungradable picture."""
        main, *further = (action_for(*finding) for finding in self.findings)
        if self.refer or "refer" in further:
            return "refer"
        return main if main == "retake" else decide_action([main, *further], is_in_doubt=False)

    @property
    def title(self) -> str:
        """The main label and each further finding, in words."""
        main, *further = self.findings
        found = [finding for finding in further if finding[1] not in finding[0].normal]
        return " + ".join(finding_name(*finding) for finding in (main, *found))


@dataclass(frozen=True, kw_only=True)
class StoredCase:
    """One photograph, one B-scan or one volume."""

    id: int = 0
    file: str = ""  # its image's name in the workspace; for a DICOM series, that of the first file
    version: int = 0  # it grows when slices are added
    received: str = ""
    answer: Prediction
    scale: Scale | None  # of the model that answered
    slices: Sequence[Prediction] = ()
    readings: Sequence[Reading] = ()  # the latest, which counts, is last
    outdated_readings: Sequence[Reading] = ()  # made before all slices had arrived

    @property
    def slice_files(self) -> list[str]:
        """For a DICOM series, the file of each slice. Empty for any other case."""
        return [row.case.path.name for row in self.slices if row.case.path.name]

    @property
    def reading(self) -> Reading | None:
        return self.readings[-1] if self.readings else None

    @property
    def proposal(self) -> Reading | None:
        """The model's answer as a reading, which is what confirming it records."""
        if not (self.scale and self.answer.results):
            return None
        labels = {name: _proposed_label(one) for name, one in self.answer.results.items()}
        return Reading(scale=self.scale, labels=labels)

    @property
    def action(self) -> Action | None:
        return self.reading.action if self.reading else self.answer.action

    @property
    def modality(self) -> Modality | None:
        is_graded = self.reading and self.reading.label != UNGRADABLE
        return self.reading.scale.modality if self.reading and is_graded else self.answer.modality

    @property
    def title(self) -> str:
        return self.reading.title if self.reading else self.model_title

    @property
    def model_title(self) -> str:
        if proposal := self.proposal:
            return proposal.title
        return "Unreadable" if self.answer.status == "error" else "Not graded"

    @property
    def urgency(self) -> float:
        """Higher comes first: by action, then by the worst finding, then by the model's risk."""
        deciding = self.reading or self.proposal
        severity = max(_severity(*one) for one in deciding.findings) if deciding else 0
        risks = [0.0] if self.reading else [one.risk for one in self.answer.results.values()]
        return -2 * ACTIONS.index(self.action) + severity + max(risks, default=0) / 100

    @property
    def patient_key(self) -> str:
        """Equal for one person's cases. The same id from two issuers means two people."""
        who = self.answer.case
        return json.dumps([patient_key(who.patient), who.issuer]) if who.patient else self.file

    @property
    def is_readable(self) -> bool:
        """False for a damaged file, and for a series of a kind that no model takes."""
        return self.answer.role != "other" and self.answer.status != "error"

    @property
    def frames(self) -> list[int]:
        """The numbers of its frames in the file, from 1."""
        rows = (self.slices or [self.answer]) if self.is_readable else []
        return [int(row.frame or 1) for row in rows]


def action_for(task: Task, label: str) -> Action | None:
    """The action for a label that is certain."""
    if label not in task.classes:
        return "retake"
    if not task.is_screening:
        return None
    return "refer" if label in task.referred else "clear"


def finding_name(task: Task, label: str) -> str:
    if task.kind != "binary" or label not in task.classes:
        return display_name(label, task)
    name = display_name(task.name)
    return name if label == PRESENT else f"{name}: absent"


def split_into_cases(rows: Iterable[Prediction]) -> Iterator[tuple[Prediction, list[Prediction]]]:
    """Each answer among a file's rows, with the slices that it stands for."""
    slices: list[Prediction] = []
    for row in rows:
        if row.role == "slice":
            slices.append(row)
        else:
            yield row, slices if row.frame == WHOLE_VOLUME else []
            slices = []


def patient_action(cases: Sequence[StoredCase]) -> tuple[Action | None, str]:
    """The action of `predict --by patient` after the readings, and the reason for a `review`."""
    rows = sum_up(map(_only_its_action, cases), "patient")
    action = decide_action((row.action for row in rows), is_in_doubt=False)
    reasons = [row.reason for row in rows if row.action == action == "review"]
    is_explained = any(case.action == "review" for case in cases)
    return action, "" if is_explained else "; ".join(reasons)


def _only_its_action(case: StoredCase) -> Prediction:
    """A patient's cases may come from models with different classes, so labels are left out."""
    is_graded = case.action != "retake"
    return Prediction(
        case=case.answer.case,
        results={_GRADED.task.name: _GRADED} if is_graded else {},
        action=case.action,
        reason="" if is_graded else case.title.lower(),
        modality=case.modality,
        role="picture" if is_graded else case.answer.role,
    )


def _proposed_label(result: TaskResult) -> str:
    """A finding may be referred below p = 0.5, and confirming must not drop it."""
    is_found = result.task.kind == "binary" and result.finding == "refer"
    return PRESENT if is_found else result.label


def _severity(task: Task, label: str) -> float:
    """From 0 to 1 on any scale. A binary finding that is present has 0.5."""
    if label not in task.classes:
        return 0
    share = task.severity(label) / max(1, *map(task.severity, task.classes))
    return share / 2 if task.kind == "binary" else share
