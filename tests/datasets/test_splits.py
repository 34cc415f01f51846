from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retifuse.datasets.dataset import SPLITS, Case
from retifuse.datasets.splits import SplitSettings, assign_splits


def split(rows, seed=0, **settings):
    """Each row is a label, a patient, a number shared by copies, and a given split."""
    cases = [
        Case(path=Path(), name="", targets={"label": a}, patient=b, split=d) for a, b, _, d in rows
    ]
    return assign_splits(cases, np.array([row[2] for row in rows]), SplitSettings(**settings), seed)


def rows_with(splits):
    patients = st.sampled_from(["", "", "", *map(str, range(25))])
    row = st.tuples(st.sampled_from("abc"), patients, st.integers(0, 90), st.sampled_from(splits))
    return st.lists(row, min_size=1, max_size=70)


@given(
    rows_with([""]) | rows_with(SPLITS) | rows_with(["train", "test"]),
    st.integers(0, 99),
    st.booleans(),
)
def test_no_patient_or_copy_ever_crosses(rows, seed, undersample):
    result = split(rows, seed, undersample=undersample)
    homes = defaultdict(set)
    for (_, patient, copy, given_split), name in zip(rows, result, strict=True):
        if name in SPLITS:
            homes[copy].add(name)
            homes[patient or copy].add(name)
        if given_split:
            assert (name == "test") == (given_split == "test")
    assert all(len(names) == 1 for names in homes.values())
    assert result == split(rows, seed, undersample=undersample)


@given(st.integers(0, 99), st.sampled_from([(0.9, 0.05, 0.05), (0.5, 0.2, 0.3)]))
def test_each_class_is_split_in_the_recipes_shares(seed, shares):
    random = np.random.default_rng(seed)
    patients = random.integers(900, size=2000)
    rows = [("aaaaaabbc"[patient % 9], str(patient), n, "") for n, patient in enumerate(patients)]
    result = split(rows, seed, **dict(zip(SPLITS, shares, strict=True)))
    for label in "abc":
        counts = Counter(name for row, name in zip(rows, result, strict=True) if row[0] == label)
        assert [counts[name] / counts.total() for name in SPLITS] == pytest.approx(shares, abs=0.03)


def test_three_patients_of_a_class_reach_all_three_splits():
    rows = [(label, f"{label}{n % 3}", f"{label}{n}", "") for label in "ab" for n in range(9)]
    result = split(rows, train=0.9, val=0.05, test=0.05)
    assert set(result[:9]) == set(result[9:]) == set(SPLITS)


def test_another_seed_gives_another_split_and_unknown_patients_are_not_one():
    rows = [("a", "", number, "") for number in range(40)]
    assert set(split(rows)) == set(SPLITS)
    assert split(rows, 0) != split(rows, 1)


def test_leaking_images_leave_the_training_side():
    rows = [
        ("a", "p", 0, "train"),
        ("a", "p", 1, "test"),
        ("a", "", 1, "val"),
        ("a", "q", 2, "val"),
        ("a", "", 2, "train"),
        ("a", "r", 3, "train"),
    ]
    assert split(rows) == ["leaking", "test", "leaking", "val", "leaking", "train"]
    assert split(rows, by="image")[0] == "train"


def test_undersampling_balances_all_but_a_given_test_split():
    rows = [("aaab"[n % 4], "", n, SPLITS[n // 40]) for n in range(120)]
    counts = Counter(zip(split(rows, undersample=True), (row[0] for row in rows), strict=True))
    assert [counts[name, label] for name in SPLITS for label in "ab"] == [10, 10, 10, 10, 30, 10]


def test_going_on_with_the_same_data_and_seed_keeps_the_split():
    cases = [Case(path=Path(), name="", targets={"label": "ab"[at % 2]}) for at in range(100)]
    first = assign_splits(cases, np.arange(100), SplitSettings(), 0)
    assert (
        assign_splits(cases, np.arange(100), SplitSettings(), 0, np.equal(first, "train")) == first
    )
