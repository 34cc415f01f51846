"""The frames of a DICOM file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import iter_pixels

from retifuse.errors import UnreadableImageError
from retifuse.images import codestreams, limits
from retifuse.images.pixels import to_frames
from retifuse.images.scan import Pixels

SYNTAXES = frozenset({*uid.UncompressedTransferSyntaxes, uid.RLELossless, *codestreams.SYNTAXES})


def read_frames(dataset: Dataset) -> list[Pixels]:
    """Return every frame in the file, even if its header declares fewer."""
    declared = int(str(dataset.get("NumberOfFrames") or 1).split("\0")[0])
    limits.check_dimensions(dataset.Columns, dataset.Rows, declared)
    _check_encoding(dataset)
    stack = list(_decode(dataset))
    if len(stack) < declared:
        raise UnreadableImageError(
            f"the DICOM file is truncated, with {len(stack)} of {declared} frames; export it again"
        )
    for height, width in {frame.shape[:2] for frame in stack}:
        limits.check_dimensions(width, height, len(stack))
    bits = int(dataset.BitsStored)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return to_frames([apply_color_lut(frame, dataset) for frame in stack])
    if dataset.PixelRepresentation:  # if a value is negative, the type's minimum is black
        offset = np.int64(2 ** (bits - 1) * any(frame.min() < 0 for frame in stack))
        stack = [(frame + offset).astype(np.uint32) for frame in stack]
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        stack = [np.uint32(2**bits - 1) - frame for frame in stack]
    if bits < 8:
        stack = [frame.astype(np.uint16) * 255 // (2**bits - 1) for frame in stack]
    if dataset.BitsAllocated <= 8 and all(frame.max() <= 255 for frame in stack):
        stack = [frame.astype(np.uint8, copy=False) for frame in stack]
    return to_frames(stack, bits=bits if 8 < bits < 16 else None)


def _check_encoding(dataset: Dataset) -> None:
    if "TransferSyntaxUID" not in dataset.file_meta:  # a bare data set, as old archives keep them
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    syntax = dataset.file_meta.TransferSyntaxUID
    is_zeiss = "zeiss" in str(dataset.get("Manufacturer", "")).casefold()
    if is_zeiss and syntax in uid.JPEG2000TransferSyntaxes and not _is_jpeg_2000(dataset):
        raise UnreadableImageError(
            "Zeiss has scrambled the pixels of this file; export it from the device or FORUM "
            "as standard DICOM, or as PNG or TIFF"
        )
    if syntax not in SYNTAXES:
        raise UnreadableImageError(
            f"DICOM pixels in {syntax.name} are not read; export the file uncompressed"
        )


def _is_jpeg_2000(dataset: Dataset) -> bool:
    try:
        return codestreams.fragments(dataset)[0].startswith(codestreams.JPEG_2000_STARTS)
    except (ValueError, IndexError):
        return False


def _decode(dataset: Dataset) -> Iterator[NDArray[Any]]:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in codestreams.SYNTAXES:
        streams = codestreams.split_streams(dataset)
        limits.check_dimensions(dataset.Columns, dataset.Rows, len(streams))
        return (codestreams.decode_stream(stream, dataset) for stream in streams)
    if syntax == uid.RLELossless:  # PS3.5 A.4.2: one fragment for each frame
        frames = codestreams.fragments(dataset)
        limits.check_dimensions(dataset.Columns, dataset.Rows, len(frames))
        dataset.PixelData, dataset.NumberOfFrames = encapsulate(frames), len(frames)
        return iter_pixels(dataset, decoding_plugin="pydicom")
    return iter_pixels(dataset, allow_excess_frames=True)  # pydicom turns YBR into RGB
