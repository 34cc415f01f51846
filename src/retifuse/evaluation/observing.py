"""One row for each labelled file, just as `predict` gives it, with the pixels of its masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from retifuse.datasets.dataset import Case
from retifuse.evaluation.selection import Selection
from retifuse.evaluation.truth import ClassMerge
from retifuse.images.encoding import at_most
from retifuse.images.masks import read_mask
from retifuse.images.scan import Scan
from retifuse.inference.overlays import LARGEST_SIDE
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.predictor import Predictor
from retifuse.inference.volumes import summarise_volume
from retifuse.models.classifier import Classifier
from retifuse.progress import track
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.segmentation import PixelCounts, count_pixels
from retifuse.tasks import Task, mask_column

Observation = tuple[list[Prediction], PixelCounts]


def observe(predictor: Predictor, _: int, case: Case, scans: list[Scan]) -> Observation:
    rows, (model,) = predictor.predict_scans(case, scans), predictor.models()
    if not (model.segmentation and len(rows) == 1 and rows[0].label):
        return rows, {}
    frame = scans[0].frames[0]
    masks = {
        name: at_most(read_mask(Path(path), frame), LARGEST_SIDE) > 127
        for name in model.segmentation.classes
        if (path := case.targets.get(mask_column(name)))
    }
    shapes = {mask.shape for mask in masks.values()}
    maps = {shape: model.segment(frame, *shape[::-1]) for shape in shapes}
    return rows, {name: count_pixels(maps[mask.shape][name], mask) for name, mask in masks.items()}


def count_cleared(model: Classifier, cases: Sequence[Case]) -> int:
    """Return how many of these files the model clears. A volume counts by its summary."""
    if not cases:
        return 0
    files = Predictor([model]).predict_cases((case, case.path) for case in cases)
    return sum(
        any(row.action == "clear" and row.role != "slice" for row in rows)
        for rows in track(files, "Predicting", len(cases))
    )


def scored_images(
    model: Classifier, selection: Selection[Observation], tasks: tuple[Task, ...], merge: ClassMerge
) -> ScoredRows:
    rows, pixels, predictor = [], {}, Predictor([model])
    for at, case in zip(selection.rows, selection.cases, strict=True):
        if at in selection.observations:
            predicted, pixels[case.name] = selection.observations[at]
        else:  # predict again, to learn whether the file is rejected or unreadable
            (predicted,) = predictor.predict_cases([(case, case.path)])
            if predicted[0].label:  # it is the mask that cannot be read
                predicted = [
                    Prediction(case=case, status="error", reason=selection.index.facts[at].error)
                ]
        row = _one_row(case, predicted, merge)
        rows.append(replace(row, model=model.name))
    return ScoredRows(tasks=tasks, rows=rows, groups=selection.groups, pixels=pixels)


def _one_row(case: Case, rows: list[Prediction], merge: ClassMerge) -> Prediction:
    """Return one row for a file. Its label is for the whole file, so a volume gives its summary."""
    *slices, last = rows
    if not slices:
        return merge.apply(last)
    if last.frame == WHOLE_VOLUME and all(row.role == "slice" for row in slices):
        summary = summarise_volume(list(map(merge.apply, slices)))
        return replace(summary, action=last.action or summary.action, series="")
    reason = "several scans share one label; export and label each on its own"
    return Prediction(case=case, status="error", reason=reason)
