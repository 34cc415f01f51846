"""A model's one answer for each labelled file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from retifuse.datasets.dataset import Sample
from retifuse.evaluation.scoring import Answers
from retifuse.inference.judging import judge
from retifuse.inference.manifest import Manifest
from retifuse.inference.model import Model
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.volumes import summarise_volume


def answer_samples(
    model: Model, samples: Sequence[Sample], groups: np.ndarray, targets: Mapping[str, str]
) -> Answers:
    """One row for each sample. `targets` gives each of the model's classes its merged class."""
    classes = tuple(dict.fromkeys(targets.values()))
    files = model.predict_each([sample.path for sample in samples])
    rows = [
        _one_answer(sample, [_merged(row, targets, model.manifest) for row in rows], classes)
        for sample, rows in zip(samples, files, strict=True)
    ]
    return Answers(classes=classes, rows=rows, truth=[s.label for s in samples], groups=groups)


def _merged(row: Prediction, targets: Mapping[str, str], manifest: Manifest) -> Prediction:
    if row.label is None or all(name == target for name, target in targets.items()):
        return row
    sums: dict[str, float] = {}
    for name, target in targets.items():
        sums[target] = sums.get(target, 0) + row.probabilities[name]
    return judge(row, tuple(sums), np.array(list(sums.values())), manifest)


def _one_answer(sample: Sample, rows: list[Prediction], classes: Sequence[str]) -> Prediction:
    """A label belongs to a whole file, so a volume is judged by its summary."""
    summaries = [row for row in rows if row.frame == WHOLE_VOLUME]
    if len(rows) == 1:
        answer = rows[0]
    elif len(summaries) == 1 and rows[-1] is summaries[0] and _is_one_series(rows):
        answer = summarise_volume(rows[:-1], classes)
    else:
        reason = "several scans share one label; export and label each on its own"
        answer = Prediction(file=sample.name, status="error", reason=reason)
    return replace(answer, file=sample.name, patient=sample.patient, eye=sample.eye or answer.eye)


def _is_one_series(rows: list[Prediction]) -> bool:
    return len({(row.patient, row.eye) for row in rows}) == 1
