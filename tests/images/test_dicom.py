import gdcm
import numpy as np
import pytest
from device_files import PHOTO, TOMOGRAPHY, compressed, dicom, item, write_dicom
from drawing import bscan, fundus
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from retifuse.errors import UnreadableImageError
from retifuse.images.discovery import find_images
from retifuse.images.reader import read_scans

COLOUR = fundus()
VOLUME = np.stack([bscan(seed) for seed in range(4)])


@pytest.fixture
def read(tmp_path):
    return lambda dataset: read_scans(write_dicom(tmp_path / "IM0001", dataset))[0]


@pytest.mark.parametrize(
    "sop_class",
    [
        PHOTO,
        uid.OphthalmicPhotography16BitImageStorage,
        uid.VLPhotographicImageStorage,
        uid.SecondaryCaptureImageStorage,
    ],
)
def test_photographs_carry_patient_and_eye(read, sop_class):
    scan = read(dicom(COLOUR, sop_class, PatientID="007", ImageLaterality="L"))
    assert np.array_equal(scan.frames, [COLOUR])
    assert (scan.patient, scan.eye) == ("007", "left")


@pytest.mark.parametrize(
    ("stored", "photometric", "bits"),
    [
        (VOLUME, "MONOCHROME2", 8),
        (255 - VOLUME, "MONOCHROME1", 8),
        (VOLUME * np.uint16(16), "MONOCHROME2", 12),
        (VOLUME * np.uint16(16), "MONOCHROME2", 16),
        (4095 - VOLUME * np.uint16(16), "MONOCHROME1", 12),
        (VOLUME * np.uint16(257), "MONOCHROME2", 16),
        ((VOLUME * np.int32(256) - 32768).astype(np.int16), "MONOCHROME2", 16),
        (VOLUME * np.int16(16), "MONOCHROME2", 16),
    ],
)
def test_volumes_in_every_grey_scale(read, stored, photometric, bits):
    scan = read(dicom(stored, TOMOGRAPHY, photometric, bits))
    assert np.array_equal(scan.frames, VOLUME)
    assert scan.modality == "oct"


def test_rle_and_jpeg_2000_and_deflate_are_lossless(read):
    rle, deflated = dicom(VOLUME, TOMOGRAPHY), dicom(VOLUME, TOMOGRAPHY)
    rle.compress(uid.RLELossless, encoding_plugin="pydicom")
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    zeiss = dicom(VOLUME, TOMOGRAPHY, Manufacturer="Carl Zeiss Meditec")
    for dataset in (
        rle,
        deflated,
        compressed(zeiss, VOLUME, uid.JPEG2000Lossless, format="JPEG2000"),
    ):
        assert np.array_equal(read(dataset).frames, VOLUME)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless"])
@pytest.mark.parametrize("frames", [VOLUME, COLOUR[np.newaxis]], ids=["volume", "photograph"])
def test_jpeg_lossless_and_jpeg_ls(tmp_path, syntax, frames):
    path = write_dicom(
        tmp_path / "a.dcm", dicom(frames.squeeze(), uid.SecondaryCaptureImageStorage)
    )
    reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(tmp_path / "packed.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert np.array_equal(read_scans(tmp_path / "packed.dcm")[0].frames, frames)


def test_a_palette_is_applied(read):
    dataset = dicom(255 - VOLUME[0], photometric="PALETTE COLOR")
    table = (np.arange(255, -1, -1) * 257).astype("<u2").tobytes()
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", table)
    assert np.array_equal(read(dataset).frames[0], np.dstack([VOLUME[0]] * 3))


def test_ybr_becomes_rgb_exactly_once(read):
    plain = dicom(convert_color_space(COLOUR, "RGB", "YBR_FULL"), photometric="YBR_FULL")
    jpeg = compressed(dicom(COLOUR), [COLOUR], uid.JPEGBaseline8Bit, format="JPEG", quality=95)
    jpeg.PhotometricInterpretation = "YBR_FULL_422"
    for dataset in (plain, jpeg):
        assert np.abs(read(dataset).frames[0] - COLOUR.astype(int)).mean() < 3


def test_a_bare_data_set_without_preamble_or_extension(tmp_path):
    dataset = dicom(COLOUR, PatientID="7")
    del dataset.file_meta
    dataset.save_as(tmp_path / "IM1", implicit_vr=True)
    (path,) = find_images(tmp_path).images
    assert np.array_equal(read_scans(path)[0].frames, [COLOUR])


def sides(*letters):
    return [item(FrameAnatomySequence=[item(FrameLaterality=letter)]) for letter in letters]


@pytest.mark.parametrize(
    ("attributes", "eye"),
    [
        ({"ImageLaterality": "R", "SharedFunctionalGroupsSequence": sides("L")}, "right"),
        ({"SharedFunctionalGroupsSequence": sides("L"), "Laterality": "R"}, "left"),
        ({"PerFrameFunctionalGroupsSequence": sides(*"LLLL")}, "left"),
        ({"PerFrameFunctionalGroupsSequence": sides(*"LLRR"), "Laterality": "R"}, ""),
        ({"ImageLaterality": "", "Laterality": "R"}, "right"),
        ({"ImageLaterality": "B", "Laterality": "R"}, ""),
        ({}, ""),
    ],
)
def test_the_eye_comes_from_the_most_specific_tag(read, attributes, eye):
    assert read(dicom(VOLUME, TOMOGRAPHY, **attributes)).eye == eye


@pytest.mark.parametrize(
    ("sop_class", "attributes", "reason"),
    [
        (uid.CTImageStorage, {}, "CT Image"),
        (uid.EncapsulatedPDFStorage, {}, "PDF"),
        ("1.2.840.10008.5.1.4.1.1.77.1.5.5", {}, "Wide Field"),
        ("1.2.840.10008.5.1.4.1.1.77.1.5.6", {}, "Wide Field"),
        ("1.2.840.10008.5.1.4.1.1.77.1.5.7", {}, "En Face"),
        (uid.SecondaryCaptureImageStorage, {"Modality": "MR"}, "modality MR"),
        (PHOTO, {"AcquisitionDeviceTypeCodeSequence": [item(CodeValue="397247004")]}, "slit lamp"),
        (PHOTO, {"AcquisitionDeviceTypeCodeSequence": [item(CodeValue="A-00E8A")]}, "laser"),
    ],
)
def test_other_objects_are_turned_away_with_the_reason(read, sop_class, attributes, reason):
    scan = read(dicom(COLOUR, sop_class, PatientID="7", **attributes))
    assert (scan.frames, scan.patient) == ([], "7")
    assert reason in scan.refusal


def test_scrambled_zeiss_pixels_are_refused_by_name(read):
    dataset = dicom(VOLUME, TOMOGRAPHY, Manufacturer="Carl Zeiss Meditec")
    compressed(dataset, VOLUME, uid.JPEG2000Lossless, format="JPEG2000")
    dataset.PixelData = encapsulate([bytes(range(90, 190))] * 4)
    with pytest.raises(UnreadableImageError, match="Zeiss has scrambled"):
        read(dataset)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("share", [0.001, 0.003, 0.5, 0.75, 0.99])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_truncated_volume_is_an_error_not_fewer_slices(tmp_path, share, is_compressed):
    dataset = dicom(VOLUME, TOMOGRAPHY)
    if is_compressed:
        compressed(dataset, VOLUME, uid.JPEG2000Lossless, format="JPEG2000")
    path = write_dicom(tmp_path / "a.dcm", dataset)
    path.write_bytes(path.read_bytes()[: 132 + int(path.stat().st_size * share)])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_scans(path)
