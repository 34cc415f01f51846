"""Turning the labels of a data set into the classes of a task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from retifuse import presets
from retifuse.datasets.dataset import Case, Dataset, Problem, list_some
from retifuse.datasets.layouts import OEDEMA_RISK
from retifuse.errors import RetifuseError
from retifuse.tasks import ABSENT, NOT_ASSESSED, PRESENT, Task, TaskSpec, name_key

LEFT_OUT = ""
Translate = Callable[[str], str | None]  # gives None for an unknown label, or LEFT_OUT


def rename_remedy(option: str = "--map") -> str:
    """Return the advice for an unknown label, with `{label}` for `relabel` to fill in."""
    return (
        f'correct the label, rename it with {option} "{{label}}=CLASS", or leave it out with '
        f'{option} "{{label}}="'
    )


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

    def is_ungradable(self, name: str) -> bool:
        return presets.is_ungradable(self._targets.get(name_key(name)) or name)

    @property
    def keeps_own_grades(self) -> bool:
        """Whether a pair such as `0=0` says that the labels are not to be read as DR grades."""
        kept = (key for key, target in self._targets.items() if key == name_key(target))
        return any(name_key(presets.dr_name(key) or key) != key for key in kept)

    def mentions(self, name: str) -> bool:
        return name in self or name_key(name) in map(name_key, self._targets.values())

    def as_options(self) -> str:
        return " ".join(f'{self.option} "{old}={new}"' for old, new in self.pairs.items())

    def of_model_classes(self, classes: Sequence[str]) -> dict[str, str]:
        """Map a model's classes. One that is a target stays: `1=0 2=1` moves only the label 1."""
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
                f"{self.option} names {', '.join(unknown)}, which is not a class here; drop or "
                f"correct it. The classes and labels are: {list_some([*dict.fromkeys(known)], 30)}."
            )


def labels_of(dataset: Dataset, task: str | None = None) -> Counter[str]:
    """Count the labels of a task, by default the main one."""
    cases = (*dataset.cases, *dataset.missing)
    return Counter(filter(None, (case.targets.get(task) if task else case.label for case in cases)))


def relabel(dataset: Dataset, key: str, task: Task, translate: Translate, remedy: str) -> Dataset:
    """Turn the targets under `key` into classes of the task. `remedy` may hold `{label}`."""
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
            f"the label {label!r} is none of {', '.join(task.classes)} ({_listed(places)})",
            remedy.replace("{label}", label),
        )
        for label, places in unknown.items()
    ]
    return replace(dataset, cases=cases, missing=missing, problems=dataset.problems + problems)


def _listed(places: list[str]) -> str:
    """Format places as in `labels.csv row 2, 5, 9`."""
    first, *rest = places
    table = "".join(first.rpartition(" row ")[:2])
    return list_some([first, *(place.removeprefix(table) for place in rest)])


def with_further_task(dataset: Dataset, key: str, task: Task) -> Dataset:
    """Relabel a further task. An ungradable label counts as not assessed for this task only."""

    def translate(label: str) -> str | None:
        return LEFT_OUT if presets.is_ungradable(label) else presets.match_class(label, task)

    remedy = f"correct the label in the column of {task.name!r}, or leave its cell empty"
    return relabel(replace(dataset, missing=[]), key, task, translate, remedy)


def with_scale_as_binary(dataset: Dataset, task: Task | TaskSpec) -> Dataset:
    """Convert grades to present or absent, in each source that is known to use the scale."""
    positive = set(map(name_key, task.positive))
    top = max(map(int, positive)) if all(map(str.isdecimal, positive)) else None
    given = {
        (case.source, name_key(case.targets.get(task.name, "")))
        for case in (*dataset.cases, *dataset.missing)
    }
    is_graded = top is not None and _reads_oedema_risk(dataset, task)
    scaled = {source for source, key in given if is_graded or key in positive}

    def converted(case: Case) -> Case:
        if case.source not in scaled or not (label := case.targets.get(task.name)):
            return case
        if (key := name_key(label)) in positive:
            label = PRESENT
        elif top is not None:  # a word, or a number past the scale, is not simply absent
            label = ABSENT if key.isdecimal() and int(key) < top else label
        elif not (presets.is_ungradable(label) or presets.yes_or_no(label) == PRESENT):
            label = ABSENT
        return replace(case, targets={**case.targets, task.name: label})

    cases, missing = (list(map(converted, listed)) for listed in (dataset.cases, dataset.missing))
    pairs = zip(dataset.cases, cases, strict=True)
    absent = {old.targets[task.name] for old, new in pairs if new.targets.get(task.name) == ABSENT}
    notes, present = list(dataset.notes), ", ".join(task.positive)
    if graded := sorted(label for label in absent if not presets.says_absent(label)):
        notes.append(
            f"For the task {task.name!r} in {list_some(sorted(scaled))}, {list_some(graded)} "
            f"counts as absent and {present} as present. If your scale differs, write yes and no."
        )
    if top and (binary := sorted({source for source, key in given if key == "1"} - scaled)):
        notes.append(
            f"For the task {task.name!r} in {list_some(binary)}, 1 counts as present, because no "
            f"label is {present}. If these are grades from 0 to {top}, write no in place of 1."
        )
    return replace(dataset, cases=cases, missing=missing, notes=notes)


def _reads_oedema_risk(dataset: Dataset, task: Task | TaskSpec) -> bool:
    """Return whether the heading shows that the labels are grades, even if none is the highest."""
    heading, risk = name_key(task.column or task.name), name_key(OEDEMA_RISK)
    is_alias = dataset.layout == "IDRiD" and heading == "dme"
    return (is_alias or heading == risk) and risk in map(name_key, dataset.columns)
