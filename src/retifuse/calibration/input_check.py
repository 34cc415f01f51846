"""Giving a model the starter's input check, and adapting that to its images."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retifuse.models.classifier import Classifier
from retifuse.models.folder import GATE_FILE, KIND_FILE, OWN_FILE, STARTERS_FOLDER
from retifuse.models.input_check import KIND_NAMES, CheckResult, InputCheck
from retifuse.models.manifest import Check
from retifuse.models.ood import Features, MahalanobisDetector

GATE_TERMS = "Its input check learnt from APTOS 2019, among others: non-commercial research only."
_UNUSUAL_SHARE = 0.1  # if it refuses more of the labelled images, it does not know the device


def open_input_check(model: Classifier) -> InputCheck:
    """Open the model's own copy of the input check, so that upgrades keep its results."""
    modality = model.manifest.preprocessing.modality
    for name in (GATE_FILE, KIND_FILE):
        if not (model.folder / name).exists():
            shutil.copyfile(STARTERS_FOLDER / modality / name, model.folder / name)
    return InputCheck(model.folder, modality, ())


def fit_input_check(
    model: Classifier, results: Sequence[Sequence[CheckResult]], notes: list[str]
) -> list[Check]:
    """Adapt the input check to the images, and return the checks that the model will use.

    `results` has, for each image, its own result and then those of its degraded copies. Labelled
    images are assumed to be of the right modality and mostly gradable.
    """
    modality, count = model.manifest.preprocessing.modality, len(results)
    refused = sum(not result.is_modality for result, *_ in results)
    unfit = sum(result.is_poor or not result.is_modality for result, *_ in results)
    is_unusual, had_detector = refused > _UNUSUAL_SHARE * count, "own" in model.manifest.checks
    # The checks of older OCT models give every scan the same quality.
    has_score = (
        modality == "fundus" or len({result.quality for copies in results for result in copies}) > 1
    )
    is_mostly_unfit = has_score and unfit > count / 2
    keeps_quality = "quality" in model.manifest.checks and refused <= count / 2
    drops_quality = is_mostly_unfit and not keeps_quality
    if is_unusual:
        notes.append(
            f"{refused} of {count} images do not look like {KIND_NAMES[modality]}. The "
            "model will accept pictures like them."
        )
    if drops_quality:
        notes.append(
            f"{unfit} of {count} labelled pictures count as poor or unusual, so the "
            "measure of quality does not fit this device. The model will not judge quality."
        )
    elif is_mostly_unfit:
        notes.append(f"{unfit} of {count} pictures are poor, and will be uncertain.")
    if needs_detector := is_unusual or (drops_quality and not had_detector):
        _fit_device_detector(results).save(model.folder / OWN_FILE)
    checks: dict[Check, bool] = {
        "kind": True,
        "own": needs_detector or had_detector,
        "quality": has_score and not drops_quality,
    }
    return [name for name, is_used in checks.items() if is_used]


def _fit_device_detector(results: Sequence[Sequence[CheckResult]]) -> MahalanobisDetector:
    """Fit a detector to these images. Its threshold comes from a held-out half."""

    def features(images: Sequence[Sequence[CheckResult]]) -> Features:
        return np.array([result.features for copies in images for result in copies])

    distances = MahalanobisDetector.fit(features(results[::2])).distance(
        features(results[1::2] or results)
    )
    return replace(
        MahalanobisDetector.fit(features(results)),
        threshold=float(1.5 * np.quantile(distances, 0.99)),
    )
