"""The audit: what in a data set would make a model's figures wrong."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from retifuse.arrays import Indices
from retifuse.datasets.classes import DR_GRADES
from retifuse.datasets.dataset import SPLITS, Dataset, Sample
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.headings import Columns
from retifuse.datasets.kinship import inseparable_groups
from retifuse.datasets.labels import ClassMap, derive_classes
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.shortcuts import describe_shortcuts
from retifuse.datasets.survey import Survey, survey
from retifuse.files import StrPath, claimed_name, write_json
from retifuse.images.scan import patient_key

IMBALANCE = 3  # the largest class is this many times the smallest


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Literal["fault", "warning"]
    files: list[str]
    message: str


@dataclass(frozen=True, kw_only=True)
class Audit:
    layout: str
    n: int
    n_patients: int
    n_without_patient: int
    by_class: dict[str, int]
    by_split: dict[str, dict[str, int]]  # then by class
    patients_by_split: dict[str, int]
    by_patient: dict[str, int]
    findings: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def audit(
    data: StrPath,
    output: StrPath | None = None,
    *,
    columns: Columns | None = None,
    class_map: Mapping[str, str] | None = None,
) -> Audit:
    """Read every image of `data`, and write the result as JSON to `output` if that is given."""
    dataset, classes = derive_classes(load_dataset(data, columns), ClassMap(class_map), DR_GRADES)
    with claimed_name(Path(output)) if output else nullcontext():
        seen = survey(dataset.samples)
        result = audit_survey(dataset, classes, seen, copy_groups(seen.appearances))
        if output:
            write_json(Path(output), result.as_dict())
    return result


def audit_survey(dataset: Dataset, classes: Sequence[str], seen: Survey, copies: Indices) -> Audit:
    samples = seen.samples
    patients = [sample.patient for sample in samples]
    in_split = {name: own for name in SPLITS if (own := [s for s in samples if s.split == name])}
    by_class = _count_classes(samples, classes)
    shortcuts = describe_shortcuts(seen, inseparable_groups(patients, copies))
    findings = [
        *_unusable(dataset, seen),
        *_copies(seen, copies),
        *_crossing_patients(samples),
        *(Finding("shortcut", "warning", [], message) for message in shortcuts),
        *_unknown_patients(samples),
        *_similar_patients(samples),
        *_imbalance(by_class),
    ]
    return Audit(
        layout=dataset.layout,
        n=len(samples),
        n_patients=len(set(patients) - {""}),
        n_without_patient=patients.count(""),
        by_class=by_class,
        by_split={name: _count_classes(own, classes) for name, own in in_split.items()},
        patients_by_split={
            name: len({sample.patient for sample in own} - {""}) for name, own in in_split.items()
        },
        by_patient=dict(Counter(filter(None, patients)).most_common()),
        findings=sorted(findings, key=lambda finding: (finding.severity, finding.kind)),
    )


def _count_classes(samples: list[Sample], classes: Sequence[str]) -> dict[str, int]:
    counts = Counter(sample.label for sample in samples)
    return {name: counts[name] for name in classes}


def _unusable(dataset: Dataset, seen: Survey) -> Iterator[Finding]:
    for problem in dataset.problems:
        kind = "unreadable" if problem.kind == "missing_file" else problem.kind
        files = [problem.file] if problem.file else []
        yield Finding(kind, "warning" if kind == "empty_class" else "fault", files, problem.message)
    for sample, facts in zip(seen.samples, seen.facts, strict=True):
        if facts.error:
            row = f" ({sample.row})" if sample.row else ""
            message = f"{sample.name}{row}: {facts.error}"
            yield Finding("unreadable", "fault", [sample.name], message)


def _copies(seen: Survey, copies: Indices) -> Iterator[Finding]:
    for members in _shared(copies.tolist()).values():
        samples = [seen.samples[index] for index in members]
        files = [sample.name for sample in samples]
        is_exact = len({seen.appearances.digests[index].tobytes() for index in members}) == 1
        what = f"{len(files)} {'exact' if is_exact else 'near'} copies"
        labels, splits = [s.label for s in samples], [s.split for s in samples]
        if len(set(labels)) > 1:
            message = f"{what} have different labels ({', '.join(labels)}); grade them again"
            yield Finding("label_conflict", "fault", files, message)
        if len(set(splits)) > 1:
            message = f"{what} lie in different splits ({', '.join(splits)}); keep one"
            yield Finding("duplicate_across_splits", "fault", files, message)
        if len(set(labels)) == len(set(splits)) == 1:
            yield Finding("duplicate", "warning", files, f"{what} of one {labels[0]} image")


def _crossing_patients(samples: list[Sample]) -> Iterator[Finding]:
    for patient, members in _shared(sample.patient for sample in samples).items():
        splits = Counter(samples[index].split for index in members)
        if patient and len(splits) > 1:
            spread = ", ".join(f"{splits[name]} in {name}" for name in SPLITS if name in splits)
            message = f"patient {patient} has images in several splits ({spread}); keep to one"
            files = [samples[index].name for index in members]
            yield Finding("patient_across_splits", "fault", files, message)


def _unknown_patients(samples: list[Sample]) -> Iterator[Finding]:
    files = [sample.name for sample in samples if not sample.patient]
    if 0 < len(files) < len(samples):
        message = f"{len(files)} images have no patient id, so each counts as a patient of its own"
        yield Finding("unknown_patient", "warning", files, f"{message}; fill in those you know")


def _similar_patients(samples: list[Sample]) -> Iterator[Finding]:
    for members in _shared(patient_key(sample.patient) for sample in samples).values():
        if len(ids := sorted({samples[index].patient for index in members})) > 1:
            message = f"{' and '.join(ids)} may be one patient, and are kept in one split"
            files = [samples[index].name for index in members]
            yield Finding("similar_patients", "warning", files, f"{message}; use one spelling")


def _imbalance(by_class: dict[str, int]) -> Iterator[Finding]:
    ranked = sorted((count, name) for name, count in by_class.items() if count)
    if ranked and ranked[-1][0] >= IMBALANCE * ranked[0][0]:
        (few, rare), (many, common) = ranked[0], ranked[-1]
        message = f"{common} has {many} images and {rare} has {few}; judge by balanced accuracy"
        yield Finding("imbalance", "warning", [], message)


def _shared(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """The positions of each key that occurs more than once."""
    positions = defaultdict(list)
    for index, key in enumerate(keys):
        positions[key].append(index)
    return {key: indices for key, indices in positions.items() if len(indices) > 1}
