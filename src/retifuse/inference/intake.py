"""From what a user gives to network input, or to the reason why there is none."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from retifuse.datasets.layouts import patient_and_eye
from retifuse.errors import RejectedImageError, RetifuseError, UnreadableImageError
from retifuse.images.discovery import find_images
from retifuse.images.pixels import is_colour
from retifuse.images.preprocess import check_modality, preprocess
from retifuse.images.reader import Source, read_scans
from retifuse.images.scan import Pixels, Scan
from retifuse.inference.manifest import Manifest
from retifuse.inference.predictions import Prediction
from retifuse.progress import log


@dataclass
class Picture:
    row: Prediction
    pixels: Pixels | None = None  # None where the row is already final


def list_sources(inputs: Source | Iterable[Source]) -> list[tuple[str, Source]]:
    """Each source with its name in the results. Folders are walked."""
    is_one = isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image)
    sources: list[tuple[str, Source]] = []
    given = cast(list[Source], [inputs] if is_one else list(cast(Iterable[Source], inputs)))
    for index, source in enumerate(given):
        if not isinstance(source, str | os.PathLike):
            sources.append((f"<image {index}>", source))
        elif not os.path.isdir(source):
            sources.append((os.fspath(source), source))
        else:
            found = find_images(Path(source))
            if found.passed_over:
                log.info("%s: passed over %d hidden or other files", source, found.passed_over)
            sources += [(str(path), path) for path in found.images]
    if given and not sources:
        folders = ", ".join(map(str, given))
        raise RetifuseError(f"No images in {folders}. Name image files, or a folder of them.")
    return sources


def prepare(name: str, source: Source, manifest: Manifest) -> list[list[Picture]]:
    """The pictures of each scan in the source. Frames are numbered through the whole file."""
    patient, eye = patient_and_eye(os.path.basename(name))
    row = Prediction(file=name, patient=patient, eye=eye)
    try:
        scans = read_scans(source, min_side=manifest.preprocessing.decode_side)
    except UnreadableImageError as error:
        return [[Picture(replace(row, status="error", reason=str(error)))]]
    is_numbered = sum(len(scan.frames) for scan in scans) > 1
    prepared, number = [], 1
    for scan in scans:
        own = replace(row, patient=scan.patient or patient, eye=scan.eye or eye)
        pictures = [
            _picture(replace(own, frame=at if is_numbered else None), frame, scan, manifest)
            for at, frame in enumerate(scan.frames, number)
        ]
        prepared.append(pictures or [Picture(replace(own, status="rejected", reason=scan.refusal))])
        number += len(scan.frames)
    return prepared


def _picture(row: Prediction, frame: Pixels, scan: Scan, manifest: Manifest) -> Picture:
    try:
        check_modality(scan, manifest.preprocessing)
        pixels = preprocess(frame, manifest.preprocessing)
        kind = "colour" if is_colour(frame) else "grey"
        if manifest.trained_on not in (kind, "both"):
            raise RejectedImageError(
                f"this picture is {kind}, and the model knows only {manifest.trained_on} "
                f"{manifest.preprocessing.modality} images; use a model for this kind"
            )
    except RejectedImageError as error:
        return Picture(replace(row, status="rejected", reason=str(error)))
    return Picture(row, pixels)
