"""DICOM fundus photographs and OCT, with their patient and eye."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import iter_pixels

from retifuse.errors import RejectedImageError, UnreadableImageError
from retifuse.images import limits
from retifuse.images.pixels import to_frames
from retifuse.images.scan import Modality, Scan, parse_eye, parse_patient

MODALITY_OF_CLASS: dict[str, Modality | None] = {
    uid.OphthalmicPhotography8BitImageStorage: "fundus",
    uid.OphthalmicPhotography16BitImageStorage: "fundus",
    uid.VLPhotographicImageStorage: "fundus",
    uid.OphthalmicTomographyImageStorage: "oct",
    uid.SecondaryCaptureImageStorage: None,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage: None,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage: None,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage: None,
}
_MODALITY_OF_CODE: dict[str, Modality | None] = {
    **dict.fromkeys(("OP", "XC"), "fundus"),
    **dict.fromkeys(("OPT", "OCT"), "oct"),
    **dict.fromkeys(("OT", "SC", ""), None),
}
_OTHER_DEVICES = {  # PS3.16 CID 4202 and 4210, as SNOMED CT codes and as the older SRT ones
    code: device
    for device, codes in {
        "a scanning laser ophthalmoscope": "392001008 A-00E8A 392004000 A-00E8B",
        "a scanning laser polarimeter": "392007007 A-00E8C",
        "a slit lamp": "397247004 A-2B201",
        "an external camera": "409903006 R-1021B",
        "a specular microscope": "409899004 R-1021C",
        "an operating microscope": "102321001 A-2B210",
        "an endoscope": "409902001 R-1021F",
        "a keratoscope": "397522002 A-00FCA",
        "a pupillograph": "420827006 A-00FF4",
        "a corneal scanner": "111626 111945 111946 111947",
    }.items()
    for code in codes.split()
}
_OPHTHALMIC = "1.2.840.10008.5.1.4.1.1.77.1.5."  # the start of the classes of eye pictures
_JPEG_2000_STARTS = (b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP")
_WANTED = "give a colour fundus photograph or OCT B-scans"


def read_dicom(path: Path) -> Scan:
    # Deferring large values leaves the pixels on disk until the header has passed its checks.
    dataset = pydicom.dcmread(path, force=True, defer_size="64 KB")
    whose = _identity(dataset)
    try:
        modality = _modality(dataset)
    except RejectedImageError as refusal:
        # Only a picture of an eye that goes ungraded leaves a gap in its patient's answer.
        is_picture = str(dataset.get("SOPClassUID")).startswith((_OPHTHALMIC, *MODALITY_OF_CLASS))
        return replace(whose, refusal=str(refusal), eye=whose.eye if is_picture else "")
    if "PixelData" not in dataset:
        raise UnreadableImageError("the DICOM file has no pixels, or is truncated; export it again")
    size = (int(dataset.Columns), int(dataset.Rows))
    count = int(str(dataset.get("NumberOfFrames") or 1).split("\0")[0])
    limits.check_dimensions(*size, count)
    _check_encoding(dataset)
    stack = list(_decode(dataset))
    if any(frame.min() < 0 for frame in stack):  # signed, so black is the lowest value there is
        stack = [frame + np.int32(2 ** (dataset.BitsStored - 1)) for frame in stack]
    frames = to_frames(stack, bits=_declared_bits(dataset))
    if len(frames) < count:
        raise UnreadableImageError(
            f"the DICOM file is truncated, with {len(frames)} of {count} frames; export it again"
        )
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        frames = [np.invert(frame) for frame in frames]
    return replace(whose, frames=frames, size=size, modality=modality)


def read_header_identity(path: Path) -> Scan:
    return _identity(pydicom.dcmread(path, force=True, stop_before_pixels=True))


def _identity(dataset: Dataset) -> Scan:
    date, born = (str(dataset.get(keyword) or "") for keyword in ("StudyDate", "PatientBirthDate"))
    return Scan(
        patient=parse_patient(str(dataset.get("PatientID") or "")),
        eye=_eye(dataset),
        date=date,
        born=f"{zlib.crc32(born.encode()) % 256:02x}" if born.strip("0") else "",
    )


def _modality(dataset: Dataset) -> Modality | None:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    is_whole = sop_class == uid.MediaStorageDirectoryStorage or "SOPInstanceUID" in dataset
    if not sop_class or not (is_whole or "PixelData" in dataset):
        raise UnreadableImageError("the DICOM file is damaged or truncated; export it again")
    if sop_class == uid.MediaStorageDirectoryStorage:
        raise RejectedImageError("this is the index of a DICOM disc; give its folder")
    if sop_class not in MODALITY_OF_CLASS:
        raise RejectedImageError(f"this DICOM object is {uid.UID(sop_class).name}; {_WANTED}")
    for item in dataset.get("AcquisitionDeviceTypeCodeSequence") or ():
        if device := _OTHER_DEVICES.get(item.get("CodeValue")):
            raise RejectedImageError(f"this DICOM picture is from {device}; {_WANTED}")
    if modality := MODALITY_OF_CLASS[sop_class]:
        return modality
    code = dataset.get("Modality") or ""
    if code not in _MODALITY_OF_CODE:
        raise RejectedImageError(f"this DICOM capture has the modality {code}; {_WANTED}")
    return _MODALITY_OF_CODE[code]


def _eye(dataset: Dataset) -> str:
    groups = [
        *(dataset.get("SharedFunctionalGroupsSequence") or ()),
        *(dataset.get("PerFrameFunctionalGroupsSequence") or ()),
    ]
    anatomy = [item for group in groups for item in group.get("FrameAnatomySequence") or ()]
    places = (([dataset], "ImageLaterality"), ([dataset, *anatomy], "FrameLaterality"))
    for items, keyword in (*places, ([dataset], "Laterality")):
        if sides := {str(item.get(keyword)) for item in items if item.get(keyword)}:
            return parse_eye(sides.pop()) if len(sides) == 1 else ""
    return ""


def _check_encoding(dataset: Dataset) -> None:
    if "TransferSyntaxUID" not in dataset.file_meta:  # a bare data set, as old archives keep them
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    syntax = dataset.file_meta.TransferSyntaxUID
    is_zeiss = "zeiss" in str(dataset.get("Manufacturer", "")).casefold()
    if is_zeiss and syntax in uid.JPEG2000TransferSyntaxes and not _is_jpeg_2000(dataset.PixelData):
        raise UnreadableImageError(
            "Zeiss has scrambled the pixels of this file; export it from the device or FORUM "
            "as standard DICOM, or as PNG or TIFF"
        )
    if not can_decode(syntax):
        raise UnreadableImageError(
            f"DICOM pixels in {syntax.name} are not read; export the file uncompressed"
        )


def can_decode(syntax: uid.UID) -> bool:
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _is_jpeg_2000(pixel_data: bytes) -> bool:
    try:
        return next(generate_frames(pixel_data, number_of_frames=1)).startswith(_JPEG_2000_STARTS)
    except ValueError:
        return False


def _declared_bits(dataset: Dataset) -> int | None:
    """Many devices declare all 16 bits and fill 12, so only a smaller figure is trusted."""
    is_plain = dataset.PhotometricInterpretation != "PALETTE COLOR"
    return int(dataset.BitsStored) if is_plain and 8 < dataset.BitsStored < 16 else None


def _decode(dataset: Dataset) -> Iterator[NDArray[Any]]:
    """pydicom turns YBR into RGB itself."""
    # Pillow raises on damaged data where GDCM may end the process, so it goes first if it can.
    plugins = get_decoder(dataset.file_meta.TransferSyntaxUID).available_plugins
    is_shallow = dataset.BitsStored <= 8 or dataset.SamplesPerPixel == 1
    is_12_bit_jpeg = dataset.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit
    plugin = "pillow" if "pillow" in plugins and is_shallow and not is_12_bit_jpeg else ""
    for frame in iter_pixels(dataset, decoding_plugin=plugin):
        is_palette = dataset.PhotometricInterpretation == "PALETTE COLOR"
        yield apply_color_lut(frame, dataset) if is_palette else frame
