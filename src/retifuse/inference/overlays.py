"""Heat maps and lesion outlines on the original picture."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import cast

import cv2
import numpy as np
from PIL import Image

from retifuse.errors import RetifuseError
from retifuse.files import StrPath, replacing
from retifuse.images.discovery import HEATMAP_SUFFIX, LESIONS_SUFFIX, STREAMS_SUFFIX
from retifuse.images.encoding import at_most
from retifuse.images.pixels import is_colour, to_rgb
from retifuse.images.preprocess import prepare_picture
from retifuse.images.reader import Source, read_scans
from retifuse.images.scan import Pixels
from retifuse.inference.lesions import lesion_heat, outlined
from retifuse.inference.occlusion import Evidence, Map, find_evidence
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.predictor import Predictor
from retifuse.models.classifier import Classifier, softmax
from retifuse.tasks import segmentation_task

LARGEST_SIDE = 2048
_PANEL_SIDE = 512
_OPACITY = 0.5


@dataclass(frozen=True)
class Heatmap:
    picture: Pixels  # the original, shrunk if it is larger than LARGEST_SIDE
    values: Map  # from 0 to 1, for each of its pixels
    streams: list[tuple[str, float, Map]]  # of a fused model: backbone, share of the decision, map

    def overlay(self) -> Pixels:
        return _overlay(self.picture, self.values)

    def stream_panels(self) -> Pixels:
        small, panels = at_most(self.picture, _PANEL_SIDE), []
        for name, share, values in self.streams:
            panel = _overlay(small, cast(Map, cv2.resize(values, small.shape[1::-1])))
            panel = np.pad(panel, ((28, 0), (2, 2), (0, 0)), constant_values=255)
            cv2.putText(panel, f"{share:.0%} {name}", (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0,))
            panels.append(panel)
        return np.hstack(panels)


def explain(model: Classifier, frame: Pixels, label: str, shown: Pixels | None = None) -> Heatmap:
    """Why `frame` got its label. `shown` is the same picture, decoded larger."""
    picture = at_most(frame if shown is None else shown, LARGEST_SIDE)
    prepared = prepare_picture(frame, model.manifest.preprocessing)
    if model.segmentation:
        (outputs,), task = model.run([prepared.pixels]), model.tasks[0]
        risk = (
            float(task.risk(softmax(outputs.logits[0], task.temperature))) if task.referred else 1
        )
        evidence = Evidence(lesion_heat(outputs.map_probabilities(), risk), [], [])
    else:
        evidence = find_evidence(model.runtime, model.manifest, prepared.pixels, label)
    whole, *maps = (
        prepared.window.put_back(values, *picture.shape[1::-1])
        for values in (evidence.whole, *evidence.by_stream)
    )
    return Heatmap(
        picture, whole, list(zip(model.manifest.streams, evidence.shares, maps, strict=False))
    )


def frames_of(
    predictor: Predictor, source: Source, side: int
) -> Iterator[tuple[Classifier, Pixels, Pixels]]:
    """Each frame with its model: as that saw it, and decoded large enough to show at `side`."""
    for at, scan in enumerate(predictor.read(source)):
        if scan.frames:
            is_reduced = max(scan.frames[0].shape[:2]) < min(side, max(scan.size))
            large = read_scans(source, min_side=side * 2 // 3)[at] if is_reduced else scan
            model = predictor.model_for(scan)
            yield from ((model, *pair) for pair in zip(scan.frames, large.frames, strict=True))


def overlay_writers(
    predictor: Predictor, heatmaps: StrPath | None, lesions: StrPath | None
) -> list["OverlayWriter"]:
    if lesions and not any(map(segmentation_task, predictor.tasks.values())):
        raise RetifuseError("This model outlines no lesions. Leave out --lesions, or use `fundus`.")
    kinds = ((HeatmapWriter, heatmaps), (LesionWriter, lesions))
    return [kind(predictor, Path(folder)) for kind, folder in kinds if folder]


class OverlayWriter(ABC):
    def __init__(self, predictor: Predictor, folder: Path) -> None:
        self._predictor, self._folder = predictor, folder
        self._taken, self._numbers = set[str](), dict[str, int]()
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, source: Source, rows: Sequence[Prediction]) -> list[Prediction]:
        """Draws for each labelled picture of a file, unless that was done before a resume."""
        stem, done = self._stem(rows[0].file), list(rows)
        frames: list[tuple[Classifier, Pixels, Pixels]] = []
        for at, row in enumerate(rows):
            if row.label is not None and row.frame != WHOLE_VOLUME and self._lacks_overlay(row):
                frames = frames or list(frames_of(self._predictor, source, LARGEST_SIDE))
                name = f"{stem}.{row.frame:03}" if row.frame else stem
                done[at] = self._write(name, row, *frames[int(row.frame or 1) - 1])
        return done

    @abstractmethod
    def _lacks_overlay(self, row: Prediction) -> bool: ...

    @abstractmethod
    def _write(
        self, name: str, row: Prediction, model: Classifier, frame: Pixels, shown: Pixels
    ) -> Prediction: ...

    def _stem(self, file: str) -> str:
        """Files of one name in different folders are numbered, in the order of their rows."""
        stem = name = PurePath(file).name.strip("<>")[:150]
        while name.casefold() in self._taken:
            self._numbers[stem] = self._numbers.get(stem, 1) + 1
            name = f"{stem}-{self._numbers[stem]}"
        self._taken.add(name.casefold())
        return name

    def _save(self, name: str, pixels: Pixels) -> Path:
        with replacing(self._folder / name) as scratch:
            Image.fromarray(pixels).save(scratch, "PNG", compress_level=1)
        return self._folder / name


class HeatmapWriter(OverlayWriter):
    """Writes NAME.heatmap.png, and NAME.streams.png for a fused model."""

    def _lacks_overlay(self, row: Prediction) -> bool:
        return not os.path.isfile(row.heatmap)

    def _write(
        self, name: str, row: Prediction, model: Classifier, frame: Pixels, shown: Pixels
    ) -> Prediction:
        heatmap = explain(model, frame, row.label or "", shown)
        path = self._save(name + HEATMAP_SUFFIX, heatmap.overlay())
        if heatmap.streams:
            self._save(name + STREAMS_SUFFIX, heatmap.stream_panels())
        shares = "; ".join(f"{stream} {share:.2f}" for stream, share, _ in heatmap.streams)
        return replace(row, heatmap=str(path), stream_shares=shares)


class LesionWriter(OverlayWriter):
    """Writes NAME.CLASS.png for each class, and NAME.lesions.png with the outlines."""

    def _lacks_overlay(self, row: Prediction) -> bool:
        return bool(row.counts) and not os.path.isfile(row.lesions)

    def _write(
        self, name: str, row: Prediction, model: Classifier, frame: Pixels, shown: Pixels
    ) -> Prediction:
        picture = at_most(shown, LARGEST_SIDE)
        maps = model.segment(frame, *picture.shape[1::-1])
        for lesion, values in maps.items():
            file = name + "." + re.sub(r"[^\w -]", "_", lesion) + ".png"
            self._save(file, cast(Pixels, cv2.convertScaleAbs(values, alpha=255)))
        path = self._save(name + LESIONS_SUFFIX, outlined(picture, maps, row.counts))
        return replace(row, lesions=str(path))


def _overlay(picture: Pixels, values: Map) -> Pixels:
    """Blue to cyan on a photograph, which is orange itself; red to yellow on a grey scan."""
    is_photo = is_colour(picture)
    rising = (110 + 145 * values if is_photo else 255 * values).astype(np.uint8)
    channels = [np.full_like(rising, 255), rising, np.zeros_like(rising)]
    colours = cv2.merge(channels[::-1] if is_photo else channels)
    cover = (_OPACITY * np.clip(2 * values - 0.2, 0, 1)).astype(np.float32)
    return cast(Pixels, cv2.blendLinear(colours, to_rgb(picture), cover, 1 - cover))
