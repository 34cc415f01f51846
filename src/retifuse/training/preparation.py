"""Before the first step: decode each image once into a cache, audit, and split."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retifuse.datasets.auditing import audit_index
from retifuse.datasets.dataset import Case, Dataset, list_some
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.index import DatasetIndex, index_cases
from retifuse.datasets.seen_images import SeenImages
from retifuse.datasets.split_record import SPLIT_RECORD_FILE, SplitRecord
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE, assign_splits
from retifuse.errors import RetifuseError
from retifuse.files import write_json
from retifuse.images.masks import read_mask
from retifuse.images.preprocess import Preprocessing, check_modality, prepare_picture
from retifuse.images.scan import Scan
from retifuse.models.input_check import SHAPES, thumbnail
from retifuse.networks.heads import NO_LABEL
from retifuse.progress import log
from retifuse.spreadsheets import write_table
from retifuse.tasks import Task, classification_tasks, mask_column, segmentation_task
from retifuse.training import distributed
from retifuse.training.batches import Masks, TrainingData
from retifuse.training.caches import mapped_array
from retifuse.training.recipe import Recipe
from retifuse.training.run import IMAGE_CACHE, MASK_CACHE, SPLIT_FILE, THUMBNAIL_CACHE, Run

_FEWEST_IN_A_SOURCE = 30  # smaller sources are pooled, since their class shares are noise


def prepare(
    run: Run, dataset: Dataset, recipe: Recipe, seen: SeenImages | None = None
) -> tuple[TrainingData, SplitRecord]:
    """`seen` are the images of the model that this run goes on from."""
    if run.has_progress:
        log.info("Resuming %s", run.folder)
    caches = [
        run.checkpoint / IMAGE_CACHE,
        run.checkpoint / THUMBNAIL_CACHE,
        run.folder / SPLIT_RECORD_FILE,
    ]
    if distributed.is_rank_zero() and not all(map(Path.exists, caches)):
        index = fill_caches(run.checkpoint, dataset, recipe.preprocessing)
        _audit_and_split(run, dataset, recipe, index, seen)
    distributed.barrier()
    record, cases = SplitRecord.load(run.folder), dataset.cases
    paths, sizes = _mask_paths(dataset), Counter(case.source for case in cases)
    masks = None
    if (has_mask := (paths != "").any(axis=1)).any():
        places = np.where(has_mask, has_mask.cumsum() - 1, NO_LABEL)
        masks = Masks(np.load(run.checkpoint / MASK_CACHE, mmap_mode="r"), places, paths != "")
    data = TrainingData(
        inputs=np.load(run.checkpoint / IMAGE_CACHE, mmap_mode="r"),
        tasks=dataset.tasks,
        labels=np.column_stack(
            [_labels(cases, task) for task in classification_tasks(dataset.tasks)]
        ),
        masks=masks,
        sources=np.array([c.source * (sizes[c.source] >= _FEWEST_IN_A_SOURCE) for c in cases]),
        train=np.flatnonzero(record.splits == "train"),
        val=np.flatnonzero(record.splits == "val"),
    )
    return data, record


def _labels(cases: Sequence[Case], task: Task) -> list[int]:
    numbers = {name: at for at, name in enumerate(task.classes)}
    return [numbers.get(case.targets.get(task.name, ""), NO_LABEL) for case in cases]


def _mask_paths(dataset: Dataset) -> NDArray[np.str_]:
    """By case and segmentation class; empty where there is none."""
    names = task.classes if (task := segmentation_task(dataset.tasks)) else ()
    return np.array(
        [[c.targets.get(mask_column(name), "") for name in names] for c in dataset.cases], str
    )


def describe_split(run: Run, record: SplitRecord, recipe: Recipe) -> list[str]:
    """What a reader of the run's figures must know about its data. It is logged, too."""
    counts = Counter(record.splits.tolist())
    conflicts = sum(finding["kind"] == "label_conflict" for finding in run.findings())
    unknown = int(np.sum(record.patients == ""))
    earlier = (
        SeenImages.load(run.earlier).part(trained=True) if run.earlier.exists() else SeenImages()
    )
    stale = np.sum(earlier.contains(record.hashes) & (record.splits == "val"))
    notes = {
        f"{stale} validation images trained the model that this run goes on from, so its figures "
        "and thresholds are too good. Add new images.": stale,
        f"{counts[LEAKING]} images left the training side, because a copy of them or their "
        "patient is in a later split; split.csv marks them as leaking.": counts[LEAKING],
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


def fill_caches(folder: Path, dataset: Dataset, settings: Preprocessing) -> DatasetIndex:
    """The network's inputs, the input check's, and the masks."""
    count, paths = len(dataset.cases), _mask_paths(dataset)
    places = (has_mask := (paths != "").any(axis=1)).cumsum() - 1
    height, width, _ = settings.shape
    with (
        mapped_array(folder / IMAGE_CACHE, np.uint8, (count, *settings.shape)) as images,
        mapped_array(
            folder / THUMBNAIL_CACHE, np.uint8, (count, *SHAPES[settings.modality])
        ) as small,
        mapped_array(
            folder / MASK_CACHE, np.uint8, (int(has_mask.sum()), height, width, paths.shape[1])
        ) as masks,
    ):

        def store(row: int, scans: list[Scan], _: bytes) -> None:
            check_modality(scans[0], settings)
            prepared = prepare_picture(frame := scans[0].frames[0], settings)
            images[0][row] = prepared.pixels
            small[0][row] = thumbnail(prepared.retina, settings.modality)
            for at in np.flatnonzero(paths[row] != ""):
                mask = read_mask(Path(paths[row, at]), frame)
                masks[0][places[row], ..., at] = prepared.window.cut_out(mask, width, height)

        return index_cases(dataset.cases, min_side=settings.decode_side, visit=store)


def _audit_and_split(
    run: Run, dataset: Dataset, recipe: Recipe, index: DatasetIndex, seen: SeenImages | None
) -> None:
    cases = index.cases
    if volumes := [s.name for s, facts in zip(cases, index.facts, strict=True) if facts.frames > 1]:
        raise RetifuseError(
            f"Training needs a label for each picture, and these files hold several: "
            f"{list_some(volumes)}. An eye's label is not true of all its B-scans; export and "
            "label them one by one."
        )
    copies = copy_groups(index.hashes)
    read = index.readable
    splits = np.full(len(cases), UNREADABLE)
    if len(read):
        usable = [cases[index] for index in read]
        pinned = seen.part(trained=True).contains(index.hashes)[read] if seen else None
        seed = recipe.training.seed
        splits[read] = assign_splits(usable, copies[read], recipe.split, seed, pinned)
    _check_trainable(index, splits.tolist(), dataset.tasks)

    write_json(run.audit, audit_index(dataset, index, copies).as_dict())
    further = [task.name for task in classification_tasks(dataset.tasks)[1:]]
    rows = [
        {"image": c.name, "label": c.label, "patient": c.patient, "eye": c.eye, "split": split}
        | {"source": c.source, **{name: c.targets.get(name) for name in further}}
        for c, split in zip(cases, splits.tolist(), strict=True)
    ]
    write_table(run.folder / SPLIT_FILE, rows)
    if seen:
        seen.save(run.earlier)
    patients = np.array(index.patients)
    SplitRecord(splits=splits, patients=patients, hashes=index.hashes).save(run.folder)


def _check_trainable(index: DatasetIndex, splits: list[str], tasks: Sequence[Task]) -> None:
    placed = list(zip(index.cases, splits, strict=True))
    trained = {pair for case, split in placed if split == "train" for pair in case.targets.items()}
    lacking = [
        f"{name} in {task.name}" if at else name
        for at, task in enumerate(classification_tasks(tasks))
        for name in task.classes
        if (task.name, name) not in trained
    ]
    if not lacking and any(case.label for case, split in placed if split == "val"):
        return
    what = f"of {', '.join(lacking)} to train on" if lacking else "to validate on"
    parts = ", ".join(f"{count} {name}" for name, count in Counter(splits).items())
    pairs = zip(index.cases, index.facts, strict=True)
    errors = [f"\n  {case.name}: {facts.error}" for case, facts in pairs if facts.error]
    raise RetifuseError(
        f"No image is left {what} ({parts}). Each class needs readable images of at least three "
        f"patients, and a split column needs rows marked train.{''.join(errors[:5])}"
    )
