"""Writers of small DICOM and Heidelberg files."""

import io
import struct
import zlib

import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate

PHOTO = uid.OphthalmicPhotography8BitImageStorage
TOMOGRAPHY = uid.OphthalmicTomographyImageStorage


def dicom(pixels, sop_class=PHOTO, photometric=None, bits=8, **attributes):
    dataset = Dataset()
    dataset.SOPClassUID = sop_class
    colour = pixels.shape[-1] == 3
    dataset.set_pixel_data(pixels, photometric or ("RGB" if colour else "MONOCHROME2"), bits)
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def compressed(dataset, frames, syntax, **options):
    streams = [io.BytesIO() for _ in frames]
    for frame, stream in zip(frames, streams, strict=True):
        Image.fromarray(frame).save(stream, **options)
    return encapsulated(dataset, [stream.getvalue() for stream in streams], syntax)


def encapsulated(dataset, streams, syntax, **options):
    dataset.PixelData = encapsulate([bytes(stream) for stream in streams], **options)
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def write_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def _reflectivity(pixels):
    """The inverse of the contrast curve that HEYEX shows."""
    return (np.exp(pixels / 255 * 8.285 - 8.3) - 2.44e-4).astype("<f4")


def write_vol(path, frames, *, patient="", eye="OD", pattern=3):
    height, width = frames[0].shape
    header = bytearray(2048)
    struct.pack_into("<12s3I", header, 0, b"HSF-OCT-103", width, len(frames), height)
    struct.pack_into("<2I", header, 48, 4, 4)
    struct.pack_into("<4sQiI", header, 84, eye.encode(), 131 * 10**15, pattern, 256)
    struct.pack_into("<24s", header, 140, patient.encode("latin-1"))
    struct.pack_into("<3d", header, 24, 0.0114, 0.12, 0.0039)
    scan_header = struct.pack("<12sI", b"HSF-BS-103", 256).ljust(256, b"\0")
    scans = b"".join(scan_header + _reflectivity(frame).tobytes() for frame in frames)
    path.write_bytes(header + bytes(16) + scans)
    return path


def write_e2e(path, series, patient="P-007"):
    """`series` holds an eye (b"L", b"R" or None) and frames for each."""
    from eyepy.io.he.e2e_format import Bscan

    order = np.argsort(Bscan.LUT)
    records = [((1, -1, -1, -1), 9, struct.pack("<97xIc25s", 0, b"F", patient.encode()))]
    for number, (eye, frames) in enumerate(series, 1):
        if eye:
            records.append(((1, 1, number, -1), 11, bytes(14) + eye))
        for index, frame in enumerate(frames):
            meta = bytearray(428)
            struct.pack_into("<4x2I4f4x2f", meta, 0, *frame.shape, -10, 0, 10, 0, 0, 0.004)
            struct.pack_into("<4I", meta, 60, frame.shape[1], len(frames), index, 1)
            struct.pack_into("<Q", meta, 88, 131 * 10**15)
            codes = order[np.searchsorted(Bscan.LUT[order], _reflectivity(frame))].astype("<u2")
            head = struct.pack("<5I", codes.nbytes, 35652097, codes.size, *frame.shape)
            ids = (1, 1, number, 2 * index)
            records += [(ids, 10004, bytes(meta)), (ids, 2**30, head + codes.tobytes())]

    def directory(magic):
        return struct.pack("<12sI20x4I", magic, 100, len(records), 88, 0, 0)

    index, body = b"", b""
    for ids, kind, data in records:
        start = 140 + 44 * len(records) + len(body)
        shared = struct.pack("<3I4i2H2I", start, len(data), 0, *ids, 1, 0, kind, 0)
        index += bytes(4) + shared
        body += struct.pack("<12s8x", b"MDbData") + shared + data
    version = struct.pack("<12sI20x", b"CMDb", 100)
    path.write_bytes(version + directory(b"MDbMDir") + directory(b"MDbDir") + index + body)
    return path


def _scrambled(at):
    """A name that does not sort in the order of the slices."""
    return f"{zlib.crc32(str(at).encode()):08X}"


def write_series(folder, frames, series="1.2.3", start=1, **attributes):
    """A DICOM file for each B-scan."""
    paths = []
    for number, frame in enumerate(frames, start):
        dataset = dicom(frame, TOMOGRAPHY, PatientID="7", SeriesInstanceUID=series, **attributes)
        dataset.InstanceNumber = number
        paths.append(write_dicom(folder / _scrambled((series, number)), dataset))
    return paths


def write_xml(folder, series):
    """Heidelberg's XML export. `series` holds an eye, a scan type and frames for each."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    for eye, kind, frames in series:
        parts.append(f"<Series><Type>{kind}</Type><Laterality>{eye}</Laterality>")
        for at, frame in enumerate([np.full((64, 64), 90, np.uint8), *frames]):
            name = _scrambled((eye, kind, at)) + ".tif"
            Image.fromarray(frame).convert("RGB").save(folder / name)
            parts.append(
                f"<Image><ImageType><Type>{'OCT' if at else 'LOCALIZER'}</Type></ImageType>"
                f"<ImageData><ExamURL>file:///C:\\XMLDATA\\{name}</ExamURL></ImageData></Image>"
            )
        parts.append("</Series>")
    (folder / "export.xml").write_text(
        '<?xml version="1.0"?>\n<HEDX><BODY><Patient><ID>1</ID><PatientID>Ü7</PatientID><Study>'
        "<StudyDate><Date><Year>2026</Year><Month>3</Month><Day>1</Day></Date></StudyDate>"
        f"{''.join(parts)}</Study></Patient></BODY></HEDX>",
        encoding="cp1252",
    )
    return folder / "export.xml"
