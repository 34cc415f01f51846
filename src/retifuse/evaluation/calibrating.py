"""Refitting a model's probabilities and thresholds on a site's own labelled images."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from retifuse.datasets.exposure import Exposure
from retifuse.datasets.headings import Columns
from retifuse.datasets.kinship import with_kin
from retifuse.datasets.labels import labels_of
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.splits import deal
from retifuse.errors import RetifuseError
from retifuse.evaluation.history import record_path
from retifuse.evaluation.selection import EVERYTHING, Overlap, Selection, choose_split, select
from retifuse.evaluation.trust import fit_trust
from retifuse.evaluation.truth import in_model_classes, with_training_map
from retifuse.files import StrPath, new_folder
from retifuse.inference.folder import CARD_FILE, model_digest
from retifuse.inference.manifest import TrustSettings
from retifuse.inference.model import Model
from retifuse.progress import log
from retifuse.settings import describe_invalid

FEWEST_IMAGES = 10


def calibrate(
    data: StrPath,
    model: StrPath | Model,
    output: StrPath,
    *,
    split: str | None = None,
    error_rate: float | None = None,
    sensitivity: float | None = None,
    hold_out: float = 0,
    class_map: Mapping[str, str] | None = None,
    overlap: Overlap = "exclude",
    columns: Columns | None = None,
) -> Model:
    """Write a copy of the model, fitted to these images, to the new folder `output`.

    It takes the validation split, else all but the test split. The aims default to the model's.
    `hold_out` is the share of those patients to leave for `evaluate`.
    """
    model = model if isinstance(model, Model) else Model(model)
    aims = _aims(model, {"error_rate": error_rate, "sensitivity": sensitivity})
    if not 0 <= hold_out < 1:
        raise RetifuseError(f"The share to hold out is {hold_out}. Give one such as 0.5.")
    with new_folder(Path(output)) as scratch:
        dataset = load_dataset(data, columns)
        rename, map_notes = with_training_map(class_map, dataset, model.manifest)
        rename.check_sources(list(labels_of(dataset)))
        has_test = any(sample.split == "test" for sample in dataset.samples)
        if split is None:
            kept = [sample for sample in dataset.samples if sample.split != "test"]
            dataset = replace(dataset, samples=kept)
            if not kept:
                raise RetifuseError(f"{data} holds only a test split. To use it, say --split test.")
        has_val = any(sample.split == "val" for sample in dataset.samples)
        split = choose_split(dataset, split) if split else "val" if has_val else None
        targets = dict(zip(model.classes, model.classes, strict=True))
        dataset, _ = in_model_classes(dataset, split or EVERYTHING, targets, rename)
        selection = select(dataset.samples, model, split, overlap, to_calibrate=True)
        if hold_out and (has_test or (selection.split == "val" and not has_val)):
            raise RetifuseError(f"{data} has a test split to evaluate on. Leave out --hold-out.")
        if hold_out:
            _hold_out(selection, hold_out)
        if len(selection.samples) < FEWEST_IMAGES:
            raise RetifuseError(
                f"Calibrating needs at least {FEWEST_IMAGES} labelled images, and a few hundred do "
                f"far better; there are {len(selection.samples)}. {' '.join(selection.notes)}"
            )
        for note in (*selection.notes, *map_notes):
            log.warning("%s", note)
        _copy(model.folder, scratch)
        fit_trust(scratch, selection.samples, selection.groups, aims)
        seen, rows = selection.seen, np.flatnonzero(selection.chosen)
        own = Exposure.of(seen.appearances, rows, seen.patients, trained=False)
        (selection.history.passed_on() + own).save(record_path(Path(output), model_digest(scratch)))
    return Model(output)


def _copy(source: Path, target: Path) -> None:
    for path in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(path, target / path.name)
    if (card := target / CARD_FILE).exists():
        notice = "This copy has been calibrated anew; the card describes the original.\n\n"
        text = card.read_text(encoding="utf-8").removeprefix(notice)
        card.write_text(notice + text, encoding="utf-8")


def _hold_out(selection: Selection, share: float) -> None:
    samples = selection.samples
    labels = np.unique([sample.label for sample in samples], return_inverse=True)[1]
    groups = with_kin(samples, selection.groups)
    parts = deal(groups, labels, {"val": 1 - share, "test": share}, np.random.default_rng(0))
    selection.chosen[np.flatnonzero(selection.chosen)[parts == "test"]] = False
    log.info("%d images are held out; `evaluate` will score those", np.sum(parts == "test"))


def _aims(model: Model, changes: Mapping[str, float | None]) -> TrustSettings:
    stored = (model.manifest.calibration.aims or TrustSettings()).model_dump()
    try:
        return TrustSettings.model_validate(
            stored | {k: v for k, v in changes.items() if v is not None}
        )
    except ValidationError as error:
        raise RetifuseError(f"Give shares, such as 0.05:\n{describe_invalid(error)}") from None
