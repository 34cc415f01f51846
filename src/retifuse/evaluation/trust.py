"""Fitting what a model needs to know when it does not know, and storing it in its folder."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from retifuse.arrays import Floats, Indices
from retifuse.datasets.classes import DR_GRADES, FIRST_REFERABLE_GRADE
from retifuse.datasets.dataset import Sample
from retifuse.errors import RejectedImageError, RetifuseError, UnreadableImageError
from retifuse.evaluation import thresholds
from retifuse.images.degrade import degraded
from retifuse.images.preprocess import check_modality, prepare_picture
from retifuse.images.reader import read_scans
from retifuse.images.scan import Pixels
from retifuse.inference.cloud import Cloud, Features
from retifuse.inference.gate import GATE_FILE, KIND_FILE, KIND_NAMES, OWN_FILE, Gate, Impression
from retifuse.inference.judging import decide, softmax
from retifuse.inference.manifest import (
    CLASSES_FILE,
    FORMAT_VERSION,
    STARTERS_FOLDER,
    Calibration,
    Check,
    Manifest,
    Thresholds,
    TrustSettings,
    write_manifest,
)
from retifuse.inference.model import Model
from retifuse.inference.runtime import FEATURES, LOGITS
from retifuse.parallel import map_in_order
from retifuse.progress import log, track

MOST_IMAGES = 5000  # more would narrow no bound that matters
_UNUSUAL_SHARE = 0.1  # if the gate refuses more of the labelled images, it does not know the device
_FAMILIAR_SHARE = 0.97
_GATE_TERMS = "Its gate learnt from APTOS 2019, among others: non-commercial research use only."


@dataclass(frozen=True, kw_only=True)
class _View:
    """A validation image, or a degraded copy of it."""

    sample: int
    is_original: bool
    impression: Impression | None
    logits: Floats
    features: Features | None


def fit_trust(
    folder: Path, samples: Sequence[Sample], groups: Indices, aims: TrustSettings
) -> None:
    """Calibrate the model in `folder` on labelled images that it was not trained on."""
    model = Model(folder)
    chosen = np.sort(np.random.default_rng(0).permutation(len(samples))[:MOST_IMAGES]).tolist()
    views = [
        view
        for seen in track(_look_at(model, samples, chosen, aims), "Calibrating", len(chosen))
        for view in seen
    ]
    if not views:
        raise RetifuseError(
            "None of these images can calibrate the model: each is unreadable, a volume, or not "
            "its kind of image. `retifuse predict` gives the reason for each."
        )
    notes: list[str] = []
    checks = _fit_gate(model, views, notes) if aims.gate else []
    if model.familiar:
        distances = model.familiar.distance(np.array([view.features for view in views]))
        reach = np.quantile(distances, _FAMILIAR_SHARE) * (1 + 6 / len(views))
        replace(model.familiar, reach=float(reach)).save(folder / CLASSES_FILE)
        checks.append("classes")

    rows = np.array([view.sample for view in views])
    truth = np.array([model.classes.index(samples[row].label) for row in rows])
    # The copies make a quarter of the weight, and a patient counts once.
    weights = np.array([6.0 if view.is_original else 1 for view in views])
    weights *= len(np.unique(groups[rows])) / weights.sum()
    logits = np.array([view.logits for view in views])
    temperature = thresholds.fit_temperature(logits, truth, weights)
    limits = _fit_thresholds(
        model.manifest, softmax(logits, temperature), truth, weights, aims, notes
    )
    calibration = Calibration(
        temperature=temperature, aims=aims, images=len(np.unique(rows)), notes=tuple(notes)
    )
    for note in notes:
        log.warning("%s", note)
    changes: dict[str, object] = {
        "checks": tuple(checks),
        "calibration": calibration,
        "thresholds": limits,
    }
    origin = model.manifest.provenance
    if aims.gate and not origin.terms:  # those of a starter cover its gate
        changes["provenance"] = origin.model_copy(update={"terms": (_GATE_TERMS,)})
    write_manifest(
        folder, model.manifest.model_copy(update=changes | {"format_version": FORMAT_VERSION})
    )


def _look_at(
    model: Model, samples: Sequence[Sample], chosen: list[int], aims: TrustSettings
) -> Iterator[list[_View]]:
    settings = model.manifest.preprocessing
    gate = Gate(_with_gate(model), settings.modality, ()) if aims.gate else None

    def copies(row: int) -> list[tuple[Pixels, Impression | None]]:
        random, prepared = np.random.default_rng(row), []
        with suppress(UnreadableImageError, RejectedImageError):
            scans = read_scans(samples[row].path, min_side=settings.decode_side)
            frames = [frame for scan in scans for frame in scan.frames]
            check_modality(scans[0], settings)
            if len(frames) == 1:
                model.check_colour(frames[0])
                for copy in (frames[0], degraded(frames[0], random), degraded(frames[0], random)):
                    one = prepare_picture(copy, settings)
                    prepared.append((one.pixels, gate.look(one.retina) if gate else None))
        return prepared

    for row, prepared in zip(chosen, map_in_order(copies, chosen), strict=True):
        outputs = model.runtime.run([pixels for pixels, _ in prepared])
        yield [
            _View(
                sample=row,
                is_original=at == 0,
                impression=impression,
                logits=outputs[LOGITS][at].astype(float),
                features=outputs[FEATURES][at] if FEATURES in outputs else None,
            )
            for at, (_, impression) in enumerate(prepared)
        ]


def _with_gate(model: Model) -> Path:
    """A model keeps its own copy, so that a later release does not change its answers."""
    source = STARTERS_FOLDER / model.manifest.preprocessing.modality
    for name in (GATE_FILE, KIND_FILE):
        if not (model.folder / name).exists():
            shutil.copyfile(source / name, model.folder / name)
    return model.folder


def _fit_gate(model: Model, views: list[_View], notes: list[str]) -> list[Check]:
    """Labelled images are of the right kind and mostly gradable, whatever the gate thinks."""
    modality = model.manifest.preprocessing.modality
    originals = [view.impression for view in views if view.impression and view.is_original]
    checks: list[Check] = ["kind"]
    if (refused := sum(not seen.is_the_kind for seen in originals)) > _UNUSUAL_SHARE * len(
        originals
    ):
        _own_cloud(views).save(model.folder / OWN_FILE)
        checks.append("own")
        notes.append(
            f"{refused} of {len(originals)} images do not look like {KIND_NAMES[modality]}. The "
            "model will take pictures like them."
        )
    elif "own" in model.manifest.checks:
        checks.append("own")
    if modality == "fundus":
        unfit = sum(seen.is_poor or not seen.is_the_kind for seen in originals)
        if unfit <= len(originals) / 2:
            checks.append("quality")
        elif "quality" in model.manifest.checks and refused <= len(originals) / 2:
            checks.append("quality")
            notes.append(
                f"{unfit} of {len(originals)} photographs are poor, and will be uncertain."
            )
        else:
            notes.append(
                f"{unfit} of {len(originals)} labelled photographs count as poor or unusual, so "
                "the measure of quality does not fit this camera. The model will not judge quality."
            )
    return checks


def _own_cloud(views: list[_View]) -> Cloud:
    """Its reach is measured on images that did not shape it."""
    features = np.array([view.impression.features for view in views if view.impression])
    is_odd = np.unique([view.sample for view in views], return_inverse=True)[1] % 2 == 1
    held_out = features[is_odd] if is_odd.any() else features
    reach = 1.5 * np.quantile(Cloud.fit(features[~is_odd]).distance(held_out), 0.99)
    return replace(Cloud.fit(features), reach=float(reach))


def _fit_thresholds(
    manifest: Manifest,
    probabilities: Floats,
    truth: Indices,
    weights: Floats,
    aims: TrustSettings,
    notes: list[str],
) -> Thresholds:
    labels = decide(probabilities, manifest.decision)
    confidence, is_shown = thresholds.confidence_threshold(
        probabilities[np.arange(len(labels)), labels], labels != truth, weights, aims.error_rate
    )
    if not is_shown:
        notes.append(
            f"The validation images are too few, or too often wrong, to show an error rate of "
            f"{aims.error_rate:.0%}. Answers less than {confidence:.0%} sure are uncertain."
        )
    if manifest.classes != DR_GRADES:
        return Thresholds(confidence=confidence)
    sick = truth >= FIRST_REFERABLE_GRADE
    referable, is_shown = thresholds.referral_threshold(
        probabilities[sick, FIRST_REFERABLE_GRADE:].sum(axis=1), weights[sick], aims.sensitivity
    )
    if not is_shown:
        notes.append(
            f"The referable validation images are too few to show a sensitivity of "
            f"{aims.sensitivity:.0%}, so the referral threshold is set low, at {referable:.2f}."
        )
    return Thresholds(confidence=confidence, referable=referable)
