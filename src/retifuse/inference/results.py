"""A batch of predictions: its table, its counts, and a warning of distribution shift."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, get_args

from retifuse import tabular
from retifuse.images.scan import Modality
from retifuse.inference.predictions import (
    HEATMAP_COLUMNS,
    LESION_COLUMNS,
    Action,
    Prediction,
    columns_for,
)
from retifuse.inference.predictor import Predictor
from retifuse.progress import log

_ROWS_SHOWN = 20
_FEWEST_IN_A_BATCH = 20
_FEWEST_FOR_A_MEDIAN = 50
# A batch has shifted if significantly more than these shares of its out-of-distribution scores
# exceed the calibration median or, where that is not known, the detector's threshold.
_MOST_ABOVE_MEDIAN, _MOST_ABOVE_THRESHOLD = 0.65, 0.1


class Predictions(list[Prediction]):
    """A list of rows that also shows itself as a table."""

    def __init__(self, rows: Iterable[Prediction] = (), columns: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._columns = list(columns)

    def to_dataframe(self, library: tabular.Library = "pandas") -> Any:
        """Return the table that `retifuse predict` writes, as a pandas or Polars DataFrame."""
        columns = self._columns or _columns_of(self)
        columns = [*columns, *HEATMAP_COLUMNS * any(row.heatmap for row in self)]
        columns += LESION_COLUMNS * any(row.lesions for row in self)
        rows = [row.as_row(columns) for row in self]
        return tabular.to_dataframe(rows, library, columns)

    def __repr__(self) -> str:
        rows, caption = self._shown()
        return f"{tabular.as_text(rows)}\n{caption}".strip()

    def _repr_html_(self) -> str:
        return tabular.as_html(*self._shown())

    def _shown(self) -> tuple[list[dict[str, object]], str]:
        """Return the first rows, with each volume as its summary, and a caption."""
        rows = ([row for row in self if row.role != "slice"] or self)[:_ROWS_SHOWN]
        size = f"{len(rows)} of " * (len(rows) < len(self)) + f"{len(self)} row"
        actions = describe_actions(Counter(map(counted_action, self)))
        return overview(rows), f"{size}{'s' * (len(self) != 1)}. {actions}".strip()


def overview(rows: Iterable[Prediction]) -> list[dict[str, object]]:
    """Return the rows with only the main columns, omitting those that are always empty."""
    names = "file frame patient eye date action label confidence status reason".split()
    table = [{name: getattr(row, name) for name in names} for row in rows]
    used = [name for name in names if any(row[name] not in (None, "") for row in table)]
    return [{name: row[name] for name in used} for row in table]


def counted_action(row: Prediction) -> Action | None:
    """Return the row's action, or None for a slice, so that a volume counts once."""
    return None if row.role == "slice" else row.action


def describe_actions(counts: Counter[Action | None]) -> str:
    parts = [f"{counts[name]} {name}" for name in get_args(Action) if counts[name]]
    return f"Actions: {', '.join(parts)}." if parts else ""


def median_ood_score(rows: Iterable[Prediction]) -> float | None:
    """Return the median out-of-distribution score, or None if there are too few rows."""
    scores = [row.ood_score for row in rows if row.ood_score]
    return median(scores) if len(scores) >= _FEWEST_FOR_A_MEDIAN else None


def warn_of_shift(
    predictor: Predictor, files: Iterable[list[Prediction]]
) -> Iterator[list[Prediction]]:
    """Yield the rows unchanged. At the end, warn if they are unlike the calibration images."""
    scored, above = Counter[Modality](), Counter[Modality]()
    medians = {
        kind: manifest.calibration.median_ood_score
        for kind, manifest in predictor.manifests.items()
    }
    for rows in files:
        for row in rows:
            if row.modality and row.ood_score is not None and row.role != "slice":
                scored[row.modality] += 1
                above[row.modality] += row.ood_score > (medians[row.modality] or 1)
        yield rows
    for modality, count in scored.items():
        limit = _MOST_ABOVE_MEDIAN if medians[modality] else _MOST_ABOVE_THRESHOLD
        margin = 2.33 * math.sqrt(limit * (1 - limit) / count)  # one-sided, 1 %
        if count >= _FEWEST_IN_A_BATCH and above[modality] / count > limit + margin:
            log.warning(
                "These %s images are unlike the model's calibration data: %d of %d have a higher "
                "ood_score than %s of those images. Its thresholds may not hold here. Label some "
                "of your images, and run `retifuse evaluate` on them.",
                modality,
                above[modality],
                count,
                "half" if medians[modality] else "nearly all",
            )


def _columns_of(rows: Sequence[Prediction]) -> list[str]:
    models = {
        row.model: [result.task for result in row.results.values()] for row in rows if row.results
    }
    counts = (f"n_{name}" for row in rows for name in row.counts)
    return list(dict.fromkeys([*columns_for(*models.values()), *counts]))
