"""A data set from one folder for each class, optionally under train, val and test."""

from pathlib import Path

from retifuse.datasets import layouts
from retifuse.datasets.dataset import Case, Dataset, Problem, list_some, parse_split
from retifuse.images.discovery import find_images, subfolders
from retifuse.images.formats import SUFFIXES
from retifuse.presets import is_standard_class

_OUTPUT_MARKS = ("run.json", "*/run.json", ".lock", "*/.lock", "metrics.json", "*/metrics.json")


def from_folders(source: Path, task: str) -> Dataset:
    root = _unwrapped(source)
    images = find_images(root).images
    if octid := _from_octid_names(source, images, task):
        return octid
    folders = _data_folders(root)
    has_splits = any(parse_split(folder.name) for folder in folders)
    dataset = Dataset(source=source, layout="class folders", cases=[])
    unlabelled = []
    for path in images:
        *parents, _ = parts = path.parts[len(root.parts) :]
        outer, inner, *_ = *parents, "", ""
        label, split = (inner, parse_split(outer)) if has_splits else (outer, parse_split(inner))
        if label and (split or not has_splits):
            dataset.cases.append(_case(source, path, {task: label}, split))
        else:
            unlabelled.append("/".join(parts))
    if any(case.split for case in dataset.cases):
        unlabelled += [case.name for case in dataset.cases if not case.split]
    if unlabelled:
        cause = f"these images lie outside the class or split folders: {list_some(unlabelled)}"
        remedy = "move each image into a class folder, or give a label table"
        dataset.problems.append(Problem("bad_row", cause, remedy))

    if has_splits:
        folders = [inner for f in folders if parse_split(f.name) for inner in subfolders(f)]
    filled = {case.label for case in dataset.cases}
    dataset.problems.extend(
        Problem(
            "empty_class",
            f"the folder {folder} holds no image",
            "fill or remove each empty class folder",
        )
        for folder in folders
        if folder.name not in filled
    )
    return dataset


def _unwrapped(folder: Path) -> Path:
    """Step through the folders that an archive puts around the data."""
    for pattern in layouts.KERMANY_ROOTS:
        for marker in sorted(folder.glob(f"{pattern}/train/CNV")):
            return marker.parent.parent
    inner = _data_folders(folder)
    if len(inner) != 1 or parse_split(inner[0].name) or is_standard_class(inner[0].name):
        return folder
    holds_images = any(path.suffix.casefold() in SUFFIXES for path in inner[0].iterdir())
    return folder if holds_images or not subfolders(inner[0]) else _unwrapped(inner[0])


def _data_folders(folder: Path) -> list[Path]:
    """Return the subfolders, without the runs and results that were written beside the data."""
    return [
        inner
        for inner in subfolders(folder)
        if not any(any(inner.glob(mark)) for mark in _OUTPUT_MARKS) or find_images(inner).images
    ]


def _from_octid_names(source: Path, images: list[Path], task: str) -> Dataset | None:
    matches = [layouts.OCTID_NAME.fullmatch(path.name) for path in images]
    labels = [match["label"] for match in matches if match]
    if not images or len(labels) < len(images):
        return None
    folders = {path.parent for path in images}
    if len(folders) > 1 and len(folders) != len(set(labels)):
        return None  # the user has sorted the files again, so the folders give the labels
    cases = [
        _case(source, path, {task: layouts.OCTID_RENAMES.get(label, label)}, "")
        for path, label in zip(images, labels, strict=True)
    ]
    return Dataset(source=source, layout="OCTID", cases=cases)


def _case(source: Path, path: Path, targets: dict[str, str], split: str) -> Case:
    name = "/".join(path.parts[len(source.parts) :])
    return Case(path=path, name=name, targets=targets, split=split)
