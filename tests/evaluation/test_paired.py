"""Several models on the same images."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from drawing import bscan, fundus, save, write_table
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from serving import stub_models

import retifuse
from retifuse import RetifuseError
from retifuse.datasets import index
from retifuse.models.folder import read_manifest, write_manifest
from retifuse.scoring.metrics import Share, ranking
from retifuse.scoring.paired import auc_difference, share_difference


def delong(first, second, is_positive):
    """As in DeLong et al. (1988): from every pair of a positive and a negative."""
    gaps = [np.subtract.outer(one[is_positive], one[~is_positive]) for one in (first, second)]
    wins = (np.sign(gaps) + 1) / 2
    covariance = sum(np.cov(parts) / parts.shape[1] for parts in (wins.mean(1), wins.mean(2)))
    difference, error = wins[0].mean() - wins[1].mean(), np.sqrt([1, -1] @ covariance @ [1, -1])
    low, high = norm.interval(0.95, difference, error)
    return difference, low, high, 2 * norm.sf(abs(difference) / error)


def paired_aucs(scores, is_positive, groups):
    return auc_difference(*([ranking(one, is_positive)] for one in scores), groups)


def paired_shares(first, second, groups):
    everyone = np.ones(len(groups), bool)
    return share_difference(Share(first, everyone), Share(second, everyone), groups)


@given(st.integers(0, 10_000))
def test_delongs_test_agrees_with_its_definition_and_ignores_repeated_images(seed):
    random, is_positive = np.random.default_rng(seed), np.arange(50) < 18
    scores = (random.normal(size=(2, 50)) + random.normal(size=50) + is_positive).round()
    expected = delong(*scores, is_positive)
    assert paired_aucs(scores, is_positive, np.arange(50))[:4] == pytest.approx(expected, abs=1e-6)
    thrice = paired_aucs(np.tile(scores, 3), np.tile(is_positive, 3), np.arange(150) % 50)
    assert thrice[:4] == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 60))
def test_mcnemars_test_is_the_exact_binomial_test(first, second, neither):
    cells = np.repeat([0, 1, 2], [first, second, neither])
    found = paired_shares(cells == 0, cells == 1, np.arange(len(cells)))
    expected = binomtest(first, first + second).pvalue if first + second else 1
    assert (found.test, found.p) == ("McNemar", pytest.approx(expected))
    one, other = ((count + 1) / (len(cells) + 2) for count in (first, second))
    error = np.sqrt((one + other - (one - other) ** 2) / (len(cells) + 2))  # Bonett and Price's
    bounds = np.clip(norm.interval(0.95, one - other, error), -1, 1)
    assert (found.low, found.high) == pytest.approx(tuple(bounds), abs=1e-6)


@given(st.integers(0, 10_000))
def test_with_several_images_each_the_models_are_swapped_by_patient(seed):
    random, groups = np.random.default_rng(seed), np.repeat(np.arange(8), [1, 2, 2, 3, 1, 4, 2, 2])
    first, second = random.random((2, len(groups))) < [[0.7], [0.4]]
    gains = np.bincount(groups, first * 1 - second)
    swapped = np.array(list(itertools.product([1, -1], repeat=8))) @ gains
    found = paired_shares(first, second, groups)
    assert found.test == "permutation"
    assert found.p == pytest.approx(np.mean(np.abs(swapped) >= abs(gains.sum())))


def test_equal_models_seem_to_differ_one_time_in_twenty():
    random, groups, found = np.random.default_rng(0), np.arange(240) // 3, []
    for _ in range(400):
        is_positive = (random.random(80) < 0.4)[groups] ^ (random.random(240) < 0.1)
        scores = is_positive + random.normal(size=(2, 80))[:, groups] + random.random((2, 240))
        both = paired_aucs(scores, is_positive, groups), paired_shares(*scores > 1, groups)
        found.append([(one.p < 0.05, not one.low <= 0 <= one.high) for one in both])
    assert np.all((np.mean(found, axis=0) > 0.015) & (np.mean(found, axis=0) < 0.085))


def changed(model, folder, **changes):
    manifest = read_manifest(shutil.copytree(model, folder))
    write_manifest(folder, manifest.model_copy(update=changes))
    return folder


@pytest.fixture
def decoded(monkeypatch):
    paths, read = [], index.read_scans
    monkeypatch.setattr(
        index, "read_scans", lambda path, **k: paths.append(path) or read(path, **k)
    )
    return paths


def test_two_models_of_one_name_are_compared_on_images_decoded_once(
    three_tasks, graded, decoded, shell, tmp_path
):
    main, *further = read_manifest(three_tasks).tasks
    wary = main.model_copy(update={"thresholds": main.thresholds.model_copy(update={"clear": 0})})
    first = changed(three_tasks, tmp_path / "a" / "ours")
    second = changed(three_tasks, tmp_path / "b" / "ours", tasks=(wary, *further))
    result = shell("evaluate", graded, "--model", first, "--model", second, "-o", tmp_path / "r")
    assert (result.status, len(decoded), "ours-2 minus ours" in result.out) == (0, 20, True)
    with (tmp_path / "r" / "differences.csv").open() as file:
        rows = {row["metric"]: row for row in csv.DictReader(file)}
    assert list(rows["accuracy"])[:5] == ["metric", "difference", "low", "high", "p"]
    cleared = rows["cleared_share"]
    assert (float(cleared["difference"]), float(cleared["p"])) == (-1, pytest.approx(2 / 2**7))
    assert (cleared["model"], cleared["reference"], cleared["test"]) == (
        "ours-2",
        "ours",
        "McNemar",
    )
    for key in ("accuracy", "referable_auc", "quadratic_kappa", "tasks.dme.auc"):
        assert (float(rows[key]["difference"]), float(rows[key]["p"])) == (0, 1)
    assert not any(name.startswith("per_class") for name in rows)  # four eyes each are too few
    for name, share in (("ours", 1), ("ours-2", 0)):
        own = json.loads((tmp_path / "r" / name / "metrics.json").read_text())
        assert own["cleared_share"] == share
    page = (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    assert "Cleared share: 1.000 for ours and 0.000 for ours-2, which is lower" in page
    assert "overwritten" in shell("evaluate", graded, "--model", first, "-o", tmp_path / "r").err
    again = shell("evaluate", graded, "--model", first, "--model", second, "-o", tmp_path / "a")
    assert "a run or a model" in again.err


def test_only_images_that_every_model_may_be_scored_on_count(oct_run, oct_data, tmp_path):
    stranger = stub_models.oct_model(tmp_path / "stranger")
    alone = retifuse.evaluate(oct_data, oct_run)
    both = retifuse.evaluate(oct_data, [stranger, oct_run])
    for own in both.models.values():
        assert [row.file for row in own.predictions] == [row.file for row in alone.predictions]
    assert list(both.to_dataframe()["name"]) == 16 * ["stranger"] + 16 * [oct_run.name]
    assert len(both.to_dataframe(table="differences")) == len(both.differences)
    assert both.metrics["flow"]["excluded"] == 64
    assert both.models[oct_run.name].metrics["accuracy"] == alone.metrics["accuracy"]
    assert {row["test"] for row in both.differences} == {"permutation", "DeLong", "bootstrap"}


def test_each_model_answers_as_it_does_alone_at_any_scale(three_tasks, outlined, tmp_path):
    settings = read_manifest(three_tasks).preprocessing.model_copy(update={"decode_size": 128})
    small = changed(three_tasks, tmp_path / "small", preprocessing=settings)
    save(tmp_path / "a.jpg", fundus(1, 1, size=(750, 600)))
    table = write_table(tmp_path / "t.csv", "image,dr", [("a.jpg", "MILD")])
    both = retifuse.evaluate([table, outlined], [three_tasks, small])
    answers = [own.predictions[0].probabilities for own in both.models.values()]
    alone = [retifuse.load(one).predict(tmp_path / "a.jpg")[0] for one in (three_tasks, small)]
    assert answers == [row.probabilities for row in alone]
    assert answers[0] != answers[1]
    assert "tasks.lesions.per_class.hard_exudates.aupr" in [r["metric"] for r in both.differences]


def test_models_for_two_kinds_of_image_are_refused(three_tasks, oct_run, tmp_path):
    save(tmp_path / "CNV" / "a.png", bscan())
    with pytest.raises(RetifuseError, match="same kind of image"):
        retifuse.evaluate(tmp_path, [oct_run, three_tasks])


def test_models_with_other_tasks_meet_on_the_rows_and_the_truth_that_they_share(
    three_tasks, graded, tmp_path
):
    (tmp_path / "plain").mkdir()
    plain = stub_models.fundus_model(tmp_path / "plain", tasks=(stub_models.DR,))
    labels = enumerate([(0, 1), (1, 0), ("", 1), (3, 0), (4, 1)])
    rows = [(graded.with_name(f"{at}.png"), *pair) for at, pair in labels]
    table = write_table(tmp_path / "t.csv", "image,dr,dme", rows)
    both = retifuse.evaluate(table, [three_tasks, plain], tmp_path / "r")
    assert [(m.metrics["n"], m.metrics["n_to_refer"]) for m in both.models.values()] == [
        (4, 3),
        (4, 2),
    ]
    assert (both.differences[0]["metric"], both.differences[0]["n"]) == ("missed_share", 2)
    page = (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    assert "1 images were left out, as they have no truth" in page
    assert "plain and three-tasks" in page
