"""The pictures of a report. What lies around a retina may name the patient, so it is blurred."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from retifuse.datasets.dataset import Sample
from retifuse.errors import RetifuseError
from retifuse.images.band import flatten_bscan
from retifuse.images.bscan import without_additions
from retifuse.images.encoding import at_most
from retifuse.images.fundus import find_retina
from retifuse.images.pixels import to_grey
from retifuse.images.preprocess import Preprocessing, preprocess
from retifuse.images.reader import read_scans
from retifuse.images.scan import Modality, Pixels

_SIDE = 480


@dataclass(frozen=True)
class Exhibit:
    pixels: Pixels
    caption: str


def picture_of(sample: Sample, modality: Modality, *, show_ids: bool) -> Pixels | None:
    """None where the file can no longer be used."""
    with suppress(RetifuseError):
        frame = _middle_frame(sample)
        return frame if show_ids else _without_surroundings(at_most(frame, _SIDE), modality)
    return None


def preprocessing_stages(
    samples: Sequence[Sample], settings: Preprocessing, *, show_ids: bool
) -> list[Exhibit]:
    """Of the first sample that passes them all."""
    for sample in samples:
        if (shown := picture_of(sample, settings.modality, show_ids=show_ids)) is None:
            continue
        with suppress(RetifuseError):
            frame = _middle_frame(sample)
            if settings.modality == "fundus":
                found = Exhibit(find_retina(frame)[0], "Cropped to the retina")
            else:
                cleared = without_additions(frame)
                cleared = cleared if show_ids else _without_surroundings(cleared, "oct")
                found = Exhibit(cleared, "Margins and icons erased")
                # Only an unflattened B-scan keeps its surroundings all the way.
                frame = frame if show_ids or settings.normalise else cleared
            final = Exhibit(preprocess(frame, settings), "As the network sees it")
            return [Exhibit(shown, "As read"), found, final]
    return []


def _middle_frame(sample: Sample) -> Pixels:
    frames = [frame for scan in read_scans(sample.path) for frame in scan.frames]
    if not frames:
        raise RetifuseError("no picture")
    return frames[len(frames) // 2]


def _without_surroundings(frame: Pixels, modality: Modality) -> Pixels:
    if modality == "fundus":
        retina, window = find_retina(frame)
        inside = (to_grey(retina) > 0).astype(np.float32)
    else:
        window, inside = flatten_bscan(frame, 64, 32)[1], np.ones((64, 256), np.float32)
    height, width = frame.shape[:2]
    kept = window.put_back(inside, width, height) > 0.25
    blurred = np.array(cv2.GaussianBlur(frame, (0, 0), width / 50), np.uint8)
    blurred[kept] = frame[kept]
    return blurred
