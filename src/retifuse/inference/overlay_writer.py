"""Writing heat maps and lesion pictures from the same network pass as the prediction."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import cast

import cv2

from retifuse.errors import RetifuseError
from retifuse.files import StrPath, replacing
from retifuse.images.discovery import HEATMAP_SUFFIX, LESIONS_SUFFIX, STREAMS_SUFFIX
from retifuse.images.encoding import at_most
from retifuse.images.scan import Pixels
from retifuse.inference.lesions import outlined
from retifuse.inference.overlays import LARGEST_SIDE, Heatmap, evidence_for
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.predictor import Picture, Predictor
from retifuse.inference.sources import Named
from retifuse.parallel import map_in_order
from retifuse.tasks import segmentation_task

_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


class OverlayWriter:
    """Predicts, and draws the overlays of each labelled picture. Files must come in order."""

    def __init__(
        self, predictor: Predictor, heatmaps: StrPath | None, lesions: StrPath | None
    ) -> None:
        if lesions and not any(map(segmentation_task, predictor.tasks.values())):
            raise RetifuseError(
                "This model outlines no lesions. Leave out --lesions, or use `fundus`."
            )
        self._predictor = predictor
        self._heatmaps, self._lesions = (
            Path(path) if path else None for path in (heatmaps, lesions)
        )
        self._taken, self._numbers = set[str](), dict[str, int]()
        for folder in filter(None, [self._heatmaps, self._lesions]):
            folder.mkdir(parents=True, exist_ok=True)

    def predict_cases(self, sources: Iterable[Named]) -> Iterator[list[Prediction]]:
        named = ((self._stem(case.name), (case, source)) for case, source in sources)
        return map_in_order(lambda pair: self._predict(*pair), named, ahead=1)

    def complete(self, source: Named, rows: list[Prediction]) -> list[Prediction]:
        """Draw the overlays that are missing for rows from a journal or a cluster."""
        stem = self._stem(source[0].name)
        return self._predict(stem, source) if any(map(self._lacks_overlay, rows)) else rows

    def _lacks_overlay(self, row: Prediction) -> bool:
        paths = [row.heatmap] * bool(self._heatmaps)
        paths += [row.lesions] * bool(self._lesions and row.counts)
        is_drawn = row.label is not None and row.frame != WHOLE_VOLUME
        return is_drawn and not all(map(os.path.isfile, paths))

    def _predict(self, stem: str, source: Named) -> list[Prediction]:
        return [self._draw(stem, picture) for picture in self._predictor.inspect(*source)]

    def _draw(self, stem: str, picture: Picture) -> Prediction:
        row, model, given, outputs = picture.row, picture.model, picture.input, picture.outputs
        if not (row.label is not None and model and given and outputs) or picture.frame is None:
            return row
        shown = at_most(picture.frame, LARGEST_SIDE)
        digest = hashlib.sha256(shown.tobytes()).hexdigest()[:12]
        name, mark = f"{stem}.{row.frame:03}" if row.frame else stem, _source_chunk(digest)
        if self._shows_another_image(name, mark):
            name += f"-{digest}"
        if folder := self._heatmaps:
            evidence = evidence_for(model, given.pixels, outputs, row.label)
            heatmap = Heatmap.of(model, evidence, given.window, shown)
            path = _save(folder / (name + HEATMAP_SUFFIX), heatmap.overlay(), mark)
            if heatmap.streams:
                _save(folder / (name + STREAMS_SUFFIX), heatmap.stream_panels(), mark)
            shares = "; ".join(f"{stream} {share:.2f}" for stream, share, _ in heatmap.streams)
            row = replace(row, heatmap=path, stream_shares=shares)
        if (folder := self._lesions) and row.counts:
            maps = {
                lesion: given.window.put_back(
                    cast(Pixels, cv2.convertScaleAbs(values, alpha=255)), *shown.shape[1::-1]
                )
                for lesion, values in zip(row.counts, outputs.map_probabilities(), strict=True)
            }
            for lesion, values in maps.items():
                suffix = "." + re.sub(r"[^\w -]", "_", lesion) + ".png"
                _save(folder / (name + suffix), values, mark)
            path = _save(folder / (name + LESIONS_SUFFIX), outlined(shown, maps, row.counts), mark)
            row = replace(row, lesions=path)
        return row

    def _shows_another_image(self, name: str, mark: bytes) -> bool:
        """Return whether an earlier job used this name for another image. Its table needs it."""
        for folder, suffix in ((self._heatmaps, HEATMAP_SUFFIX), (self._lesions, LESIONS_SUFFIX)):
            if folder and (path := folder / (name + suffix)).is_file():
                with path.open("rb") as file:
                    if not file.read(_PNG_HEADER_BYTES + len(mark)).endswith(mark):
                        return True
        return False

    def _stem(self, file: str) -> str:
        """Return a unique output name. Equal file names are numbered in the order of their rows."""
        stem = name = PurePath(file).name.strip("<>")[:150]
        while name.casefold() in self._taken:
            self._numbers[stem] = self._numbers.get(stem, 1) + 1
            name = f"{stem}-{self._numbers[stem]}"
        self._taken.add(name.casefold())
        return name


def _source_chunk(digest: str) -> bytes:
    """Return a PNG text chunk that says which image an overlay was drawn on."""
    text = b"SourceDigest\0" + digest.encode()
    return len(text).to_bytes(4) + b"tEXt" + text + zlib.crc32(b"tEXt" + text).to_bytes(4)


def _save(path: Path, pixels: Pixels, chunk: bytes) -> str:
    """Write a PNG. OpenCV's default settings are several times faster than Pillow's."""
    ordered = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    png = cv2.imencode(".png", ordered)[1].tobytes()
    with replacing(path) as scratch:
        scratch.write_bytes(png[:_PNG_HEADER_BYTES] + chunk + png[_PNG_HEADER_BYTES:])
    return str(path)
