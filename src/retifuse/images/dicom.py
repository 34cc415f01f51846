"""DICOM fundus photographs and OCT, with their patient and eye."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from retifuse.errors import RejectedImageError, UnreadableImageError
from retifuse.images.dicom_pixels import SYNTAXES, read_frames
from retifuse.images.pixels import is_colour
from retifuse.images.scan import Modality, Scan, birth_byte, parse_eye, parse_patient, parse_spacing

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
_OPHTHALMIC = "1.2.840.10008.5.1.4.1.1.77.1.5."  # the prefix of the ophthalmic SOP classes
# Eye, both eyes, retina, fovea and choroid, again as SNOMED CT and as SRT codes.
_RETINAL_CODES = (
    "81745001 T-AA000 40638003 T-AA180 5665001 T-AA610 67046006 T-AA621 68703001 T-AA310".split()
)
_RETINAL_WORDS = re.compile(
    r"macul|fove|retina\b|fundus|posterior (pole|segment)"
    r"|^((left|right|entire) )?eye( structure)?$",
    re.IGNORECASE,
)
_OPTIC_NERVE_HEAD = ("81016008", "T-AA630")
_SERIES_LENGTHS = ("ImagesInAcquisition", "NumberOfSeriesRelatedInstances")
_WANTED = "give a colour fundus photograph or OCT B-scans"


def read_dicom(path: Path) -> Scan:
    # Deferring large values leaves the pixels on disk until the header has passed its checks.
    dataset = pydicom.dcmread(path, force=True, defer_size="64 KB")
    identity = _identity(dataset)
    try:
        modality = _modality(dataset)
        _check_region(dataset, modality)
    except RejectedImageError as refusal:
        # Keep the eye only for a picture: a refused report must not count as an ungraded eye.
        is_picture = str(dataset.get("SOPClassUID")).startswith((_OPHTHALMIC, *MODALITY_OF_CLASS))
        return replace(identity, refusal=str(refusal), eye=identity.eye if is_picture else "")
    if "PixelData" not in dataset:
        raise UnreadableImageError("the DICOM file has no pixels, or is truncated; export it again")
    frames = read_frames(dataset)
    if modality is None and dataset.get("Modality") == "OP" and is_colour(frames[0]):
        modality = "fundus"
    height, width = frames[0].shape[:2]
    return replace(
        identity, frames=frames, size=(width, height), modality=modality, spacing=_spacing(dataset)
    )


def read_header_identity(path: Path) -> Scan:
    return _identity(pydicom.dcmread(path, force=True, stop_before_pixels=True))


def _identity(dataset: Dataset) -> Scan:
    date, born = (str(dataset.get(keyword) or "") for keyword in ("StudyDate", "PatientBirthDate"))
    return Scan(
        patient=parse_patient(str(dataset.get("PatientID") or "")),
        issuer=_issuer(dataset),
        eye=_eye(dataset),
        date=date,
        born=birth_byte(born),
        has_header=True,
        series=str(dataset.get("SeriesInstanceUID") or ""),
        position=_position(dataset),
        series_length=max(_integer([dataset], keyword) for keyword in _SERIES_LENGTHS),
    )


def _position(dataset: Dataset) -> tuple[int, int]:
    in_stack = _integer(_in_groups(dataset, "FrameContentSequence"), "InStackPositionNumber")
    return in_stack, _integer([dataset], "InstanceNumber")


def _integer(items: list[Dataset], keyword: str) -> int:
    """Return the first item's value, or 0 if it is absent or malformed."""
    with suppress(IndexError, AttributeError, TypeError, ValueError):
        return int(getattr(items[0], keyword))
    return 0


def _issuer(dataset: Dataset) -> str:
    qualifiers = dataset.get("IssuerOfPatientIDQualifiersSequence") or [Dataset()]
    issuer = dataset.get("IssuerOfPatientID") or qualifiers[0].get("UniversalEntityID")
    return str(issuer or "").strip()


def _spacing(dataset: Dataset) -> tuple[float, float] | None:
    for item in (*_in_groups(dataset, "PixelMeasuresSequence"), dataset):
        with suppress(AttributeError, TypeError, ValueError):  # absent, empty or malformed
            down, across = item.PixelSpacing  # between rows, then between columns
            return parse_spacing(across, down)
    return None


def _sop_class(dataset: Dataset) -> uid.UID:
    if not len(dataset):
        raise UnreadableImageError("the DICOM file is truncated before its content; copy it again")
    is_whole = "SOPInstanceUID" in dataset or "PixelData" in dataset  # else it may be cut off
    stated = dataset.get("SOPClassUID") if is_whole else None
    if sop_class := stated or dataset.file_meta.get("MediaStorageSOPClassUID"):
        return uid.UID(sop_class)
    raise UnreadableImageError(
        f"the DICOM file does not say what it holds (no SOP class); {_WANTED}"
    )


def _modality(dataset: Dataset) -> Modality | None:
    """Return the declared modality, or None if it is absent or contradictory."""
    sop_class = _sop_class(dataset)
    if sop_class == uid.MediaStorageDirectoryStorage:
        raise RejectedImageError("this is the index of a DICOM disc; give its folder")
    if sop_class not in MODALITY_OF_CLASS:
        raise RejectedImageError(f"this DICOM object is {sop_class.name}; {_WANTED}")
    for item in dataset.get("AcquisitionDeviceTypeCodeSequence") or ():
        if device := _OTHER_DEVICES.get(item.get("CodeValue")):
            raise RejectedImageError(f"this DICOM picture is from {device}; {_WANTED}")
    code = str(dataset.get("Modality") or "")
    if modality := MODALITY_OF_CLASS[sop_class]:
        return modality if _MODALITY_OF_CODE.get(code) in (None, modality) else None
    if code not in _MODALITY_OF_CODE:
        raise RejectedImageError(f"this DICOM capture has the modality {code}; {_WANTED}")
    return _MODALITY_OF_CODE[code]


def _check_region(dataset: Dataset, modality: Modality | None) -> None:
    # A photograph centred on the disc is one of the usual fields in screening.
    is_photograph = modality == "fundus" or dataset.get("Modality") == "OP"
    allowed = (*_RETINAL_CODES, *(_OPTIC_NERVE_HEAD if is_photograph else ()))
    for item in (dataset, *_in_groups(dataset, "FrameAnatomySequence")):
        for region in item.get("AnatomicRegionSequence") or ():
            code, meaning = (str(region.get(key) or "") for key in ("CodeValue", "CodeMeaning"))
            if (code or meaning) and code not in allowed and not _RETINAL_WORDS.search(meaning):
                raise RejectedImageError(
                    f"the Anatomic Region of this DICOM picture is {meaning or code}; "
                    "give pictures of the macula or retina"
                )


def _in_groups(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of a sequence from all functional groups."""
    groups = [
        *(dataset.get("SharedFunctionalGroupsSequence") or ()),
        *(dataset.get("PerFrameFunctionalGroupsSequence") or ()),
    ]
    return [item for group in groups for item in group.get(keyword) or ()]


def _eye(dataset: Dataset) -> str:
    anatomy = _in_groups(dataset, "FrameAnatomySequence")
    places = (([dataset], "ImageLaterality"), ([dataset, *anatomy], "FrameLaterality"))
    for items, keyword in (*places, ([dataset], "Laterality")):
        if sides := {str(item.get(keyword)) for item in items if item.get(keyword)}:
            return parse_eye(sides.pop()) if len(sides) == 1 else ""
    return ""


def can_decode(syntax: uid.UID) -> bool:
    return syntax in SYNTAXES
