"""The history and the report of a finished training."""

from typing import Any

import numpy as np

from retifuse.datasets.dataset import SPLITS
from retifuse.datasets.groups import count_patients
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE
from retifuse.files import write_json
from retifuse.models.classifier import Classifier
from retifuse.reports.folds import fold_rows, fold_table
from retifuse.reports.model_report import ModelReport
from retifuse.reports.plots import learning_curves
from retifuse.spreadsheets import write_table
from retifuse.training.experiment import Setup
from retifuse.training.preparation import Prepared
from retifuse.training.run import METRICS_FILE, RECIPE_FILE, Run
from retifuse.training.stages import History
from retifuse.training.validation import Validation


def report_run(
    run: Run, setup: Setup, validation: Validation, history: History, *, show_ids: bool
) -> None:
    model, scored, folds = Classifier(run.model), validation.scored, setup.prepared.folds
    metrics, table = scored.metrics(), scored.as_table()
    report = ModelReport(run.folder, model, scored, show_ids=show_ids)
    write_table(run.folder / "history.csv", history)
    if folds:
        names = np.array(folds.of_cases)[validation.cases]
        table = [row | {"fold": name} for row, name in zip(table, names.tolist(), strict=True)]
        metrics["folds"] = {
            name: scored.only(np.flatnonzero(names == name).tolist()).metrics()
            for name in folds.names.tolist()
        }
        report.add_table("folds", fold_rows(metrics["folds"]))
        history = [record for record in history if record["fold"] == history[0]["fold"]]
    if not setup.prepared.data.bags:
        splits = setup.prepared.record.splits
        kept, n = int(np.isin(splits, SPLITS).sum()), len(table)
        lost = {"other_splits": kept - n, "set_aside": len(splits) - kept}
        metrics["flow"] = {"given": len(splits), **lost, "images": n}
    predictions_file = "out_of_fold.csv" if folds else "validation.csv"
    write_table(run.folder / predictions_file, table)
    write_json(run.folder / METRICS_FILE, metrics)
    report.add_figure("learning", learning_curves(history))
    report.write(
        "training.html",
        metrics,
        run.findings(),
        notes=[*setup.notes, *model.manifest.calibration.notes],
        kept=_kept_epoch(history, model.manifest.provenance.recipe["training"]["keep"]),
        recipe=(run.folder / RECIPE_FILE).read_text(encoding="utf-8"),
        answers_file=predictions_file,
        folds=fold_table(metrics["folds"]) if folds else [],
        **split_sizes(setup.prepared),
    )


def split_sizes(prepared: Prepared) -> dict[str, Any]:
    """For each fold or part of the split: its images of each class, and its patients."""
    splits, patients, folds = prepared.record.splits, prepared.record.patients, prepared.folds
    in_folds = np.array(folds.of_cases if folds else [""] * len(splits))
    chosen = {f"fold {name}": in_folds == name for name in (folds.names if folds else ())}
    for part in (*SPLITS, LEAKING, SURPLUS, UNREADABLE):
        chosen[part] = (splits == part) & (in_folds == "")
    return {
        "parts": {part: prepared.class_counts(own) for part, own in chosen.items() if own.any()},
        "patients": {part: count_patients(patients[own].tolist()) for part, own in chosen.items()},
    }


def _kept_epoch(history: History, keep: str) -> int:
    """Return the epoch of the last stage whose weights were kept."""
    own = [record for record in history if record["stage"] == history[-1]["stage"]]
    kept = min(own, key=lambda record: record["val_loss"]) if keep == "best" else own[-1]
    return int(kept["epoch"])
