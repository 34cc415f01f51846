"""The history and the report of a finished training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retifuse.datasets.dataset import SPLITS, Sample
from retifuse.datasets.ledger import Ledger
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE
from retifuse.evaluation.answering import answer_samples
from retifuse.evaluation.model_report import ModelReport
from retifuse.evaluation.plots import learning_curves
from retifuse.images.scan import patient_key
from retifuse.inference.model import Model
from retifuse.spreadsheets import write_table
from retifuse.training.feeding import Examples
from retifuse.training.run import RECIPE_FILE, Run


def report_run(
    run: Run,
    examples: Examples,
    ledger: Ledger,
    val: Sequence[Sample],
    history: list[dict[str, Any]],
    notes: list[str],
    *,
    show_ids: bool,
) -> None:
    write_table(run.folder / "history.csv", history)
    model = Model(run.model)
    unmerged = dict(zip(model.classes, model.classes, strict=True))
    answers = answer_samples(model, val, ledger.groups(examples.val), unmerged)
    report = ModelReport(run.folder, model, answers, val, show_ids=show_ids)
    write_table(run.folder / "validation.csv", answers.as_table())
    report.add_figure("learning", learning_curves(history))
    report.write(
        "training.html",
        answers.metrics(),
        run.findings(),
        notes=[*notes, *model.manifest.calibration.notes],
        parts=count_parts(examples, ledger),
        patients=count_patients(ledger),
        kept=_kept_epoch(history, model.manifest.provenance.recipe["training"]["keep"]),
        recipe=(run.folder / RECIPE_FILE).read_text(encoding="utf-8"),
    )


def count_parts(examples: Examples, ledger: Ledger) -> dict[str, NDArray[np.intp]]:
    """The images of each class in each part of the split."""
    return {
        part: np.bincount(examples.targets[ledger.splits == part], minlength=len(examples.classes))
        for part in (*SPLITS, LEAKING, SURPLUS, UNREADABLE)
        if part in ledger.splits
    }


def count_patients(ledger: Ledger) -> dict[str, int]:
    ids = {part: ledger.patients[ledger.splits == part].tolist() for part in SPLITS}
    return {part: len(set(map(patient_key, own)) - {""}) for part, own in ids.items()}


def _kept_epoch(history: list[dict[str, Any]], keep: str) -> int:
    """Of the last stage."""
    own = [record for record in history if record["stage"] == history[-1]["stage"]]
    kept = min(own, key=lambda record: record["val_loss"]) if keep == "best" else own[-1]
    return int(kept["epoch"])
