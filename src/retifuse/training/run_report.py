"""The history and the report of a finished training."""

from typing import Any

import numpy as np

from retifuse.datasets.dataset import SPLITS
from retifuse.datasets.groups import count_patients
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE
from retifuse.files import write_json
from retifuse.models.classifier import Classifier
from retifuse.reports.model_report import ModelReport
from retifuse.reports.plots import learning_curves
from retifuse.scoring.scored import ScoredRows
from retifuse.spreadsheets import write_table
from retifuse.training.experiment import Prepared
from retifuse.training.run import METRICS_FILE, RECIPE_FILE, Run
from retifuse.training.stages import History


def report_run(
    run: Run, prepared: Prepared, validation: ScoredRows, history: History, *, show_ids: bool
) -> None:
    model, metrics = Classifier(run.model), validation.metrics()
    write_table(run.folder / "history.csv", history)
    write_table(run.folder / "validation.csv", validation.as_table())
    write_json(run.folder / METRICS_FILE, metrics)
    report = ModelReport(run.folder, model, validation, show_ids=show_ids)
    report.add_figure("learning", learning_curves(history))
    report.write(
        "training.html",
        metrics,
        run.findings(),
        notes=[*prepared.notes, *model.manifest.calibration.notes],
        kept=_kept_epoch(history, model.manifest.provenance.recipe["training"]["keep"]),
        recipe=(run.folder / RECIPE_FILE).read_text(encoding="utf-8"),
        **split_sizes(prepared),
    )


def split_sizes(prepared: Prepared) -> dict[str, Any]:
    """For each part of the split: its images of each class, and its patients."""
    splits, patients = prepared.record.splits, prepared.record.patients
    parts = [part for part in (*SPLITS, LEAKING, SURPLUS, UNREADABLE) if part in splits]
    counts = {part: prepared.data.class_counts(0, np.flatnonzero(splits == part)) for part in parts}
    return {
        "parts": {part: own.astype(int) for part, own in counts.items()},
        "patients": {part: count_patients(patients[splits == part].tolist()) for part in SPLITS},
    }


def _kept_epoch(history: History, keep: str) -> int:
    """Of the last stage."""
    own = [record for record in history if record["stage"] == history[-1]["stage"]]
    kept = min(own, key=lambda record: record["val_loss"]) if keep == "best" else own[-1]
    return int(kept["epoch"])
