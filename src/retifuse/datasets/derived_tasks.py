"""The tasks of a new model: what the recipe and the options state, and the rest from the labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from retifuse import presets
from retifuse.datasets.dataset import Dataset, Problem
from retifuse.datasets.labels import (
    LEFT_OUT,
    ClassMap,
    labels_of,
    relabel,
    rename_remedy,
    with_further_task,
)
from retifuse.errors import RetifuseError
from retifuse.progress import log
from retifuse.tasks import (
    BINARY_CLASSES,
    ROW_COLUMNS,
    Task,
    TaskSpec,
    classification_tasks,
    mask_column,
    name_key,
)

TYPO_ROWS = 2  # a label outside a standard scale is a typo if it has at most this many rows
_SEPARATE_FINDINGS = (
    "give each finding a column of its own and name each with --label-column, or keep the label "
    'as one class with --map "{label}={label}"'
)
_NOT_READ_AS_DR = (
    "The heading %r does not name DR, so its grades are a scale of their own. If they are DR "
    "grades, say --classes %s."
)


def task_specs(
    specs: Sequence[TaskSpec],
    label_columns: Sequence[str],
    classes: Sequence[str] = (),
    refer_from: str | None = None,
) -> tuple[TaskSpec, ...]:
    """Return a recipe's tasks, changed by --label-column, --classes and --refer-from."""
    by_heading = {name_key(heading): s for s in specs for heading in (s.name, s.column or s.name)}
    chosen = [
        by_heading.get(name_key(column))
        or (specs[0] if specs and not at and not specs[0].optional else TaskSpec(name=column))
        for at, column in enumerate(label_columns)
    ]
    if len({name_key(spec.name) for spec in chosen}) < len(chosen):
        raise RetifuseError("--label-column names one column twice. Name each once.")
    rest = [spec for spec in specs if spec not in chosen]
    if chosen:
        rest = [spec for spec in rest if not spec.optional or spec.kind == "segmentation"]
        chosen = [
            spec.model_copy(update={"column": column, "optional": False})
            for spec, column in zip(chosen, label_columns, strict=True)
        ]
    main, *further = [*chosen, *rest] or [TaskSpec(name="label")]
    if classes:
        is_another_task = main.optional and not (main.column or presets.task_for(classes).preset)
        main = main.model_copy(
            update={"kind": "ordinal", "classes": tuple(classes), "positive": (), "optional": False}
            | ({"name": "label"} if is_another_task else {})
        )
    if refer_from:
        main = main.model_copy(update={"refer_from": refer_from})
    return (main, *sorted(further, key=lambda spec: spec.kind == "segmentation"))


def derive_tasks(
    dataset: Dataset, specs: Sequence[TaskSpec], class_map: ClassMap, dr_scale: Task | None
) -> Dataset:
    """Complete the specs from the labels. DR grades use `dr_scale`, if it is given."""
    for note in dataset.notes:
        log.warning("%s", note)
    main, *further = specs
    dataset, task = _with_main_task(dataset, main, class_map, dr_scale)
    tasks = [task]
    for spec in further:
        keys = map(mask_column, spec.classes) if spec.kind == "segmentation" else [spec.name]
        if not any(labels_of(dataset, key) for key in keys):
            if spec.optional:
                continue
            raise RetifuseError(
                f"{dataset.source} has no labels for the task {spec.column or spec.name!r}. "
                f"Its columns are: {', '.join(dataset.columns) or 'none'}."
            )
        task = _further_task(spec, labels_of(dataset, spec.name), tasks, dr_scale)
        if task.kind != "segmentation":
            dataset = with_further_task(dataset, spec.name, task)
            if len(labels_of(dataset, task.name)) < 2 and spec.optional:
                continue
        tasks.append(task)
    for task in classification_tasks(tasks):
        if not task.normal and any(other.is_screening for other in tasks):
            log.warning(
                "The task %r has no normal class, so no eye can be cleared. In a recipe's "
                "[[tasks]], list the classes that need no referral as `normal`.",
                task.name,
            )
    problems = [*dataset.problems, *_empty_classes(dataset, tasks)]
    return replace(dataset, tasks=tuple(tasks), problems=problems)


def _empty_classes(dataset: Dataset, tasks: Sequence[Task]) -> Iterator[Problem]:
    for at, task in enumerate(classification_tasks(tasks)):
        remedy = "add images of each class" + ("" if at else ", or name the classes with --classes")
        for name in sorted(set(task.classes) - set(labels_of(dataset, task.name))):
            yield Problem("empty_class", f"no image has the class {name} of {task.name!r}", remedy)


def _with_main_task(
    dataset: Dataset, spec: TaskSpec, class_map: ClassMap, dr_scale: Task | None
) -> tuple[Dataset, Task]:
    labels = labels_of(dataset)
    class_map.check_sources(list(labels))
    counts: Counter[str] = Counter()
    for label, count in labels.items():
        counts[class_map(label)] += count
    if left_out := counts.pop(LEFT_OUT, 0):
        log.warning(
            "%d images are labelled ungradable or removed by --map, and left out.", left_out
        )
    mapped = {class_map(label) for label in labels if label in class_map} - {LEFT_OUT}
    combined = set() if spec.classes else _combined_labels(counts) - mapped
    valid = set(counts) - combined - (_likely_typos(counts) - mapped)
    heading = "" if mapped else dataset.label_heading
    found, is_finding = None, presets.names_a_disease(heading)
    if dr_scale and not class_map.keeps_own_grades:
        found = presets.dr_task(valid, dataset.label_heading, dr_scale)
        found = presets.dr_scale(valid, dr_scale) if dataset.graded and not mapped else found
        if not (found or dataset.grades_another_finding) and presets.dr_task(valid):
            is_finding = True
            if spec.optional or not spec.classes:
                log.warning(_NOT_READ_AS_DR, dataset.label_heading, ",".join(dr_scale.classes))
    found = found or _task_of(valid, counts, heading, is_finding=is_finding)
    task = _as_specified(spec, found)
    fits = all(presets.match_class(name, task) for name in valid) and (
        found.preset or not task.preset
    )
    if spec.optional and not fits:  # another scale than the base model's
        task = _as_specified(TaskSpec(name=spec.name), found)
    if spec.optional and not (task.preset or (fits and spec.column)):
        task = task.model_copy(update={"name": "label"})

    def translate(label: str) -> str | None:
        return class_map(label) and presets.match_class(class_map(label), task)

    remedy = _SEPARATE_FINDINGS if combined else rename_remedy()
    dataset = relabel(dataset, spec.name, task, translate, remedy)
    return replace(dataset, class_map=class_map.pairs), task


def _further_task(
    spec: TaskSpec, counts: Counter[str], earlier: Sequence[Task], dr_scale: Task | None
) -> Task:
    labels = {label for label in counts if not presets.is_ungradable(label)}
    labels -= _combined_labels(counts)
    heading, binary, found = spec.column or spec.name, presets.binary_task(spec.name), None
    if all(presets.match_class(label, binary) for label in labels):
        found = None if presets.names_health(heading) else binary
    elif dr_scale and (presets.names_dr(heading) or any(map(presets.names_dr, labels))):
        found = presets.dr_task(labels, heading, dr_scale)
    task = _as_specified(spec, found or _task_of(labels, counts, heading, is_finding=True))
    is_taken = name_key(task.name) in ROW_COLUMNS or task.name in earlier[0].classes
    name = f"{task.name}_label" if is_taken else task.name
    return task.model_copy(update={"name": name, "column": heading})


def _task_of(
    labels: Collection[str], counts: Counter[str], heading: str, *, is_finding: bool
) -> Task:
    """Infer a task from its labels. For a finding, every class but its absence is referred."""
    classes = _classes_of(labels, counts)
    answers = {presets.yes_or_no(name): name for name in classes}
    if len(classes) == 2 and answers.keys() == set(BINARY_CLASSES):
        no, yes = (answers[name] for name in BINARY_CLASSES)
        if presets.names_health(heading):
            return presets.task_for((yes, no)).with_order((yes, no))
        if is_finding and classes != BINARY_CLASSES:
            return presets.task_for((no, yes)).with_order((no, yes))
    if is_finding and len(classes) > 1 and "0" in classes and all(map(str.isdecimal, classes)):
        scale = sorted(classes, key=int)
        return presets.task_for(scale).with_order(scale)
    task = presets.task_for(presets.stated_order(classes) or classes)
    if is_finding and not task.normal and (absent := tuple(filter(presets.says_absent, classes))):
        referred = tuple(name for name in task.classes if name not in absent)
        return task.model_copy(update={"normal": absent, "referred": referred})
    return task


def _as_specified(spec: TaskSpec, found: Task) -> Task:
    """Return the inferred task `found`, overridden by the settings that the spec states."""
    if spec.kind == "binary" or spec.positive:
        found = presets.binary_task(spec.name)
    elif spec.kind == "segmentation":
        found = Task(name=spec.name, kind="segmentation", classes=spec.classes)
    elif spec.classes:
        found = presets.task_for(spec.classes)
    if spec.kind == "categorical" and found.kind == "ordinal":
        found = found.model_copy(update={"kind": "categorical", "urgency": found.classes})
    if spec.refer_from or (spec.kind == "ordinal" and found.kind != "ordinal"):
        refer_from = spec.refer_from and (
            presets.match_class(spec.refer_from, found) or spec.refer_from
        )
        found = found.with_order(spec.classes, refer_from)
    stated = spec.model_dump(exclude={"kind", "classes", "refer_from", "optional"})
    if spec.normal and not spec.referred:
        stated["referred"] = tuple(name for name in found.classes if name not in spec.normal)
    elif spec.referred and not (spec.normal or found.normal):
        stated["normal"] = tuple(name for name in found.classes if name not in spec.referred)
    if unknown := {*spec.normal, *spec.referred} - set(found.classes):
        raise RetifuseError(
            f"The task {spec.name!r} has no class {', '.join(sorted(unknown))}. "
            f"Its classes are {', '.join(found.classes)}."
        )
    return found.model_copy(update={key: value for key, value in stated.items() if value})


def _classes_of(labels: Collection[str], counts: Counter[str]) -> tuple[str, ...]:
    """Return the classes, each in its standard spelling or else its most common one."""
    spellings = {
        name_key(label): label for label in sorted(labels, key=lambda label: (counts[label], label))
    }
    for scale in (presets.OCT_CLASSES.classes, BINARY_CLASSES):
        if spellings.keys() <= (standard := {name_key(name): name for name in scale}).keys():
            spellings = {key: standard[key] for key in spellings}
    return tuple(sorted(key if key.isdigit() else name for key, name in spellings.items()))


def _combined_labels(counts: Counter[str]) -> set[str]:
    """Return the labels that name several findings, such as `DR;DME`."""
    keys = set(map(name_key, counts))
    return {
        label
        for label in counts
        if len(parts := re.findall(r"[^;|,+/&]*\w[^;|,+/&]*", label)) > 1
        and not (presets.dr_name(label) or name_key(label).isdigit())
        and (re.search("[;|]", label) or not keys.isdisjoint(map(name_key, parts)))
    }


def _likely_typos(counts: Counter[str]) -> set[str]:
    """Return rare labels outside an otherwise standard scale, such as a 7 among DR grades.

    If a grade has several spellings, such as 2 and Moderate, every unknown label counts as a typo.
    """
    for scale in presets.SCALES:
        matches = {label: presets.match_class(label, scale) for label in counts}
        off_scale = {label for label, match in matches.items() if match is None}
        on_scale = set(matches.values()) - {None}
        spellings = {name_key(label) for label in counts.keys() - off_scale}
        is_typed_freely = scale.stages and len(spellings) > len(on_scale)
        if is_typed_freely and presets.dr_task(counts.keys() - off_scale):
            return off_scale
        if len(on_scale) >= 3 and 4 * sum(counts[label] for label in off_scale) <= counts.total():
            return {label for label in off_scale if counts[label] <= TYPO_ROWS}
    return set()
