"""Reading a file, an array or a PIL image into scans. All input goes through here."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retifuse.errors import RetifuseError, UnreadableImageError, cause_of, needs_extra
from retifuse.files import StrPath
from retifuse.images import heidelberg_xml, limits, raster
from retifuse.images.formats import sniff_format
from retifuse.images.scan import Scan

Source = StrPath | NDArray[Any] | Image.Image

DECODE_SIDE = 512
_PATH_ERRORS = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)
_QUOTED = re.compile(r"""\bb['"].*|(?<!\w)['"].*""", re.S)


def read_scans(source: Source, *, min_side: int = DECODE_SIDE) -> list[Scan]:
    """Return the scans in the source. Only a device file with several series has more than one.

    Raises `UnreadableImageError`. A readable file of an unsuitable kind gives a scan with a
    `refusal`.
    """
    if not isinstance(source, str | os.PathLike | np.ndarray | Image.Image):
        raise RetifuseError(f"Expected a path, an array or a PIL image, not {type(source)}.")
    try:
        if isinstance(source, np.ndarray):
            return [raster.read_array(source)]
        if isinstance(source, Image.Image):
            return [raster.read_pil(source)]
        return _read_file(Path(source), min_side)
    except RetifuseError as error:  # a missing extra, too, stops only this one file
        raise UnreadableImageError(str(error)) from error
    except (FileNotFoundError, PermissionError) as error:
        raise UnreadableImageError(
            f"{error.strerror}; check the path and its permissions"
        ) from error
    except MemoryError as error:
        raise UnreadableImageError("too large for the free memory; export it smaller") from error
    except Exception as error:  # decoders raise every kind of exception on damaged bytes
        raise UnreadableImageError(_reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in _PATH_ERRORS:
        return f"{error.strerror}; repair the link, or move the file to a shorter path"
    # Parsers quote the bytes that they fail on, which may be a patient's id or name.
    cause = _QUOTED.sub("...", cause_of(error))
    return f"the file is damaged or truncated ({cause}); copy or export it again"


def read_identity(source: Source) -> Scan:
    """Return the patient and eye from the header of a DICOM file whose pixels are unreadable."""
    with suppress(Exception):  # the header may be damaged too
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if is_file and sniff_format(path := Path(str(source))) == "dicom":
            from retifuse.images.dicom import read_header_identity

            return read_header_identity(path)
    return Scan()


def _read_file(path: Path, min_side: int) -> list[Scan]:
    size = path.stat().st_size
    if not path.is_file():
        raise UnreadableImageError(
            "a folder that cannot be listed, or not a regular file; check its permissions"
        )
    limits.check_file_size(size)
    match sniff_format(path):
        case "raster":
            return [raster.read_raster(path, min_side)]
        case "dicom":
            from retifuse.images.dicom import read_dicom  # slow to import, and often unneeded

            return [read_dicom(path)]
        case "vol" | "e2e" as kind:
            with needs_extra("devices", "Reading a Heidelberg file"):
                from retifuse.images import heidelberg
            return [heidelberg.read_vol(path)] if kind == "vol" else heidelberg.read_e2e(path)
        case "xml":
            return heidelberg_xml.read_xml(path)
        case "topcon":
            raise UnreadableImageError(
                "Topcon .fda and .fds files are not read; in the device's software (IMAGEnet), "
                "export the scan as DICOM, or its B-scans as PNG or TIFF"
            )
    raise UnreadableImageError(
        "not an image in a known format; unpack it if it is an archive, or export it as JPEG, PNG, "
        "TIFF, BMP, WebP or DICOM"
    )
