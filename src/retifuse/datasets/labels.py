"""From the labels that a data set has to the tasks and classes of a new model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from retifuse import presets
from retifuse.datasets.dataset import Case, Dataset, Problem, list_some
from retifuse.errors import RetifuseError
from retifuse.progress import log
from retifuse.tasks import (
    ABSENT,
    NOT_ASSESSED,
    PRESENT,
    ROW_COLUMNS,
    Task,
    TaskSpec,
    mask_column,
    name_key,
)

LEFT_OUT = ""
TYPO_ROWS = 2  # so few rows with a label off an otherwise standard scale are a typo
Translate = Callable[[str], str | None]  # gives None for an unknown label, or LEFT_OUT


class ClassMap:
    """The user's FROM=TO pairs, for the main task. An empty TO leaves those images out."""

    def __init__(self, pairs: Mapping[str, str | None] | None, option: str = "--map") -> None:
        self.option = option
        self.pairs = {
            str(old): LEFT_OUT if new is None else str(new) for old, new in (pairs or {}).items()
        }
        spellings = {name_key(target): target for target in self.pairs.values()}
        self._targets = {
            name_key(source): spellings[name_key(target)].strip()
            for source, target in self.pairs.items()
        }

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._targets

    def __call__(self, name: str) -> str:
        mapped = self._targets.get(name_key(name), name)
        return LEFT_OUT if presets.is_ungradable(mapped) else mapped

    def mentions(self, name: str) -> bool:
        return name in self or name_key(name) in map(name_key, self._targets.values())

    def as_options(self) -> str:
        return " ".join(f'{self.option} "{old}={new}"' for old, new in self.pairs.items())

    def of_model_classes(self, classes: Sequence[str]) -> dict[str, str]:
        """A class that is some pair's target stays: in `1=0 2=1`, only the label 1 moves."""
        kept = {name_key(target) for target in self._targets.values()}
        spelling = {name_key(name): name for name in classes}
        merged = {name: name if name_key(name) in kept else self(name) for name in classes}
        targets = {
            name: spelling.get(name_key(target), target) or name for name, target in merged.items()
        }
        if len(set(targets.values())) < 2:
            raise RetifuseError(
                f"{self.option} merges all of the model's classes into one. Keep two apart."
            )
        return targets

    def check_sources(self, known: Sequence[str]) -> None:
        keys = {name_key(name) for name in known}
        if unknown := [source for source in self.pairs if name_key(source) not in keys]:
            raise RetifuseError(
                f"{self.option} names {', '.join(unknown)}, which is no class here; drop or "
                f"correct it. The classes and labels are: {list_some([*dict.fromkeys(known)], 30)}."
            )


def task_specs(
    specs: Sequence[TaskSpec],
    label_columns: Sequence[str],
    classes: Sequence[str] = (),
    refer_from: str | None = None,
) -> tuple[TaskSpec, ...]:
    """A recipe's tasks, as --label-column, --classes and --refer-from change them."""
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
        main = main.model_copy(update={"kind": "ordinal", "classes": tuple(classes)})
    if refer_from:
        main = main.model_copy(update={"refer_from": refer_from})
    return (main, *sorted(further, key=lambda spec: spec.kind == "segmentation"))


def labels_of(dataset: Dataset, task: str | None = None) -> Counter[str]:
    """Of the main task by default."""
    cases = (*dataset.cases, *dataset.missing)
    return Counter(filter(None, (one.targets.get(task) if task else one.label for one in cases)))


def relabel(dataset: Dataset, key: str, task: Task, translate: Translate, remedy: str) -> Dataset:
    """Turn the targets under `key` into classes of the task. `remedy` has a field `label`."""
    classes = {label: translate(label) for label in labels_of(dataset, key)}
    unknown: defaultdict[str, list[str]] = defaultdict(list)

    def relabelled(cases: list[Case]) -> list[Case]:
        kept = []
        for case in cases:
            label = case.targets.get(key, NOT_ASSESSED)
            if (target := classes.get(label, NOT_ASSESSED)) is None:
                unknown[label].append(case.place)
            elif target or not label or key != next(iter(case.targets)):
                pairs = (
                    (task.name, target) if k == key else (k, v) for k, v in case.targets.items()
                )
                kept.append(replace(case, targets=dict(pairs)))
        return kept

    cases, missing = relabelled(dataset.cases), relabelled(dataset.missing)
    problems = [
        Problem(
            "unknown_label",
            f"the label {label!r} is none of {', '.join(task.classes)} ({list_some(places)}); "
            + remedy.format(label=label),
        )
        for label, places in unknown.items()
    ]
    return replace(dataset, cases=cases, missing=missing, problems=dataset.problems + problems)


def with_further_task(dataset: Dataset, key: str, task: Task) -> Dataset:
    """Each set has its own way to write a binary task: as yes and no, or as a scale."""
    scaled = {
        case.source for case in dataset.cases if _is_positive(case.targets.get(key, ""), task)
    }

    def on_scale(case: Case) -> Case:
        label = case.targets.get(key)
        if not label or case.source not in scaled or presets.is_ungradable(label):
            return case
        is_present = _is_positive(label, task)
        return replace(case, targets={**case.targets, key: PRESENT if is_present else ABSENT})

    def translate(label: str) -> str | None:
        return LEFT_OUT if presets.is_ungradable(label) else presets.match_class(label, task)

    dataset = replace(dataset, cases=list(map(on_scale, dataset.cases)), missing=[])
    remedy = f"correct it in the column of {task.name!r}, or leave the cell empty"
    return relabel(dataset, key, task, translate, remedy.replace("{", "{{").replace("}", "}}"))


def _is_positive(label: str, task: Task) -> bool:
    return name_key(label) in map(name_key, task.positive)


def derive_tasks(
    dataset: Dataset, specs: Sequence[TaskSpec], class_map: ClassMap, dr_scale: Task | None
) -> Dataset:
    """What the specs leave open is taken from the labels. DR grades become `dr_scale`, if given."""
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
    empty = [
        Problem("empty_class", f"no image has the class {name} of {task.name!r}; {remedy}")
        for at, task in enumerate(tasks)
        for remedy in ["add some" + ("" if at else ", or merge classes (--map)")]
        for present in [labels_of(dataset, task.name)]
        for name in task.classes
        if name not in present and task.kind != "segmentation"
    ]
    return replace(dataset, tasks=tuple(tasks), problems=dataset.problems + empty)


def _with_main_task(
    dataset: Dataset, spec: TaskSpec, class_map: ClassMap, dr_scale: Task | None
) -> tuple[Dataset, Task]:
    labels = labels_of(dataset)
    class_map.check_sources(list(labels))
    counts: Counter[str] = Counter()
    for label, count in labels.items():
        counts[class_map(label)] += count
    if left_out := counts.pop(LEFT_OUT, 0):
        log.warning("%d images are labelled ungradable or mapped away, and left out.", left_out)
    mapped = {class_map(label) for label in labels if label in class_map} - {LEFT_OUT}
    combined = set() if spec.classes else _combined_labels(counts) - mapped
    own = set(counts) - combined - (_likely_typos(counts) - mapped)
    keeps_numbers = any(
        name_key(label).isdigit() and name_key(class_map(label)) == name_key(label)
        for label in class_map.pairs
    )
    is_dr = (dataset.graded and not mapped) or presets.are_dr_labels(own)
    if dr_scale and is_dr and not keeps_numbers and not dataset.grades_another_finding:
        found = presets.dr_scale(own, dr_scale)
    else:
        found = presets.task_for(_classes_of(own, counts))
    if spec.optional and not set(map(name_key, own)) <= set(map(name_key, spec.classes or own)):
        spec = TaskSpec(name=spec.name, optional=True)  # another scale than the base model's
    task = _as_specified(spec, found)
    if spec.optional and not (task.preset or spec.column):
        task = task.model_copy(update={"name": "label"})

    def translate(label: str) -> str | None:
        if task.positive and class_map(label):
            return PRESENT if _is_positive(class_map(label), task) else ABSENT
        return class_map(label) and presets.match_class(class_map(label), task)

    remedy = (
        'correct it, or use --map "{label}=CLASS" to rename it or --map "{label}=" to leave it out'
    )
    if combined:
        remedy += ". For several findings in one image, give each its own --label-column"
    dataset = relabel(dataset, spec.name, task, translate, remedy)
    return replace(dataset, class_map=class_map.pairs), task


def _further_task(
    spec: TaskSpec, counts: Counter[str], earlier: Sequence[Task], dr_scale: Task | None
) -> Task:
    """Numbers from 0 are a scale on which every finding is referred: that errs on the safe side."""
    labels = {label for label in counts if not presets.is_ungradable(label)}
    classes = _classes_of(labels, counts)
    if all(map(presets.yes_or_no, labels)):
        found = presets.binary_task(spec.name)
    elif dr_scale and presets.are_dr_labels(labels) and name_key(spec.name) == dr_scale.name:
        found = dr_scale
    elif "0" in classes and all(map(str.isdigit, classes)):
        scale = sorted(classes, key=int)
        found = presets.task_for(scale).with_order(scale)
    else:
        found = presets.task_for(classes)
    task = _as_specified(spec, found)
    is_taken = name_key(task.name) in ROW_COLUMNS or task.name in earlier[0].classes
    name = f"{task.name}_label" if is_taken else task.name
    return task.model_copy(update={"name": name, "column": spec.column or spec.name})


def _as_specified(spec: TaskSpec, found: Task) -> Task:
    """The spec's settings, and for the rest those of the task that the labels suggest."""
    if spec.kind == "binary" or spec.positive:
        found = presets.binary_task(spec.name)
    elif spec.kind == "segmentation":
        found = Task(name=spec.name, kind="segmentation", classes=spec.classes)
    elif spec.classes:
        found = presets.task_for(spec.classes)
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


def _classes_of(labels: set[str], counts: Counter[str]) -> tuple[str, ...]:
    """Each class in its standard spelling, or else its commonest."""
    spellings = {name_key(one): one for one in sorted(labels, key=lambda one: (counts[one], one))}
    for scale in (presets.OCT_CLASSES.classes, (ABSENT, PRESENT)):
        if spellings.keys() <= (standard := {name_key(name): name for name in scale}).keys():
            spellings = {key: standard[key] for key in spellings}
    return tuple(sorted(key if key.isdigit() else name for key, name in spellings.items()))


def _combined_labels(counts: Counter[str]) -> set[str]:
    """Labels such as `DR;DME`, which name several findings."""
    keys = set(map(name_key, counts))
    return {
        label
        for label in counts
        if len(parts := re.findall(r"[^;|,+/&]*\w[^;|,+/&]*", label)) > 1
        and not name_key(label).isdigit()
        and (re.search("[;|]", label) or not keys.isdisjoint(map(name_key, parts)))
    }


def _likely_typos(counts: Counter[str]) -> set[str]:
    """Rare labels among what is otherwise a standard scale, such as a 7 among DR grades.

    Where a grade has several spellings, as 2 and Moderate, any other label is one spelling more.
    """
    for scale in presets.SCALES:
        matches = {label: presets.match_class(label, scale) for label in counts}
        off_scale = {label for label, match in matches.items() if match is None}
        on_scale = set(matches.values()) - {None}
        spellings = {name_key(label) for label in counts.keys() - off_scale}
        is_typed_freely = scale.stages and len(spellings) > len(on_scale)
        if is_typed_freely and presets.are_dr_labels(counts.keys() - off_scale):
            return off_scale
        if len(on_scale) >= 3 and 4 * sum(counts[label] for label in off_scale) <= counts.total():
            return {label for label in off_scale if counts[label] <= TYPO_ROWS}
    return set()
