"""The report on one model's answers, after training or an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from retifuse.datasets.dataset import Sample
from retifuse.evaluation.gallery import Exhibit, picture_of, preprocessing_stages
from retifuse.evaluation.headlines import HEADLINES, SCREENING
from retifuse.evaluation.metrics import CLASS_METRICS
from retifuse.evaluation.report import Findings, Report, confusion_rows
from retifuse.evaluation.scoring import Answers
from retifuse.evaluation.verdict import verdict
from retifuse.inference.description import describe_model
from retifuse.inference.folder import model_version
from retifuse.inference.model import Model

_MISTAKES_SHOWN = 8


class ModelReport(Report):
    def __init__(
        self,
        folder: Path,
        model: Model,
        answers: Answers,
        samples: Sequence[Sample],
        *,
        show_ids: bool,
    ) -> None:
        super().__init__(folder)
        self.manifest, self.answers = model.manifest, answers
        self.samples, self.show_ids = samples, show_ids
        self.facts = {"Version": model_version(model.folder)} | describe_model(model.manifest)

    def write(
        self, template: str, metrics: Mapping[str, Any], findings: Findings, **content: object
    ) -> None:
        from retifuse.evaluation import plots  # Matplotlib is slow to import

        classes, matrix = metrics["classes"], metrics["confusion_matrix"]
        self.add_figure("confusion", plots.confusion_matrix(classes, matrix))
        self.add_figure("roc", plots.roc_curves(self.answers.scorer()))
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
            verdict=verdict(metrics),
            mistakes=list(self._mistakes()),
            stages=preprocessing_stages(self.samples[:20], settings, show_ids=self.show_ids),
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

    def _mistakes(self) -> Iterator[Exhibit]:
        """A file's name often holds its patient's id, so the row's number stands for it."""
        rows, truth = self.answers.rows, self.answers.truth
        wrong = [at for at, row in enumerate(rows) if row.label not in (None, truth[at])]
        by_name = {sample.name: sample for sample in self.samples}
        modality = self.manifest.preprocessing.modality
        for at in sorted(wrong, key=lambda at: -(rows[at].confidence or 0))[:_MISTAKES_SHOWN]:
            row = rows[at]
            pixels = picture_of(by_name[row.file], modality, show_ids=self.show_ids)
            name = row.file if self.show_ids else f"Row {at + 2}"
            answer = f"{row.label} (p = {row.confidence:.2f}, {row.status})"
            if pixels is not None:
                yield Exhibit(pixels, f"{name}: {truth[at]}, called {answer}")


def _figures(
    values: Mapping[str, Any], bounds: Mapping[str, Any], keys: Sequence[str] | Mapping[str, str]
) -> list[dict[str, object]]:
    return [
        dict(zip(("metric", "value", "low", "high"), (key, values[key], *ends), strict=True))
        for key in keys
        if key in values
        for ends in [bounds[key] or (None, None)]
    ]
