"""A data set's labels as the truth for one model's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from retifuse.datasets import classes as names
from retifuse.datasets.dataset import Dataset
from retifuse.datasets.labels import LEFT_OUT, ClassMap, labels_of, relabel
from retifuse.errors import RetifuseError
from retifuse.inference.manifest import Manifest


def with_training_map(
    pairs: Mapping[str, str] | None, dataset: Dataset, manifest: Manifest
) -> tuple[ClassMap, list[str]]:
    """Adds the training's pairs for words that the model does not know; and notes on the others.

    A number may mean something else in other data, so its pair must be given again.
    """
    given, labels = ClassMap(pairs), {names.name_key(label) for label in labels_of(dataset)}
    unmapped = {
        source: target
        for source, target in manifest.provenance.class_map.items()
        if names.name_key(source) in labels and not given.mentions(source)
    }
    added = {
        source: unmapped.pop(source)
        for source in list(unmapped)
        if not (names.match_class(source, manifest.classes) or names.name_key(source).isdigit())
    }
    note = f"The model was trained with {ClassMap(unmapped).as_options()}; here that is not done."
    return ClassMap(added | given.pairs), [note] if unmapped else []


def merged_classes(dataset: Dataset, classes: Sequence[str], merge: ClassMap) -> dict[str, str]:
    """Each of the model's classes as it is scored. Grades become stages where the labels are."""
    labels = labels_of(dataset)
    merge.check_sources([*classes, *labels])
    has_stages = "NPDR" in {names.dr_name(merge(label)) for label in labels}
    if tuple(classes) == names.DR_GRADES and has_stages and not any(c in merge for c in classes):
        return {name: names.match_class(name, names.DR_STAGES) or name for name in classes}
    return merge.of_model_classes(classes)


def in_model_classes(
    dataset: Dataset, split: str | None, targets: Mapping[str, str], merge: ClassMap
) -> tuple[Dataset, int]:
    """The split's samples, labelled with the merged classes, and how many were left out."""
    model_classes, classes = tuple(targets), tuple(dict.fromkeys(targets.values()))
    _check_numbers_are_grades(dataset, model_classes, merge)

    def translate(label: str) -> str | None:
        mapped = merge(
            label if merge.mentions(label) else names.match_class(label, model_classes) or label
        )
        if mapped == LEFT_OUT or names.is_ungradable(mapped):
            return LEFT_OUT
        own = names.match_class(mapped, model_classes)
        return names.match_class(mapped, classes) or (own and targets[own])

    if listed := [sample for sample in dataset.samples if sample.split == split]:
        problems = [problem for problem in dataset.problems if problem.split in ("", split)]
        missing = [sample for sample in dataset.missing if sample.split == split]
        dataset = replace(dataset, samples=listed, missing=missing, problems=problems)
    relabelled = relabel(dataset, classes, translate, of_a_model=True)
    relabelled.require_sound(tolerate=["empty_class"])
    return relabelled, len(dataset.samples) - len(relabelled.samples)


def _check_numbers_are_grades(dataset: Dataset, classes: Sequence[str], merge: ClassMap) -> None:
    """Just 0 and 1 may mean referable or not, and 0, 1 and 2 the three stages."""
    labels = {names.name_key(label) for label in labels_of(dataset)}
    is_doubtful = labels == {"0", "1"} or (labels == {"0", "1", "2"} and classes == names.DR_STAGES)
    is_dr_model = names.is_ordered(classes)
    if is_dr_model and is_doubtful and not dataset.graded and not merge.mentions(max(labels)):
        raise RetifuseError(
            f"{dataset.source} has only the labels {', '.join(sorted(labels))}, which need not be "
            f"DR grades. Say what they mean with --map {max(labels)}=CLASS; the model's classes "
            f"are {', '.join(classes)}."
        )
