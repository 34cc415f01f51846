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
    born: str = ""  # a one-byte hash of the birth date, to tell apart two people with one id
    has_header: bool = False  # the format has an id field, which is used even if it is empty
    spacing: tuple[float, float] | None = None  # mm per pixel, across and down
    series: str = ""  # the DICOM Series Instance UID; other files may hold the rest of the volume
    position: tuple[int, ...] = ()  # numbers that order the series, the most reliable first
    series_length: int = 0  # the number of files in that series, if the header states it
    modality: Modality | None = None  # only where the file itself declares it
    refusal: str = ""  # why a readable scan is unsuitable; it then has no frames


def parse_patient(text: str) -> str:
    """Return the id, or an empty string for an anonymiser's placeholder such as `unknown`."""
    return "" if text.strip().casefold() in _NO_PATIENT else text.strip()


def birth_byte(date: str) -> str:
    """Hash a YYYYMMDD birth date to one byte, for `Scan.born`."""
    return f"{zlib.crc32(date.encode()) % 256:02x}" if date.strip("0") else ""


def parse_spacing(across: float, down: float) -> tuple[float, float] | None:
    """Return the pixel spacing, or None for placeholders such as zero."""
    return (float(across), float(down)) if 0 < across < 1 and 0 < down < 1 else None


def patient_key(patient: str) -> str:
    """Return a key that is equal for two spellings of one id, such as `RX-0042` and `rx 42`."""
    parts = re.findall(r"[^\W\d_]+|\d+", patient.casefold())
    return " ".join(part.lstrip("0") or "0" for part in parts) or patient


def parse_eye(text: str) -> str:
    """Return `left` or `right` for any usual spelling, and otherwise an empty string."""
    return _EYES.get(text.casefold().replace(".", "").strip().removesuffix("eye").strip(), "")
