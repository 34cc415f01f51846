from pathlib import Path

import gdcm
import imagecodecs
import numpy as np
import pydicom
import pytest
from device_files import PHOTO, TOMOGRAPHY, compressed, dicom, encapsulated, item, write_dicom
from drawing import bscan, fundus, save
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from retifuse.errors import UnreadableImageError
from retifuse.images import limits, raster
from retifuse.images.dicom_pixels import read_frames
from retifuse.images.discovery import find_images
from retifuse.images.pixels import to_frames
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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("declared", [None, 1, 2])
@pytest.mark.parametrize("form", ["native", "rle", "offsets", "no offsets", "pieces", "one piece"])
def test_frames_beyond_the_declared_number_are_read(read, form, declared):
    dataset = dicom(VOLUME, TOMOGRAPHY)
    streams = [imagecodecs.jpegls_encode(frame) for frame in VOLUME]
    if form == "rle":
        dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    elif form != "native":
        options = {"has_bot": form == "offsets", "fragments_per_frame": 1 + 2 * (form == "pieces")}
        streams = [b"".join(streams)] if form == "one piece" else streams
        encapsulated(dataset, streams, uid.JPEGLSLossless, **options)
    dataset.NumberOfFrames = declared
    assert np.array_equal(read(dataset).frames, VOLUME)


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"keep_rgb": True}])
def test_a_jpeg_stream_decides_layout_and_colour_space(read, planar, photometric, options):
    dataset = dicom(COLOUR)
    compressed(dataset, [COLOUR], uid.JPEGBaseline8Bit, format="JPEG", quality=95, **options)
    dataset.update({"PlanarConfiguration": planar, "PhotometricInterpretation": photometric})
    assert np.abs(read(dataset).frames[0] - COLOUR.astype(int)).mean() < 3


LOSSLESS = {
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k"),
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(
        frame, lossless=True, bitspersample=8 * frame.itemsize
    ),
}


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_lossless_colour_that_is_marked_planar(read, syntax):
    dataset = encapsulated(dicom(COLOUR, PlanarConfiguration=1), [LOSSLESS[syntax](COLOUR)], syntax)
    assert np.array_equal(read(dataset).frames, [COLOUR])


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("black", [0, -2048])
def test_signed_compressed_pixels(read, syntax, black):
    stored = VOLUME * np.int16(16 if black else 4) + np.int16(black)
    streams = [LOSSLESS[syntax](frame.view(np.uint16) & 0xFFF) for frame in stored]
    dataset = encapsulated(dicom(stored, TOMOGRAPHY, bits=12), streams, syntax)
    assert np.array_equal(read(dataset).frames, VOLUME)


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_a_frame_that_is_cut_short_is_an_error(read, syntax):
    stream = LOSSLESS[syntax](VOLUME[0])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read(encapsulated(dicom(VOLUME[0], TOMOGRAPHY), [stream[: len(stream) // 2]], syntax))


@pytest.mark.parametrize("pixels", [VOLUME[0], COLOUR], ids=["grey", "colour"])
def test_12_bit_jpeg(read, pixels):
    stored = pixels * np.uint16(16)
    stream = imagecodecs.jpeg8_encode(stored, level=98, bitspersample=12)
    dataset = encapsulated(dicom(stored, bits=12), [stream], uid.JPEGExtended12Bit)
    assert np.abs(read(dataset).frames[0] - pixels.astype(int)).mean() < 3


def test_a_stream_far_larger_than_its_header_is_not_decoded(read):
    stream = imagecodecs.jpeg8_encode(np.zeros((1000, 1000), np.uint8))
    with pytest.raises(UnreadableImageError, match="damaged"):
        read(encapsulated(dicom(VOLUME[0], TOMOGRAPHY), [stream], uid.JPEGBaseline8Bit))


@pytest.mark.parametrize("is_per_frame", [False, True])
@pytest.mark.parametrize(
    ("sop_class", "code", "meaning", "is_read"),
    [
        (TOMOGRAPHY, "81016008", "Optic nerve head", False),
        (TOMOGRAPHY, "T-AA200", "Cornea", False),
        (TOMOGRAPHY, "31636006", "Anterior chamber of eye", False),
        (PHOTO, "80243003", "Eyelid", False),
        (PHOTO, "81016008", "Optic nerve head", True),
        (TOMOGRAPHY, "5665001", "Netzhaut", True),
        (TOMOGRAPHY, "T-AA000", "Eye", True),
        (TOMOGRAPHY, "99-1", "Macula lutea", True),
    ],
)
def test_the_anatomic_region(read, is_per_frame, sop_class, code, meaning, is_read):
    tags = {"AnatomicRegionSequence": [item(CodeValue=code, CodeMeaning=meaning)]}
    if is_per_frame:
        tags = {"SharedFunctionalGroupsSequence": [item(FrameAnatomySequence=[item(**tags)])]}
    scan = read(dicom(VOLUME[0], sop_class, **tags))
    assert (bool(scan.frames), meaning in scan.refusal) == (is_read, not is_read)


@pytest.mark.parametrize(
    ("pixels", "sop_class", "code", "modality"),
    [
        (COLOUR, TOMOGRAPHY, "OP", "fundus"),
        (VOLUME[0], TOMOGRAPHY, "OP", None),
        (VOLUME[0], PHOTO, "OPT", None),
        (VOLUME[0], TOMOGRAPHY, "OT", "oct"),
    ],
)
def test_a_class_and_a_modality_that_disagree(read, pixels, sop_class, code, modality):
    assert read(dicom(pixels, sop_class, Modality=code)).modality == modality


def test_only_a_file_with_a_header_has_an_issuer(read, tmp_path):
    scan = read(dicom(COLOUR, IssuerOfPatientID="HOSP-A"))
    plain = read_scans(save(tmp_path / "a.png", COLOUR))[0]
    assert [(s.issuer, s.has_header) for s in (scan, plain)] == [("HOSP-A", True), ("", False)]


@pytest.mark.parametrize(
    ("stored", "spacing"),
    [([0.004, 0.012], (0.012, 0.004)), ([0, 0], None), (0.1, None), (None, None)],
)
def test_the_spacing_is_across_then_down(read, stored, spacing):
    groups = [item(PixelMeasuresSequence=[item(PixelSpacing=stored)])]
    for tags in ({"PixelSpacing": stored}, {"SharedFunctionalGroupsSequence": groups}):
        assert read(dicom(VOLUME, TOMOGRAPHY, **tags)).spacing == spacing


def test_a_reason_never_quotes_what_a_parser_failed_on(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("can't decode b'M\\xdcLLER-1' as text")

    monkeypatch.setattr(raster, "read_raster", fail)
    with pytest.raises(UnreadableImageError, match=r"\(can't decode \.\.\.\)"):
        read_scans(save(tmp_path / "a.png", COLOUR))


SAMPLES = sorted((Path(pydicom.__file__).parent / "data").glob("*_files/*.dcm"))
# The first is cut short, and the second has a delimiter written into its stream.
UNSOUND = ("MR_truncated.dcm", "JPEG2000-embedded-sequence-delimiter.dcm")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_none_of_pydicoms_samples_is_called_damaged():
    reasons = []
    for path in SAMPLES:
        try:
            reasons.append(read_scans(path)[0].refusal)
        except UnreadableImageError as error:
            reasons.append(str(error))
    assert len(reasons) > 50
    assert [reason for reason in reasons if "damaged" in reason or "truncated" in reason] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicoms_samples_give_the_pixels_of_its_own_decoders(monkeypatch):
    monkeypatch.setattr(limits, "MIN_SIDE", 1)
    compared = 0
    for path in SAMPLES:
        dataset = pydicom.dcmread(path, force=True)
        if "Rows" not in dataset or "PixelData" not in dataset or path.name in UNSOUND:
            continue
        if path.name == "badVR.dcm":  # its Number of Frames is no number
            continue
        frames = read_frames(dataset)
        is_12_bit = dataset.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit
        if is_12_bit or dataset.BitsStored == 1 or "PALETTE" in dataset.PhotometricInterpretation:
            continue
        stack = pydicom.dcmread(path).pixel_array.reshape(np.shape(frames))
        if stack.min() < 0:
            stack = stack + np.int64(2 ** (dataset.BitsStored - 1))
        expected = to_frames(list(stack), min(dataset.BitsStored, 16))
        assert np.abs(np.array(frames, int) - expected).max() <= 1, path.name
        compared += 1
    assert compared > 50
