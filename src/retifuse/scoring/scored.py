"""From predictions and their truth to every figure of `metrics.json`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.groups import count_patients
from retifuse.errors import RetifuseError
from retifuse.inference.aggregation import Unit, units, worst_of
from retifuse.inference.predictions import Action, Prediction, columns_for
from retifuse.scoring.intervals import intervals
from retifuse.scoring.metrics import Key, Scorer
from retifuse.scoring.screening import clearing, screening
from retifuse.scoring.segmentation import PixelCounts, segmentation_metrics
from retifuse.tasks import NOT_ASSESSED, Task, classification_tasks


@dataclass(frozen=True, kw_only=True)
class ScoredRows:
    tasks: tuple[Task, ...]
    rows: list[Prediction]  # each row's case holds its truth
    groups: Indices  # rows of one patient, or of copies of one image, share a number
    pixels: Mapping[str, PixelCounts] = field(default_factory=dict)  # by file, where it has masks

    def truth(self, task: Task) -> list[str]:
        return [row.case.targets.get(task.name, NOT_ASSESSED) for row in self.rows]

    def only(self, chosen: Sequence[int]) -> Self:
        return replace(
            self, rows=[self.rows[at] for at in chosen], groups=self.groups[list(chosen)]
        )

    def summed_up(self, by: Unit) -> Self:
        """The truth of an eye or a patient is its worst label."""
        if by == "image":
            return self
        group_of = {id(row): group for row, group in zip(self.rows, self.groups, strict=True)}
        rows, parts = [], units(self.rows, by)
        for part in parts:
            worst = worst_of(part, by)
            truth = {t.name: _worst_truth(part, t) for t in classification_tasks(self.tasks)}
            rows.append(replace(worst, case=replace(worst.case, targets=truth)))
        groups = np.array([group_of[id(part[0])] for part in parts])
        return replace(self, rows=rows, groups=groups, pixels={})

    def as_table(self) -> list[dict[str, object]]:
        """`truth` follows the main task's probabilities; each further task's truth comes last."""
        main, *further = classification_tasks(self.tasks)
        columns = columns_for(self.tasks)
        early = columns[: columns.index(f"p_{main.classes[-1]}") + 1]
        return [
            row.as_row(early)
            | {"truth": row.case.label}
            | row.as_row(columns)
            | {f"truth_{task.name}": row.case.targets.get(task.name) for task in further}
            for row in self.rows
        ]

    def labelled(self, task: Task) -> Self:
        """The rows that have both a truth and a label."""
        pairs = enumerate(zip(self.rows, self.truth(task), strict=True))
        return self.only([at for at, (row, truth) in pairs if truth and row.results])

    def scorer(self, task: Task) -> Scorer:
        own, index = self.labelled(task), task.classes.index
        results = [row.results[task.name] for row in own.rows]
        probabilities = [[one.probabilities[name] for name in task.classes] for one in results]
        return Scorer(
            task,
            np.array([index(name) for name in own.truth(task)], np.intp),
            np.array(probabilities).reshape(-1, len(task.classes)),
            predicted=np.array([index(one.label) for one in results], np.intp),
            referred=np.array([one.finding == "refer" for one in results], bool),
            is_ok=np.array([row.status == "ok" for row in own.rows], bool),
        )

    def metrics(self, prevalence: float | None = None) -> dict[str, Any]:
        statuses, actions = (
            Counter(getattr(r, key) for r in self.rows) for key in ("status", "action")
        )
        labelled = statuses["ok"] + statuses["uncertain"]
        counts = {
            "n": len(self.rows),
            "n_patients": count_patients(row.patient for row in self.rows),
            "actions": {action: actions[action] for action in get_args(Action)},
            "n_labelled": labelled,
            "coverage": labelled / len(self.rows),
            "n_ok": statuses["ok"],
            "ok_share": statuses["ok"] / len(self.rows),
            "n_uncertain": statuses["uncertain"],
            "n_rejected": statuses["rejected"],
            "n_error": statuses["error"],
        }
        by_task = {task.name: self._task_metrics(task) for task in self.tasks}
        overall = clearing(self.rows, self.tasks, self.groups)
        main = by_task[self.tasks[0].name]
        own = {key: value for key, value in main.items() if key not in (*overall, *counts, "kind")}
        return (
            overall
            | counts
            | own
            | {
                "intervals": main["intervals"] | overall["intervals"],
                "screening": screening(self.rows, self.tasks, self.groups, prevalence),
                "tasks": by_task,
            }
        )

    def _task_metrics(self, task: Task) -> dict[str, Any]:
        if task.kind == "segmentation":
            images = [self.pixels.get(row.file, {}) for row in self.rows]
            return {"kind": task.kind} | segmentation_metrics(task.classes, images, self.groups)
        scorer, shares = self.scorer(task), clearing(self.rows, [task], self.groups)
        figures = summarise(scorer, self.labelled(task).groups) | scorer.curves()
        counts = {"kind": task.kind, "n": sum(map(bool, self.truth(task)))}
        return counts | shares | figures | {"intervals": shares["intervals"] | figures["intervals"]}


def _worst_truth(rows: Sequence[Prediction], task: Task) -> str:
    labels = {label for row in rows if (label := row.case.targets.get(task.name))}
    highest = max(map(task.severity, labels), default=0)
    if len(worst := sorted(one for one in labels if task.severity(one) == highest)) > 1:
        raise RetifuseError(
            f"Say which class is the worst with --classes, mildest first: {rows[0].file} and other "
            f"images of its patient have the labels {' and '.join(worst)}, whose order is not "
            f"known. The classes are {','.join(task.classes)}."
        )
    return worst[0] if worst else NOT_ASSESSED


def summarise(scorer: Scorer, groups: Indices) -> dict[str, Any]:
    """Metrics and their intervals, in the shape of `metrics.json`."""
    matrix = scorer.confusion().astype(int)
    scores = {key: None if math.isnan(value) else value for key, value in scorer.score().items()}
    bounds = {
        key: None if math.isnan(low) else [float(low), float(high)]
        for key, (low, high) in intervals(scorer, groups).items()
    }
    summary = _nested(scores)
    for name, count in zip(scorer.classes, matrix.sum(axis=1).tolist(), strict=True):
        summary["per_class"][name]["n"] = count
    return summary | {
        "classes": list(scorer.classes),
        "confusion_matrix": matrix.tolist(),
        "intervals": _nested(bounds),
    }


def _nested(values: Mapping[Key, object]) -> dict[str, Any]:
    overall = {key.metric: value for key, value in values.items() if key.of_class is None}
    per_class: dict[str, dict[str, object]] = {}
    for key, value in values.items():
        if key.of_class is not None:
            per_class.setdefault(key.of_class, {})[key.metric] = value
    return overall | {"per_class": per_class}
