from dataclasses import replace

import pytest
from device_files import dicom, write_dicom
from drawing import OCT_CLASSES, fundus

from retifuse import Prediction, sum_up
from retifuse.images.discovery import find_images
from retifuse.presets import DR_GRADES

HEALTHY = Prediction(
    file="a/1",
    patient="7",
    eye="right",
    label="NO_DR",
    referable=False,
    probabilities=dict.fromkeys(DR_GRADES, 0.2),
)
UNGRADABLE = Prediction(file="a/2", patient="7", eye="right", status="rejected")


@pytest.mark.parametrize(
    ("graded", "failed", "is_cleared"),
    [
        ({}, {}, True),
        ({}, {"file": "b/2"}, False),
        ({"date": "20260101"}, {"date": "20260101", "file": "b/2"}, True),
        ({"date": "20260201"}, {"date": "20260101"}, True),
        ({"date": "20240101"}, {"date": "20260101"}, False),
        ({"date": "20240101"}, {"date": "20260101", "role": "other"}, False),
    ],
)
def test_only_a_retake_makes_up_for_an_ungradable_picture(graded, failed, is_cleared):
    (row,) = sum_up([replace(HEALTHY, **graded), replace(UNGRADABLE, **failed)], "patient")
    assert (row.status, row.referable) == (("ok", False) if is_cleared else ("uncertain", None))


@pytest.mark.parametrize(
    "two",
    [({"born": "01"}, {"born": "02"}), ({"file": "a/7_right.jpg"}, {"file": "b/7_right.jpg"})],
)
def test_two_people_with_one_id_are_uncertain(two):
    (row,) = sum_up([replace(HEALTHY, **one) for one in two], "patient")
    assert (row.status, "several people" in row.reason) == ("uncertain", True)


def test_a_patient_seen_in_one_eye_says_so():
    for count in (1, 2):
        assert "right eye only" in sum_up(count * [HEALTHY], "patient")[0].reason


def test_a_doubtful_finding_does_not_hide_a_sure_one():
    scan = replace(HEALTHY, referable=None, probabilities=dict.fromkeys(OCT_CLASSES, 0.25))
    rows = [replace(scan, label="DME"), replace(scan, label="CNV", status="uncertain")]
    assert "other pictures show DME" in sum_up(rows, "patient")[0].reason


def test_a_failed_copy_among_dicom_files_is_not_passed_over(tmp_path):
    write_dicom(tmp_path / "disc" / "IM1", dicom(fundus()))
    for name, size in (("disc/IM2", 0), ("disc/IM3", 84), ("disc/LOCKFILE", 0), ("done", 0)):
        (tmp_path / name).write_bytes(bytes(size))
    assert [path.name for path in find_images(tmp_path).images] == ["IM1", "IM2", "IM3"]
