"""Heidelberg `.vol` and `.e2e` exports, through eyepy, in the contrast that HEYEX shows."""

import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np
from eyepy.core.utils import from_e2e_intensity, from_vol_intensity
from eyepy.io.he.e2e_format import TypesEnum
from eyepy.io.he.e2e_reader import HeE2eReader
from eyepy.io.he.vol_reader import vol_format
from numpy.typing import NDArray

from retifuse.errors import UnreadableImageError
from retifuse.images import limits
from retifuse.images.scan import (
    CIRCLE_REFUSAL,
    Pixels,
    Scan,
    parse_eye,
    parse_patient,
    parse_spacing,
)

_CIRCLE = 2  # the scan pattern code of a circle scan
_PATIENT_ID = slice(140, 164)  # in the header of a .vol file
_TEXT_FIELDS = (slice(104, 200), slice(224, 258))  # the ids, which eyepy can only read as ASCII


def read_vol(path: Path) -> Scan:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as content:
        width, count, height = struct.unpack("<12x3I", content[:24])
        limits.check_dimensions(width, height, count)
        patient = content[_PATIENT_ID].partition(b"\0")[0].decode("latin-1")  # as in .e2e files
        for field in _TEXT_FIELDS:
            content[field] = bytes(len(content[field]))  # in memory only
        vol = vol_format.parse_stream(content)
    is_circle = vol.scan_pattern == _CIRCLE
    return Scan(
        frames=[] if is_circle else [_displayed(scan.data) for scan in vol.bscans],
        size=(width, height),
        patient=parse_patient(patient),
        eye=parse_eye(vol.scan_position),
        date=_date(vol.visit_date) or _date(vol.exam_time),
        has_header=True,
        spacing=parse_spacing(vol.scale_x, vol.scale_y),
        modality="oct",
        refusal=CIRCLE_REFUSAL if is_circle else "",
    )


def _date(time: str) -> str:
    """Convert ISO 8601 to YYYYMMDD. An unset field, or eyepy's default, gives an empty string."""
    return time[:10].replace("-", "") if time > "2000-01-01T00:00:00" else ""


def _displayed(scan: NDArray[np.float32]) -> Pixels:
    """Convert to grey levels. HEYEX stores reflectivity from 0 to 1; others store levels."""
    if 1 < np.median(scan) <= scan.max() <= 255:
        return scan.astype(np.uint8)
    return np.asarray(from_vol_intensity(scan.copy()))


def read_e2e(path: Path) -> list[Scan]:
    """Return a scan for each series that has B-scans, with its own patient and eye."""
    with HeE2eReader(path) as reader:
        found = [(series, slices) for series in reader.series if (slices := _bscans_of(series))]
        if not found:
            raise UnreadableImageError(
                "the E2E file holds no B-scans, or is truncated; export it again from HEYEX, "
                "or as .vol or DICOM"
            )
        count = sum(len(slices) for _, slices in found)
        for _, slices in found:
            meta = slices[0].get_meta()
            limits.check_dimensions(meta["size_x"], meta["size_y"], count)
        return [_read_series(series, slices) for series, slices in found]


def _bscans_of(series: Any) -> list[Any]:
    slices = [series.slices[number] for number in sorted(series.slices)]
    return [item for item in slices if TypesEnum.bscanmeta in item.folders]


def _read_series(series: Any, slices: list[Any]) -> Scan:
    meta = slices[0].get_meta()
    if slices[0].folders[TypesEnum.bscanmeta][0].data.n_bscans > len(slices):
        raise UnreadableImageError(
            "the E2E file is truncated: B-scans are missing; export it again"
        )
    is_circle = meta["scan_pattern"] == _CIRCLE
    sides = {folder.data.laterality.name for folder in series.folders.get(TypesEnum.laterality, ())}
    people = series.patient.folders.get(TypesEnum.patient, ())
    return Scan(
        frames=[] if is_circle else [from_e2e_intensity(bscan.get_bscan()) for bscan in slices],
        size=(meta["size_x"], meta["size_y"]),
        patient=parse_patient(people[0].data.patient_id) if people else "",
        eye=parse_eye(sides.pop()) if len(sides) == 1 else "",
        date=_date(meta["acquisitionTime"]),
        has_header=True,
        modality="oct",
        refusal=CIRCLE_REFUSAL if is_circle else "",
    )
