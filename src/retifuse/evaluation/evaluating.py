"""Scoring one model, or several, on labelled images."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from retifuse.datasets.auditing import audit_index
from retifuse.datasets.dataset import Case, Dataset, list_some
from retifuse.datasets.headings import Columns
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.loader import Data
from retifuse.errors import RetifuseError
from retifuse.evaluation.observing import Observation, count_cleared, observe, scored_images
from retifuse.evaluation.results import (
    Evaluation,
    check_output,
    distinct_names,
    write_evaluation,
    write_paired,
)
from retifuse.evaluation.selection import Candidates, Overlap, Selection, choose_split, select
from retifuse.evaluation.truth import (
    ClassMerge,
    in_model_classes,
    load_for_model,
    merge_classes,
    with_training_map,
)
from retifuse.files import StrPath, claimed_folder
from retifuse.inference.aggregation import Unit, check_unit, has_unit
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor
from retifuse.models.classifier import Classifier
from retifuse.models.folder import model_version
from retifuse.progress import log, quietly
from retifuse.scoring.paired import differences
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.subgroups import subgroups

MOST_BREAKDOWN_VALUES = 50
_WITH_EDGES = re.compile(r"(.+):((?:-?\d+(?:\.\d+)?, ?)*-?\d+(?:\.\d+)?)")
Edges = Mapping[str, Sequence[float]]  # the cut points of each column; empty for the default


@dataclass(frozen=True, kw_only=True)
class _Truth:
    """The data set with its labels converted to one model's classes."""

    dataset: Dataset
    merge: ClassMerge
    class_map: ClassMap
    split: str | None
    n_given: int
    n_left_out: int
    ungradable: list[Case]  # among those left out
    notes: list[str]


def evaluate(
    data: Data,
    model: StrPath | Classifier | Sequence[StrPath | Classifier],
    output: StrPath | None = None,
    *,
    split: str | None = None,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    refer_from: str | None = None,
    overlap: Overlap = "exclude",
    columns: Columns | None = None,
    by: Unit = "image",
    prevalence: float | None = None,
    breakdown: Sequence[str] = (),
    show_ids: bool = False,
) -> Evaluation:
    """Score the test split, or everything if there is none; write the results to `output`.

    Several models are scored on the same images, and each is compared with the first.
    `class_map` renames or merges classes and labels. Images and patients that a model learnt from
    are left out and counted, unless `overlap` says otherwise. `by` scores eyes or patients in
    place of images. `breakdown` names columns of the label table to give figures for, as `"sex"`
    or `"age:50,65"`. `classes` gives the model's classes an order, mildest first, and `refer_from`
    the first that is referred.
    """
    check_unit(by)
    if prevalence is not None and not 0 < prevalence < 1:
        raise RetifuseError(f"The prevalence is {prevalence}. Give a share, such as 0.08 for 8 %.")
    models, edges = _open(model), _parse_breakdown(breakdown)
    names, folder = distinct_names(models), Path(output) if output else None
    if folder:
        check_output(folder, dict(zip(names, models, strict=True)))
    datasets = _load(data, replace(columns or Columns(), others=tuple(edges)), models)
    pairs = zip(datasets, models, strict=True)
    truths = _on_the_same_files(
        [_truth(*pair, split, class_map, classes, refer_from) for pair in pairs]
    )
    _check_before_predicting(truths[0].dataset, edges, by)
    with claimed_folder(folder) if folder else nullcontext():
        candidates = [
            Candidates(classifier, truth.dataset.cases, partial(observe, Predictor([classifier])))
            for classifier, truth in zip(models, truths, strict=True)
        ]
        selections, results = select(candidates, truths[0].split, overlap), {}
        for name, classifier, truth, selection in zip(
            names, models, truths, selections, strict=True
        ):
            result = _score(name, classifier, truth, selection, edges, by, prevalence)
            for note in result.metrics["notes"]:
                log.warning("%s%s", f"{name}: " * (len(names) > 1), note)
            results[name] = result
        first, *others = results.values()
        if others:
            first = replace(first, models=results, differences=list(_differences(first, others)))
        if folder:
            audit = audit_index(truths[0].dataset, selections[0].index, selections[0].copies)
            write = write_paired if others else write_evaluation
            write(folder, first, audit.as_dict()["findings"], show_ids=show_ids)
    return first


def _open(given: StrPath | Classifier | Sequence[StrPath | Classifier]) -> list[Classifier]:
    listed = [given] if isinstance(given, str | os.PathLike | Classifier) else given
    models = [item if isinstance(item, Classifier) else Classifier(item) for item in listed]
    if len({model.modality for model in models}) != 1:
        raise RetifuseError(
            "Name one model or more, all for the same kind of image: either OCT or fundus."
        )
    return models


def _parse_breakdown(columns: Sequence[str]) -> Edges:
    edges: dict[str, list[float]] = {}
    for column in [columns] if isinstance(columns, str) else columns:
        heading, numbers = (
            match.groups() if (match := _WITH_EDGES.fullmatch(column)) else (column, "")
        )
        if heading in edges:
            raise RetifuseError(f"--breakdown names {heading!r} twice. Name each column once.")
        edges[heading] = sorted({float(number) for number in numbers.split(",") if number})
    return edges


def _load(data: Data, columns: Columns, models: Sequence[Classifier]) -> list[Dataset]:
    """Load the data for each model. A row may have labels for only one model's tasks."""
    datasets = [load_for_model(data, columns, models[0].tasks)]
    with quietly():
        datasets += [load_for_model(data, columns, model.tasks) for model in models[1:]]
    common = set.intersection(*(set(dataset.problems) for dataset in datasets))
    return [
        replace(
            dataset,
            problems=[p for p in dataset.problems if p in common or p.kind != "unknown_label"],
        )
        for dataset in datasets
    ]


def _truth(
    dataset: Dataset,
    model: Classifier,
    split: str | None,
    pairs: Mapping[str, str] | None,
    classes: Sequence[str],
    refer_from: str | None,
) -> _Truth:
    class_map, notes = with_training_map(pairs, dataset, model.manifest)
    merge = merge_classes(dataset, model.tasks[0], class_map, classes, refer_from)
    if (split := choose_split(dataset, split)) == "test":
        dataset = _with_unsplit_sets_as_tests(dataset)
    scored, n_left_out = in_model_classes(dataset, split, merge, class_map, model.tasks[1:])
    if n_left_out:
        notes.append(
            f"{n_left_out} images are labelled ungradable or removed by --map: not scored."
        )
    in_split = [case for case in dataset.cases if case.split == split] or dataset.cases
    return _Truth(
        dataset=scored,
        merge=merge,
        class_map=class_map,
        split=split,
        n_given=len(dataset.cases),
        n_left_out=n_left_out,
        ungradable=[case for case in in_split if class_map.is_ungradable(case.label)],
        notes=[*notes, *dataset.notes, *merge.notes()],
    )


def _with_unsplit_sets_as_tests(dataset: Dataset) -> Dataset:
    """Mark all images of a set without a split as test images, if another set has a split."""
    if not (with_split := {case.source for case in dataset.cases if case.split}):
        return dataset
    cases = [c if c.source in with_split else replace(c, split="test") for c in dataset.cases]
    return replace(dataset, cases=cases)


def _on_the_same_files(truths: list[_Truth]) -> list[_Truth]:
    """Keep only the images that have a true label for every model."""
    common = set.intersection(*({(c.row, c.name) for c in truth.dataset.cases} for truth in truths))
    kept = []
    for truth in truths:
        cases = [case for case in truth.dataset.cases if (case.row, case.name) in common]
        lost = len(truth.dataset.cases) - len(cases)
        note = f"{lost} images were left out, as they have no truth for another of the models."
        changes: dict[str, Any] = {
            "n_left_out": truth.n_left_out + lost,
            "notes": truth.notes + [note] * bool(lost),
        }
        kept.append(replace(truth, dataset=replace(truth.dataset, cases=cases), **changes))
    return kept


def _check_before_predicting(dataset: Dataset, edges: Edges, by: Unit) -> None:
    for column, groups in _subgroups(dataset.cases, edges).items():
        if dataset.cases and not dataset.cases[0].row and column.casefold() != "source":
            raise RetifuseError(f"A breakdown by {column!r} needs a label table with that column.")
        if len(groups) > MOST_BREAKDOWN_VALUES:
            raise RetifuseError(
                f"The column {column!r} has {len(groups)} values ({list_some(list(groups), 4)}), "
                f"and a breakdown takes {MOST_BREAKDOWN_VALUES}. Group them in another column."
            )
    rows = [Prediction(case=case) for case in dataset.cases]
    # This raises if a patient has labels of which none is known to be the worst.
    ScoredRows(tasks=dataset.tasks, rows=rows, groups=np.arange(len(rows))).summed_up(by)


def _subgroups(cases: Sequence[Case], edges: Edges) -> dict[str, dict[str, list[int]]]:
    return {
        column: subgroups(column, [case.others[at] for case in cases], cuts)
        for at, (column, cuts) in enumerate(edges.items())
    }


def _score(
    name: str,
    model: Classifier,
    truth: _Truth,
    selection: Selection[Observation],
    edges: Edges,
    by: Unit,
    prevalence: float | None,
) -> Evaluation:
    images = scored_images(model, selection, truth.dataset.tasks, truth.merge)
    scored, cases = images.summed_up(by), selection.cases
    steps = {"left_out": truth.n_left_out, "excluded": selection.n_excluded, "images": len(cases)}
    notes = [*selection.notes, *truth.notes, *_notes(selection, by)]
    n_ungradable, n_cleared = len(truth.ungradable), count_cleared(model, truth.ungradable)
    if n_ungradable:
        notes.append(f"The model clears {n_cleared} of {n_ungradable} images labelled ungradable.")
    facts: dict[str, Any] = {
        "n_ungradable": n_ungradable,
        "n_ungradable_cleared": n_cleared,
        "n_excluded": selection.n_excluded,
        "n_seen_in_training": selection.n_seen,
        "flow": {"given": truth.n_given, "other_splits": truth.n_given - sum(steps.values())}
        | steps,
        "by": by,
        "data": list_some(list(dict.fromkeys(case.source for case in cases)), 4),
        "name": name,
        "model": model_version(model.folder),
        "split": selection.split,
        "map": truth.class_map.pairs,
        "notes": notes,
    }
    parts = images.breakdown(_subgroups(cases, edges), by, prevalence)
    return Evaluation(
        metrics=scored.metrics(prevalence) | facts | parts, scored=scored, model=model
    )


def _differences(first: Evaluation, others: Sequence[Evaluation]) -> Iterator[dict[str, Any]]:
    for other in others:
        names = {"model": other.metrics["name"], "reference": first.metrics["name"]}
        yield from (row | names for row in differences(other.scored, first.scored))


def _notes(selection: Selection[Observation], by: Unit) -> Iterator[str]:
    cases = selection.cases
    alone = sum(not has_unit(case.patient, case.eye, by) for case in cases)
    if by != "image" and alone:
        yield f"{alone} images have no known {by}, so each counts as a separate {by}."
    record = selection.provenance.split_record
    if record and (record.patients != "").any() and not any(case.patient for case in cases):
        yield "These images have no patient ids, so the run's patients could not be left out."
