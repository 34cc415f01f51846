"""What every reader returns."""

import re
import zlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # height x width (grey) or height x width x 3 (RGB)
Modality = Literal["oct", "fundus"]

CIRCLE_REFUSAL = "this is a circle scan around the optic disc; give scans of the macula"

_NO_PATIENT = ("unknown", "none", "anon", "anonymous", "anonymized", "anonymised", "removed")
_EYES = {
    **dict.fromkeys(("l", "left", "os", "le", "lt"), "left"),
    **dict.fromkeys(("r", "right", "od", "re", "rt"), "right"),
}


@dataclass(frozen=True, kw_only=True)
class Scan:
    """One photograph, one B-scan, or the B-scans of one volume."""

    frames: list[Pixels] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)  # width and height as stored, before any reduced decoding
    is_scalable: bool = False  # its frames depend on the `min_side` that it is read with
    patient: str = ""
    issuer: str = ""  # who gave out the patient id; two issuers may use one id for two people
    eye: str = ""
    date: str = ""  # of the study, as YYYYMMDD
    born: str = ""  # a byte from the birth date, enough to tell apart two people with one id
    has_header: bool = False  # the format has a field for the id, which stands even if empty
    spacing: tuple[float, float] | None = None  # mm per pixel, across and down
    series: str = ""  # of a DICOM file, whose other files may hold the rest of a volume
    position: tuple[int, ...] = ()  # the numbers that may order it in that series, the best first
    series_length: int = 0  # the number of files in that series, if the header states it
    modality: Modality | None = None  # only where the file itself declares it
    refusal: str = ""  # why a sound series is not for these models; it then has no frames


def parse_patient(text: str) -> str:
    """The id, or empty for the placeholders that anonymisers give to everyone alike."""
    return "" if text.strip().casefold() in _NO_PATIENT else text.strip()


def birth_byte(date: str) -> str:
    """For `Scan.born`, from YYYYMMDD."""
    return f"{zlib.crc32(date.encode()) % 256:02x}" if date.strip("0") else ""


def parse_spacing(across: float, down: float) -> tuple[float, float] | None:
    """None for the zeros and other placeholders that stand for an unknown size."""
    return (float(across), float(down)) if 0 < across < 1 and 0 < down < 1 else None


def patient_key(patient: str) -> str:
    """Equal for ids that may be one, typed differently: `RX-0042`, `rx 42`."""
    parts = re.findall(r"[^\W\d_]+|\d+", patient.casefold())
    return " ".join(part.lstrip("0") or "0" for part in parts) or patient


def parse_eye(text: str) -> str:
    """`left` or `right` from any usual spelling, else empty: a wrong eye is worse than none."""
    return _EYES.get(text.casefold().replace(".", "").strip().removesuffix("eye").strip(), "")
