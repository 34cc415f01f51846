"""From what a user gives to rows: reading, choosing a model, batching."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from retifuse.datasets.layouts import patient_and_eye
from retifuse.errors import RejectedImageError, UnreadableImageError
from retifuse.files import StrPath
from retifuse.images.reader import Source, read_identity, read_scans
from retifuse.images.scan import Pixels, Scan
from retifuse.inference.heatmaps import HeatmapWriter
from retifuse.inference.intake import Sources
from retifuse.inference.predictions import Prediction
from retifuse.inference.volumes import summarise_volume
from retifuse.parallel import map_in_order
from retifuse.progress import track

if TYPE_CHECKING:
    from retifuse.inference.model import Model


@dataclass
class Picture:
    row: Prediction
    pixels: Pixels | None = None  # None where the row is final


@dataclass
class Series:
    pictures: list[Picture]
    model: Model | None = None


class Predictor(ABC):
    """One model, or several between which each image is routed."""

    columns: list[str]  # of its rows in a table
    folders: list[Path]  # of its models
    decode_side: int
    batch_size: int

    @abstractmethod
    def model_for(self, scan: Scan) -> Model: ...

    @abstractmethod
    def models(self) -> list[Model]: ...

    def predict(
        self, inputs: Source | Iterable[Source], *, heatmaps: StrPath | None = None
    ) -> list[Prediction]:
        """Classify files, folders, arrays (grey or RGB) or PIL images, in the order given.

        An input that cannot be read gets an `error` row and does not stop the others.
        `heatmaps` is a folder for an overlay of each labelled picture.
        """
        return [row for rows in self.predict_each(inputs, heatmaps=heatmaps) for row in rows]

    def predict_each(
        self, inputs: Source | Iterable[Source], *, heatmaps: StrPath | None = None
    ) -> Iterator[list[Prediction]]:
        """The rows of one file after another, as they are ready."""
        sources = Sources(inputs)
        files = self.predict_named(sources)
        if heatmaps:
            writer = HeatmapWriter(self, Path(heatmaps))
            files = map(writer.add, (source for _, source in sources), files)
        return track(files, "Predicting", len(sources))

    def predict_named(self, sources: Iterable[tuple[str, Source]]) -> Iterator[list[Prediction]]:
        """The same for sources that come with the name for their rows; no progress is shown."""
        waiting: list[list[Series]] = []
        for file in map_in_order(lambda source: self._prepare(*source), sources):
            waiting.append(file)
            if sum(len(one.pictures) for file in waiting for one in file) >= self.batch_size:
                yield from _answer(waiting)
                waiting = []
        yield from _answer(waiting)

    def read(self, source: Source) -> list[Scan]:
        """Decoded at the very scale at which its model alone would decode it."""
        first, *_ = scans = read_scans(source, min_side=self.decode_side)
        if not first.is_scalable:
            return scans
        side = self.model_for(first).decode_side
        if side < self.decode_side and min(first.frames[0].shape[:2]) >= 2 * side:
            return read_scans(source, min_side=side)
        return scans

    def _prepare(self, name: str, source: Source) -> list[Series]:
        """Frames are numbered through the whole file."""
        patient, eye = patient_and_eye(os.path.basename(name))

        def row_for(scan: Scan) -> Prediction:
            return Prediction(
                file=name,
                patient=scan.patient or patient,
                eye=scan.eye or eye,
                date=scan.date,
                born=scan.born,
            )

        try:
            scans = self.read(source)
        except UnreadableImageError as error:
            row = replace(row_for(read_identity(source)), status="error", reason=str(error))
            return [Series([Picture(row)])]
        is_numbered = sum(len(scan.frames) for scan in scans) > 1
        file, number = [], 1
        for scan in scans:
            own = row_for(scan)
            if not scan.frames:
                refused = replace(own, status="rejected", reason=scan.refusal, role="other")
                file.append(Series([Picture(refused)]))
                continue
            model = self.model_for(scan)
            own = replace(own, modality=model.manifest.preprocessing.modality)
            if own.modality == "oct" and len(scan.frames) > 1:
                own = replace(own, role="slice")
            pictures = [
                _admit(model, replace(own, frame=at if is_numbered else None), frame, scan)
                for at, frame in enumerate(scan.frames, number)
            ]
            file.append(Series(pictures, model))
            number += len(scan.frames)
        return file


def _admit(model: Model, row: Prediction, frame: Pixels, scan: Scan) -> Picture:
    try:
        return model.admit(row, frame, scan)
    except RejectedImageError as error:
        # A grey picture that is no B-scan may as well be a photograph that came out black.
        modality = scan.modality or ("fundus" if row.modality == "fundus" else None)
        return Picture(replace(row, status="rejected", reason=str(error), modality=modality))


def _answer(files: list[list[Series]]) -> Iterator[list[Prediction]]:
    everything = [series for file in files for series in file]
    for model in {series.model for series in everything if series.model}:
        own = (p for series in everything if series.model is model for p in series.pictures)
        model.answer([picture for picture in own if picture.pixels is not None])
    for file in files:
        rows: list[Prediction] = []
        for series in file:
            slices = [picture.row for picture in series.pictures]
            rows += slices
            if series.model and slices[0].role == "slice":
                rows.append(summarise_volume(slices, series.model.manifest.classes))
        yield rows
