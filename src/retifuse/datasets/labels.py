"""From the labels that a data set has to the classes that a model has."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from retifuse.datasets import classes as names
from retifuse.datasets.dataset import Dataset, Problem, Sample, list_some
from retifuse.errors import RetifuseError
from retifuse.progress import log

LEFT_OUT = ""
STRAY_ROWS = 2  # so few rows with a label off an otherwise standard scale are a slip


class ClassMap:
    """The user's FROM=TO pairs. An empty TO leaves those images out."""

    def __init__(self, pairs: Mapping[str, str | None] | None) -> None:
        self.pairs = {
            str(old): LEFT_OUT if new is None else str(new) for old, new in (pairs or {}).items()
        }
        spellings = {names.name_key(target): target for target in self.pairs.values()}
        self._targets = {
            names.name_key(source): spellings[names.name_key(target)].strip()
            for source, target in self.pairs.items()
        }

    def __contains__(self, name: str) -> bool:
        return names.name_key(name) in self._targets

    def __call__(self, name: str) -> str:
        return self._targets.get(names.name_key(name), name)

    def mentions(self, name: str) -> bool:
        return name in self or names.name_key(name) in map(names.name_key, self._targets.values())

    def as_options(self) -> str:
        return " ".join(f'--map "{source}={target}"' for source, target in self.pairs.items())

    def of_model_classes(self, classes: Sequence[str]) -> dict[str, str]:
        """A class that is some pair's target stays: in `1=0 2=1`, only the label 1 moves."""
        kept = {names.name_key(target) for target in self._targets.values()}
        spelling = {names.name_key(name): name for name in classes}
        merged = {name: name if names.name_key(name) in kept else self(name) for name in classes}
        targets = {
            name: spelling.get(names.name_key(target), target) or name
            for name, target in merged.items()
        }
        if len(set(targets.values())) < 2:
            raise RetifuseError("--map merges all of the model's classes into one. Keep two apart.")
        return targets

    def check_sources(self, known: Sequence[str]) -> None:
        keys = {names.name_key(name) for name in known}
        if unknown := [source for source in self.pairs if names.name_key(source) not in keys]:
            raise RetifuseError(
                f"--map names {', '.join(unknown)}, which is no class here; drop or correct it. "
                f"The classes and labels are: {list_some(list(dict.fromkeys(known)), 30)}."
            )


def labels_of(dataset: Dataset) -> Counter[str]:
    return Counter(sample.label for sample in (*dataset.samples, *dataset.missing))


def relabel(
    dataset: Dataset,
    classes: Sequence[str],
    translate: Callable[[str], str | None],
    *,
    of_a_model: bool = False,
) -> Dataset:
    """Give each sample its class. `translate` answers None for an unknown label, or `LEFT_OUT`."""
    targets = {label: translate(label) for label in labels_of(dataset)}
    unknown: defaultdict[str, list[str]] = defaultdict(list)
    for sample in (*dataset.samples, *dataset.missing):
        if targets[sample.label] is None and not names.is_ungradable(sample.label):
            unknown[sample.label].append(sample.place)
    merging = ', or --map "CLASS={}" for each class that it covers' if of_a_model else ""
    problems = [
        Problem(
            "unknown_label",
            f"the label {label!r} is none of {', '.join(classes)} ({list_some(places)}); correct "
            f'it, or use --map "{label}=CLASS" to rename it or --map "{label}=" to leave it out'
            + merging.format(label),
        )
        for label, places in unknown.items()
    ]

    def kept(samples: list[Sample]) -> list[Sample]:
        return [replace(s, label=target) for s in samples if (target := targets[s.label])]

    return replace(
        dataset,
        samples=kept(dataset.samples),
        missing=kept(dataset.missing),
        problems=dataset.problems + problems,
    )


def derive_classes(
    dataset: Dataset, class_map: ClassMap, dr_classes: Sequence[str] | None
) -> tuple[Dataset, tuple[str, ...]]:
    """Take the classes from the data. DR grades become `dr_classes`, if those are given."""
    labels = labels_of(dataset)
    class_map.check_sources(list(labels))
    counts: Counter[str] = Counter()
    for label, count in labels.items():
        if class_map(label) != LEFT_OUT and not names.is_ungradable(class_map(label)):
            counts[class_map(label)] += count
    by_choice = {class_map(label) for label in labels if label in class_map}
    own = set(counts) - (_strays(counts) - by_choice)

    classes: tuple[str, ...]
    if dr_classes and ((dataset.graded and not by_choice - {LEFT_OUT}) or names.are_dr_labels(own)):
        merged_already = any(names.dr_name(label) == "NPDR" for label in own)
        classes = names.DR_STAGES if merged_already else tuple(dr_classes)
    else:
        spellings = {names.name_key(label): label for label in sorted(own, key=_by(counts))}
        standard = {names.name_key(name): name for name in names.OCT_CLASSES}
        if spellings.keys() <= standard.keys():
            spellings = {key: standard[key] for key in spellings}
        classes = tuple(sorted(key if key.isdigit() else name for key, name in spellings.items()))

    def translate(label: str) -> str | None:
        mapped = class_map(label)
        left_out = mapped == LEFT_OUT or names.is_ungradable(mapped)
        return LEFT_OUT if left_out else names.match_class(mapped, classes)

    if left_out := sum(count for label, count in labels.items() if translate(label) == LEFT_OUT):
        log.warning("%d images are labelled ungradable or mapped away, and left out.", left_out)
    dataset = replace(relabel(dataset, classes, translate), class_map=class_map.pairs)
    present = labels_of(dataset)
    empty = [
        Problem("empty_class", f"no image has the class {name}; add some, or merge classes (--map)")
        for name in classes
        if name not in present
    ]
    return replace(dataset, problems=dataset.problems + empty), classes


def _by(counts: Counter[str]) -> Callable[[str], tuple[int, str]]:
    return lambda label: (counts[label], label)


def _strays(counts: Counter[str]) -> set[str]:
    """Rare labels among what is otherwise a standard scale, such as a 7 among DR grades.

    Where a grade has several spellings, as 2 and Moderate, any other label is one spelling more.
    """
    for scale in (names.OCT_CLASSES, names.DR_GRADES, names.DR_STAGES):
        matches = {label: names.match_class(label, scale) for label in counts}
        off_scale = {label for label, match in matches.items() if match is None}
        on_scale = set(matches.values()) - {None}
        spans_scale = len(on_scale) >= 3
        spellings = {names.name_key(label) for label in counts.keys() - off_scale}
        is_typed_freely = scale == names.DR_GRADES and len(spellings) > len(on_scale)
        if is_typed_freely and {"NO_DR", "PDR"} < on_scale:
            return off_scale
        if spans_scale and 4 * sum(counts[label] for label in off_scale) <= counts.total():
            return {label for label in off_scale if counts[label] <= STRAY_ROWS}
    return set()
