"""The audit: what in a data set would make a model's figures wrong."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from retifuse import tabular
from retifuse.arrays import Indices
from retifuse.datasets.dataset import SPLITS, Case, Dataset
from retifuse.datasets.derived_tasks import derive_tasks, task_specs
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.groups import count_patients, inseparable_groups
from retifuse.datasets.headings import Columns
from retifuse.datasets.index import DatasetIndex, index_cases
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.loader import Data, load_dataset
from retifuse.datasets.shortcuts import describe_shortcuts
from retifuse.errors import RetifuseError
from retifuse.files import StrPath, claimed_name, has_json_keys, write_json
from retifuse.images.masks import read_mask
from retifuse.images.scan import Scan, patient_key
from retifuse.presets import DR_GRADES
from retifuse.tasks import MASK_PREFIX, Task, TaskSpec, classification_tasks, mask_column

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
    by_class: dict[str, int]  # of the main task
    by_task: dict[str, dict[str, int]]  # then by class
    by_source: dict[str, int]
    by_split: dict[str, dict[str, int]]  # then by class
    images_by_split: dict[str, int]  # with those that have only a further task's label
    patients_by_split: dict[str, int]
    by_patient: dict[str, int]
    findings: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_dataframe(self, library: tabular.Library = "pandas") -> Any:
        """Return a table with a row for each finding."""
        rows = [asdict(finding) | {"files": ", ".join(finding.files)} for finding in self.findings]
        return tabular.to_dataframe(rows, library, ["severity", "kind", "message", "files"])

    def __repr__(self) -> str:
        rows, caption = self._shown()
        return f"{tabular.cell_text(caption)}\n{tabular.as_text(rows)}".strip()

    def _repr_html_(self) -> str:
        return tabular.as_html(*self._shown())

    def _shown(self) -> tuple[tabular.Rows, str]:
        """Return a row for each kind of finding, with its first example, and a caption."""
        kinds = Counter((finding.severity, finding.kind) for finding in self.findings)
        firsts = {
            (finding.severity, finding.kind): finding.message for finding in reversed(self.findings)
        }
        rows = [
            {"severity": key[0], "kind": key[1], "count": count, "first": firsts[key]}
            for key, count in kinds.items()
        ]
        classes = ", ".join(f"{count} {name}" for name, count in self.by_class.items())
        counts = f"{self.n} images of {self.n_patients} known patients: {classes}."
        return rows, f"{counts} Faults: {len(self.faults)}."


def audit(
    data: Data,
    output: StrPath | None = None,
    *,
    columns: Columns | None = None,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    refer_from: str | None = None,
) -> Audit:
    """Read every image of `data`, and write the result as JSON to `output` if that is given."""
    if output and Path(output).exists() and not has_json_keys(Path(output), ["findings", "layout"]):
        raise RetifuseError(
            f"{output} is not an earlier audit, and would be lost. Choose another -o."
        )
    specs = task_specs((), columns.labels if columns else (), classes, refer_from)
    dataset = load_dataset(data, columns, specs, all_masks=True)
    keys = dict.fromkeys(key for case in dataset.cases for key in case.masks)
    if lesions := tuple(key.removeprefix(MASK_PREFIX) for key in keys):
        specs += (TaskSpec(name="masks", kind="segmentation", classes=lesions),)
    dataset = derive_tasks(dataset, specs, ClassMap(class_map), DR_GRADES)

    def check_masks(at: int, scans: list[Scan], _: bytes) -> None:
        for path in dataset.cases[at].masks.values():
            read_mask(path, scans[0].frames[0])

    with claimed_name(Path(output)) if output else nullcontext():
        index = index_cases(dataset.cases, visit=check_masks)
        result = audit_index(dataset, index, copy_groups(index.hashes))
        if output:
            write_json(Path(output), result.as_dict())
    return result


def audit_index(dataset: Dataset, index: DatasetIndex, copies: Indices) -> Audit:
    cases, patients, tasks = index.cases, index.patients, classification_tasks(dataset.tasks)
    in_split = {
        name: members for name in SPLITS if (members := [c for c in cases if c.split == name])
    }
    groups = inseparable_groups(patients, copies)
    by_task = {task.name: _count_classes(cases, task) for task in dataset.tasks}
    findings = [
        *_unusable(dataset, index),
        *_copies(index, copies, tasks),
        *_crossing_patients(cases),
        *_unknown_patients(cases),
        *_similar_patients(cases),
    ]
    for at, task in enumerate(tasks):
        prefix = f"For {task.name}: " if at else ""
        warnings = [("shortcut", text) for text in describe_shortcuts(index, groups, task.name)]
        warnings += [("imbalance", text) for text in _imbalance(by_task[task.name])]
        findings += [Finding(kind, "warning", [], prefix + text) for kind, text in warnings]
    spellings = {patient_key(patient): patient for patient in reversed(patients)}
    return Audit(
        layout=dataset.layout,
        n=len(cases),
        n_patients=count_patients(patients),
        n_without_patient=patients.count(""),
        by_class=by_task[tasks[0].name],
        by_task=by_task,
        by_source=dict(Counter(case.source for case in cases)),
        by_split={name: _count_classes(members, tasks[0]) for name, members in in_split.items()},
        images_by_split={name: len(members) for name, members in in_split.items()},
        patients_by_split={
            name: count_patients(case.patient for case in members)
            for name, members in in_split.items()
        },
        by_patient=dict(Counter(spellings[patient_key(p)] for p in patients if p).most_common()),
        findings=sorted(findings, key=lambda finding: (finding.severity, finding.kind)),
    )


def _count_classes(cases: list[Case], task: Task) -> dict[str, int]:
    """Count the images of each class. For segmentation, count those that have its mask."""
    if task.kind == "segmentation":
        return {name: sum(mask_column(name) in c.targets for c in cases) for name in task.classes}
    counts = Counter(case.targets.get(task.name) for case in cases)
    return {name: counts[name] for name in task.classes}


def _unusable(dataset: Dataset, index: DatasetIndex) -> Iterator[Finding]:
    for problem in dataset.problems:
        kind = "unreadable" if problem.kind == "missing_file" else problem.kind
        files = [problem.file] if problem.file else []
        yield Finding(kind, "warning" if kind == "empty_class" else "fault", files, problem.message)
    for case, facts in zip(index.cases, index.facts, strict=True):
        if facts.error:
            row = f" ({case.row})" if case.row else ""
            message = f"{case.name}{row}: {facts.error}"
            yield Finding("unreadable", "fault", [case.name], message)


def _copies(index: DatasetIndex, copies: Indices, tasks: Sequence[Task]) -> Iterator[Finding]:
    for members in _repeated(copies.tolist()).values():
        cases = [index.cases[at] for at in members]
        files = [case.name for case in cases]
        is_exact = len({index.hashes.digests[at].tobytes() for at in members}) == 1
        what = f"{len(files)} {'exact' if is_exact else 'near'} copies"
        splits = [case.split for case in cases if case.split]
        by_task = [[label for case in cases if (label := case.targets.get(t.name))] for t in tasks]
        conflicts = [", ".join(labels) for labels in by_task if len(set(labels)) > 1]
        if conflicts:
            message = f"{what} have different labels ({'; '.join(conflicts)}); grade them again"
            yield Finding("label_conflict", "fault", files, message)
        if len(set(splits)) > 1:
            message = f"{what} lie in different splits ({', '.join(splits)}); keep one"
            yield Finding("duplicate_across_splits", "fault", files, message)
        elif not conflicts:
            yield Finding("duplicate", "warning", files, f"{what} of one image")


def _crossing_patients(cases: list[Case]) -> Iterator[Finding]:
    for patient, members in _repeated(patient_key(case.patient) for case in cases).items():
        splits = Counter(cases[index].split for index in members if cases[index].split)
        if patient and len(splits) > 1:
            spread = ", ".join(f"{splits[name]} in {name}" for name in SPLITS if name in splits)
            ids = " or ".join(sorted({cases[at].patient for at in members}))
            message = f"patient {ids} has images in several splits ({spread}); keep to one"
            files = [cases[index].name for index in members]
            yield Finding("patient_across_splits", "fault", files, message)


def _unknown_patients(cases: list[Case]) -> Iterator[Finding]:
    files = [case.name for case in cases if not case.patient]
    if 0 < len(files) < len(cases):
        message = f"{len(files)} images have no patient id, so each counts as a patient of its own"
        yield Finding("unknown_patient", "warning", files, f"{message}; fill in those you know")


def _similar_patients(cases: list[Case]) -> Iterator[Finding]:
    for members in _repeated(patient_key(case.patient) for case in cases).values():
        if len(ids := sorted({cases[at].patient.upper() for at in members})) > 1:
            message = f"{' and '.join(ids)} may be one patient, and are kept in one split"
            files = [cases[index].name for index in members]
            yield Finding("similar_patients", "warning", files, f"{message}; use one spelling")


def _imbalance(by_class: dict[str, int]) -> Iterator[str]:
    ranked = sorted((count, name) for name, count in by_class.items() if count)
    if ranked and ranked[-1][0] >= IMBALANCE * ranked[0][0]:
        (few, rare), (many, common) = ranked[0], ranked[-1]
        yield f"{common} has {many} images and {rare} has {few}; judge by balanced accuracy"


def _repeated(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """Return the positions of each key that occurs more than once."""
    positions = defaultdict(list)
    for index, key in enumerate(keys):
        positions[key].append(index)
    return {key: indices for key, indices in positions.items() if len(indices) > 1}
