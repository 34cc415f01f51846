"""A data set from one folder for each class, optionally under train, val and test."""

from pathlib import Path

from retifuse.datasets import layouts
from retifuse.datasets.dataset import Dataset, Problem, Sample, list_some, parse_split
from retifuse.images.discovery import find_images, subfolders


def from_folders(source: Path) -> Dataset:
    root = _unwrapped(source)
    images = find_images(root).images
    if octid := _from_octid_names(source, images):
        return octid
    folders = subfolders(root)
    has_splits = any(parse_split(folder.name) for folder in folders)
    dataset = Dataset(source=source, layout="class folders", samples=[])
    depth = 2 if has_splits else 1
    unlabelled = []
    for path in images:
        parts = path.parts[len(root.parts) :]
        split = parse_split(parts[0]) if has_splits else ""
        if len(parts) <= depth or (has_splits and not split):
            unlabelled.append("/".join(parts))
        else:
            dataset.samples.append(_sample(source, path, parts[depth - 1], split))
    if unlabelled:
        where = "train, val or test/CLASS" if has_splits else "a class folder"
        message = f"images outside {where} have no label ({list_some(unlabelled)}); move them"
        dataset.problems.append(Problem("bad_row", message))

    if has_splits:
        folders = [inner for f in folders if parse_split(f.name) for inner in subfolders(f)]
    filled = {sample.label for sample in dataset.samples}
    dataset.problems.extend(
        Problem("empty_class", f"the folder {folder} holds no image; add some, or remove it")
        for folder in folders
        if folder.name not in filled
    )
    return dataset


def _unwrapped(folder: Path) -> Path:
    """Step through the folders that an archive puts around the data."""
    for pattern in layouts.KERMANY_ROOTS:
        for marker in sorted(folder.glob(f"{pattern}/train/CNV")):
            return marker.parent.parent
    inner = subfolders(folder)
    if len(inner) == 1 and not parse_split(inner[0].name):
        # One class with a folder for each patient looks the same, but its folders are not splits.
        deeper = _unwrapped(inner[0])
        if deeper != inner[0] or any(parse_split(f.name) for f in subfolders(deeper)):
            return deeper
    return folder


def _from_octid_names(source: Path, images: list[Path]) -> Dataset | None:
    matches = [layouts.OCTID_NAME.fullmatch(path.name) for path in images]
    labels = [match["label"] for match in matches if match]
    if not images or len(labels) < len(images):
        return None
    folders = {path.parent for path in images}
    if len(folders) > 1 and len(folders) != len(set(labels)):
        return None  # sorted anew by the user, whose folders then count
    samples = [
        _sample(source, path, layouts.OCTID_RENAMES.get(label, label), "")
        for path, label in zip(images, labels, strict=True)
    ]
    return Dataset(source=source, layout="OCTID", samples=samples)


def _sample(source: Path, path: Path, label: str, split: str) -> Sample:
    patient, eye = layouts.patient_and_eye(path.name)
    name = "/".join(path.parts[len(source.parts) :])
    return Sample(path=path, name=name, label=label, patient=patient, eye=eye, split=split)
