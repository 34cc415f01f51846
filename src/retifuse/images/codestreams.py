"""Decoding the JPEG, JPEG-LS and JPEG 2000 frames of a DICOM file by their own headers."""

import io
import re
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.pixels.processing import convert_color_space

SYNTAXES = frozenset(
    {*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes}
) - {uid.JPEG2000MC, uid.JPEG2000MCLossless}
JPEG_2000_STARTS = (b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP")
_STARTS = (b"\xff\xd8\xff", *JPEG_2000_STARTS)
_END = b"\xff\xd9"
_BETWEEN_STREAMS = re.compile(b"(?<=%b)\0?(?=%b)" % (_END, b"|".join(_STARTS)))
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


def fragments(dataset: Dataset) -> list[bytes]:
    buffer = io.BytesIO(dataset.PixelData)
    parse_basic_offsets(buffer)  # steps over the offset table
    return list(generate_fragments(buffer))


def split_streams(dataset: Dataset) -> list[bytes]:
    """Split the pixel data by its markers. Number of Frames and the offset table may be wrong."""
    streams: list[list[bytes]] = []
    for fragment in fragments(dataset):
        for part in _BETWEEN_STREAMS.split(fragment):
            if part.startswith(_STARTS) or not streams:
                streams.append([])
            streams[-1].append(part)
    return [b"".join(parts) for parts in streams]


def decode_stream(stream: bytes, dataset: Dataset) -> NDArray[Any]:
    """Decode one frame to grey or RGB, with channels last."""
    syntax = dataset.file_meta.TransferSyntaxUID
    is_ybr = dataset.PhotometricInterpretation in ("YBR_FULL", "YBR_FULL_422")
    # The fixed buffer refuses a stream far larger than the header says, so the limits hold.
    # Given a buffer instead of an array, imagecodecs takes the shape from the stream.
    out: Any = np.empty(dataset.Rows * dataset.Columns * 3 * 4, np.uint8).data
    if stream.startswith(JPEG_2000_STARTS):
        frame = imagecodecs.jpeg2k_decode(stream, out=out)
    elif _END not in stream.rstrip(b"\0")[-16:]:  # libjpeg would fill in the rest with grey
        raise OSError("a JPEG frame has no end")
    elif syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(stream, out=out)
    else:
        frame = _decode_jpeg(stream, dataset, out)
        if syntax in _LOSSY_JPEG and frame.ndim == 3:
            is_ybr = frame.dtype == np.uint8 and _is_ycbcr(stream, default=is_ybr)
    if frame.ndim == 3 and is_ybr:
        return convert_color_space(frame, "YBR_FULL", "RGB")
    return _signed(frame, dataset.BitsStored) if dataset.PixelRepresentation else frame.copy()


def _decode_jpeg(stream: bytes, dataset: Dataset, out: Any) -> NDArray[Any]:
    """Return the samples as stored, except that libjpeg converts 12-bit colour to RGB."""
    is_12_bit = dataset.file_meta.TransferSyntaxUID in _LOSSY_JPEG and dataset.BitsStored > 8
    space = "RGB" if dataset.SamplesPerPixel == 3 and not is_12_bit else None
    return imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space, out=out)


def _is_ycbcr(stream: bytes, *, default: bool) -> bool:
    """Return whether the stream's markers declare YCbCr, or `default` if they do not say."""
    header = JpegImageFile(io.BytesIO(stream))
    if bytes(component[0] for component in header.layer).upper() == b"RGB":
        return False
    if "adobe_transform" in header.info:
        return bool(header.info["adobe_transform"])
    is_subsampled = len({component[1:3] for component in header.layer}) > 1
    return "jfif" in header.info or is_subsampled or default


def _signed(frame: NDArray[Any], bits: int) -> NDArray[np.int32]:
    """Restore the sign. Only JPEG 2000 stores one; the others store the two's complement."""
    values = frame.astype(np.int32)
    return values if frame.dtype.kind == "i" else (values << (32 - bits)) >> (32 - bits)
