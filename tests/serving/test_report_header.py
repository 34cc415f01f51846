import copy

import pydicom
import pytest
from device_files import TOMOGRAPHY, dicom, item, write_dicom
from drawing import bscan
from pydicom import uid

from retifuse import predict
from retifuse.datasets.dataset import Case
from retifuse.inference.predictions import Prediction
from retifuse.inference.structured_report import ReportWriter


@pytest.fixture
def source():
    study = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4", "Manufacturer": "Maker"}
    return dicom(bscan(), TOMOGRAPHY, PatientID="P1", PatientName="Müller^Jö", **study)


@pytest.fixture
def report_on(predictor, tmp_path):
    writer = ReportWriter(predictor, tmp_path / "reports")

    def write(dataset, text=b""):
        """`text` replaces each run of 64 # in the file, so that pydicom does not encode it."""
        path = write_dicom(tmp_path / "image", dataset)
        path.write_bytes(path.read_bytes().replace(64 * b"#", text.ljust(64)))
        return pydicom.dcmread(
            writer.write(path, [Prediction(case=Case(name=""), status="rejected")])
        )

    return write


def jis(text):
    return text.encode("iso2022_jp_2")


NAMES = [
    ("\\ISO 2022 IR 87", "Yamada^Tarou=山田^太郎=やまだ^たろう", jis),
    ("\\ISO 2022 IR 87", "=宗^秋=そう^あき", jis),  # these hold the bytes of = and ^
    ("ISO 2022 IR 6\\ISO 2022 IR 87", "Miyamoto^=宮本^ま", jis),  # and these of a backslash
    ("ISO 2022 IR 87", "Yamada^Tarou=山田^太郎", jis),
    ("\\ISO 2022 IR 87\\ISO 2022 IR 159", "Mori^Ogai=森^鷗外", jis),
    ("ISO_IR 13", "ﾔﾏﾀﾞ^ﾀﾛｳ", "shift_jis"),
    (
        "ISO 2022 IR 13\\ISO 2022 IR 87",
        "ﾔﾏ^ﾀ=山^太",
        b"\xd4\xcf^\xc0=\x1b$B;3\x1b(J^\x1b$BB@\x1b(J",
    ),
    ("\\ISO 2022 IR 149", "Hong^G=洪^吉", b"Hong^G=\x1b$)C\xfb\xf3^\x1b$)C\xd1\xce"),
    ("\\ISO 2022 IR 58", "Zhang^X=张^小", b"Zhang^X=\x1b$)A\xd5\xc5^\x1b$)A\xd0\xa1"),
    ("GB18030", "Wang^X=王^𠮷", "gb18030"),
    ("GBK", "Wang^X=王^乗", "gbk"),
    ("ISO_IR 192", "Nguyễn^𠮷", "utf-8"),
    ("ISO_IR 101", "Dvořák^Łucja", "iso8859_2"),
    ("ISO_IR 127", "قباني^لنزار", "iso8859_6"),
    ("ISO_IR 144", "Иванов^Пётр", "iso8859_5"),
    ("ISO_IR 166", "นาม^สกุล", "tis_620"),
    ("ISO_IR 203", "Lebœuf^Šárka", "iso8859_15"),
    ("\\ISO 2022 IR 203", "Lebœuf^A", b"\x1b-bLeb\xbduf^A"),
    ("ISO 2022 IR 100\\ISO 2022 IR 126", "Jö^Δ", b"J\xf6^\x1b-F\xc4"),
    ("ISO IR 100", "Müller^Jö", "latin_1"),  # a common misspelling
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("character_set", "name", "encoding"), NAMES)
def test_text_is_intact_in_every_character_set(source, report_on, character_set, name, encoding):
    if isinstance(encoding, str):
        encoding = name.encode(encoding)
    source.SpecificCharacterSet = character_set
    source.PatientName = source.StudyDescription = blank = 64 * "#"
    source.OtherPatientNames = [blank, "B^C"]
    source.OtherPatientIDsSequence = [item(IssuerOfPatientID=blank)]
    report = report_on(source, encoding(name) if callable(encoding) else encoding)
    assert report.SpecificCharacterSet == "ISO_IR 192"
    assert (report.PatientName, report.StudyDescription) == (name, name)
    assert [str(other).strip() for other in report.OtherPatientNames] == [name, "B^C"]
    assert report.OtherPatientIDsSequence[0].IssuerOfPatientID == name


def test_an_item_may_have_its_own_character_set(source, report_on):
    source.SpecificCharacterSet = "ISO_IR 100"
    issuer = item(SpecificCharacterSet="ISO_IR 144", IssuerOfPatientID="Москва")
    source.OtherPatientIDsSequence = [issuer]
    report = report_on(source)
    (copied,) = report.OtherPatientIDsSequence
    assert (report.PatientName, copied.IssuerOfPatientID) == ("Müller^Jö", "Москва")
    assert "SpecificCharacterSet" not in copied


def test_the_japanese_sample_gets_a_report(shared, oct_stub, tmp_path):
    sample = shared.parent / "cases" / "images" / "japanese-name.dcm"
    if not sample.is_file():
        pytest.skip("needs ../shared/cases")
    predict(sample, models=[oct_stub], dicom_reports=tmp_path)
    (path,) = tmp_path.glob("*.dcm")
    assert pydicom.dcmread(path).PatientName == "Yamada^Tarou=山田^太郎"


def test_each_correction_gives_a_new_uid(source, report_on):
    corrections = [
        {},
        {"PatientName": "Miller^Jo"},
        {"PatientName": "Miller^Jo=M^J"},
        {"AccessionNumber": "A1"},
        {"StudyID": "A1"},
        {"PatientBirthDate": "19600101"},
        {"PatientSex": "F"},
        {"PatientAge": "060Y"},
        {"IssuerOfPatientID": "North"},
        {"StudyDate": "20260101"},
        {"StudyDescription": "Macula"},
        {"ReferringPhysicianName": "Roe^Al"},
        {"InstitutionName": "North"},
        {"SeriesInstanceUID": "1.2.3.5"},
        {"OtherPatientIDsSequence": [item(PatientID="1")]},
        {"OtherPatientIDsSequence": [item(PatientID="2")]},
    ]
    reports = []
    for correction in corrections:
        corrected = copy.deepcopy(source)
        corrected.update(correction)
        reports.append(report_on(corrected))
    assert len({report.SOPInstanceUID for report in reports}) == len(corrections)
    assert len({report.SeriesInstanceUID for report in reports}) == len(corrections)


def test_another_encoding_of_the_same_image_keeps_the_uid(source, report_on):
    source.update({"SpecificCharacterSet": "ISO_IR 100", "PatientWeight": "70.5"})
    again = copy.deepcopy(source)
    again.update({"SpecificCharacterSet": "ISO_IR 192", "StudyID": "", "ImageComments": "Again"})
    again.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    assert report_on(source).SOPInstanceUID == report_on(again).SOPInstanceUID


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_values_that_are_too_long_are_copied(source, report_on):
    with pydicom.config.disable_value_validation():
        source.update({"AccessionNumber": 20 * "1", "Manufacturer": 70 * "M"})
    assert report_on(source).AccessionNumber == 20 * "1"
