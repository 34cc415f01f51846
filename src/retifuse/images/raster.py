"""JPEG, PNG, TIFF, BMP and WebP, and pictures already in memory."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from retifuse.errors import UnreadableImageError
from retifuse.images import limits
from retifuse.images.pixels import to_frames
from retifuse.images.scan import Pixels, Scan

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "I;16", "I;16L", "I;16B", "F")


def read_raster(path: Path, min_side: int) -> Scan:
    """Read a picture file. A large JPEG is decoded at 1/2 to 1/8 scale, down to `min_side`."""
    # Given a path, Pillow maps an uncompressed TIFF and scrambles it if it is stored rotated.
    with path.open("rb") as file:
        if file.read(2) in (b"II", b"MM"):
            from retifuse.images.tiff import read_deep_tiff  # slow to import, and often unneeded

            if scan := read_deep_tiff(path):
                return scan
        try:
            image = Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError as error:
            raise limits.too_many_pixels("too many") from error
        except UnidentifiedImageError as error:
            raise OSError("its header cannot be read") from error
        size, pages = image.size, _pages(image)
        is_scalable = image.draft(None, (min_side, min_side)) is not None
        frames = []
        for page in pages:
            image.seek(page)
            frames.append(_read_deep_png(path) if _is_deep_colour_png(image) else _array(image))
        return Scan(frames=to_frames(frames), size=size, is_scalable=is_scalable)


def read_pil(image: Image.Image) -> Scan:
    """Read the current frame of a picture that the caller opened."""
    limits.check_dimensions(*image.size)
    return Scan(frames=_with_black_as_zero(to_frames([_array(image)]), image), size=image.size)


def read_array(array: NDArray[Any]) -> Scan:
    """Read one picture with channels last, or a stack of pictures."""
    is_picture = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    stack = array[np.newaxis] if is_picture else array
    is_stack = stack.ndim == 3 or (stack.ndim == 4 and 1 <= stack.shape[3] <= 4)
    if not is_stack or not stack.size or array.dtype.kind not in "buif":
        raise UnreadableImageError(
            f"an array of shape {array.shape} and type {array.dtype} is not a picture; give "
            "numbers as (height, width), (height, width, channels) or (frames, height, width)"
        )
    if stack.ndim == 3 and len(stack) == 3:
        raise UnreadableImageError(
            f"an array of shape {array.shape} may be channels first or three B-scans; give a "
            "picture as (height, width, 3) and a volume as (3, height, width, 1)"
        )
    frames, height, width = stack.shape[:3]
    limits.check_dimensions(width, height, frames)
    if stack.itemsize > 2 and stack.min() >= 0 and 2 <= stack.max() <= 255:
        stack = np.rint(stack).astype(np.uint8)  # an 8-bit picture in one of NumPy's usual types
    return Scan(frames=to_frames(list(stack)), size=(width, height))


def _pages(image: Image.Image) -> list[int]:
    """Return the pages that hold pictures. Further frames of a JPEG, PNG or WebP are previews."""
    limits.check_dimensions(*image.size)
    if image.format != "TIFF":
        return [0]
    pages: list[int] = []
    for page in range(2 * limits.MAX_FRAMES + 1):
        try:
            image.seek(page)
        except EOFError:
            break
        is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        if not is_thumbnail:
            pages.append(page)
            limits.check_dimensions(*image.size, frames=len(pages))
    return pages or [0]


def _array(image: Image.Image) -> NDArray[Any]:
    image.load()  # Pillow turns a TIFF upright here, and drops the tag
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _with_black_as_zero(frames: list[Pixels], image: Image.Image) -> list[Pixels]:
    """Invert a 16-bit TIFF whose zero is white. Pillow does that only for 8 bits."""
    is_deep_tiff = image.format == "TIFF" and image.mode.startswith("I;16")
    if is_deep_tiff and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0:
        return [np.invert(frame) for frame in frames]
    return frames


def _is_deep_colour_png(image: Image.Image) -> bool:
    return (
        isinstance(image, PngImageFile)
        and image.mode in ("RGB", "RGBA")
        and ";16" in str(image.tile[0].args)
    )


def _read_deep_png(path: Path) -> NDArray[Any]:
    """Read 16-bit colour. Pillow would keep only the high byte, which turns 12-bit data black."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise OSError("its 16-bit pixel data is incomplete")
    return pixels
