import numpy as np
import pytest
from drawn_rows import DR, LIMITS, OCT, row_of, sure
from hypothesis import given
from hypothesis import strategies as st

from retifuse.inference.postprocessing import decide_action, task_result, with_results
from retifuse.presets import task_for
from retifuse.tasks import Thresholds

PARTS = st.lists(st.sampled_from(["refer", "review", "retake", "clear", None]), max_size=6)
GRADES = st.lists(st.floats(0.001, 1), min_size=5, max_size=5).map(
    lambda weights: np.array(weights) ** 4 / np.sum(np.array(weights) ** 4)
)


@given(PARTS, st.booleans())
def test_only_clear_parts_without_a_doubt_clear_and_any_finding_refers(parts, doubt):
    action, known = decide_action(parts, is_in_doubt=doubt), set(parts) - {None}
    assert (action == "clear") == (known == {"clear"} and not doubt)
    assert (action == "refer") == ("refer" in parts)
    assert (action == "retake") == (set(parts) <= {"retake"})


@given(PARTS, PARTS, st.booleans())
def test_order_and_grouping_do_not_change_an_action(first, second, doubt):
    whole = decide_action(first + second, is_in_doubt=doubt)
    assert decide_action(2 * (second + first), is_in_doubt=doubt) == whole
    if None not in first + second:
        groups = [decide_action(one, is_in_doubt=False) for one in (first, second) if one]
        assert decide_action(groups, is_in_doubt=doubt) == whole


@given(GRADES, st.floats(0, 1), st.booleans())
def test_a_picture_is_cleared_only_if_every_task_is_under_its_threshold(grades, other, is_poor):
    row = row_of(DR, grades, other=other, flags=("poor",) * is_poor)
    risk = max(grades[2:].sum(), other)
    assert (row.action == "refer") == (risk >= LIMITS.referable)
    assert (row.action == "clear") == (risk < LIMITS.clear and not is_poor)
    assert row.action != "review" or row.reason


def test_doubt_between_two_grades_of_one_consequence_leaves_the_action_sure():
    mild, severe = row_of(DR, (0.52, 0.46, 0.02, 0, 0)), row_of(DR, (0, 0, 0.52, 0.48, 0))
    assert [(row.status, row.action) for row in (mild, severe)] == [
        ("uncertain", "clear"),
        ("uncertain", "refer"),
    ]


def test_another_disease_refers_and_unsettles_the_main_label():
    row = sure(OCT, "NORMAL", other=0.9)
    assert (row.status, row.action) == ("uncertain", "refer")
    assert "other_disease is found" in row.reason


def test_a_model_without_a_normal_class_gives_no_action():
    assert row_of(task_for(["A", "B"]), (0.9, 0.1)).action is None


def test_a_grade_is_the_median_where_the_task_says_so():
    spread = (0.35, 0.05, 0.3, 0.2, 0.1)
    assert (row_of(DR, spread).label, row_of(DR, spread).confidence) == ("MODERATE", 0.3)
    assert row_of(DR.model_copy(update={"decision": "likeliest"}), spread).label == "NO_DR"


def test_a_label_that_disagrees_with_the_referral_is_uncertain():
    task = DR.model_copy(update={"thresholds": Thresholds(referable=0.4)})
    row = row_of(task, (0.55, 0, 0.45, 0, 0))
    assert (row.label, row.referable, row.status) == ("NO_DR", True, "uncertain")


def test_low_confidence_names_the_rival():
    row = row_of(DR, (0.55, 0.4, 0.05, 0, 0))
    assert (row.status, row.reason) == ("uncertain", "it could also be MILD (p = 0.40)")
    assert row_of(DR, (0.65, 0.3, 0.05, 0, 0)).status == "ok"


@pytest.mark.parametrize(("label", "action"), [("NO_DR", "review"), ("PDR", "refer")])
def test_a_doubt_about_the_picture_outweighs_any_confidence(label, action):
    row = sure(DR, label, flags=("poor",))
    assert (row.status, row.action) == ("uncertain", action)


@given(GRADES)
def test_the_stage_follows_the_label(grades):
    row = row_of(DR, grades)
    assert row.stage == (row.label if row.label in ("NO_DR", "PDR") else "NPDR")


def test_a_task_without_a_normal_class_lets_no_other_task_clear():
    unknown = task_for(["AMD", "DR"])
    assert row_of(unknown, (0.01, 0.99), other=0.9).action == "refer"
    row = row_of(unknown, (0.01, 0.99), other=0.01)
    assert (row.action, row.reason) == ("review", "the task 'label' has no normal class")
    healthy = sure(DR, "NO_DR")
    for normal, action in (((), "review"), (unknown.classes, "clear")):
        further = task_result(unknown.model_copy(update={"normal": normal}), np.array([0.1, 0.9]))
        assert with_results(healthy, [healthy.main, further]).action == action


def test_a_normal_label_is_never_sure_if_the_picture_is_referred():
    task = OCT.model_copy(update={"thresholds": Thresholds(referable=0.2)})
    row = row_of(task, (0.1, 0.1, 0.1, 0.7))
    assert (row.label, row.action, row.status) == ("NORMAL", "refer", "uncertain")
    assert "p = 0.30" in row.reason
