"""Fitting what a model needs to know when it does not know, and storing it in its folder."""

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
from retifuse.evaluation.gate_fitting import GATE_TERMS, fit_gate, open_gate
from retifuse.evaluation.metrics import average
from retifuse.images.degrade import degraded
from retifuse.images.preprocess import check_modality, prepare_picture
from retifuse.images.reader import read_scans
from retifuse.images.scan import Pixels
from retifuse.inference.cloud import Features
from retifuse.inference.folder import CLASSES_FILE, write_manifest
from retifuse.inference.gate import Impression
from retifuse.inference.judging import decide, softmax
from retifuse.inference.manifest import (
    Calibration,
    Manifest,
    Thresholds,
    TrustSettings,
)
from retifuse.inference.model import Model
from retifuse.inference.runtime import FEATURES, LOGITS
from retifuse.parallel import map_in_order
from retifuse.progress import log, track

MOST_IMAGES = 5000  # more would narrow no bound that matters
_FAMILIAR_SHARE = 0.97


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
    images = list(track(_look_at(model, samples, chosen, aims), "Calibrating", len(chosen)))
    views = [view for own in images for view in own]
    if not views:
        raise RetifuseError(
            "None of these images can calibrate the model: each is unreadable, a volume, or not "
            "its kind of image. `retifuse predict` gives the reason for each."
        )
    notes: list[str] = []
    looks = [[view.impression for view in own if view.impression] for own in images if own]
    checks = fit_gate(model, looks, notes) if aims.gate else []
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
        changes["provenance"] = origin.model_copy(update={"terms": (GATE_TERMS,)})
    write_manifest(folder, model.manifest.model_copy(update=changes))


def _look_at(
    model: Model, samples: Sequence[Sample], chosen: list[int], aims: TrustSettings
) -> Iterator[list[_View]]:
    settings = model.manifest.preprocessing
    gate = open_gate(model) if aims.gate else None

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
            f"The validation images ({weights.sum():.0f} patients, "
            f"{np.average(labels != truth, weights=weights):.0%} wrong) cannot show that errors "
            f"among ok answers stay within the aim of {aims.error_rate:.0%}; more may. Answers "
            f"less than {confidence:.0%} sure are uncertain."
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
    referred = probabilities[:, FIRST_REFERABLE_GRADE:].sum(axis=1) >= referable
    if (needless := average(referred, weights * ~sick)) > 0.5:
        notes.append(
            f"To find {aims.sensitivity:.0%} of referable DR, it also refers {needless:.0%} of the "
            "other validation images. The network does not suit them well; train on their like."
        )
    return Thresholds(confidence=confidence, referable=referable)
