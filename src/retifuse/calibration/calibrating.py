"""Refitting a model's probabilities and thresholds on a site's own labelled images."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from retifuse.calibration.fitting import Calibrator, Observation
from retifuse.datasets.dataset import Case
from retifuse.datasets.groups import with_inferred_groups
from retifuse.datasets.headings import Columns
from retifuse.datasets.labels import labels_of
from retifuse.datasets.loader import Data
from retifuse.datasets.seen_images import SeenImages
from retifuse.datasets.splits import stratified_group_split
from retifuse.errors import RejectedImageError, RetifuseError
from retifuse.evaluation.selection import Candidates, Overlap, Selection, choose_split, select
from retifuse.evaluation.truth import (
    ClassMerge,
    in_model_classes,
    load_for_model,
    with_training_map,
)
from retifuse.files import StrPath, new_folder
from retifuse.images.scan import Scan
from retifuse.inference.loading import Model
from retifuse.models.classifier import Classifier
from retifuse.models.folder import CARD_FILE, model_digest
from retifuse.models.manifest import TrustSettings
from retifuse.models.provenance import record_path
from retifuse.progress import log
from retifuse.settings import describe_invalid
from retifuse.tasks import Task

FEWEST_IMAGES = 10


def calibrate(
    data: Data,
    model: StrPath | Classifier,
    output: StrPath,
    *,
    split: str | None = None,
    missed_share: float | None = None,
    error_rate: float | None = None,
    sensitivity: float | None = None,
    hold_out: float = 0,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    refer_from: str | None = None,
    overlap: Overlap = "exclude",
    columns: Columns | None = None,
) -> Model:
    """Write a copy of the model, fitted to these images, to the new folder `output`.

    It uses the validation split, or else all but the test split. The targets default to the
    model's. `hold_out` is the share of those patients to leave for `evaluate`.
    """
    model = model if isinstance(model, Classifier) else Classifier(model)
    targets = _targets(
        model, {"missed_share": missed_share, "error_rate": error_rate, "sensitivity": sensitivity}
    )
    main, *further = model.tasks
    main = main.with_order(classes, refer_from) if classes or refer_from else main
    if missed_share:  # a further task keeps a target of its own only if that is stricter
        shared = {"missed_share": None}
        main = main.model_copy(update=shared)
        further = [
            task.model_copy(update=shared) if (task.missed_share or 0) > missed_share else task
            for task in further
        ]
    if not 0 <= hold_out < 1:
        raise RetifuseError(f"The share to hold out is {hold_out}. Give one such as 0.5.")
    with new_folder(Path(output)) as scratch:
        dataset = load_for_model(data, columns, model.tasks)
        mapping, map_notes = with_training_map(class_map, dataset, model.manifest)
        mapping.check_sources(list(labels_of(dataset)))
        has_test = any(case.split == "test" for case in dataset.cases)
        if split is None:
            kept = [case for case in dataset.cases if case.split != "test"]
            dataset = replace(dataset, cases=kept)
            if not kept:
                raise RetifuseError(
                    f"{dataset.source} holds only a test split. To use it, give --split test."
                )
        has_val = any(case.split == "val" for case in dataset.cases)
        split = choose_split(dataset, split) if split else "val" if has_val else None
        unmerged = ClassMerge(main, main, dict(zip(main.classes, main.classes, strict=True)))
        sources = {case.source for case in dataset.cases}
        dataset, _ = in_model_classes(dataset, split, unmerged, mapping, further, can_merge=False)
        for source in sorted(sources - {case.source for case in dataset.cases}):
            log.warning("%s has no %s split, so none of its images are used.", source, split)
        _copy(model.folder, scratch)
        calibrator = Calibrator(scratch, targets, len(dataset.cases))
        candidates = Candidates(model, dataset.cases, partial(_observe, calibrator))
        (selection,) = select([candidates], split, overlap, to_calibrate=True)
        if hold_out and (has_test or (selection.split == "val" and not has_val)):
            raise RetifuseError(
                f"{dataset.source} has a test split to evaluate on. Leave out --hold-out."
            )
        if hold_out:
            _hold_out(selection, hold_out)
        if len(selection.cases) < FEWEST_IMAGES:
            raise RetifuseError(
                f"Calibrating needs at least {FEWEST_IMAGES} labelled images, and a few hundred do "
                f"far better; there are {len(selection.cases)}. {' '.join(selection.notes)}"
            )
        for note in (*selection.notes, *map_notes, *dataset.notes):
            log.warning("%s", note)
        _fit(calibrator, selection, dataset.tasks)
        index = selection.index
        used = SeenImages.of(index.hashes, np.array(selection.rows), index.patients, trained=False)
        seen = selection.provenance.all_images() + used
        seen.save(record_path(Path(output), model_digest(scratch)))
    return Model(output)


def _observe(calibrator: Calibrator, number: int, _: Case, scans: list[Scan]) -> list[Observation]:
    """Observe one picture. A volume, or a picture that the model rejects, gives nothing."""
    with suppress(RejectedImageError):
        if len(scans) == len(scans[0].frames) == 1:
            return calibrator.observe(
                number, calibrator.model.preprocess(scans[0].frames[0], scans[0])
            )
    return []


def _fit(
    calibrator: Calibrator, selection: Selection[list[Observation]], tasks: Sequence[Task]
) -> None:
    cases, images = selection.cases, [selection.observations.get(at, []) for at in selection.rows]
    used = [at for at, observations in enumerate(images) if observations]
    if 0 < len(used) < len(images):
        log.warning(
            "%d images are not used: they are unreadable, volumes, or of another kind.",
            len(images) - len(used),
        )
    calibrator.fit(
        [cases[at] for at in used], [images[at] for at in used], selection.groups[used], tasks
    )


def _copy(source: Path, target: Path) -> None:
    for path in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(path, target / path.name)
    if (card := target / CARD_FILE).exists():
        notice = "This copy has been calibrated anew; the card describes the original.\n\n"
        text = card.read_text(encoding="utf-8").removeprefix(notice)
        card.write_text(notice + text, encoding="utf-8")


def _hold_out(selection: Selection[list[Observation]], share: float) -> None:
    cases = selection.cases
    labels = np.unique([case.label for case in cases], return_inverse=True)[1]
    groups = with_inferred_groups(cases, selection.groups)
    parts = stratified_group_split(
        groups, labels, {"val": 1 - share, "test": share}, np.random.default_rng(0)
    )
    selection.chosen[np.flatnonzero(selection.chosen)[parts == "test"]] = False
    log.info("%d images are held out; `evaluate` will score those", np.sum(parts == "test"))


def _targets(model: Classifier, changes: Mapping[str, float | None]) -> TrustSettings:
    stored = (model.manifest.calibration.aims or TrustSettings()).model_dump()
    try:
        return TrustSettings.model_validate(
            stored | {k: v for k, v in changes.items() if v is not None}
        )
    except ValidationError as error:
        raise RetifuseError(f"Give shares, such as 0.05:\n{describe_invalid(error)}") from None
