"""A data set's labels as the truth for one model's tasks, and its predictions in those terms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from retifuse import presets
from retifuse.datasets.dataset import Dataset
from retifuse.datasets.headings import Columns
from retifuse.datasets.labels import (
    LEFT_OUT,
    ClassMap,
    labels_of,
    relabel,
    rename_remedy,
    with_further_task,
)
from retifuse.datasets.loader import Data, load_dataset
from retifuse.errors import RetifuseError
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.inference.predictions import Prediction
from retifuse.models.manifest import Manifest
from retifuse.tasks import Task, classification_tasks, name_key


@dataclass(frozen=True)
class ClassMerge:
    """A model's main task, and the task that it is scored as."""

    original: Task
    scored: Task
    targets: Mapping[str, str]  # the scored class for each original class

    def apply(self, row: Prediction) -> Prediction:
        """Convert a prediction to the scored classes. The model's own action is kept."""
        if not row.main or self.scored == self.original:
            return row
        main, further = row.main, list(row.results.values())[1:]
        sums = dict.fromkeys(self.scored.classes, 0.0)
        for name, target in self.targets.items():
            sums[target] += main.probabilities[name]
        result = task_result(self.scored, np.array(list(sums.values())))
        if self.scored.classes == tuple(dict.fromkeys(self.original.stages)):
            probabilities = np.array(list(main.probabilities.values()))
            result = replace(result, label=self.original.balanced_stage(main.label, probabilities))
        merged = with_results(row, [result, *further])
        return replace(merged, action=row.action) if self.original.is_screening else merged

    def notes(self) -> Iterator[str]:
        """Yield a note if the scored task calls for other actions than `predict` gives."""
        original, referred = self.original, self.scored.referred
        if self.scored.is_screening and not original.is_screening:
            yield (
                "The model has no action of its own, so these come from default thresholds. "
                "`retifuse calibrate --classes` fits them, and stores them for `predict`."
            )
        elif more := [
            c
            for c in original.classes
            if self.targets[c] in referred and c not in original.referred
        ]:
            yield (
                f"Here {', '.join(more)} needs referral, but the model is set to clear it, which "
                "counts as a miss."
            )


def load_for_model(data: Data, columns: Columns | None, tasks: Sequence[Task]) -> Dataset:
    """Load the data for a model. Label columns match tasks by name, or else by order."""
    given = list((columns := columns or Columns()).labels)
    names = {name_key(name): t.name for t in tasks for name in (t.name, t.column or t.name)}
    for task in filter(lambda task: presets.names_oedema(task.name), tasks):
        names = {
            name_key(column): task.name for column in given if presets.names_oedema(column)
        } | names
    headings = {names[name_key(column)]: column for column in given if name_key(column) in names}
    free = [task.name for task in classification_tasks(tasks) if task.name not in headings]
    if len(rest := [column for column in given if column not in headings.values()]) > len(free):
        known = ", ".join(task.name for task in classification_tasks(tasks))
        raise RetifuseError(
            f"Name at most one --label-column for each of the model's tasks: {known}."
        )
    headings |= dict(zip(free, rest, strict=False))
    tasks = [t.model_copy(update={"column": headings.get(t.name, t.column)}) for t in tasks]
    dataset = load_dataset(data, replace(columns, label=headings.get(tasks[0].name)), tasks)
    if lacking := [heading for name, heading in headings.items() if not labels_of(dataset, name)]:
        raise RetifuseError(
            f"{dataset.source} has no labels under {lacking[0]!r}. "
            f"Its columns are: {', '.join(dataset.columns) or 'none'}."
        )
    return dataset


def with_training_map(
    pairs: Mapping[str, str] | None, dataset: Dataset, manifest: Manifest
) -> tuple[ClassMap, list[str]]:
    """Add the training's --map pairs for unknown words. Return the map, and notes on the rest.

    A number may mean something else in other data, so its pair must be given again.
    """
    given, labels = ClassMap(pairs), set(map(name_key, labels_of(dataset)))
    unmapped = {
        source: target
        for source, target in manifest.provenance.class_map.items()
        if name_key(source) in labels and not given.mentions(source)
    }
    added = {
        source: unmapped.pop(source)
        for source in list(unmapped)
        if not (presets.match_class(source, manifest.tasks[0]) or name_key(source).isdigit())
    }
    note = (
        f"The model was trained with {ClassMap(unmapped).as_options()}, which is not applied here."
    )
    return ClassMap(added | given.pairs), [note] if unmapped else []


def merge_classes(
    dataset: Dataset,
    task: Task,
    class_map: ClassMap,
    order: Sequence[str] = (),
    refer_from: str | None = None,
) -> ClassMerge:
    """Return the classes to score the model in. If the labels are stages, grades are merged."""
    labels = labels_of(dataset)
    class_map.check_sources([*task.classes, *labels])
    scale = presets.dr_scale(list(map(class_map, labels)))
    is_staged = scale.classes == tuple(dict.fromkeys(task.stages))
    if is_staged and not any(name in class_map for name in task.classes):
        targets = dict(zip(task.classes, task.stages, strict=True))
    else:
        targets = class_map.of_model_classes(task.classes)
    scored = task if tuple(targets.values()) == task.classes else _merged_task(task, targets)
    if order or refer_from:
        scored = scored.with_order(order, refer_from)
    return ClassMerge(task, scored, targets)


def _merged_task(task: Task, targets: Mapping[str, str]) -> Task:
    """Build the merged task. It keeps the model's order and referrals where they still hold."""
    classes = tuple(dict.fromkeys(targets.values()))
    changes: dict[str, object] = {"name": task.name, "thresholds": task.thresholds}
    if task.is_screening:
        normal = tuple(dict.fromkeys(targets[name] for name in task.normal))
        referred = {targets[name] for name in task.referred}.difference(normal)
        changes |= {"normal": normal, "referred": tuple(c for c in classes if c in referred)}
    order = tuple(key for key, _ in groupby(sorted(task.classes, key=task.severity), targets.get))
    if len(order) == len(classes) and (task.kind == "ordinal" or task.urgency):
        changes |= {"kind": "ordinal"} if task.kind == "ordinal" else {"urgency": order}
    if len(classes) == len(task.classes):  # only renamed
        changes["decision"] = task.decision
    return presets.task_for(classes).model_copy(update=changes)


def in_model_classes(
    dataset: Dataset,
    split: str | None,
    merge: ClassMerge,
    class_map: ClassMap,
    further: Sequence[Task] = (),
    *,
    can_merge: bool = True,
) -> tuple[Dataset, int]:
    """Return the split's cases labelled with the scored classes, and the number left out."""
    _check_numbers_are_grades(dataset, merge.original, class_map)

    def translate(label: str) -> str | None:
        known = label if class_map.mentions(label) else presets.match_class(label, merge.original)
        if (mapped := class_map(known or label)) == LEFT_OUT:
            return LEFT_OUT
        original = presets.match_class(mapped, merge.original)
        return presets.match_class(mapped, merge.scored) or (original and merge.targets[original])

    if listed := [case for case in dataset.cases if case.split == split]:
        problems = [problem for problem in dataset.problems if problem.split in ("", split)]
        missing = [case for case in dataset.missing if case.split == split]
        dataset = replace(dataset, cases=listed, missing=missing, problems=problems)
    unknown = [label for label in labels_of(dataset) if translate(label) is None]
    remedy = _remedy(unknown, merge.original, class_map.option, can_merge)
    relabelled = relabel(dataset, merge.original.name, merge.scored, translate, remedy)
    for task in classification_tasks(further):
        relabelled = with_further_task(relabelled, task.name, task)
    relabelled.require_sound(tolerate=["empty_class"])
    n_left_out = len(dataset.cases) - len(relabelled.cases)
    return replace(relabelled, tasks=(merge.scored, *further)), n_left_out


def _remedy(unknown: Sequence[str], task: Task, option: str, can_merge: bool) -> str:
    """Return the advice for unknown labels. A broader label needs classes to be merged."""
    remedy = rename_remedy(option)
    if not can_merge:
        return remedy
    pairs = [f"{name}={label}" for label in unknown for name in presets.covered_by(label, task)]
    if not pairs:
        return f'{remedy}; if it covers several classes, give {option} "CLASS={{label}}" for each'
    options = " ".join(
        f'{option} "{pair}"' if " " in pair else f"{option} {pair}" for pair in pairs
    )
    return f"merge the model's classes with {options}; for any other label, {remedy}"


def _check_numbers_are_grades(dataset: Dataset, task: Task, class_map: ClassMap) -> None:
    """Raise if the labels may not be DR grades: 0 and 1 could mean referable or not."""
    labels = set(map(name_key, labels_of(dataset)))
    if not (task.preset and labels) or dataset.graded or class_map.mentions(max(labels)):
        return
    if dataset.grades_another_finding:
        raise RetifuseError(
            f"The heading of the labels in {dataset.source} names another finding than DR, which "
            "is this model's main task. Name the DR grades as the first --label-column."
        )
    if labels == {"0", "1"} or (labels == {"0", "1", "2"} and not task.stages):
        raise RetifuseError(
            f"{dataset.source} has only the labels {', '.join(sorted(labels))}, which need not be "
            f"DR grades. Say what they mean with {class_map.option} {max(labels)}=CLASS; the "
            f"model's classes are {', '.join(task.classes)}."
        )
