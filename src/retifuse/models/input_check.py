"""Whether a picture is the model's kind of image at all, and good enough to grade.

A small network of its own decides this: a classifier's features know only its own classes.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from retifuse.images.pixels import resize, to_grey
from retifuse.images.scan import Modality, Pixels
from retifuse.models.folder import GATE_FILE, KIND_FILE, OWN_FILE
from retifuse.models.manifest import Check
from retifuse.models.ood import Features, MahalanobisDetector
from retifuse.models.runtime import FEATURES, LOGITS, Runtime

SHAPES = {"oct": (128, 128, 1), "fundus": (160, 160, 3)}
KIND_NAMES = {"oct": "an OCT B-scan of the retina", "fundus": "a colour fundus photograph"}
_FAULTS = {
    "oct": "too blurred, faint or shadowed",
    "fundus": "too blurred, hazy, dark or unevenly lit, or the macula or the disc is not in view",
}


def thumbnail(retina: Pixels, modality: Modality) -> Pixels:
    """What the input check's network takes."""
    shape = SHAPES[modality]
    return resize(to_grey(retina) if modality == "oct" else retina, *shape[:2]).reshape(shape)


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    features: Features
    is_modality: bool
    is_poor: bool
    is_ungradable: bool
    quality: float  # from 0 to 1; poor below 0.5


class Verdict(NamedTuple):
    rejection: str = ""  # why the picture must get no label
    flags: tuple[str, ...] = ()  # reasons to doubt its label
    quality: float | None = None
    is_retina: bool = True


class InputCheck:
    def __init__(self, folder: Path, modality: Modality, checks: tuple[Check, ...]) -> None:
        self._modality, self._judges_quality = modality, "quality" in checks
        self._runtime = Runtime(folder / GATE_FILE)
        self._kind = MahalanobisDetector.load(folder / KIND_FILE)
        self._own = MahalanobisDetector.load(folder / OWN_FILE) if "own" in checks else None

    def run(self, small: Pixels) -> CheckResult:
        """`small` is the picture's `thumbnail`."""
        outputs = self._runtime.run([small])
        kind, poor, ungradable = outputs[LOGITS][0].tolist()
        features = outputs[FEATURES][0]
        return CheckResult(
            features=features,
            is_modality=kind > 0 and self._kind.score(features) <= 1,
            is_poor=poor > 0,
            is_ungradable=ungradable > 0,
            quality=(1 - math.tanh(poor / 2)) / 2,
        )

    def verdict(self, result: CheckResult) -> Verdict:
        # Mere noise counts as an ungradable retina. Without a quality check, that must not pass.
        is_noise = result.is_ungradable and self._own and not self._judges_quality
        if (is_noise or not result.is_modality) and not (
            self._own and self._own.score(result.features) <= 1
        ):
            reason = (
                f"this does not look like {KIND_NAMES[self._modality]}; check the file, or for an "
                "unusual device run `retifuse calibrate` on its images"
            )
            return Verdict(reason, is_retina=False)
        if not self._judges_quality:
            return Verdict()
        if result.is_ungradable:
            reason = f"ungradable: {_FAULTS[self._modality]}; retake or refer"
            return Verdict(reason, quality=result.quality)
        if not result.is_modality:
            return Verdict(flags=("the picture is too unusual for its quality to be judged",))
        flags = ("poor picture quality may hide lesions",) if result.is_poor else ()
        return Verdict(flags=flags, quality=result.quality)
