"""Heidelberg's XML export: one XML file that describes the pictures in its folder."""

import os
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from retifuse.errors import UnreadableImageError, cause_of
from retifuse.images import limits
from retifuse.images.formats import SUFFIXES
from retifuse.images.pixels import to_grey
from retifuse.images.raster import read_raster
from retifuse.images.scan import CIRCLE_REFUSAL, Pixels, Scan, birth_byte, parse_eye, parse_patient

_MAX_BYTES = 2**28
_REMEDY = "export it again, and keep its pictures in the same folder"


def read_xml(path: Path) -> list[Scan]:
    """Return a scan for each series that has B-scans, in the order that the XML lists them."""
    found = [
        (_identity(patient, study, series), series, images)
        for patient in _parse(path).iter("Patient")
        for study in patient.iterfind("Study")
        for series in study.iterfind("Series")
        if (images := [item for item in series if item.findtext("ImageType/Type") == "OCT"])
    ]
    if not found:
        raise UnreadableImageError("this Heidelberg XML file lists no B-scans; export an OCT scan")
    count, scans = sum(len(images) for *_, images in found), []
    for identity, series, images in found:
        if _is_circle(series, images[0]):
            scans.append(replace(identity, refusal=CIRCLE_REFUSAL))
            continue
        frames = [_bscan(path.parent / _file_name(image), count) for image in images]
        scans.append(replace(identity, frames=frames, size=frames[0].shape[1::-1]))
    return scans


def listed_pictures(path: Path) -> set[str]:
    """Return the lower-case names of the files that belong to the XML's OCT series."""
    with suppress(Exception):  # a damaged file gets its own row, and its pictures get theirs
        return {
            _file_name(image).casefold()
            for series in _parse(path).iter("Series")
            if series.find("Image/ImageType[Type='OCT']") is not None
            for image in series.iterfind("Image")
        }
    return set()


def _parse(path: Path) -> Element:
    if path.stat().st_size > _MAX_BYTES:
        raise UnreadableImageError("the XML file is larger than 256 MiB; export fewer scans")
    content = path.read_bytes()
    try:
        return ElementTree.fromstring(content)
    except ElementTree.ParseError:  # HEYEX writes Windows-1252 without saying so
        return ElementTree.fromstring(content.decode("cp1252", errors="replace"))


def _identity(patient: Element, study: Element, series: Element) -> Scan:
    return Scan(
        patient=parse_patient(patient.findtext("PatientID") or ""),
        eye=parse_eye(series.findtext("Laterality") or ""),
        date=_date(study.find("StudyDate")),
        born=birth_byte(_date(patient.find("Birthdate"))),
        has_header=True,
        modality="oct",
    )


def _date(parent: Element | None) -> str:
    with suppress(ValueError):
        if parent is not None:
            parts = (parent.findtext(f"Date/{name}") or "" for name in ("Year", "Month", "Day"))
            return date(*map(int, parts)).isoformat().replace("-", "")
    return ""


def _is_circle(series: Element, image: Element) -> bool:
    has_centre = image.find("OphthalmicAcquisitionContext/Center") is not None
    return has_centre or "circ" in (series.findtext("Type") or "").casefold()


def _file_name(image: Element) -> str:
    """Return the picture's file name. The XML's path is one on the device's computer."""
    return PureWindowsPath(image.findtext("ImageData/ExamURL") or "").name


def _bscan(path: Path, count: int) -> Pixels:
    if path.suffix.casefold() not in SUFFIXES or not os.path.isfile(path):
        raise UnreadableImageError(f"the B-scan {path.name!r} of this export is missing; {_REMEDY}")
    try:
        frame = read_raster(path, limits.MAX_FRAME_PIXELS).frames[0]
    except Exception as error:  # as each decoder raises its own
        raise UnreadableImageError(
            f"the B-scan {path.name!r} cannot be read ({cause_of(error)}); {_REMEDY}"
        ) from error
    limits.check_dimensions(frame.shape[1], frame.shape[0], count)
    return to_grey(frame)
