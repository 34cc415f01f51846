"""A prediction as a DICOM structured report (TID 1500) in its source's study."""

import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import highdicom
import pydicom
from highdicom import sr
from pydicom import charset, uid
from pydicom.dataset import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, DA, TM

import retifuse
from retifuse.errors import RetifuseError
from retifuse.files import replacing
from retifuse.images.formats import sniff_format
from retifuse.inference.aggregation import worst_of
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.predictor import Predictor
from retifuse.models.folder import model_version
from retifuse.presets import OEDEMA, binary_task, names_oedema, snomed_code
from retifuse.progress import log
from retifuse.tasks import PRESENT, Task

SCHEME = "99RETIFUSE"
# A source must have these, though they may be empty; many exports leave them out.
_MAY_BE_EMPTY = """PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID
StudyDate StudyTime ReferringPhysicianName""".split()
_IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# highdicom copies these into the Contributing Equipment Sequence.
_EQUIPMENT = """Manufacturer ManufacturerModelName DeviceSerialNumber SoftwareVersions StationName
InstitutionName InstitutionalDepartmentName InstitutionAddress""".split()
_UTF_8 = "ISO_IR 192"
_GB2312_ESCAPE = "\x1b$)A"  # pydicom 3.0 leaves it in decoded text

# pydicom 3.0 lacks Latin-9 (PS3.3 tables C.12-2 and C.12-3), and would read it as Latin-1.
charset.python_encoding.setdefault("ISO_IR 203", "iso8859_15")
charset.python_encoding.setdefault("ISO 2022 IR 203", "iso8859_15")
charset.CODES_TO_ENCODINGS.setdefault(b"\x1b-b", "iso8859_15")
charset.ENCODINGS_TO_CODES.setdefault("iso8859_15", b"\x1b-b")


class ReportWriter:
    def __init__(self, predictor: Predictor, folder: Path) -> None:
        self._folder = folder
        self._versions = {kind: model_version(path) for kind, path in predictor.folders.items()}
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, source: Path | str, rows: list[Prediction]) -> list[Prediction]:
        """Write a report if the source is a readable DICOM file, and return the rows unchanged."""
        if rows[0].status != "error" and sniff_format(Path(source)) == "dicom":
            try:
                self.write(Path(source), rows)
            except RetifuseError as error:
                log.warning("%s gets no DICOM report: %s.", source, error)
        return rows

    def write(self, source: Path, rows: Sequence[Prediction]) -> Path:
        """Write the report. A repeat has the same UID, so that a PACS stores it only once."""
        answer = _deciding_row(rows)
        version = self._versions[answer.modality] if answer.modality else retifuse.__version__
        try:
            with warnings.catch_warnings(action="ignore"):  # they quote the patient's name
                report, content = _report(_header(source), answer, version), io.BytesIO()
                report.save_as(content, enforce_file_format=True)
        except Exception as error:  # the libraries raise every kind of exception on a bad header
            if isinstance(error, RetifuseError) or getattr(error, "errno", None):
                raise
            raise RetifuseError(
                f"its header is damaged ({type(error).__name__}); correct it, or export it again"
            ) from error
        path = self._folder / f"{report.SOPInstanceUID}.dcm"
        with replacing(path) as scratch:
            scratch.write_bytes(content.getvalue())
        return path


def _deciding_row(rows: Sequence[Prediction]) -> Prediction:
    summaries = [row for row in rows if row.frame == WHOLE_VOLUME]
    return summaries[0] if summaries else worst_of(rows, "eye")


def _header(source: Path) -> Dataset:
    header = pydicom.dcmread(source, stop_before_pixels=True, force=True)
    _to_unicode(header)
    header.SpecificCharacterSet = _UTF_8
    if lacking := [keyword for keyword in _IDENTIFIERS if not header.get(keyword)]:
        raise RetifuseError(f"it has no {lacking[0]}, which a report must refer to")
    for keyword in _MAY_BE_EMPTY:
        header.setdefault(keyword, "")
    for keyword, parse in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse(header.get(keyword))
        except ValueError:  # a placeholder, such as 00000000
            setattr(header, keyword, "")
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    return header


def _to_unicode(dataset: Dataset) -> None:
    """Replace all text values by plain strings, independent of their character set.

    `Dataset.decode` splits names at the byte of "=", which is also half of some kanji.
    """
    for element in dataset:
        if element.VR == "SQ":
            for item in element.value:
                _to_unicode(item)
        elif element.VR in CUSTOMIZABLE_CHARSET_VR and not element.is_empty:
            values = element.value if element.VM > 1 else [element.value]
            texts = [str(value).replace(_GB2312_ESCAPE, "") for value in values]
            element.value = texts if element.VM > 1 else texts[0]
    dataset.pop("SpecificCharacterSet", None)


def _copied_values(source: Dataset) -> list[object]:
    """Return the values that a report copies from its source, independent of the encoding."""
    copied = highdicom.SOPClass(
        study_instance_uid="1",
        series_instance_uid="1",
        series_number=1,
        sop_instance_uid="1",
        sop_class_uid=uid.ComprehensiveSRStorage,
        instance_number=1,
        modality="SR",
    )
    copied.clear()  # only its choice of attributes is wanted
    copied.copy_patient_and_study_information(source)
    for keyword in (*_IDENTIFIERS, *_EQUIPMENT):
        if keyword in source:
            copied.add(source[keyword])
    return [
        (element.tag, len(element.value) if element.VR == "SQ" else str(element.value))
        for element in copied.iterall()
        if not (element.is_empty or element.is_private or element.tag.element == 0)
    ]


def _report(source: Dataset, row: Prediction, version: str) -> Dataset:
    # A corrected image often keeps its UID, and a PACS would then keep the wrong report.
    subject = [*_copied_values(source), version]
    answer = [
        row.eye,
        row.status,
        row.action,
        row.referable,
        *(result.label for result in row.results.values()),
    ]

    def derived_uid(role: str) -> str:
        return uid.generate_uid(entropy_srcs=[role, repr(list(map(str, subject + answer)))])

    device = sr.DeviceObserverIdentifyingAttributes(
        uid=uid.generate_uid(entropy_srcs=["retifuse", version]), name="retifuse"
    )
    side = {"left": codes.SCT.Left, "right": codes.SCT.Right}.get(row.eye)
    algorithm = sr.AlgorithmIdentification(name="retifuse", version=version)
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(uid=derived_uid("group"), identifier="retifuse"),
        source_images=[
            sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID)
        ],
        finding_type=_finding(row.main.task, row.main.label) if row.main else None,
        finding_sites=[sr.FindingSite(codes.SCT.Eye, laterality=side)],
        algorithm_id=algorithm,
        measurements=[
            sr.Measurement(name, value, codes.UCUM.NoUnits) for name, value in _measurements(row)
        ],
        qualitative_evaluations=_evaluations(row),
    )
    for name, text in (("Reason", row.reason), ("Notice", "Research use only; not a diagnosis.")):
        if text:
            group[0].ContentSequence.append(
                sr.TextContentItem(_private_code(name), text, "CONTAINS")
            )
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(
            observer_device_context=sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=_private_code("classification", "Retinal image classification"),
        imaging_measurements=[group],
        title=codes.DCM.ImagingMeasurementReport,
    )
    report = sr.ComprehensiveSR(
        evidence=[source],
        content=content,
        series_instance_uid=derived_uid("series"),
        series_number=900,
        sop_instance_uid=derived_uid("report"),
        instance_number=1,
        manufacturer="retifuse",
        is_complete=True,
        series_description="retifuse (research use only)",
    )
    report.SpecificCharacterSet = _UTF_8
    scheme = highdicom.coding_schemes.CodingSchemeIdentificationItem(SCHEME, name="retifuse")
    report.CodingSchemeIdentificationSequence = [scheme]
    return report


def _measurements(row: Prediction) -> Iterator[tuple[Code, float]]:
    for at, result in enumerate(row.results.values()):
        task = result.task
        names = {label: f"{task.name} {label}" if at else label for label in task.classes}
        for label, name in ({PRESENT: task.name} if task.kind == "binary" else names).items():
            yield (
                _private_code(f"p {name}", f"Probability of {name}"),
                round(result.probabilities[label], 6),
            )
    for name, count in row.counts.items():
        yield _private_code(f"n {name}", f"Number of {name}"), count


def _evaluations(row: Prediction) -> list[sr.QualitativeEvaluation]:
    yes_or_no = {True: codes.SCT.Yes, False: codes.SCT.No}
    values = [(_private_code("Status"), _private_code(row.status))]
    if row.action:
        values.append((_private_code("Action"), _private_code(row.action)))
    is_dr = bool(row.main and row.main.task.preset)
    if row.referable is not None:
        values.append(
            (_private_code("Referable DR" if is_dr else "Referable"), yes_or_no[row.referable])
        )
    for name, result in row.results.items():
        if result.task.kind == "binary":
            # A finding that is referred below p = 0.5 must not read as absent.
            is_found = result.label == PRESENT or result.finding == "refer"
            is_open = not is_found and result.finding == "review"
            answer = codes.SCT.Undetermined if is_open else yes_or_no[is_found]
            values.append((_finding(result.task, PRESENT), answer))
        elif result is not row.main:
            values.append((_private_code(name), _finding(result.task, result.label)))
    if is_dr and not any(map(names_oedema, row.results)):
        values.append((_finding(binary_task(OEDEMA), PRESENT), _private_code("not assessed")))
    return [sr.QualitativeEvaluation(name, value) for name, value in values]


def _finding(task: Task, label: str) -> Code:
    if code := snomed_code(task, label):
        return Code(code[0], "SCT", code[1])
    if task.kind == "binary":
        return _private_code(task.name if label == PRESENT else f"no {task.name}")
    return _private_code(label)


def _private_code(value: str, meaning: str = "") -> Code:
    """Make a private code. DICOM forbids backslashes, and limits a meaning to 64 characters."""
    return Code(value.replace("\\", "/"), SCHEME, (meaning or value).replace("\\", "/")[:64])
