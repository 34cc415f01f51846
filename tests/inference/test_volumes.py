import math
from dataclasses import replace

import numpy as np
import pytest
from drawn_rows import DOUBTS, OCT, SLICES, rejected, sure, with_case
from hypothesis import given
from hypothesis import strategies as st

from retifuse.inference.volumes import summarise_volume
from retifuse.presets import task_for

COUNTS = (19, 25, 49, 61, 97, 128, 256, 512)


def summary_of(count, kinds, first=1):
    """`kinds` gives the slices that are not normal, by their place from 0."""
    rows = (SLICES[kinds.get(at, "normal")] for at in range(count))
    return summarise_volume([with_case(row, frame=at) for at, row in enumerate(rows, first)])


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", DOUBTS)
def test_a_few_scattered_doubts_do_not_keep_a_healthy_volume_from_being_cleared(count, kind):
    row = summary_of(count, dict.fromkeys(range(0, count - 1, 18)[: count // 12], kind))
    assert (row.action, row.status, row.label) == ("clear", "ok", "NORMAL")
    assert row.results["other_disease"].label == "false"


@given(st.integers(2, 512), st.floats(0, 1), st.sampled_from(["DME", "other"]), st.integers(0, 99))
def test_a_sure_lesion_is_never_cleared_and_is_referred_from_two_slices(count, place, kind, seed):
    width, random = math.ceil(count / 50), np.random.default_rng(seed)
    start = round(place * (count - width - 1))
    noise = {at: random.choice(DOUBTS) for at in range(count) if random.random() < 0.03}
    narrow, wide = (
        summary_of(count, noise | dict.fromkeys(range(start, start + size), kind))
        for size in (width, width + 1)
    )
    assert narrow.action in ("review", "refer")
    assert wide.action == "refer"
    assert wide.label == "DME" if kind == "DME" else wide.results["other_disease"].label == "true"


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", DOUBTS)
def test_doubt_over_a_stretch_or_all_over_the_volume_is_not_cleared(count, kind):
    stretch = range(count // 2, count // 2 + math.ceil(count / 25) + 1)
    for places in (stretch, range(0, count, 3)):
        assert summary_of(count, dict.fromkeys(places, kind)).action in ("review", "refer")


def test_many_small_findings_are_not_cleared():
    assert summary_of(256, dict.fromkeys(range(0, 256, 8), "DME")).action == "review"


def test_false_alarms_do_not_grow_with_the_number_of_slices():
    random = np.random.default_rng(0)

    def alarms(count):
        noise = (np.flatnonzero(random.random(count) < 0.05) for _ in range(100))
        rows = (summary_of(count, {at: random.choice(DOUBTS) for at in own}) for own in noise)
        return sum(row.action != "clear" for row in rows)

    sparse = alarms(19)
    assert 0 < sparse < 15
    assert alarms(256) < sparse


def test_a_few_slices_far_apart_must_each_be_clear():
    assert [summary_of(7, kinds).action for kinds in ({}, {3: "unusual"})] == ["clear", "review"]


def test_a_volume_whose_first_slice_is_rejected_keeps_its_modality():
    blank = replace(rejected(frame=1), modality=None)
    row = summarise_volume([blank, *(sure(OCT, "DME", frame=at) for at in (2, 3))])
    assert (row.modality, row.label, row.action) == ("oct", "DME", "refer")


def test_slices_are_counted_within_their_series():
    reason = summary_of(7, {2: "DME", 3: "DME"}, first=8).reason
    assert reason == "DME on slices 3, 4 of 7; its slice 1 is frame 8 of the file"


def test_a_further_finding_says_where_it_is_and_unsettles_the_label():
    row = summary_of(49, dict.fromkeys(range(20, 25), "other"))
    assert (row.status, row.action) == ("uncertain", "refer")
    assert "other_disease on slices 21-25" in row.reason


@pytest.mark.parametrize(("labels", "status"), [("AAA", "ok"), ("AAB", "uncertain")])
def test_without_a_normal_class_there_is_no_action(labels, status):
    task = task_for(["A", "B"])
    row = summarise_volume([sure(task, name, frame=at) for at, name in enumerate(labels, 1)])
    assert (row.label, row.status, row.action) == ("A", status, None)


@pytest.mark.parametrize("count", COUNTS)
def test_sure_findings_side_by_side_or_on_a_fiftieth_of_the_slices_are_not_cleared(count):
    for places in ((9, 10), range(0, count, 50)):
        assert summary_of(count, dict.fromkeys(places, "DME")).action in ("review", "refer")
