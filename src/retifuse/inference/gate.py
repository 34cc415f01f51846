"""Whether a picture is the model's kind of image at all, and good enough to grade.

A small network of its own decides this: a classifier's features know only its own classes.
"""

from dataclasses import dataclass
from pathlib import Path

from retifuse.errors import RejectedImageError
from retifuse.images.pixels import resize, to_grey
from retifuse.images.scan import Modality, Pixels
from retifuse.inference.cloud import Cloud, Features
from retifuse.inference.folder import GATE_FILE, KIND_FILE, OWN_FILE
from retifuse.inference.manifest import Check
from retifuse.inference.runtime import FEATURES, LOGITS, Runtime

SIDES = {"oct": 128, "fundus": 160}
KIND_NAMES = {"oct": "an OCT B-scan of the retina", "fundus": "a colour fundus photograph"}


def gate_view(retina: Pixels, modality: Modality) -> Pixels:
    side = SIDES[modality]
    return resize(to_grey(retina) if modality == "oct" else retina, side, side).reshape(
        side, side, -1
    )


@dataclass(frozen=True, kw_only=True)
class Impression:
    features: Features
    is_the_kind: bool
    is_poor: bool
    is_ungradable: bool


class Gate:
    def __init__(self, folder: Path, modality: Modality, checks: tuple[Check, ...]) -> None:
        self._modality, self._judges_quality = modality, "quality" in checks
        self._runtime = Runtime(folder / GATE_FILE)
        self._kind = Cloud.load(folder / KIND_FILE)
        self._own = Cloud.load(folder / OWN_FILE) if "own" in checks else None

    def look(self, retina: Pixels) -> Impression:
        outputs = self._runtime.run([gate_view(retina, self._modality)])
        kind, poor, ungradable = (outputs[LOGITS][0] > 0).tolist()
        return Impression(
            features=outputs[FEATURES][0],
            is_the_kind=kind and bool(self._kind.holds(outputs[FEATURES])[0]),
            is_poor=poor,
            is_ungradable=ungradable,
        )

    def flags(self, retina: Pixels) -> tuple[str, ...]:
        """Reasons to doubt an answer. Raises `RejectedImageError` where there must be none."""
        seen = self.look(retina)
        if not seen.is_the_kind and not (self._own and self._own.holds(seen.features[None])[0]):
            raise RejectedImageError(
                f"this does not look like {KIND_NAMES[self._modality]}; check the file, or for an "
                "unusual device run `retifuse calibrate` on its images"
            )
        if not self._judges_quality:
            return ()
        if seen.is_ungradable:
            raise RejectedImageError(
                "ungradable: too blurred, hazy, dark or unevenly lit; retake or refer"
            )
        if not seen.is_the_kind:
            return ("the picture is too unusual for its quality to be judged",)
        return ("poor picture quality may hide lesions",) if seen.is_poor else ()
