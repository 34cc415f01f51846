"""Before the first step: decode each image once into a cache, audit, and split."""

from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices, Mask
from retifuse.datasets.auditing import audit_index
from retifuse.datasets.dataset import Case, Dataset
from retifuse.datasets.duplicates import ImageHashes, copy_groups
from retifuse.datasets.index import DatasetIndex, index_cases
from retifuse.datasets.seen_images import SeenImages
from retifuse.datasets.split_record import SPLIT_RECORD_FILE, SplitRecord
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE, assign_splits
from retifuse.errors import RejectedImageError, RetifuseError
from retifuse.files import write_json
from retifuse.images.masks import read_mask
from retifuse.images.preprocess import Preprocessing, check_modality, prepare_picture
from retifuse.images.scan import Scan, patient_key
from retifuse.models.input_check import SHAPES, thumbnail
from retifuse.models.provenance import overlaps_with
from retifuse.networks.heads import NO_LABEL
from retifuse.progress import log
from retifuse.spreadsheets import write_table
from retifuse.tasks import Task, classification_tasks, mask_column, segmentation_task
from retifuse.training import distributed
from retifuse.training.batches import Bags, Masks, TrainingData
from retifuse.training.caches import mapped_array
from retifuse.training.folds import HELD_OUT, Folds, assign_folds, in_one_pool
from retifuse.training.recipe import Recipe
from retifuse.training.run import (
    BAG_CACHE,
    FOLD_CACHE,
    IMAGE_CACHE,
    MASK_CACHE,
    SPLIT_FILE,
    THUMBNAIL_CACHE,
    Run,
)

_FEWEST_IN_A_SOURCE = 30  # smaller sources are pooled, since their class shares are noise


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The caches have a row for each picture: one for a case, or one for each slice of a volume."""

    data: TrainingData
    thumbnails: NDArray[np.uint8]  # for the input check
    cases: Indices  # the case of each row
    frames: Indices  # its number in its volume, from 1; 0 for a single picture
    record: SplitRecord
    folds: Folds | None

    def rows(self, is_chosen: Mask) -> Indices:
        """Return the cache rows of the chosen cases."""
        return np.flatnonzero(is_chosen[self.cases])

    def class_counts(self, is_chosen: Mask) -> list[int]:
        """How many of the chosen cases have each class of the main task."""
        rows = np.unique(self.cases, return_index=True)[1][is_chosen]
        return list(self.data.class_counts(0, rows, np.ones(len(rows))).astype(int).tolist())


def prepare(run: Run, dataset: Dataset, recipe: Recipe, seen: SeenImages | None = None) -> Prepared:
    """`seen` are the images of the model that this run goes on from."""
    if run.has_progress:
        log.info("Resuming %s", run.folder)
    folder, record_file = run.checkpoint, run.folder / SPLIT_RECORD_FILE
    needed = [folder / IMAGE_CACHE, folder / THUMBNAIL_CACHE, record_file]
    if distributed.is_rank_zero() and not all(map(Path.exists, needed)):
        record_file.unlink(missing_ok=True)  # it is written last, and vouches for the caches
        index, frames = fill_caches(folder, dataset, recipe.preprocessing, with_volumes=True)
        _audit_and_split(run, dataset, recipe, index, seen, frames)
    distributed.barrier()
    record, cases = SplitRecord.load(run.folder), dataset.cases
    rows, numbers, bags = np.arange(len(cases)), np.zeros(len(cases), np.intp), None
    if (folder / BAG_CACHE).exists():
        rows, numbers, bag_numbers = np.load(folder / BAG_CACHE).T
        bags = Bags(bag_numbers, starts_trained=seen is not None)
    paths, sizes = _mask_paths(dataset), Counter(case.source for case in cases)
    masks = None
    if (has_mask := (paths != "").any(axis=1)).any():
        places = np.where(has_mask, has_mask.cumsum() - 1, NO_LABEL)
        masks = Masks(np.load(folder / MASK_CACHE, mmap_mode="r"), places[rows], paths[rows] != "")
    labels = [_labels(cases, task) for task in classification_tasks(dataset.tasks)]
    sources = [case.source * (sizes[case.source] >= _FEWEST_IN_A_SOURCE) for case in cases]
    data = TrainingData(
        inputs=np.load(folder / IMAGE_CACHE, mmap_mode="r"),
        tasks=dataset.tasks,
        labels=np.column_stack(labels)[rows],
        masks=masks,
        bags=bags,
        sources=np.array(sources)[rows],
        train=np.flatnonzero(record.splits[rows] == "train"),
        val=np.flatnonzero(record.splits[rows] == "val"),
    )
    return Prepared(
        data=data,
        thumbnails=np.load(folder / THUMBNAIL_CACHE, mmap_mode="r"),
        cases=rows,
        frames=numbers,
        record=record,
        folds=Folds.load(folder / FOLD_CACHE) if recipe.split.folds else None,
    )


def _labels(cases: Sequence[Case], task: Task) -> list[int]:
    numbers = {name: at for at, name in enumerate(task.classes)}
    return [numbers.get(case.targets.get(task.name, ""), NO_LABEL) for case in cases]


def _mask_paths(dataset: Dataset) -> NDArray[np.str_]:
    """By case and segmentation class; empty where there is none."""
    names = task.classes if (task := segmentation_task(dataset.tasks)) else ()
    return np.array(
        [[c.targets.get(mask_column(name), "") for name in names] for c in dataset.cases], str
    )


def describe_split(run: Run, prepared: Prepared, recipe: Recipe) -> list[str]:
    """What a reader of the run's figures must know about its data. It is logged, too."""
    record, folds = prepared.record, prepared.folds
    counts = Counter(record.splits.tolist())
    is_scored = (folds.parts == HELD_OUT).any(axis=0) if folds else record.splits == "val"
    crossing = np.sum((folds.parts == LEAKING).any(axis=0)) if folds else 0
    pinned = np.sum(~is_scored & (record.splits == "train")) if folds else 0
    conflicts = sum(finding["kind"] == "label_conflict" for finding in run.findings())
    unknown = int(np.sum(record.patients == ""))
    earlier = SeenImages.load(run.earlier) if run.earlier.exists() else SeenImages()
    is_known = _trained_base_model(earlier, record.hashes, record.patients.tolist(), recipe)
    stale = np.sum(is_known & is_scored)
    notes = {
        f"{stale} validation images, or their patients, trained the model that this run goes on "
        "from, so its figures and thresholds are too good. Add new images.": stale,
        f"{counts[LEAKING]} images left the training side, because a copy of them or their "
        "patient is in a later split; split.csv marks them as leaking.": counts[LEAKING],
        f"{crossing} images have a copy or their patient in another fold, so they did not train "
        "that fold's network.": crossing,
        f"{pinned} images are in no fold and only train, because the model that this run goes on "
        "from has learnt from them or their patients.": pinned,
        "A label belongs to a whole volume or eye, and the figures count each of those "
        "once.": prepared.data.bags,
        f"{counts[UNREADABLE]} unreadable images are not used; audit.json gives the "
        "causes.": counts[UNREADABLE],
        f"{counts[SURPLUS]} images are not used, to balance the classes.": counts[SURPLUS],
        f"{conflicts} groups of copies have conflicting labels; see audit.json.": conflicts,
        "The split is by image, not by patient: test figures will be too good wherever a "
        "patient has several images.": recipe.split.by == "image",
        f"{unknown} images have no patient id, so one person's images may lie in several "
        "splits.": unknown,
    }
    applying = [note for note, applies in notes.items() if applies]
    for note in applying:
        log.warning("%s", note)
    return applying


def _trained_base_model(
    seen: SeenImages, images: ImageHashes, patients: Sequence[str], recipe: Recipe
) -> Mask:
    """Which of the images trained the base model, or are of a patient who did."""
    trained = overlaps_with(seen.part(trained=True), images, patients)
    return trained.image | trained.patient if recipe.split.by == "patient" else trained.image


def fill_caches(
    folder: Path, dataset: Dataset, settings: Preprocessing, *, with_volumes: bool = False
) -> tuple[DatasetIndex, dict[int, list[int]]]:
    """The network's inputs, the input check's, and the masks. Also gives each volume's frames."""
    count, paths = len(dataset.cases), _mask_paths(dataset)
    places = (has_mask := (paths != "").any(axis=1)).cumsum() - 1
    height, width, _ = settings.shape
    shapes = {IMAGE_CACHE: settings.shape, THUMBNAIL_CACHE: SHAPES[settings.modality]}
    frames: dict[int, list[int]] = {}
    with (
        mapped_array(folder / IMAGE_CACHE, np.uint8, (count, *shapes[IMAGE_CACHE])) as images,
        mapped_array(
            folder / THUMBNAIL_CACHE, np.uint8, (count, *shapes[THUMBNAIL_CACHE])
        ) as small,
        mapped_array(
            folder / MASK_CACHE, np.uint8, (int(has_mask.sum()), height, width, paths.shape[1])
        ) as masks,
    ):

        def store(row: int, scans: list[Scan], _: bytes) -> None:
            check_modality(scans[0], settings)
            if with_volumes and sum(len(scan.frames) for scan in scans) > 1:
                frames[row] = _store_volume(folder, row, scans, settings, has_mask[row])
                return
            prepared = prepare_picture(frame := scans[0].frames[0], settings)
            images[0][row] = prepared.pixels
            small[0][row] = thumbnail(prepared.retina, settings.modality)
            for at in np.flatnonzero(paths[row] != ""):
                mask = read_mask(Path(paths[row, at]), frame)
                masks[0][places[row], ..., at] = prepared.window.cut_out(mask, width, height)

        index = index_cases(dataset.cases, min_side=settings.decode_side, visit=store)
    total = count + sum(len(own) - 1 for own in frames.values())
    for name, shape in shapes.items() if frames else ():
        with mapped_array(folder / name, np.uint8, (total, *shape)) as cache:
            _copy_with_slices(folder / name, frames, cache[0])
    return index, frames


def _store_volume(
    folder: Path, row: int, scans: list[Scan], settings: Preprocessing, has_mask: bool
) -> list[int]:
    """Store its non-blank slices in separate files, as the caches' size is not yet known."""
    if len(scans) > 1 or settings.modality != "oct" or has_mask:
        raise RejectedImageError(
            "several scans or photographs share one label or mask; export each on its own"
        )
    slices = {}
    for number, frame in enumerate(scans[0].frames, 1):
        with suppress(RejectedImageError):
            prepared = prepare_picture(frame, settings)
            slices[number] = prepared.pixels, thumbnail(prepared.retina, settings.modality)
    if not slices:
        raise RejectedImageError("no retina found in any slice; scan the eye again")
    parts = zip(*slices.values(), strict=True)
    for name, pictures in zip((IMAGE_CACHE, THUMBNAIL_CACHE), parts, strict=True):
        np.save(folder / f"{row}-{name}", pictures)
    return list(slices)


def _copy_with_slices(source: Path, volumes: Container[int], target: NDArray[np.uint8]) -> None:
    end = 0
    for row, picture in enumerate(np.load(source, mmap_mode="r")):
        path = source.with_name(f"{row}-{source.name}")
        pictures = np.load(path) if row in volumes else [picture]
        target[end : (end := end + len(pictures))] = pictures
        path.unlink(missing_ok=True)


def _bag_table(cases: Sequence[Case], frames: Mapping[int, list[int]], unit: str) -> Indices:
    """The case, the frame and the bag of each picture. An eye's bag is of one visit and label."""
    keys: list[Hashable] = [
        (case.source, patient_key(case.patient), case.eye, case.date, *_class_labels(case))
        if unit == "eye" and case.patient and case.eye
        else at
        for at, case in enumerate(cases)
    ]
    if len(set(keys)) == len(cases) and not frames:
        raise RetifuseError(
            "Give the label table a patient column and an eye column, or leave out --by eye: no "
            "two of these images are known to show one eye."
        )
    firsts: dict[Hashable, int] = {}
    return np.array(
        [
            (at, frame, firsts.setdefault(key, at))
            for at, key in enumerate(keys)
            for frame in frames.get(at, [0])
        ]
    )


def _class_labels(case: Case) -> list[tuple[str, str]]:
    return [pair for pair in case.targets.items() if pair[0] not in case.masks]


def _audit_and_split(
    run: Run,
    dataset: Dataset,
    recipe: Recipe,
    index: DatasetIndex,
    seen: SeenImages | None,
    frames: Mapping[int, list[int]],
) -> None:
    cases, copies, read = index.cases, copy_groups(index.hashes), index.readable
    pinned = _trained_base_model(seen, index.hashes, index.patients, recipe) if seen else None
    splits, folds = np.full(len(cases), UNREADABLE), None
    if len(read):
        usable = [cases[at] for at in read]
        splits[read] = assign_splits(
            in_one_pool(usable) if recipe.split.folds else usable,
            copies[read],
            recipe.split,
            recipe.split_seed,
            None if pinned is None else pinned[read],
        )
    if recipe.split.folds and (is_used := np.isin(splits, ["train", "val"])).any():
        splits[is_used] = "train"
        folds = assign_folds(cases, copies, is_used, recipe, pinned)
        needed = (HELD_OUT, "val") if recipe.training.keep == "best" else (HELD_OUT,)
        for name, parts in zip(folds.names, folds.parts, strict=True):
            own = np.where(is_used, parts, np.where(splits == "test", "", splits)).tolist()
            _check_trainable(index, own, dataset.tasks, needed, f" in the fold {name}")
        folds.save(run.checkpoint / FOLD_CACHE)
    else:
        _check_trainable(index, splits.tolist(), dataset.tasks)
    if frames or recipe.training.label_unit == "eye":
        np.save(run.checkpoint / BAG_CACHE, _bag_table(cases, frames, recipe.training.label_unit))

    write_json(run.audit, audit_index(dataset, index, copies).as_dict())
    further = [task.name for task in classification_tasks(dataset.tasks)[1:]]
    rows = [
        {"image": c.name, "label": c.label, "patient": c.patient, "eye": c.eye, "split": split}
        | {"source": c.source, **{name: c.targets.get(name) for name in further}}
        for c, split in zip(cases, splits.tolist(), strict=True)
    ]
    for row, fold in zip(rows, folds.of_cases if folds else (), strict=False):
        row["fold"] = fold
    write_table(run.folder / SPLIT_FILE, rows)
    if seen:
        seen.save(run.earlier)
    patients = np.array(index.patients)
    SplitRecord(splits=splits, patients=patients, hashes=index.hashes).save(run.folder)


def _check_trainable(
    index: DatasetIndex,
    splits: list[str],
    tasks: Sequence[Task],
    needed: Sequence[str] = ("val",),
    where: str = "",
) -> None:
    """Training needs every class, and each of the `needed` parts a label of the main task."""
    placed = list(zip(index.cases, splits, strict=True))
    trained = {pair for case, split in placed if split == "train" for pair in case.targets.items()}
    lacking = [
        f"{name} in {task.name}" if at else name
        for at, task in enumerate(classification_tasks(tasks))
        for name in task.classes
        if (task.name, name) not in trained
    ]
    if not lacking and {split for case, split in placed if case.label} >= set(needed):
        return
    what = f"of {', '.join(lacking)} to train on" if lacking else "to validate on"
    parts = ", ".join(f"{count} {name}" for name, count in Counter(splits).items() if name)
    pairs = zip(index.cases, index.facts, strict=True)
    errors = [f"\n  {case.name}: {facts.error}" for case, facts in pairs if facts.error]
    rule = "in two folds or more" if where else "and a split column needs rows marked train"
    raise RetifuseError(
        f"No image is left {what}{where} ({parts}). Each class needs readable images of at least "
        f"three patients, {rule}.{''.join(errors[:5])}"
    )
