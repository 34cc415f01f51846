"""Spreadsheets as clinics keep them must not put one person on both sides of a split."""

from collections import defaultdict
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from drawing import fundus, save, write_table
from loading import labelled

import retifuse
from retifuse import Columns, RetifuseError
from retifuse.datasets.cells import Table
from retifuse.datasets.dataset import Case
from retifuse.datasets.groups import with_inferred_groups
from retifuse.datasets.headings import WantedColumns
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.splits import SplitSettings, assign_splits
from retifuse.datasets.tables import read_table
from retifuse.images.names import identify
from retifuse.presets import DR_GRADES


@pytest.fixture
def read(tmp_path):
    def rows_of(header, rows, **columns):
        return read_table(
            Table(write_table(tmp_path / "a.csv", header, rows)), WantedColumns(**columns)
        ).rows

    return rows_of


@pytest.mark.parametrize("heading", ["Hosp No.", "MRN", "Patient #", "PatientNumber", "Pt ID"])
def test_usual_headings_of_patient_ids(read, heading):
    assert read(f"Photo,Grade,{heading}", [("a", 0, "P1")])[0].patient == "P1"


def test_a_column_that_may_hold_patients_must_be_settled(read):
    rows = [(f"{at}.png", 0, at // 2, at % 3, 50 + at // 2) for at in range(20)]
    header = "image,label,Study ID,site_id,Patient age"
    with pytest.raises(RetifuseError, match='--patient-column "Study ID"'):
        read(header, rows)
    assert read(header, rows, patient="study id")[3].patient == "1"
    assert read(header, rows, patient="none")[3].patient == ""
    assert read(header.replace("Study ID", "weight"), rows)[3].patient == ""


def test_ditto_marks_repeat_the_cell_above(read):
    rows = read("image,label,patient", [("a", 2, "P1"), ("b", '""""', "〃"), ("c", 0, "ditto")])
    assert [(row.label, row.patient) for row in rows] == [("2", "P1"), ("2", "P1"), ("0", "P1")]


def test_same_can_be_a_label(read):
    rows = read("image,label,patient", [("a", "worse", "P1"), ("b", "same", "same")])
    assert (rows[1].label, rows[1].patient) == ("same", "P1")


def test_a_patient_number_comes_before_a_hospital_number(read):
    assert read("image,label,Hospital No,Patient No", [("a", 0, 1, "P1")])[0].patient == "P1"


@pytest.mark.parametrize("heading", ["PatientName", "File No", "patient_hash", "anon_patient"])
def test_other_headings_that_may_hold_patients(read, heading):
    with pytest.raises(RetifuseError, match="may tell which images"):
        read(f"image,label,{heading}", [(at, 0, at // 2) for at in range(20)])


@pytest.mark.parametrize(
    ("name", "patient"),
    [
        ("10_left_2.jpg", "10"),
        ("10_left (2).jpg", "10"),
        ("20240105_left_1.png", ""),
        ("3_left_P0.png", ""),
    ],
)
def test_only_a_retakes_number_may_follow_the_eye(name, patient):
    assert identify(name).patient == patient


def test_ids_on_first_rows_alone_are_refused(read):
    rows = [(f"{at}.png", 0, "" if at % 2 else f"P{at}") for at in range(10)]
    with pytest.raises(RetifuseError, match="row 3 and others have none"):
        read("image,label,patient", rows)


@pytest.mark.parametrize(
    "header",
    [
        "RE photo,RE grade,LE photo,LE grade",
        "Image (OD),Label (OD),Image (OS),Label (OS)",
        "ImageOD,GradeOD,ImageOS,GradeOS",
        "imageod,gradeod,imageos,gradeos",
        "RightEyeImage,RightDRGrade (0-4),LeftEyeImage,LeftDRGrade (0-4)",
        "Right-Fundus,Right eye DR,Left-Fundus,Left eye DR",
        "file_r,dr_r,file_l,dr_l",
        "Right eye,,Left eye,,\nImage,Grade,Image,Grade",
        "Audit 2026\nOD,OD,OS,OS,Who\nImage,Grade,Image,Grade",
        "Image,Grade,Image,Grade,\nR,R,L,L",
    ],
)
def test_a_row_may_hold_both_eyes(read, header):
    rows = read(
        f"{header},patient",
        [("a", 0, "b", 2, "P1"), ("c", 1, "d", 3, ""), ("-", "", "e", 4, "P3")],
    )
    assert [(row.image, row.label, row.eye, row.patient or row.stand_in) for row in rows] == [
        *(("a", "0", "right", "P1"), ("b", "2", "left", "P1")),
        *(("c", "1", "right", "c"), ("d", "3", "left", "c")),
        ("e", "4", "left", "P3"),
    ]


def test_freely_typed_grades_make_no_classes_of_their_own(tmp_path):
    labels = 3 * ["0", "No retinopathy", "Mild", "2", "Mod NPDR", "PDR", "3", "U/G", "?mod"]
    for at in range(len(labels)):
        (tmp_path / f"{at}.png").touch()
    table = write_table(tmp_path / "a.csv", "image,label", enumerate(labels))
    dataset = labelled(table)
    assert dataset.tasks[0].classes == DR_GRADES.classes
    assert ["'?mod' is none of" in problem.message for problem in dataset.problems] == [True]


def test_ids_that_differ_only_in_dress_are_reported(tmp_path):
    ids = ["0412037", "412037", "RX-12", "rx 12", "1-12", "11-2"]
    rows = [
        (save(tmp_path / f"{at}.png", fundus(at)).name, at % 2, one) for at, one in enumerate(ids)
    ]
    audit = retifuse.audit(write_table(tmp_path / "a.csv", "image,label,patient", rows))
    assert sorted(one.files for one in audit.findings if one.kind == "similar_patients") == [
        ["0.png", "1.png"],
        ["2.png", "3.png"],
    ]


@pytest.mark.parametrize(
    ("name", "patients"),
    [
        ("{label}/person {n}/visit/{at}.png", ["", ""]),
        ("{label}/{n:03}_{eye}_{at}.png", ["", ""]),
        ("day {day}/{n}_{eye}.png", ["", ""]),
        ("{at}.png", ["{n}", "{n:07}"]),
    ],
)
def test_one_persons_images_stay_together(name, patients):
    cases = []
    for at in range(120):
        facts = {
            "at": at,
            "day": at * 7 % 20,
            "n": at // 2,
            "eye": ("OD", "OS")[at % 2],
            "label": "ab"[at // 2 % 2],
        }
        patient = patients[at % 2].format(**facts)
        cases.append(
            Case(
                path=Path(),
                name=name.format(**facts),
                targets={"label": facts["label"]},
                patient=patient,
            )
        )
    homes = defaultdict(set)
    for at, part in enumerate(assign_splits(cases, np.arange(120), SplitSettings(), 0)):
        homes[at // 2].add(part)
    assert {len(parts) for parts in homes.values()} == {1}
    assert len(set().union(*homes.values())) == 3


@pytest.mark.parametrize("name", ["class {label}/{at}.png", "camera {camera}/{at}_left_x.png"])
def test_classes_and_devices_are_no_kin(name):
    cases = [
        Case(
            path=Path(),
            name=name.format(at=at, label=at % 12, camera=at % 5),
            targets={"label": str(at % 12)},
        )
        for at in range(120)
    ]
    assert len(set(with_inferred_groups(cases, np.arange(120)))) == 120


def test_the_datas_own_split_can_be_set_aside(tmp_path):
    for name in ("train/A/1.png", "train/B/2.png", "test/A/3.png"):
        save(tmp_path / name, fundus())
    cases = load_dataset(tmp_path, Columns(split="none")).cases
    assert [(case.label, case.split) for case in cases] == [("A", ""), ("A", ""), ("B", "")]


@pytest.mark.parametrize("shared", ["Grade", "Diagnosis", "label", "DR"])
def test_each_eye_keeps_its_own_grade_beside_a_shared_one(read, shared):
    rows = read(f"ID,RE photo,RE DR,LE photo,LE DR,{shared}", [("P1", "a", 0, "b", 3, 3)])
    assert [(row.label, row.patient) for row in rows] == [("0", "P1"), ("3", "P1")]


def test_the_labels_of_both_eyes_can_be_named(read):
    header, row = "RE photo,RE R grade,LE photo,LE R grade,Type", ("a", "R0", "b", "R3", "T1")
    assert [one.label for one in read(header, [row], label="R grade")] == ["R0", "R3"]
    assert [one.label for one in read(header, [row], label="Type")] == ["T1", "T1"]


def test_a_heading_above_two_columns(read):
    rows = read("Patient,Image,,Grade,\n,R,L,R,L", [("P1", "a", "b", 0, 3)])
    assert [(row.number, row.image, row.label, row.eye) for row in rows] == [
        (3, "a", "0", "right"),
        (3, "b", "3", "left"),
    ]
    assert read("Image,Grading,\n,DME,DR", [("a", 0, 3)])[0].label == "3"


def test_a_header_that_comes_again_is_no_row(read):
    rows = read("image,label", [("a", 0), ("image", "label"), ("b", 1)])
    assert [(row.number, row.image) for row in rows] == [(2, "a"), (4, "b")]


@pytest.mark.parametrize(
    "heading",
    ["Eye (L/R)", "L/R", "OD/OS", "Eye side", "Side", "Laterality [OD or OS]", "Which eye", "EYE:"],
)
def test_usual_headings_of_the_eye(read, heading):
    rows = read(f"image,label,{heading}", [("a", 0, "R"), ("b", 0, "Left (OS)"), ("c", 0, "OU")])
    assert [row.eye for row in rows] == ["right", "left", ""]


@pytest.mark.parametrize("heading", ["Dominant eye", "Eye (worse)", "Date of birth", "Visit"])
def test_headings_that_only_look_like_the_eye_or_the_date(read, heading):
    rows = read(f"image,label,{heading}", [("a", 0, "R"), ("b", 0, "1950-01-31")])
    assert [(row.eye, row.date) for row in rows] == 2 * [("", "")]


@pytest.mark.parametrize(
    "form",
    "%Y-%m-%d|%Y%m%d|%Y/%m/%d 14:05|%Y-%m-%dT09:00:00+01:00|%d/%m/%Y|%m/%d/%y 2:05 PM|%d.%m.%Y"
    '|%d-%b-%y|%d %B %Y|"%a, %b %d, %Y"'.split("|"),
)
def test_dates_in_any_form(read, form):
    days = [date(2024, 2, 1), date(2021, 11, 30)]
    rows = [(at, 0, "P1", day.strftime(form)) for at, day in enumerate(days)]
    rows = read("image,label,patient,Visit date", [*rows, (2, 0, "P1", "unknown")])
    assert [row.date for row in rows] == ["20240201", "20211130", ""]


def test_the_order_of_day_and_month_is_never_guessed(read, caplog):
    rows = [("a", 0, "P1", "01/02/2024"), ("b", 0, "P1", "02/01/2024")]
    with pytest.raises(RetifuseError, match="row 2: the date '01/02/2024' does not show"):
        read("image,label,patient,date", rows, date="date")
    with pytest.raises(RetifuseError, match="row 2: the date '01/02/2024' does not show"):
        read("image,label,patient,date", rows, label="none")  # as `predict` reads it
    assert [row.date for row in read("image,label,patient,date", rows)] == ["", ""]
    assert "The dates are not used" in caplog.text
    assert read("image,label,patient,date (dd/mm/yyyy)", rows)[0].date == "20240201"
    assert read("image,label,patient,date (MM/DD/YY)", rows)[0].date == "20240102"
    assert read("image,label,patient,date", rows, date="none")[0].date == ""
    assert read("image,label,patient,date", rows[:1])[0].date == ""
    assert "The dates are not used" in caplog.text
    rows = [("a", 0, "P1", "2024-01-31"), ("b", 0, "P1", "02/30/2024")]
    with pytest.raises(RetifuseError, match="row 3: the date '02/30/2024' is not a valid day"):
        read("image,label,patient,date", rows, date="date")


def test_a_spreadsheets_number_for_a_day(read):
    assert read("image,label,date", [("a", 0, 45322)])[0].date == "20240131"
