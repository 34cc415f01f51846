"""A case's pictures at full size, and the layers that the viewer draws over them."""

import io
from collections import OrderedDict
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from retifuse.errors import RetifuseError
from retifuse.images.encoding import at_most
from retifuse.images.formats import sniff_format
from retifuse.images.limits import MAX_FRAME_PIXELS
from retifuse.images.pixels import is_colour
from retifuse.images.reader import read_scans
from retifuse.images.scan import Pixels
from retifuse.inference.overlays import explain
from retifuse.inference.predictor import Predictor
from retifuse.models.classifier import Classifier
from retifuse.presets import display_name
from retifuse.serving.station.cases import StoredCase
from retifuse.serving.station.workspace import Workspace

PREVIEW_SIDE = 1600
_LAYER_SIDE = 1024
_OUTLINE_MARGIN = 5  # in pixels of a layer, so that the line does not cover the lesion's edge
_CACHE_BYTES = 200 * 2**20  # besides the two latest files


class Frame(NamedTuple):
    pixels: Pixels
    aspect: float  # a pixel's height over its width; 1 if the file does not say


class Pictures:
    """Keeps the latest files decoded, so that stepping through a volume reads it once."""

    def __init__(self, workspace: Workspace, predictor: Predictor) -> None:
        self._workspace, self._predictor = workspace, predictor
        self._decoded = OrderedDict[Path, list[Frame]]()
        self._lock = Lock()

    def forget(self) -> None:
        with self._lock:
            self._decoded.clear()

    def picture(
        self, case: StoredCase, index: int, full: bool
    ) -> tuple[bytes, str, dict[str, Any]]:
        """The encoded picture, its media type, and its geometry. Only a preview is lossy."""
        (pixels, aspect), count = self._frame(case, index)
        height, width = pixels.shape[:2]
        geometry = {"width": width, "height": height, "aspect": aspect, "frames": count}
        if full or max(height, width) <= PREVIEW_SIDE:
            return _encoded(pixels, "PNG", compress_level=1), "image/png", geometry
        preview = _encoded(at_most(pixels, PREVIEW_SIDE), "JPEG", quality=95, subsampling=0)
        return preview, "image/jpeg", geometry

    def heatmap(self, case: StoredCase, index: int) -> bytes:
        """A transparent PNG, cyan for a photograph, which is orange itself, and else orange."""
        model, frame, label = self._as_predicted(case, index)
        values = explain(model, frame, label, at_most(frame, _LAYER_SIDE)).values
        colour = (0, 230, 255) if is_colour(frame) else (255, 130, 0)
        layer = np.full((*values.shape, 4), (*colour, 0), np.uint8)
        layer[..., 3] = 128 * np.clip(2 * values - 0.2, 0, 1)
        return _encoded(layer, "PNG", compress_level=1)

    def outlines(self, case: StoredCase, index: int) -> list[dict[str, Any]]:
        """For each lesion class, polygons in shares of the picture's width and height."""
        model, frame, _ = self._as_predicted(case, index)
        if not model.segmentation:
            raise RetifuseError("This model outlines no lesions.")
        size = np.rint(np.array(frame.shape[1::-1]) * _LAYER_SIDE / max(frame.shape[:2]))
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _OUTLINE_MARGIN + 1,) * 2)
        classes = []
        for name, values in model.segment(frame, *map(int, size)).items():
            regions = cv2.dilate((values > 0.5).astype(np.uint8), disc)
            found, _ = cv2.findContours(regions, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)
            polygons = [((one.reshape(-1, 2) + 0.5) / size).round(4).tolist() for one in found]
            classes.append({"name": display_name(name), "polygons": polygons})
        return classes

    def _as_predicted(self, case: StoredCase, index: int) -> tuple[Classifier, Pixels, str]:
        """The model, the frame at the size at which it saw it, and its label."""
        rows = case.slices or [case.answer]
        if index >= len(rows) or not (label := rows[index].label):
            raise RetifuseError("The model gave this picture no label.")
        for model in self._predictor.models():
            if model.name == case.answer.model:
                path = self._workspace.image_path(case)
                if case.slices:
                    return model, self._frame(case, index)[0].pixels, label
                frames = [frame for scan in self._predictor.read(path) for frame in scan.frames]
                return model, frames[case.frames[index] - 1], label
        raise RetifuseError(f"Its model, {case.answer.model}, is no longer being served.")

    def _frame(self, case: StoredCase, index: int) -> tuple[Frame, int]:
        """The frame with this index, and the number of frames that the case has."""
        if case.slice_files:
            if index < len(case.slices) and case.slices[index].status != "error":
                path = self._workspace.image_path(case, index)
                return self._decoded_file(path, True)[0], len(case.slices)
        elif case.answer.status != "error":
            path = self._workspace.image_path(case)
            if case.frames or sniff_format(path) == "dicom":  # a DICOM file has only one series
                frames = self._decoded_file(path, bool(case.frames))
                frames = [frames[number - 1] for number in case.frames] or frames
                if index < len(frames):
                    return frames[index], len(frames)
        raise RetifuseError("There is no picture to show.")

    def _decoded_file(self, path: Path, is_readable: bool) -> list[Frame]:
        with self._lock:
            if path not in self._decoded:
                self._decoded[path] = _decode(path) if is_readable else _decode_refused(path)
            self._decoded.move_to_end(path)
            older = list(self._decoded.items())[:-2]
            while sum(frame.pixels.nbytes for _, own in older for frame in own) > _CACHE_BYTES:
                del self._decoded[older.pop(0)[0]]
            return self._decoded[path]


def _decode(path: Path) -> list[Frame]:
    return [
        Frame(pixels, scan.spacing[1] / scan.spacing[0] if scan.spacing else 1)
        for scan in read_scans(path, min_side=MAX_FRAME_PIXELS)
        for pixels in scan.frames
    ]


def _decode_refused(path: Path) -> list[Frame]:
    """A DICOM picture that is for no model, such as a wide-field one, is still for a person."""
    import pydicom  # slow to import, and often unneeded

    from retifuse.images.dicom_pixels import read_frames

    try:
        return [Frame(pixels, 1) for pixels in read_frames(pydicom.dcmread(path, force=True))]
    except Exception:  # it may be no picture at all, and pydicom raises every kind
        return []


def _encoded(pixels: Pixels, kind: str, **options: int) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()
