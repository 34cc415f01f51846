"""The history and the report of a finished training."""

from collections import Counter
from typing import Any

import numpy as np

from retifuse.datasets.dataset import SPLITS
from retifuse.datasets.duplicates import Indices
from retifuse.datasets.ledger import Ledger
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE, inseparable_groups
from retifuse.evaluation.metrics import Scorer
from retifuse.evaluation.plots import learning_curves
from retifuse.evaluation.report import write_report
from retifuse.evaluation.summary import summarise
from retifuse.files import write_csv, writing
from retifuse.inference.model import Model
from retifuse.training.loop import Examples
from retifuse.training.run import RECIPE_FILE, Run


def report_run(
    run: Run, examples: Examples, ledger: Ledger, history: list[dict[str, Any]], notes: list[str]
) -> None:
    with writing(run.folder / "history.csv") as stream:
        write_csv(stream, list(history[0]), history)
    model, val = Model(run.model), examples.val
    probabilities = model.probabilities([examples.inputs[row] for row in val])
    scorer = Scorer(model.classes, examples.targets[val], probabilities)
    copies: Indices = np.unique(ledger.appearances.digests[val], axis=0, return_inverse=True)[1]
    groups = inseparable_groups(ledger.patients[val].tolist(), copies)
    parts = {
        part: np.bincount(examples.targets[ledger.splits == part], minlength=len(model.classes))
        for part in (*SPLITS, LEAKING, SURPLUS, UNREADABLE)
        if part in ledger.splits
    }
    write_report(
        run.report,
        "training.html",
        summarise(scorer, groups),
        scorer,
        manifest=model.manifest,
        notes=notes,
        parts=parts,
        findings=Counter(finding["kind"] for finding in run.findings()),
        curves=learning_curves(history),
        recipe=(run.folder / RECIPE_FILE).read_text(encoding="utf-8"),
    )
