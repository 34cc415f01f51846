"""Before the first step: decode each image once into a cache, audit, and split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from retifuse.datasets.auditing import audit_survey
from retifuse.datasets.dataset import Dataset, list_some
from retifuse.datasets.duplicates import copy_groups
from retifuse.datasets.exposure import Exposure
from retifuse.datasets.labels import ClassMap, derive_classes
from retifuse.datasets.ledger import LEDGER_FILE, Ledger
from retifuse.datasets.splits import LEAKING, SURPLUS, UNREADABLE, assign_splits
from retifuse.datasets.survey import Survey, survey
from retifuse.errors import RetifuseError
from retifuse.files import write_json, writing
from retifuse.images.preprocess import Preprocessing, check_modality, preprocess
from retifuse.images.scan import Scan
from retifuse.progress import log
from retifuse.spreadsheets import write_csv
from retifuse.training import team
from retifuse.training.caches import mapped_array
from retifuse.training.feeding import Examples
from retifuse.training.recipe import Recipe
from retifuse.training.run import IMAGE_CACHE, SPLIT_FILE, Run

_SPLIT_COLUMNS = ("image", "label", "patient", "eye", "split")


def trainable(
    dataset: Dataset, recipe: Recipe, class_map: Mapping[str, str] | None
) -> tuple[Dataset, tuple[str, ...]]:
    dataset, classes = derive_classes(dataset, ClassMap(class_map), recipe.dr_class_names)
    dataset.require_sound()
    if len(classes) < 2:
        raise RetifuseError(
            f"Training needs two classes or more, and {dataset.source} has {list(classes)}."
        )
    log.info("Recipe %s; classes %s", recipe.name, ", ".join(classes))
    if any(sample.split for sample in dataset.samples):
        log.info("The data's own split is used; --split-column none draws the recipe's instead")
    return dataset, classes


def prepare(
    run: Run,
    dataset: Dataset,
    classes: Sequence[str],
    recipe: Recipe,
    learnt: Exposure | None = None,
) -> tuple[Examples, Ledger]:
    """`learnt` is what the model that this run goes on from has met."""
    cache = run.checkpoint / IMAGE_CACHE
    if run.has_progress:
        log.info("Resuming %s", run.folder)
    if team.is_leader() and not (cache.exists() and (run.folder / LEDGER_FILE).exists()):
        seen = fill_cache(cache, dataset, recipe.preprocessing)
        _audit_and_split(run, dataset, classes, recipe, seen, learnt)
    team.wait()
    ledger = Ledger.load(run.folder)
    examples = Examples(
        inputs=np.load(cache, mmap_mode="r"),
        classes=tuple(classes),
        targets=np.array([classes.index(sample.label) for sample in dataset.samples]),
        train=np.flatnonzero(ledger.splits == "train"),
        val=np.flatnonzero(ledger.splits == "val"),
    )
    return examples, ledger


def describe_split(run: Run, ledger: Ledger, recipe: Recipe) -> list[str]:
    """What a reader of the run's figures must know about its data. It is logged, too."""
    counts = Counter(ledger.splits.tolist())
    conflicts = sum(finding["kind"] == "label_conflict" for finding in run.findings())
    unknown = int(np.sum(ledger.patients == ""))
    earlier = Exposure.load(run.earlier).part(trained=True) if run.earlier.exists() else Exposure()
    stale = np.sum(earlier.holds(ledger.appearances) & (ledger.splits == "val"))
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


def fill_cache(path: Path, dataset: Dataset, settings: Preprocessing) -> Survey:
    shape = (len(dataset.samples), *settings.shape)
    with mapped_array(path, np.uint8, shape) as cache:

        def store(index: int, scans: list[Scan]) -> None:
            check_modality(scans[0], settings)
            cache[0][index] = preprocess(scans[0].frames[0], settings)

        return survey(dataset.samples, min_side=settings.decode_side, visit=store)


def _audit_and_split(
    run: Run,
    dataset: Dataset,
    classes: Sequence[str],
    recipe: Recipe,
    seen: Survey,
    learnt: Exposure | None,
) -> None:
    samples = seen.samples
    if volumes := [
        s.name for s, facts in zip(samples, seen.facts, strict=True) if facts.frames > 1
    ]:
        raise RetifuseError(
            f"Training needs a label for each picture, and these files hold several: "
            f"{list_some(volumes)}. An eye's label is not true of all its B-scans; export and "
            "label them one by one."
        )
    copies = copy_groups(seen.appearances)
    read = seen.readable
    splits = np.full(len(samples), UNREADABLE)
    if len(read):
        usable = [samples[index] for index in read]
        pinned = learnt.part(trained=True).holds(seen.appearances)[read] if learnt else None
        seed = recipe.training.seed
        splits[read] = assign_splits(usable, copies[read], recipe.split, seed, pinned)
    _check_trainable(seen, splits.tolist(), classes)

    write_json(run.audit, audit_survey(dataset, classes, seen, copies).as_dict())
    rows = (
        dict(zip(_SPLIT_COLUMNS, (s.name, s.label, s.patient, s.eye, split), strict=True))
        for s, split in zip(samples, splits.tolist(), strict=True)
    )
    with writing(run.folder / SPLIT_FILE) as stream:
        write_csv(stream, _SPLIT_COLUMNS, rows)
    if learnt:
        learnt.save(run.earlier)
    patients = np.array(seen.patients)
    Ledger(splits=splits, patients=patients, appearances=seen.appearances).save(run.folder)


def _check_trainable(seen: Survey, splits: list[str], classes: Sequence[str]) -> None:
    trained = {s.label for s, split in zip(seen.samples, splits, strict=True) if split == "train"}
    lacking = [name for name in classes if name not in trained]
    if not lacking and "val" in splits:
        return
    what = f"of {', '.join(lacking)} to train on" if lacking else "to validate on"
    parts = ", ".join(f"{count} {name}" for name, count in Counter(splits).items())
    pairs = zip(seen.samples, seen.facts, strict=True)
    errors = [f"\n  {sample.name}: {facts.error}" for sample, facts in pairs if facts.error]
    raise RetifuseError(
        f"No image is left {what} ({parts}). Each class needs readable images of at least three "
        f"patients, and a split column needs rows marked train.{''.join(errors[:5])}"
    )
