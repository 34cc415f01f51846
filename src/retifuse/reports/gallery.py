"""The pictures of a report. What lies around a retina may name the patient, so it is hidden."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.images.bscan import without_additions
from retifuse.images.encoding import at_most
from retifuse.images.fundus import find_retina
from retifuse.images.preprocess import Preprocessing, prepare_picture
from retifuse.images.reader import read_scans
from retifuse.images.redaction import retina_only
from retifuse.images.scan import Modality, Pixels

_SIDE = 480


@dataclass(frozen=True)
class Illustration:
    pixels: Pixels
    caption: str


def picture_of(case: Case, modality: Modality, *, show_ids: bool) -> Pixels | None:
    """Return the case's picture, redacted unless `show_ids`, or None if it cannot be read."""
    with suppress(RetifuseError):
        frame = _middle_frame(case)
        return frame if show_ids else at_most(retina_only(frame, modality), _SIDE)
    return None


def preprocessing_stages(
    cases: Sequence[Case], settings: Preprocessing, *, show_ids: bool
) -> list[Illustration]:
    """Illustrate each preprocessing step, on the first case that passes them all."""
    for case in cases:
        if (shown := picture_of(case, settings.modality, show_ids=show_ids)) is None:
            continue
        with suppress(RetifuseError):
            frame = _middle_frame(case)
            prepared = prepare_picture(frame, settings)
            pixels, (height, width, _) = prepared.pixels, settings.shape
            if not show_ids:  # blackened last, since a black surround would change the contrast
                frame = retina_only(frame, settings.modality)
                inside = np.asarray(255 * np.atleast_3d(frame).any(axis=2), np.uint8)
                pixels = pixels * np.atleast_3d(
                    prepared.window.cut_out(inside, width, height) > 127
                )
            if settings.modality == "fundus":
                found = Illustration(find_retina(frame)[0], "Cropped to the retina")
            else:
                found = Illustration(without_additions(frame), "Margins and icons erased")
            final = Illustration(pixels, "As the network sees it")
            return [Illustration(shown, "As read"), found, final]
    return []


def _middle_frame(case: Case) -> Pixels:
    frames = [frame for scan in read_scans(case.path) for frame in scan.frames]
    if not frames:
        raise RetifuseError("no picture")
    return frames[len(frames) // 2]
