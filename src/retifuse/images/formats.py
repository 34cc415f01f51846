"""Telling formats apart by content, since extensions are often wrong or absent."""

import re
from pathlib import Path
from typing import Literal

Format = Literal["raster", "dicom", "vol", "e2e", "xml", "topcon"]

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .dcm .dicom .vol .e2e .fda .fds "
    # Not read, but plainly images: they get a row that says so.
    ".gif .heic .heif .avif .jp2 .ppm .pgm".split()
)

_SIGNATURES: dict[Format, bytes] = {
    # DICOM comes first: its 128-byte preamble may hold a TIFF header.
    "dicom": rb".{128}DICM|[\x02\x08]\x00[\x00-\x18]\x00(UL|CS|UI|OB|.\x00\x00\x00)",
    "raster": rb"\xff\xd8\xff|\x89PNG|II[*+]\x00|MM\x00[*+]|BM.{4}\x00{4}|RIFF.{4}WEBP",
    "vol": rb"HSF-OCT|ep-v\d",  # as HEYEX and as eyepy write it
    "e2e": rb"CMDb|E2EMultipleVolumeFile",
    "xml": rb"(\xef\xbb\xbf)?\s*(<\?[^>]*>\s*|<!--[^>]*>\s*)*<HEDX",  # with no DOCTYPE
    "topcon": rb"FOCT",
}


def sniff_format(path: Path) -> Format | None:
    with path.open("rb") as file:
        head = file.read(512)
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, head, re.S)), None)
