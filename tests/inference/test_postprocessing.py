from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retifuse
from retifuse.inference.postprocessing import judge
from retifuse.inference.predictions import Prediction
from retifuse.models.manifest import Thresholds
from retifuse.presets import DR_GRADES

LIMITS = Thresholds(confidence=0.6, referable=0.4)
GRADED = retifuse.info("fundus").model_copy(update={"thresholds": LIMITS})


def judged(*probabilities, flags=(), **changes):
    manifest = GRADED.model_copy(update=changes)
    return judge(Prediction(file="a", flags=flags), DR_GRADES, np.array(probabilities), manifest)


def test_a_grade_is_the_median_where_the_manifest_says_so():
    spread = (0.35, 0.05, 0.3, 0.2, 0.1)
    assert (judged(*spread).label, judged(*spread).confidence) == ("MODERATE", 0.3)
    assert judged(*spread, decision="likeliest").label == "NO_DR"


def test_a_label_that_disagrees_with_the_referral_is_uncertain():
    row = judged(0.55, 0, 0.45, 0, 0, thresholds=Thresholds(referable=0.4))
    assert (row.label, row.referable, row.status) == ("NO_DR", True, "uncertain")


def test_low_confidence_names_the_rival():
    row = judged(0.55, 0.4, 0.05, 0, 0)
    assert (row.status, row.reason) == ("uncertain", "it could also be MILD (p = 0.40)")
    assert judged(0.65, 0.3, 0.05, 0, 0).status == "ok"


def test_a_doubt_about_the_picture_outweighs_any_confidence():
    assert judged(1.0, 0, 0, 0, 0, flags=("poor",)).status == "uncertain"


@given(st.lists(st.floats(0.001, 1), min_size=5, max_size=5))
def test_the_stage_agrees_with_the_grade_on_whether_there_is_disease(weights):
    row = judged(*np.array(weights) / sum(weights))
    assert (row.stage == "NO_DR") == (row.label == "NO_DR")
    assert row.stage == "PDR" or row.label != "PDR"


def graded(grade, eye, patient="7", **changes):
    row = replace(judged(*np.eye(5)[grade]), patient=patient, eye=eye, modality="fundus")
    return replace(row, file=f"{eye}{grade}", **changes)


def rejected(eye):
    return Prediction(file="dark", patient="7", eye=eye, status="rejected", modality="fundus")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([graded(0, "left"), graded(3, "right")], ("SEVERE", "ok", True)),
        ([graded(0, "left"), graded(1, "right")], ("MILD", "ok", False)),
        ([graded(0, "left"), rejected("right")], ("NO_DR", "uncertain", None)),
        ([graded(0, "left"), rejected("left")], ("NO_DR", "ok", False)),
        ([graded(0, ""), rejected("")], ("NO_DR", "uncertain", None)),
        ([graded(2, "left"), rejected("right")], ("MODERATE", "ok", True)),
        ([graded(1, "left"), graded(0, "right", status="uncertain")], ("MILD", "uncertain", False)),
        (
            [graded(1, "left"), graded(0, "right", status="uncertain", referable=True)],
            ("MILD", "uncertain", True),
        ),
        ([rejected("left"), rejected("right")], (None, "rejected", None)),
    ],
)
def test_the_worst_eye_counts_and_an_unseen_eye_clears_no_one(rows, expected):
    for order in (rows, rows[::-1]):
        (patient,) = retifuse.sum_up(order, "patient")
        assert (patient.label, patient.status, patient.referable) == expected


def test_eyes_strangers_and_modalities_stay_apart():
    scan = replace(graded(0, "left"), modality="oct")
    rows = [graded(0, "left"), graded(2, "left"), graded(1, "right"), scan]
    rows += [graded(0, "left", patient=""), graded(4, "left", patient="")]
    labels = [row.label for row in retifuse.sum_up(rows, "eye")]
    assert labels == ["MODERATE", "NO_DR", "MILD", "NO_DR", "PDR"]
