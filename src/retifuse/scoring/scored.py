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
        """Return a row for each eye, visit or patient, with its worst true label and all pixels."""
        if by == "image":
            return self
        pictures, group_of = [], {}
        for at, series in join_series((at, [row]) for at, row in enumerate(self.rows)):
            pictures.append(
                self._with_worst_truth(series[-1], series)
            )  # a series counts by its summary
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
        """Return the rows of `predictions.csv`: the predictions with their true labels."""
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
        """Return the indices of the rows that have both a true and a predicted label."""
        pairs = enumerate(zip(self.rows, self.truth(task), strict=True))
        return [at for at, (row, truth) in pairs if truth and row.results]

    def scorer(self, task: Task) -> Scorer:
        labelled, index = self.only(self.labelled_rows(task)), task.classes.index
        results = [row.results[task.name] for row in labelled.rows]
        probabilities = [
            [result.probabilities[name] for name in task.classes] for result in results
        ]
        return Scorer(
            task,
            np.array([index(name) for name in labelled.truth(task)], np.intp),
            np.array(probabilities).reshape(-1, len(task.classes)),
            predicted=np.array([index(result.label) for result in results], np.intp),
            referred=np.array([result.finding == "refer" for result in results], bool),
            is_ok=np.array([row.status == "ok" for row in labelled.rows], bool),
        )

    def metrics(self, prevalence: float | None = None) -> dict[str, Any]:
        """Return the action's metrics, then the main task's, and every task's under `tasks`."""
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
        of_main_task = {
            key: value for key, value in main.items() if key not in (*overall, *counts, "kind")
        }
        rest = {
            "intervals": main["intervals"] | overall.pop("intervals"),
            "screening": screening(self.rows, self.tasks, self.groups, prevalence),
            "tasks": by_task,
        }
        return overall | counts | of_main_task | rest

    def breakdown(
        self,
        columns: Mapping[str, Mapping[str, Sequence[int]]],
        by: Unit = "image",
        prevalence: float | None = None,
    ) -> dict[str, Any]:
        """Return the metrics of each subgroup, given its row indices by column and group."""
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
        """Return the decision curve. A row without a label is referred at any threshold."""
        sick, well = screening_truth(self.rows, [task])
        risks = np.array([row.results[task.name].risk if row.results else 1 for row in self.rows])
        known = sick | well
        return decision_curve(risks[known], is_cleared(self.rows)[known], sick[known], prevalence)


def _worst_truth(rows: Sequence[Prediction], task: Task) -> str:
    labels = {label for row in rows if (label := row.case.targets.get(task.name))}
    highest = max(map(task.severity, labels), default=0)
    if len(worst := sorted(name for name in labels if task.severity(name) == highest)) > 1:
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
    """Return the metrics and their intervals, as in `metrics.json`."""
    estimates, matrix = estimate_all(scorer, groups), scorer.confusion().astype(int)
    overall = _of_class(estimates, None)
    if scorer.task.is_screening:
        overall |= calibration_line(scorer.risks, scorer.is_sick, groups)
    summary = with_intervals(overall)
    per_class = {
        name: with_intervals(_of_class(estimates, name)) | {"n": count}
        for name, count in zip(scorer.classes, matrix.sum(axis=1).tolist(), strict=True)
    }
    summary["intervals"]["per_class"] = {
        k: figures.pop("intervals") for k, figures in per_class.items()
    }
    return summary | {
        "per_class": per_class,
        "classes": list(scorer.classes),
        "confusion_matrix": matrix.tolist(),
    }


def _of_class(estimates: Mapping[Key, Estimate], name: str | None) -> dict[str, Estimate]:
    return {key.metric: estimate for key, estimate in estimates.items() if key.of_class == name}
