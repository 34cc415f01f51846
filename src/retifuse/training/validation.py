"""Calibrating a new model on the cached images that did not train it, and scoring it on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retifuse.arrays import Indices
from retifuse.calibration.fitting import Calibrator, Observation, count_outcomes
from retifuse.datasets.dataset import Case
from retifuse.images.pixels import resize
from retifuse.inference.aggregation import worst_of
from retifuse.inference.predictions import Prediction
from retifuse.inference.volumes import summarise_volume
from retifuse.models.classifier import Classifier, Input, softmax
from retifuse.models.folder import read_manifest, write_manifest
from retifuse.networks.heads import NO_LABEL
from retifuse.parallel import map_in_order
from retifuse.progress import quietly, track
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.screening import screening_truth
from retifuse.scoring.segmentation import PixelCounts, count_pixels
from retifuse.tasks import NOT_ASSESSED, Task, classification_tasks
from retifuse.training.bags import ranks_in_bags
from retifuse.training.batches import TrainingData
from retifuse.training.experiment import Experiment
from retifuse.training.preparation import Prepared
from retifuse.training.quantising import MOST_IMAGES, add_int8


class Member(NamedTuple):
    """A model folder, and rows of the cache that its network has not learnt from."""

    folder: Path
    rows: Indices


class Validation(NamedTuple):
    scored: ScoredRows  # a row for each image, or for each bag
    cases: Indices  # the case of each row, or the first of its bag


def validate(
    folder: Path, members: Sequence[Member], experiment: Experiment, prepared: Prepared
) -> Validation:
    """Calibrate the model in `folder`. Its members are the networks of its folds, or itself."""
    validation = _calibrate(folder, members, experiment, prepared)
    before = read_manifest(folder).calibration.before
    if len(members) == 1 and _try_int8(members[0], experiment, prepared):
        with quietly():  # the thresholds and the report must be those of the network that runs
            validation = _calibrate(folder, members, experiment, prepared)
    manifest, rows = read_manifest(folder), validation.scored.rows
    changes: dict[str, object] = {"before": before, "images": len(rows)}
    if prepared.data.bags:
        changes |= {"before": None, "after": count_outcomes(rows, manifest.tasks)}
    calibration = manifest.calibration.model_copy(update=changes)
    write_manifest(folder, manifest.model_copy(update={"calibration": calibration}))
    name = Classifier(folder).name
    rows = [replace(row, model=name) for row in rows]
    return validation._replace(scored=replace(validation.scored, rows=rows))


def _try_int8(member: Member, experiment: Experiment, prepared: Prepared) -> bool:
    rows, data = np.random.default_rng(0).permutation(member.rows)[:MOST_IMAGES], prepared.data
    cases = [Prediction(case=experiment.dataset.cases[at]) for at in prepared.cases[rows]]
    return add_int8(member.folder, data.inputs[rows], screening_truth(cases, data.tasks)[0]).used


def _calibrate(
    folder: Path, members: Sequence[Member], experiment: Experiment, prepared: Prepared
) -> Validation:
    data, aims = prepared.data, experiment.recipe.trust
    rows = np.sort(np.concatenate([member.rows for member in members]))

    def observe(calibrator: Calibrator, row: int) -> tuple[list[Observation], PixelCounts]:
        picture = Input(data.inputs[row], prepared.thumbnails[row])
        number = int(np.searchsorted(rows, row))
        return calibrator.observe(number, picture), _count_pixels(calibrator.model, data, row)

    seen: dict[int, tuple[list[Observation], PixelCounts]] = {}
    for member in members:
        own = member.rows.tolist()
        results = map_in_order(partial(observe, Calibrator(member.folder, aims, len(rows))), own)
        seen.update(zip(own, track(results, "Calibrating", len(own)), strict=True))
    numbers, images = prepared.cases[rows], [seen[row][0] for row in rows.tolist()]
    cases = [
        replace(
            experiment.dataset.cases[at],
            patient=str(prepared.record.patients[at]),
            frame=frame or None,
        )
        for at, frame in zip(numbers.tolist(), prepared.frames[rows].tolist(), strict=True)
    ]
    pixels = {case.name: seen[row][1] for case, row in zip(cases, rows.tolist(), strict=True)}
    calibrator, groups = Calibrator(folder, aims, len(rows)), prepared.record.groups(numbers)
    tasks = calibrator.model.tasks
    bags = data.bags.numbers[rows] if data.bags else np.arange(len(rows))
    labelled = _one_label_a_bag(cases, images, bags, tasks) if data.bags else cases
    parts = defaultdict(list)
    for bag, case, row in zip(
        bags, cases, calibrator.fit(labelled, images, groups, tasks), strict=True
    ):
        parts[bag].append(replace(row, case=case))
    firsts = np.sort(np.unique(bags, return_index=True)[1])
    scored = ScoredRows(
        tasks=read_manifest(folder).tasks,
        rows=list(map(_summary, parts.values())),
        groups=groups[firsts],
        pixels=pixels,
    )
    return Validation(scored, numbers[firsts])


def _one_label_a_bag(
    cases: Sequence[Case],
    images: Sequence[Sequence[Observation]],
    bags: Indices,
    tasks: Sequence[Task],
) -> list[Case]:
    """The label goes to the picture that decides its bag: the least normal one.

    In a volume that is the second such slice, since a single slice refers no eye.
    """
    is_slice = np.array([bool(case.frame) for case in cases]) & (np.bincount(bags)[bags] > 1)
    decides = {}
    for at, task in enumerate(classification_tasks(tasks)):
        probabilities = softmax(np.array([own[0].outputs.logits[at] for own in images]))
        scores = task.risk(probabilities) if task.is_screening else probabilities.max(axis=1)
        decides[task.name] = ranks_in_bags(bags, scores) == is_slice
    return [
        replace(
            case,
            targets={
                name: case.targets.get(name, NOT_ASSESSED) if own[at] else NOT_ASSESSED
                for name, own in decides.items()
            },
        )
        for at, case in enumerate(cases)
    ]


def _summary(bag: Sequence[Prediction]) -> Prediction:
    """Summarise a bag in the way that `predict` summarises a volume, and then an eye."""
    by_file = defaultdict(list)
    for row in bag:
        by_file[row.file].append(row)
    files = [
        summarise_volume([replace(row, role="slice") for row in own]) if own[0].frame else own[0]
        for own in by_file.values()
    ]
    return files[0] if len(files) == 1 else worst_of(files, "eye")


def _count_pixels(model: Classifier, data: TrainingData, row: int) -> PixelCounts:
    """Compare an image's predicted and true masks, at the size of the network's maps."""
    if not (data.masks and model.segmentation) or (place := data.masks.places[row]) == NO_LABEL:
        return {}
    (outputs,) = model.run([data.inputs[row]])
    pairs = enumerate(zip(outputs.counts, outputs.map_probabilities(), strict=True))
    return {
        name: count_pixels(
            one, resize(data.masks.pixels[place, ..., at].copy(), *one.shape[::-1]) > 127
        )
        for at, (name, one) in pairs
        if data.masks.is_assessed[row, at]
    }
