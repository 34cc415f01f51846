from dataclasses import replace

import numpy as np
import pytest
from drawn_rows import DR, OCT, rejected, row_of, sure, with_case
from hypothesis import given
from hypothesis import strategies as st

from retifuse import sum_up

HEALTHY = sure(DR, "NO_DR", name="a/1", patient="7", eye="right")
UNGRADABLE = rejected("a/2", patient="7", eye="right")


def graded(grade, eye, date="", **changes):
    row = sure(DR, DR.classes[grade], name=f"{eye}{grade}", patient="7", eye=eye, date=date)
    return replace(row, **changes)


def dark(eye):
    return rejected(patient="7", eye=eye)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([graded(0, "left"), graded(3, "right")], ("SEVERE", "ok", True, "refer")),
        ([graded(0, "left"), graded(1, "right")], ("MILD", "ok", False, "clear")),
        ([graded(0, "left"), dark("right")], ("NO_DR", "uncertain", None, "review")),
        ([graded(0, "left"), dark("left")], ("NO_DR", "ok", False, "review")),
        ([graded(0, "left"), dark("left"), graded(0, "right")], ("NO_DR", "ok", False, "clear")),
        ([graded(0, ""), dark("")], ("NO_DR", "uncertain", None, "review")),
        ([graded(2, "left"), dark("right")], ("MODERATE", "ok", True, "refer")),
        (
            [graded(1, "left"), graded(0, "right", status="uncertain", action="review")],
            ("MILD", "uncertain", False, "review"),
        ),
        (
            [
                graded(1, "left"),
                graded(0, "right", status="uncertain", referable=True, action="refer"),
            ],
            ("MILD", "uncertain", True, "refer"),
        ),
        ([dark("left"), dark("right")], (None, "rejected", None, "retake")),
    ],
)
def test_the_worst_eye_counts_and_an_unseen_eye_clears_no_one(rows, expected):
    for order in (rows, rows[::-1]):
        (patient,) = sum_up(order, "patient")
        assert (patient.label, patient.status, patient.referable, patient.action) == expected


@given(st.integers(0, 10**6))
def test_the_worst_picture_carries_the_highest_risk_of_any(seed):
    random = np.random.default_rng(seed)
    rows = [
        row_of(DR, random.dirichlet([0.7] * 5), other=random.random(), patient="7", eye=eye)
        for eye in ("left", "right")
    ]
    (patient,) = sum_up(rows, "patient")
    assert patient.label == max((row.label for row in rows), key=DR.severity)
    assert sum(patient.probabilities.values()) == pytest.approx(1)
    for task, result in patient.results.items():
        assert result.risk == pytest.approx(max(row.results[task].risk for row in rows))


def test_eyes_strangers_and_modalities_stay_apart():
    scan = replace(graded(0, "left"), modality="oct")
    rows = [graded(0, "left"), graded(2, "left"), graded(1, "right"), scan]
    rows += [with_case(graded(grade, "left"), patient="") for grade in (0, 4)]
    labels = [row.label for row in sum_up(rows, "eye")]
    assert labels == ["MODERATE", "NO_DR", "MILD", "NO_DR", "PDR"]


def test_the_latest_visit_decides_and_by_visit_gives_them_all():
    rows = [graded(0, "left", "20220301"), graded(0, "right", "20220301")]
    rows += [graded(0, "left", "20260301")]
    (patient,) = sum_up(rows, "patient")
    assert (patient.date, patient.action) == ("2026-03-01", "review")
    assert "left eye only" in patient.reason
    visits = [(row.date, row.action) for row in sum_up(rows[::-1], "visit")]
    assert visits == [("2022-03-01", "clear"), ("2026-03-01", "review")]
    assert sum_up([*rows, graded(0, "right", "20260310")], "patient")[0].action == "clear"


def test_an_earlier_finding_stays_in_its_own_visit():
    rows = [graded(3, "left", "20220301"), *(graded(0, e, "20260301") for e in ("left", "right"))]
    assert [row.action for row in sum_up(rows, "visit")] == ["refer", "clear"]
    assert [row.label for row in sum_up(rows, "eye")] == ["NO_DR", "NO_DR"]


def test_two_hospitals_that_share_an_id_are_two_patients():
    one, other = with_case(graded(0, "left"), issuer="A"), with_case(graded(3, "right"), issuer="B")
    assert [row.action for row in sum_up([one, other], "patient")] == ["review", "refer"]
    assert len(sum_up([one, graded(0, "right")], "patient")) == 1


@pytest.mark.parametrize(
    ("good", "failed", "role", "expected"),
    [
        ({}, {}, "picture", "clear"),
        ({}, {"name": "b/2"}, "picture", "review"),
        ({"date": "20260101"}, {"date": "20260101", "name": "b/2"}, "picture", "clear"),
        ({"date": "20260105"}, {"date": "20260101"}, "picture", "clear"),
        ({"date": "20260101"}, {"date": "20260105"}, "picture", "review"),
        ({"date": "20260101"}, {"date": "20260105"}, "other", "review"),
        ({"date": "20240101"}, {"date": "20260101"}, "picture", "retake"),
    ],
)
def test_only_a_retake_makes_up_for_an_ungradable_picture(good, failed, role, expected):
    rows = [with_case(HEALTHY, **good), replace(with_case(UNGRADABLE, **failed), role=role)]
    (row,) = sum_up(rows, "eye")
    assert row.action == expected
    assert (row.status == "ok", row.referable is False) == (expected == "clear",) * 2


@pytest.mark.parametrize(
    "two",
    [({"born": "01"}, {"born": "02"}), ({"name": "a/7_right.jpg"}, {"name": "b/7_right.jpg"})],
)
def test_two_people_with_one_id_are_not_cleared(two):
    (row,) = sum_up([with_case(HEALTHY, **one) for one in two], "eye")
    assert (row.status, row.action, "several people" in row.reason) == ("uncertain", "review", True)


def test_a_patient_seen_in_one_eye_says_so():
    for count in (1, 2):
        assert "right eye only" in sum_up(count * [HEALTHY], "patient")[0].reason


def test_a_doubtful_finding_does_not_hide_a_sure_one():
    rows = [sure(OCT, "DME", patient="7"), sure(OCT, "CNV", patient="7", flags=("poor",))]
    assert "other pictures show DME" in sum_up(rows, "patient")[0].reason


def test_an_eye_that_the_latest_visit_lacks_is_not_cleared():
    rows = [graded(0, "left", "20220301"), graded(0, "right", "20220301")]
    left, right = sum_up([*rows, graded(0, "left", "20260301")], "eye")
    assert (left.action, right.action, right.date) == ("clear", "review", "2022-03-01")
    assert "latest visit" in right.reason
    assert sum_up([graded(3, "right", "20200301"), rows[0]], "eye")[0].action == "refer"


def test_an_earlier_referral_is_named():
    rows = [graded(3, "left", "20220301"), *(graded(0, e, "20260301") for e in ("left", "right"))]
    assert "referred on 2022-03-01" in sum_up(rows, "patient")[0].reason


def test_a_picture_of_an_unknown_eye_does_not_stand_in_for_the_missing_one():
    (row,) = sum_up([graded(0, "left"), graded(1, "")], "patient")
    assert (row.action, "left eye only" in row.reason) == ("review", True)


def test_risks_that_round_to_one():
    rows = [
        row_of(OCT, probabilities, patient="7")
        for probabilities in ((1, 0, 0, 0), (0, 0.6000000000000002, 0.4, 0))
    ]
    assert sum_up(rows, "patient")[0].label == "CNV"
