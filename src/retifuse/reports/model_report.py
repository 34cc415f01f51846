"""The report on one model's predictions, after training or an evaluation."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from retifuse.datasets.dataset import list_some
from retifuse.inference.predictions import Prediction
from retifuse.models.classifier import Classifier
from retifuse.models.description import describe_model
from retifuse.models.folder import model_version
from retifuse.reports.gallery import Illustration, picture_of, preprocessing_stages
from retifuse.reports.report import Findings, Report
from retifuse.reports.tables import metric_tables
from retifuse.reports.wording import verdict
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.screening import is_cleared, screening_truth
from retifuse.tasks import classification_tasks

_MISTAKES_SHOWN = 8


class ModelReport(Report):
    def __init__(
        self, folder: Path, model: Classifier, scored: ScoredRows, *, show_ids: bool
    ) -> None:
        super().__init__(folder)
        self.manifest, self.scored, self.show_ids = model.manifest, scored, show_ids
        self.facts = {"Version": model_version(model.folder)} | describe_model(model.manifest)

    def write(
        self, template: str, metrics: Mapping[str, Any], findings: Findings, **content: object
    ) -> None:
        self._add_figures(metrics)
        for name, rows in metric_tables(metrics).items():
            self.add_table(name, rows)
        scored, settings = self.scored, self.manifest.preprocessing
        main, sources = scored.tasks[0], dict.fromkeys(row.case.source for row in scored.rows)
        # A picture without a label may be no retina at all, but a letter or a screen.
        retinas = [row.case for row in scored.rows if row.label]
        defaults = {
            "manifest": self.manifest,
            "facts": self.facts,
            "metrics": metrics,
            "tasks": scored.tasks,
            "data": list_some(list(sources), 4),
            "parts": {metrics.get("split"): list(map(scored.truth(main).count, main.classes))},
            "verdict": verdict(metrics),
            "mistakes": list(self._mistakes()),
            "stages": preprocessing_stages(retinas[:20], settings, show_ids=self.show_ids),
            "show_ids": self.show_ids,
        }
        self.render(template, findings, **defaults | content)

    def _add_figures(self, metrics: Mapping[str, Any]) -> None:
        from retifuse.reports import plots  # Matplotlib is slow to import

        for number, task in enumerate(classification_tasks(self.scored.tasks), 1):
            figures, suffix = metrics["tasks"][task.name], f"-{number}" if number > 1 else ""
            curves = {"The model": figures.get("decision_curve", [])}
            matrix = figures["classes"], figures["confusion_matrix"]
            self.add_figure(
                f"confusion{suffix}",
                plots.confusion_matrix(*matrix) if figures["reliability"] else None,
            )
            self.add_figure(f"roc{suffix}", plots.roc_curves(self.scored.scorer(task)))
            self.add_figure(
                f"risk{suffix}", plots.calibration_curve(figures.get("calibration_curve", []))
            )
            self.add_figure(f"decision{suffix}", plots.decision_curves(curves))
        self.add_figure("calibration", plots.reliability(metrics["reliability"]))
        self.add_figure("coverage", plots.coverage(metrics))
        self.add_figure("flow", plots.flow_diagram(metrics) if "flow" in metrics else None)

    def _mistakes(self) -> Iterator[Illustration]:
        """Yield the worst errors. They are named by row, as a file name may hold a patient id."""
        rows, modality = self.scored.rows, self.manifest.preprocessing.modality
        is_missed = is_cleared(rows) & screening_truth(rows, self.scored.tasks)[0]
        wrong = [
            at
            for at, row in enumerate(rows)
            if is_missed[at] or (row.case.label and row.label not in (None, row.case.label))
        ]
        wrong.sort(key=lambda at: (not is_missed[at], -(rows[at].confidence or 0)))
        for at in wrong[:_MISTAKES_SHOWN]:
            row = rows[at]
            name = row.file if self.show_ids else f"Row {at + 2}"
            answer = f"{row.label} (p = {row.confidence:.2f}, {row.action or row.status})"
            if (pixels := picture_of(row.case, modality, show_ids=self.show_ids)) is not None:
                yield Illustration(pixels, f"{name}: {self._truth(row)}, called {answer}")

    def _truth(self, row: Prediction) -> str:
        """Return the true main label, with each further task for which it needs referral."""
        further = [
            t.name for t in self.scored.tasks[1:] if row.case.targets.get(t.name) in t.referred
        ]
        return " with ".join(filter(None, [row.case.label, *further]))
