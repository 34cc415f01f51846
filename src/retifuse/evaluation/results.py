"""What `evaluate` returns, and the folder that it writes."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from retifuse import tabular
from retifuse.errors import RetifuseError
from retifuse.files import PARTIAL_SUFFIX, has_json_keys, replacing_together, write_json
from retifuse.inference.overwriting import check_replaceable
from retifuse.inference.predictions import Prediction, columns_for
from retifuse.models.classifier import Classifier
from retifuse.models.folder import MANIFEST_FILE, MODEL_FOLDER, RUN_FILE
from retifuse.reports.model_report import ModelReport
from retifuse.reports.paired_report import write_paired_report
from retifuse.reports.report import REPORT_FILE, Findings
from retifuse.reports.tables import metric_tables
from retifuse.reports.wording import difference_rows, headlines, paired_verdict, verdict
from retifuse.scoring.scored import ScoredRows
from retifuse.spreadsheets import write_table

PREDICTIONS_FILE = "predictions.csv"
METRICS_FILE = "metrics.json"
DIFFERENCES_FILE = "differences.csv"
_OUR_NAMES = (PREDICTIONS_FILE, METRICS_FILE, DIFFERENCES_FILE, REPORT_FILE, "figures", "tables")


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation:
    """One model's results. With several models, these are the first's, and `models` has all."""

    metrics: dict[str, Any]  # as in metrics.json
    scored: ScoredRows
    model: Classifier
    models: dict[str, "Evaluation"] = field(default_factory=dict)  # by name
    differences: list[dict[str, Any]] = field(default_factory=list)  # as in differences.csv

    @property
    def predictions(self) -> list[Prediction]:
        return self.scored.rows

    @property
    def truth(self) -> list[str]:
        """The main task's true label for each prediction."""
        return self.scored.truth(self.scored.tasks[0])

    def to_dataframe(
        self, library: tabular.Library = "pandas", *, table: str = "predictions"
    ) -> Any:
        """Return the predictions with their truth, `differences`, or any table of the report.

        With several models, the rows of each follow one another, and `name` says whose they are.
        """
        if table == "differences":
            return tabular.to_dataframe(self.differences, library)
        rows = [
            {"name": name} | row
            for name, result in self.models.items()
            for row in result._rows(table)
        ]
        return tabular.to_dataframe(rows if self.models else self._rows(table), library)

    def _rows(self, table: str) -> list[dict[str, Any]]:
        if table == "predictions":
            return self.scored.as_table()
        if table not in (tables := metric_tables(self.metrics)):
            choices = ", ".join(["predictions", "differences", *tables])
            raise RetifuseError(f"There is no table {table!r}. Choose from: {choices}.")
        return tables[table]

    def _summary(self) -> tuple[str, tabular.Rows]:
        if self.models:
            metrics = {name: result.metrics for name, result in self.models.items()}
            sentences = paired_verdict(metrics, self.differences)
            return " ".join(sentences), difference_rows(self.differences)
        figures = headlines(self.metrics).items()
        rows = [{"metric": title, "value (95 % interval)": text} for title, text in figures]
        return " ".join([*verdict(self.metrics), *self.metrics["notes"]]), rows

    def __repr__(self) -> str:
        words, rows = self._summary()
        return f"{textwrap.fill(tabular.cell_text(words), 100)}\n\n{tabular.as_text(rows)}"

    def _repr_html_(self) -> str:
        words, rows = self._summary()
        return tabular.as_html(rows, words)


def distinct_names(models: Sequence[Classifier]) -> list[str]:
    """Name each model by its folder or run, and add a number where a name is taken."""
    names: list[str] = []
    for model in models:
        folder = model.folder.resolve()
        name = folder.parent.name if folder.name == MODEL_FOLDER else folder.name
        taken = {choice.casefold() for choice in (*names, *_OUR_NAMES, "")}
        choices = (f"{name}-{number}" if number > 1 else name for number in count(1))
        names.append(next(choice for choice in choices if choice.casefold() not in taken))
    return names


def check_output(folder: Path, models: Mapping[str, Classifier]) -> None:
    """Raise unless the folder is free, or holds an earlier evaluation of the same kind."""
    remedy = "Give the results a folder of their own."
    if folder.is_file() or any((folder / name).exists() for name in (RUN_FILE, MANIFEST_FILE)):
        raise RetifuseError(f"{folder} is a file, a run or a model. {remedy}")
    is_ours = has_json_keys(
        folder / METRICS_FILE, ["models", "differences"] if len(models) > 1 else ["n_excluded"]
    )
    was_killed = (folder / PARTIAL_SUFFIX).exists()
    for name in () if is_ours or was_killed else _OUR_NAMES:
        if (folder / name).is_file():
            raise RetifuseError(f"{folder / name} would be overwritten. {remedy}")
    for name, model in models.items():
        if len(models) > 1:
            check_output(folder / name, {name: model})
        else:
            check_replaceable(folder / PREDICTIONS_FILE, columns_for(model.tasks), with_truth=True)


def write_evaluation(
    folder: Path, result: Evaluation, findings: Findings, *, show_ids: bool
) -> None:
    """Replace all files together, so that a failure leaves no new table beside an old report."""
    folder.mkdir(exist_ok=True)
    with replacing_together(folder) as scratch:
        write_table(scratch / PREDICTIONS_FILE, result.scored.as_table())
        write_json(scratch / METRICS_FILE, result.metrics)
        report = ModelReport(scratch, result.model, result.scored, show_ids=show_ids)
        report.write("evaluation.html", result.metrics, findings)
    for name in report.omitted:  # an earlier report may have had them
        (folder / name).unlink(missing_ok=True)


def write_paired(folder: Path, result: Evaluation, findings: Findings, *, show_ids: bool) -> None:
    """Write the differences, and beside them a folder for each model."""
    metrics = {name: evaluation.metrics for name, evaluation in result.models.items()}
    with replacing_together(folder) as scratch:
        write_json(scratch / METRICS_FILE, {"models": metrics, "differences": result.differences})
        if result.differences:
            write_table(scratch / DIFFERENCES_FILE, result.differences)
        scored = {name: evaluation.scored for name, evaluation in result.models.items()}
        omitted = write_paired_report(scratch, metrics, scored, result.differences)
        for name, evaluation in result.models.items():
            write_evaluation(folder / name, evaluation, findings, show_ids=show_ids)
    for name in [*omitted, *[DIFFERENCES_FILE] * (not result.differences)]:
        (folder / name).unlink(missing_ok=True)
