"""From predictions and their truth to every figure of `metrics.json`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.groups import count_patients
from retifuse.errors import RetifuseError
from retifuse.inference.aggregation import Unit, summaries
from retifuse.inference.predictions import Prediction, columns_for
from retifuse.inference.series import join_series
from retifuse.scoring.intervals import Estimate, estimate_all, with_intervals
from retifuse.scoring.metrics import Key, Scorer
from retifuse.scoring.risk import calibration_curve, calibration_line, decision_curve
from retifuse.scoring.screening import (
    actions_by_truth,
    clearing,
    count_actions,
    is_cleared,
    screening,
    screening_truth,
)
from retifuse.scoring.segmentation import PixelCounts, segmentation_metrics
from retifuse.scoring.subgroups import group_differences
from retifuse.tasks import NOT_ASSESSED, Task, classification_tasks


@dataclass(frozen=True, kw_only=True)
class ScoredRows:
    tasks: tuple[Task, ...]
    rows: list[Prediction]  # each row's case holds its truth
    groups: Indices  # rows of one patient, or of copies of one image, share a number
    pixels: Mapping[str, PixelCounts] = field(default_factory=dict)  # by file, where it has masks

    def truth(self, task: Task) -> list[str]:
        return [row.case.targets.get(task.name, NOT_ASSESSED) for row in self.rows]

    def pixel_counts(self) -> list[PixelCounts]:
        return [self.pixels.get(row.file, {}) for row in self.rows]

    def only(self, chosen: Sequence[int]) -> Self:
        return replace(
            self, rows=[self.rows[at] for at in chosen], groups=self.groups[list(chosen)]
        )

    def summed_up(self, by: Unit) -> Self:
        """The truth of an eye or a patient is its worst label. Its pixels are pooled."""
        if by == "image":
            return self
        pictures, group_of = [], {}
        for at, own in join_series((at, [row]) for at, row in enumerate(self.rows)):
            pictures.append(self._with_worst_truth(own[-1], own))  # a series counts by its summary
            group_of[id(pictures[-1])] = self.groups[at]
        rows, pixels, parts = [], {}, list(summaries(pictures, by))
        for summary, part in parts:
            rows.append(worst := self._with_worst_truth(summary, part))
            pixels[worst.file] = pooled = dict[str, Indices]()
            for row in part:
                for name, counts in self.pixels.get(row.file, {}).items():
                    pooled[name] = pooled.get(name, 0) + counts
        groups = np.array([group_of[id(part[0])] for _, part in parts])
        return replace(self, rows=rows, groups=groups, pixels=pixels)

    def _with_worst_truth(self, row: Prediction, rows: Sequence[Prediction]) -> Prediction:
        truth = {task.name: _worst_truth(rows, task) for task in classification_tasks(self.tasks)}
        return replace(row, case=replace(row.case, targets=truth))

    def as_table(self) -> list[dict[str, object]]:
        """`truth` follows the main task's probabilities; each further task's truth comes last."""
        main, *further = classification_tasks(self.tasks)
        columns = columns_for(self.tasks)
        early = columns[: columns.index(f"p_{main.classes[-1]}") + 1]
        return [
            row.as_row(early)
            | {"truth": row.case.label or None}
            | row.as_row(columns)
            | {f"truth_{task.name}": row.case.targets.get(task.name) or None for task in further}
            for row in self.rows
        ]

    def labelled_rows(self, task: Task) -> list[int]:
        """Those that have both a truth and a label."""
        pairs = enumerate(zip(self.rows, self.truth(task), strict=True))
        return [at for at, (row, truth) in pairs if truth and row.results]

    def scorer(self, task: Task) -> Scorer:
        own, index = self.only(self.labelled_rows(task)), task.classes.index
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
        """The action's figures, then the main task's, and those of every task under `tasks`."""
        statuses = Counter(row.status for row in self.rows)
        labelled = statuses["ok"] + statuses["uncertain"]
        counts = {
            "n": len(self.rows),
            "n_patients": count_patients(row.patient for row in self.rows),
            "actions": count_actions(self.rows),
            "n_labelled": labelled,
            "coverage": labelled / len(self.rows),
            "n_ok": statuses["ok"],
            "ok_share": statuses["ok"] / len(self.rows),
            "n_uncertain": statuses["uncertain"],
            "n_rejected": statuses["rejected"],
            "n_error": statuses["error"],
        }
        by_task = {task.name: self._task_metrics(task, prevalence) for task in self.tasks}
        overall, main = clearing(self.rows, self.tasks, self.groups), by_task[self.tasks[0].name]
        own = {key: value for key, value in main.items() if key not in (*overall, *counts, "kind")}
        rest = {
            "intervals": main["intervals"] | overall.pop("intervals"),
            "screening": screening(self.rows, self.tasks, self.groups, prevalence),
            "tasks": by_task,
        }
        return overall | counts | own | rest

    def breakdown(
        self,
        columns: Mapping[str, Mapping[str, Sequence[int]]],
        by: Unit = "image",
        prevalence: float | None = None,
    ) -> dict[str, Any]:
        """For `metrics.json`, from the rows of each group of each column."""
        parts = {
            column: {
                name: self.only(rows).summed_up(by).metrics(prevalence)
                for name, rows in groups.items()
            }
            for column, groups in columns.items()
        }
        gaps = {column: group_differences(groups) for column, groups in parts.items()}
        return {"breakdown": parts, "group_differences": gaps}

    def _task_metrics(self, task: Task, prevalence: float | None) -> dict[str, Any]:
        if task.kind == "segmentation":
            figures = segmentation_metrics(task.classes, self.pixel_counts(), self.groups)
            return {"kind": task.kind} | figures
        scorer, groups = self.scorer(task), self.groups[self.labelled_rows(task)]
        figures, shares = summarise(scorer, groups), clearing(self.rows, [task], self.groups)
        figures["intervals"] = shares.pop("intervals") | figures["intervals"]
        if task.is_screening:
            figures["actions_by_truth"] = actions_by_truth(self.rows, task, self.groups)
            figures["calibration_curve"] = calibration_curve(scorer.risks, scorer.is_sick, groups)
            is_main = task is self.tasks[0]  # the stated prevalence is not each finding's
            figures["decision_curve"] = self._decision_curve(task, prevalence if is_main else None)
        counts = {"kind": task.kind, "n": sum(map(bool, self.truth(task)))}
        return counts | shares | figures | scorer.curves()

    def _decision_curve(self, task: Task, prevalence: float | None) -> list[dict[str, float]]:
        """A row without a label goes to a person at any threshold."""
        sick, well = screening_truth(self.rows, [task])
        risks = np.array([row.results[task.name].risk if row.results else 1 for row in self.rows])
        known = sick | well
        return decision_curve(risks[known], is_cleared(self.rows)[known], sick[known], prevalence)


def _worst_truth(rows: Sequence[Prediction], task: Task) -> str:
    labels = {label for row in rows if (label := row.case.targets.get(task.name))}
    highest = max(map(task.severity, labels), default=0)
    if len(worst := sorted(one for one in labels if task.severity(one) == highest)) > 1:
        is_main = task.name == next(iter(rows[0].case.targets))
        remedy = (
            f"Say which class is the worst with --classes, mildest first ({','.join(task.classes)} "
            "in the right order)"
            if is_main
            else f"Score by image, or train {task.name!r} as an ordinal task"
        )
        raise RetifuseError(
            f"{remedy}: {rows[0].file} and other images of its patient have the labels "
            f"{' and '.join(worst)}, whose order is not known."
        )
    return worst[0] if worst else NOT_ASSESSED


def summarise(scorer: Scorer, groups: Indices) -> dict[str, Any]:
    """Metrics and their intervals, in the shape of `metrics.json`."""
    estimates, matrix = estimate_all(scorer, groups), scorer.confusion().astype(int)
    overall = _of_class(estimates, None)
    if scorer.task.is_screening:
        overall |= calibration_line(scorer.risks, scorer.is_sick, groups)
    summary = with_intervals(overall)
    per_class = {
        name: with_intervals(_of_class(estimates, name)) | {"n": count}
        for name, count in zip(scorer.classes, matrix.sum(axis=1).tolist(), strict=True)
    }
    summary["intervals"]["per_class"] = {k: own.pop("intervals") for k, own in per_class.items()}
    return summary | {
        "per_class": per_class,
        "classes": list(scorer.classes),
        "confusion_matrix": matrix.tolist(),
    }


def _of_class(estimates: Mapping[Key, Estimate], name: str | None) -> dict[str, Estimate]:
    return {key.metric: one for key, one in estimates.items() if key.of_class == name}
