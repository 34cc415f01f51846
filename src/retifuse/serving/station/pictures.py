"""A case's pictures, and the heat maps and lesion outlines that the viewer draws over them."""

import io
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import cv2
import numpy as np
import pydicom  # here, so that the server's start waits for it and its first request does not
from PIL import Image

from retifuse.errors import RetifuseError
from retifuse.images.dicom_pixels import read_frames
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
_PREVIEW_DECODE_SIDE = 1200  # a large JPEG decodes much faster at a reduced scale
_LAYER_SIDE = 1024
_OUTLINE_MARGIN = 5  # in pixels of a layer, so that the line does not cover the lesion's edge
_CACHE_BYTES = 200 * 2**20  # besides the two latest files


class Frame(NamedTuple):
    pixels: Pixels
    size: tuple[int, int]  # the original's width and height; `pixels` may be smaller
    aspect: float  # a pixel's height over its width; 1 if the file does not say


class Pictures:
    """Keeps the latest multi-frame files decoded, so that a volume is read only once."""

    def __init__(self, workspace: Workspace, predictor: Predictor) -> None:
        self._workspace, self._predictor = workspace, predictor
        self._decoded = OrderedDict[tuple[Path, object], list[Frame]]()
        self._lock = Lock()

    def forget(self) -> None:
        with self._lock:
            self._decoded.clear()

    def picture(
        self, case: StoredCase, index: int, full: bool
    ) -> tuple[bytes, str, dict[str, Any]]:
        """The encoded picture, its media type, and its geometry. Only a preview is lossy."""
        (pixels, (width, height), aspect), count = self._frame(case, index, full)
        geometry = {"width": width, "height": height, "aspect": aspect, "frames": count}
        if full or max(height, width) <= PREVIEW_SIDE:
            return _encoded(pixels, "PNG", compress_level=1), "image/png", geometry
        preview = _encoded(at_most(pixels, PREVIEW_SIDE), "JPEG", quality=95, subsampling=0)
        return preview, "image/jpeg", geometry

    def heatmap(self, case: StoredCase, index: int) -> bytes:
        """A transparent PNG: cyan over a photograph, and orange over a grey scan."""
        model, frame, label = self._as_predicted(case, index)
        values = explain(model, frame, label, at_most(frame, _LAYER_SIDE)).values
        colour = (0, 230, 255) if is_colour(frame) else (255, 130, 0)
        layer = np.full((*values.shape, 4), (*colour, 0), np.uint8)
        layer[..., 3] = 128 * np.clip(2 * values - 0.2, 0, 1)
        return _encoded(layer, "PNG", compress_level=1)

    def outlines(self, case: StoredCase, index: int) -> list[dict[str, Any]]:
        """For each lesion class, polygons in fractions of the picture's width and height."""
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
        """The case's model, the frame as it was decoded for that model, and its label."""
        rows = case.slices or [case.answer]
        if index >= len(rows) or not (label := rows[index].label):
            raise RetifuseError("The model gave this picture no label.")
        for model in self._predictor.models():
            if model.name == case.answer.model:
                path = self._workspace.image_path(case)
                if case.slices:
                    return model, self._frame(case, index, True)[0].pixels, label
                frames = [frame for scan in self._predictor.read(path) for frame in scan.frames]
                return model, frames[case.frames[index] - 1], label
        raise RetifuseError(
            f"The model of this case, {case.answer.model}, is no longer being served."
        )

    def _frame(self, case: StoredCase, index: int, full: bool) -> tuple[Frame, int]:
        """The frame with this index, and the number of frames that the case has."""
        rows, frames = case.slices or [case.answer], []
        if case.slice_files or (case.is_readable and case.answer.frame is None):
            if index < len(rows) and rows[index].status != "error":  # it has a file of its own
                side = MAX_FRAME_PIXELS if full else _PREVIEW_DECODE_SIDE
                return _decode(self._workspace.image_path(case, index), side)[0], len(rows)
        elif case.is_readable:
            in_file = self._decode_once(self._workspace.image_path(case), _decode)
            frames = [in_file[number - 1] for number in case.frames]
        elif case.answer.status != "error":
            frames = self._decode_once(self._workspace.image_path(case), _decode_refused)
        if index >= len(frames):
            raise RetifuseError("There is no picture to show.")
        return frames[index], len(frames)

    def _decode_once(self, path: Path, decode: Callable[[Path], list[Frame]]) -> list[Frame]:
        with self._lock:
            if (path, decode) not in self._decoded:
                self._decoded[path, decode] = decode(path)
            self._decoded.move_to_end((path, decode))
            older = list(self._decoded.items())[:-2]
            while sum(frame.pixels.nbytes for _, own in older for frame in own) > _CACHE_BYTES:
                del self._decoded[older.pop(0)[0]]
            return self._decoded[path, decode]


def _decode(path: Path, min_side: int = MAX_FRAME_PIXELS) -> list[Frame]:
    frames = []
    for scan in read_scans(path, min_side=min_side):
        aspect = scan.spacing[1] / scan.spacing[0] if scan.spacing else 1
        for pixels in scan.frames:
            height, width = pixels.shape[:2]
            if scan.is_scalable:  # `size` is as stored, before any rotation by EXIF
                width, height = sorted(scan.size, reverse=width > height)
            frames.append(Frame(pixels, (width, height), aspect))
    return frames


def _decode_refused(path: Path) -> list[Frame]:
    """A person can still read a DICOM picture that no model takes, such as a wide-field one."""
    try:
        if sniff_format(path) != "dicom":  # another format may hold the pictures of both eyes
            return []
        frames = read_frames(pydicom.dcmread(path, force=True))
    except Exception:  # it may be no picture at all, and pydicom raises every kind of exception
        return []
    return [Frame(pixels, (pixels.shape[1], pixels.shape[0]), 1) for pixels in frames]


def _encoded(pixels: Pixels, kind: str, **options: int) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()
