"""From prediction rows and their truth to every figure of `metrics.json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from retifuse.arrays import Indices
from retifuse.datasets.classes import DR_GRADES, DR_STAGES, severity
from retifuse.evaluation.metrics import Scorer
from retifuse.evaluation.screening import screening
from retifuse.evaluation.summary import summarise
from retifuse.images.scan import patient_key
from retifuse.inference.patients import Unit, units, worst_of
from retifuse.inference.predictions import Prediction, columns_for


@dataclass(frozen=True, kw_only=True)
class Answers:
    classes: tuple[str, ...]
    rows: list[Prediction]
    truth: list[str]
    groups: Indices  # rows of one patient, or of copies of one image, share a number

    def only(self, chosen: Sequence[int]) -> Self:
        return replace(
            self,
            rows=[self.rows[at] for at in chosen],
            truth=[self.truth[at] for at in chosen],
            groups=self.groups[list(chosen)],
        )

    def summed_up(self, by: Unit) -> Self:
        """The truth of an eye or a patient is its worst label."""
        if by == "image":
            return self
        parts = [self.only(unit) for unit in units(self.rows, by)]
        return replace(
            self,
            rows=[worst_of(part.rows, by) for part in parts],
            truth=[max(p.truth, key=lambda name: severity(name, self.classes)) for p in parts],
            groups=np.array([part.groups[0] for part in parts]),
        )

    def as_table(self) -> list[dict[str, object]]:
        """`stage` comes after `truth`, as the last column."""
        columns = columns_for(self.classes)
        early = [name for name in columns if name != "stage"]
        pairs = zip(self.rows, self.truth, strict=True)
        return [row.as_row(early) | {"truth": name} | row.as_row(columns) for row, name in pairs]

    def labelled(self) -> Self:
        return self.only([at for at, row in enumerate(self.rows) if row.label is not None])

    def scorer(self) -> Scorer:
        """Of the rows that got a label."""
        own, index = self.labelled(), {name: at for at, name in enumerate(self.classes)}
        chances = [[row.probabilities[name] for name in self.classes] for row in own.rows]
        graded: dict[str, Any] = {}
        if self.classes == DR_GRADES:
            graded["referred"] = np.array([row.referable is not False for row in own.rows], bool)
            graded["stages"] = np.array([DR_STAGES.index(row.stage or "") for row in own.rows])
        return Scorer(
            self.classes,
            np.array([index[name] for name in own.truth], np.intp),
            np.array(chances).reshape(-1, len(self.classes)),
            predicted=np.array([index[row.label or ""] for row in own.rows], np.intp),
            is_ok=np.array([row.status == "ok" for row in own.rows], bool),
            **graded,
        )

    def metrics(self, prevalence: float | None = None) -> dict[str, Any]:
        statuses = Counter(row.status for row in self.rows)
        labelled = statuses["ok"] + statuses["uncertain"]
        counts = {
            "n": len(self.rows),
            "n_patients": len({patient_key(row.patient) for row in self.rows} - {""}),
            "n_labelled": labelled,
            "coverage": labelled / len(self.rows),
            "n_ok": statuses["ok"],
            "ok_share": statuses["ok"] / len(self.rows),
            "n_uncertain": statuses["uncertain"],
            "n_rejected": statuses["rejected"],
            "n_error": statuses["error"],
        }
        scorer = self.scorer()
        figures = counts | summarise(scorer, self.labelled().groups) | scorer.curves()
        referrals = screening(self.rows, self.truth, self.classes, self.groups, prevalence)
        return figures | {"screening": referrals}
