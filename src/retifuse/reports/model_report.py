"""The report on one model's predictions, after training or an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from retifuse.models.classifier import Classifier
from retifuse.models.description import describe_model
from retifuse.models.folder import model_version
from retifuse.reports.gallery import Illustration, picture_of, preprocessing_stages
from retifuse.reports.report import Findings, Report, confusion_rows
from retifuse.reports.wording import HEADLINES, SCREENING, verdict
from retifuse.scoring.metrics import CLASS_METRICS
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.screening import is_cleared, screening_truth
from retifuse.tasks import classification_tasks

_MISTAKES_SHOWN = 8


class ModelReport(Report):
    def __init__(
        self,
        folder: Path,
        model: Classifier,
        scored: ScoredRows,
        *,
        show_ids: bool,
    ) -> None:
        super().__init__(folder)
        self.manifest, self.scored, self.show_ids = model.manifest, scored, show_ids
        self.facts = {"Version": model_version(model.folder)} | describe_model(model.manifest)

    def write(
        self, template: str, metrics: Mapping[str, Any], findings: Findings, **content: object
    ) -> None:
        from retifuse.reports import plots  # Matplotlib is slow to import

        for number, task in enumerate(classification_tasks(self.scored.tasks), 1):
            own, end = metrics["tasks"][task.name], f"-{number}" if number > 1 else ""
            matrix = plots.confusion_matrix(own["classes"], own["confusion_matrix"])
            self.add_figure(f"confusion{end}", matrix if own["n"] else None)
            self.add_figure(f"roc{end}", plots.roc_curves(self.scored.scorer(task)))
        self.add_figure("calibration", plots.reliability(metrics["reliability"]))
        self.add_figure("coverage", plots.coverage(metrics))
        self._add_tables(metrics)
        settings = self.manifest.preprocessing
        self.render(
            template,
            findings,
            manifest=self.manifest,
            facts=self.facts,
            metrics=metrics,
            tasks=self.scored.tasks,
            verdict=verdict(metrics),
            mistakes=list(self._mistakes()),
            stages=preprocessing_stages(
                [row.case for row in self.scored.rows[:20]], settings, show_ids=self.show_ids
            ),
            show_ids=self.show_ids,
            **content,
        )

    def _add_tables(self, metrics: Mapping[str, Any]) -> None:
        bounds, referrals = metrics["intervals"], metrics["screening"]
        self.add_table("metrics", _figures(metrics, bounds, HEADLINES))
        by_class = [
            {"class": name, "n": scores["n"]} | row
            for name, scores in metrics["per_class"].items()
            for row in _figures(scores, bounds["per_class"][name], CLASS_METRICS)
        ]
        self.add_table("per_class", by_class)
        self.add_table(
            "tasks",
            [
                {"task": name} | row
                for name, own in list(metrics["tasks"].items())[1:]
                for row in _task_figures(own)
            ],
        )
        self.add_table("confusion", confusion_rows(metrics["classes"], metrics["confusion_matrix"]))
        self.add_table("calibration", metrics["reliability"])
        self.add_table("coverage", metrics["accuracy_by_coverage"])
        screening = _figures(referrals, referrals["intervals"], SCREENING) if referrals else []
        self.add_table("screening", screening)
        breakdown = [
            {"column": column, "group": value, "n": part["n"], "n_labelled": part["n_labelled"]}
            | row
            for column, parts in metrics.get("breakdown", {}).items()
            for value, part in parts.items()
            for row in _figures(part, part["intervals"], HEADLINES)
        ]
        self.add_table("breakdown", breakdown)

    def _mistakes(self) -> Iterator[Illustration]:
        """A file's name often holds its patient's id, so the row's number stands for it."""
        rows, truth = self.scored.rows, self.scored.truth(self.scored.tasks[0])
        is_missed = is_cleared(rows) & screening_truth(rows, self.scored.tasks)[0]
        wrong = [
            at
            for at, row in enumerate(rows)
            if is_missed[at] or (truth[at] and row.label not in (None, truth[at]))
        ]
        modality = self.manifest.preprocessing.modality
        for at in sorted(wrong, key=lambda at: (not is_missed[at], -(rows[at].confidence or 0)))[
            :_MISTAKES_SHOWN
        ]:
            row = rows[at]
            pixels = picture_of(row.case, modality, show_ids=self.show_ids)
            name = row.file if self.show_ids else f"Row {at + 2}"
            answer = f"{row.label} (p = {row.confidence:.2f}, {row.action or row.status})"
            if pixels is not None:
                yield Illustration(pixels, f"{name}: {truth[at]}, called {answer}")


def _task_figures(own: Mapping[str, Any]) -> list[dict[str, object]]:
    if own["kind"] != "segmentation":
        return [
            {"class": "", "n": own["n"]} | row for row in _figures(own, own["intervals"], HEADLINES)
        ]
    return [
        {"class": name, "n": scores["n"]} | row
        for name, scores in own["per_class"].items()
        for row in _figures(scores, own["intervals"]["per_class"][name], ("aupr", "dice"))
    ]


def _figures(
    values: Mapping[str, Any], bounds: Mapping[str, Any], keys: Sequence[str] | Mapping[str, str]
) -> list[dict[str, object]]:
    return [
        dict(zip(("metric", "value", "low", "high"), (key, values[key], *ends), strict=True))
        for key in keys
        if key in values
        for ends in [bounds[key] or (None, None)]
    ]
