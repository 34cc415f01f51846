"""What every reader returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # height x width (grey) or height x width x 3 (RGB)
Modality = Literal["oct", "fundus"]

_NO_PATIENT = ("unknown", "none", "anon", "anonymous", "anonymized", "anonymised", "removed")
_EYES = {
    **dict.fromkeys(("l", "left", "os", "le"), "left"),
    **dict.fromkeys(("r", "right", "od", "re"), "right"),
}


@dataclass(frozen=True, kw_only=True)
class Scan:
    """One photograph, one B-scan, or the B-scans of one volume."""

    frames: list[Pixels]
    size: tuple[int, int]  # width and height as stored, before any reduced decoding
    patient: str = ""
    eye: str = ""
    modality: Modality | None = None  # only where the file itself declares it
    refusal: str = ""  # why a sound series is not for these models; it then has no frames


def parse_patient(text: str) -> str:
    """The id, or empty for the placeholders that anonymisers give to everyone alike."""
    return "" if text.strip().casefold() in _NO_PATIENT else text.strip()


def parse_eye(text: str) -> str:
    """`left` or `right` from any usual spelling, else empty: a wrong eye is worse than none."""
    return _EYES.get(text.strip().casefold(), "")
