"""Grey and RGB TIFF of more than 8 bits, much of which Pillow misreads or cannot open."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, TiffPage

from retifuse.errors import UnreadableImageError
from retifuse.images import limits
from retifuse.images.pixels import to_frames
from retifuse.images.scan import Scan

_PLAIN = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


def read_deep_tiff(path: Path) -> Scan | None:
    """Read a grey or RGB TIFF of more than 8 bits. Return None for any other TIFF."""
    with tifffile.TiffFile(path) as tiff:
        first = tiff.pages.first
        if np.max(first.bitspersample) <= 8 or first.photometric not in _PLAIN:
            return None
        pages = [page.aspage() for page in islice(tiff.pages, 2 * limits.MAX_FRAMES + 1)]
        pages = [page for page in pages if not page.is_reduced] or pages[:1]
        count = sum(page.imagedepth for page in pages)
        for page in pages:
            limits.check_dimensions(page.imagewidth, page.imagelength, count)
        _require_last_page(tiff)
        frames = to_frames([frame for page in pages for frame in _frames(page)])
        if first.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:
            frames = [np.invert(frame) for frame in frames]
        return Scan(frames=frames, size=(first.imagewidth, first.imagelength))


def _require_last_page(tiff: tifffile.TiffFile) -> None:
    """Raise if the last page points to a further one. tifffile only logs a broken chain."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise OSError("pages are missing")


def _frames(page: TiffPage) -> list[NDArray[Any]]:
    if page.samplesperpixel > (4 if page.photometric == PHOTOMETRIC.RGB else 2):
        raise UnreadableImageError(
            f"the TIFF file has {page.samplesperpixel} channels that are not RGB; "
            "export it as grey or RGB, with one page for each frame"
        )
    samples = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, rows, columns, channels
    stack = np.moveaxis(samples, 0, -1).reshape(*samples.shape[1:4], -1)
    return [_upright(frame, page.tags.valueof("Orientation", 1)) for frame in stack]


def _upright(frame: NDArray[Any], orientation: int) -> NDArray[Any]:
    frame = frame.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else frame
    frame = frame[::-1] if orientation in (3, 4, 7, 8) else frame
    return frame[:, ::-1] if orientation in (2, 3, 6, 7) else frame
