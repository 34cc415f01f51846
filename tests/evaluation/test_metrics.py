import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from retifuse.presets import DR_GRADES, DR_STAGES, binary_task
from retifuse.scoring.intervals import (
    calibration_error_interval,
    estimate_all,
    estimate_share,
    wilson,
)
from retifuse.scoring.metrics import Key, Scorer, Share
from retifuse.scoring.risk import calibration_line, decision_curve
from retifuse.scoring.scored import summarise
from retifuse.scoring.segmentation import count_pixels, segmentation_metrics
from retifuse.scoring.subgroups import group_differences, subgroups


def scorer_of(matrix, task=DR_STAGES):
    size = len(task.classes)
    truth, predicted = np.divmod(np.repeat(np.arange(size * size), np.ravel(matrix)), size)
    return Scorer(task, truth, np.eye(size)[predicted])


def summary_of(matrix, task=DR_STAGES):
    return summarise(scorer_of(matrix, task), np.arange(np.sum(matrix)))


# The fundus paper's Tables 3 to 9, in per cent: precision, recall and F1 of each class, then
# accuracy and the macro averages.
@pytest.mark.parametrize(
    ("matrix", "by_class", "overall", "decimals"),
    [
        (
            [[268, 7, 0], [20, 234, 21], [15, 25, 235]],
            [[88.4, 97.5, 92.7], [88.0, 85.1, 86.5], [91.8, 85.5, 88.5]],
            [89.3, 89.4, 89.3, 89.3],
            1,
        ),
        (
            [[270, 3, 2], [23, 233, 19], [12, 33, 230]],
            [[88.5, 98.2, 93.1], [86.6, 84.7, 85.7], [91.6, 83.6, 87.5]],
            [88.8, 88.9, 88.8, 88.7],
            1,
        ),
        (
            [[269, 5, 1], [13, 240, 22], [10, 27, 238]],
            [[92, 98, 95], [88, 87, 88], [91, 87, 89]],
            [91, 91, 91, 90],
            0,
        ),
    ],
    ids=["densenet", "inception-resnet", "concatenated"],
)
def test_the_fundus_papers_matrices_give_its_printed_metrics(matrix, by_class, overall, decimals):
    scores = {key: round(100 * value, decimals) for key, value in scorer_of(matrix).score().items()}
    metrics = ("precision", "recall", "f1")
    assert [[scores[metric, name] for metric in metrics] for name in DR_STAGES.classes] == by_class
    assert [scores[Key(name)] for name in ("accuracy", *(f"macro_{m}" for m in metrics))] == overall


@pytest.mark.parametrize("seed", range(12))
def test_weighted_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    truth = np.r_[np.arange(5), random.integers(5, size=60)]
    odds = random.integers(1, 5, (65, 5)) + 2.0 * np.eye(5)[truth]  # coarse, so that ranks tie
    odds[:5] += 9 * np.eye(5)
    chances, weights = odds / odds.sum(axis=1, keepdims=True), random.integers(1, 4, 65)
    scores = Scorer(DR_GRADES, truth, chances).score(weights.astype(float))
    called, weighted = chances.argmax(axis=1), {"sample_weight": weights}
    sick, sick_chance = truth >= 2, chances[:, 2:].sum(axis=1)
    expected = {
        "accuracy": reference.accuracy_score(truth, called, **weighted),
        "balanced_accuracy": reference.balanced_accuracy_score(truth, called, **weighted),
        "quadratic_kappa": reference.cohen_kappa_score(
            truth, called, weights="quadratic", **weighted
        ),
        "referable_auc": reference.roc_auc_score(sick, sick_chance, **weighted),
        "referable_sensitivity": reference.recall_score(sick, sick_chance >= 0.5, **weighted),
        "referable_specificity": reference.recall_score(~sick, sick_chance < 0.5, **weighted),
    }
    for kind in ("macro", "weighted"):
        options = {"average": kind, **weighted}
        three = reference.precision_recall_fscore_support(truth, called, **options)[:3]
        expected |= zip((f"{kind}_precision", f"{kind}_recall", f"{kind}_f1"), three, strict=True)
        expected[f"{kind}_auc"] = reference.roc_auc_score(
            truth, chances, multi_class="ovr", **options
        )
    assert {name: scores[Key(name)] for name in expected} == pytest.approx(expected)
    specificity = reference.recall_score(truth != 4, called != 4, **weighted)
    assert scores["specificity", "PDR"] == pytest.approx(specificity)


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_agrees_with_scipy(trials, share):
    hits = round(share * trials)
    expected = binomtest(hits, trials).proportion_ci(method="wilson")
    assert wilson(hits / trials, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_141_of_141_is_not_certainty():
    bounds = summary_of(np.diag([41, 40, 30, 20, 10]), DR_GRADES)["intervals"]
    assert bounds["accuracy"] == pytest.approx([0.9735, 1], abs=1e-4)
    assert bounds.pop("calibration_error") is bounds.pop("brier") is None
    assert bounds.pop("calibration_slope") is None
    low, high = bounds.pop("calibration_intercept")
    assert low < 0 < high
    everything = [
        *(b for one in bounds.pop("per_class").values() for b in one.values()),
        *bounds.values(),
    ]
    assert all(0.5 < low < 0.99 and high == pytest.approx(1) for low, high in everything)


def test_more_images_of_the_same_patients_do_not_narrow_the_interval():
    matrix = np.array([[16, 4, 0], [2, 15, 3], [0, 5, 15]])
    once = summary_of(matrix)["intervals"]["accuracy"]
    tenfold = summarise(scorer_of(10 * matrix), np.arange(600) // 10)["intervals"]["accuracy"]
    assert tenfold == pytest.approx(once)
    assert once == pytest.approx(wilson(46 / 60, 60), abs=0.025)


def test_with_one_class_what_is_undefined_says_so():
    summary = summary_of([[9, 1, 0], [0, 0, 0], [0, 0, 0]])
    assert summary["accuracy"] == summary["balanced_accuracy"] == 0.9
    assert summary["macro_auc"] is summary["quadratic_kappa"] is None
    assert summary["per_class"]["NO_DR"]["specificity"] is None
    assert summary["per_class"]["PDR"]["recall"] is summary["per_class"]["PDR"]["precision"] is None
    assert summary["intervals"]["macro_auc"] is None


def test_a_share_of_few_patients_is_at_least_as_wide_as_wilsons():
    truth = np.r_[np.zeros(60, int), np.ones(4, int)]
    called = np.r_[np.zeros(60, int), 1, 1, 1, 0]
    groups = np.r_[np.arange(60), 60, 61, 62, 62]
    estimates = estimate_all(Scorer(binary_task("a"), truth, np.eye(2)[called]), groups)
    assert estimates[Key("recall", "true")].low == pytest.approx(0.256, abs=1e-3)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=12))
def test_macro_precision_is_scikit_learns_whatever_class_is_absent(pairs):
    truth, called = np.transpose(pairs)
    expected = reference.precision_score(truth, called, average="macro", zero_division=0)
    score = Scorer(DR_STAGES, truth, np.eye(3)[called]).score()[Key("macro_precision")]
    assert score == pytest.approx(expected)


def test_a_class_that_is_never_predicted_halves_the_macro_precision():
    assert summary_of([[9, 0], [1, 0]], binary_task("a"))["macro_precision"] == pytest.approx(0.45)


@pytest.mark.parametrize("n", [12, 300])
def test_one_figure_has_one_interval_under_each_of_its_names(n):
    random = np.random.default_rng(n)
    risks = random.random(n)
    scorer = Scorer(binary_task("a"), (random.random(n) < risks) * 1, np.c_[1 - risks, risks])
    found = estimate_all(scorer, np.arange(n) // 3)
    assert found[Key("sensitivity")] == found["recall", "true"] == found["specificity", "false"]
    assert found[Key("accuracy")] == found[Key("ok_accuracy")] == found[Key("weighted_recall")]
    assert found[Key("auc")] == found["auc", "true"] == pytest.approx(found[Key("macro_auc")])


@pytest.mark.parametrize("alike", [0, 0.5, 1])
@pytest.mark.parametrize("rate", [0.03, 0.4])
def test_a_shares_interval_covers_it_however_alike_a_patients_images_are(alike, rate):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        groups = np.repeat(np.arange(80), random.integers(1, 5, 80))
        shared, own = random.random(80)[groups], random.random(len(groups))
        hits = np.where(random.random(len(groups)) < alike, shared, own) < rate
        _, low, high = estimate_share(Share(hits, groups >= 0), groups)
        covered.append(low <= rate <= high)
    assert np.mean(covered) > 0.91


@pytest.mark.parametrize("error", [0, 0.3])
def test_the_calibration_errors_interval_covers_the_true_error(error):
    random, covered = np.random.default_rng(0), []
    for _ in range(20):
        confidence = random.uniform(0.5, 1, 103)
        truth = (random.random(103) < confidence - error) * 1
        scorer = Scorer(binary_task("a"), truth, np.c_[1 - confidence, confidence])
        low, high = calibration_error_interval(scorer, np.arange(103))
        covered.append(low <= error <= high)
        assert error or low < 0.02
    assert sum(covered) >= 18
    assert (low > 0) == (error > 0)


def test_the_calibration_line_is_that_of_a_logistic_regression():
    random = np.random.default_rng(0)
    odds = random.normal(-1, 2, 2000)
    is_sick, groups = random.random(2000) < expit(0.5 * odds - 0.4), np.arange(2000)
    line = calibration_line(expit(odds), is_sick, groups)
    fitted = LogisticRegression(C=1e9, tol=1e-8).fit(odds[:, np.newaxis], is_sick)
    slope, low, high = line["calibration_slope"]
    assert slope == pytest.approx(fitted.coef_.item(), abs=1e-4)
    assert 0.4 < low < 0.5 < high < 0.6
    shifted = expit(odds + line["calibration_intercept"].value)
    assert shifted.mean() == pytest.approx(is_sick.mean(), abs=1e-6)
    twice = calibration_line(*(np.tile(one, 2) for one in (expit(odds), is_sick, groups)))
    assert twice["calibration_slope"] == pytest.approx((slope, low, high), abs=3e-3)
    separated = calibration_line(expit(odds), odds > logit(0.5), groups)
    assert np.isnan(separated["calibration_slope"].value)


def test_net_benefit_by_hand():
    risks, is_sick = np.array([0.9, 0.3, 0.1, 0.6, 0.1, 0.1, 0.1, 0.1]), np.arange(8) < 3
    point = decision_curve(risks, np.arange(8) >= 6, is_sick, None)[19]
    expected = {"risk": 2 - 1 / 4, "action": 3 - 3 / 4, "refer_all": 3 - 5 / 4}
    assert point == pytest.approx({"threshold": 0.2} | {k: v / 8 for k, v in expected.items()})
    assert decision_curve(risks, ~is_sick, is_sick, 0.1)[9]["refer_all"] == pytest.approx(0)


def test_pixel_aupr_and_dice_are_scikit_learns():
    random = np.random.default_rng(0)
    maps = (random.integers(256, size=(3, 20, 20)) / 256).astype(np.float32)
    masks = random.random(maps.shape) < maps**3
    images = [{"spots": count_pixels(*pair)} for pair in zip(maps, masks, strict=True)]
    found = segmentation_metrics(["spots", "other"], [*images, {}], np.arange(4))["per_class"]
    aupr = reference.average_precision_score(masks.ravel(), maps.ravel())
    dice = reference.f1_score(masks.ravel(), maps.ravel() >= 0.5)
    assert found["spots"] == pytest.approx({"n": 3, "aupr": aupr, "dice": dice})
    assert found["other"] == {"n": 0, "aupr": None, "dice": None}


def test_numbers_are_binned_and_codes_are_not():
    ages = [*map(str, range(31, 66)), "unknown", ""]
    groups = subgroups("age", ages)
    ranges = ["under 40", "40 to under 48", "48 to under 57", "57 and over"]
    assert list(groups) == [*ranges, "unknown", "(empty)"]
    assert [ages[at] for at in groups["under 40"]] == list(map(str, range(31, 40)))
    assert list(subgroups("age", ["49,5", "50"], [50])) == ["under 50", "50 and over"]
    assert list(subgroups("Site no", list(map(str, range(12)))))[9:] == ["9", "10", "11"]


@given(st.lists(st.integers(-9999, 9999), min_size=1), st.sampled_from([1, 100]))
def test_every_row_is_in_one_subgroup(numbers, unit):
    groups = subgroups("x", [f"{number / unit:g}" for number in numbers])
    assert sorted(at for rows in groups.values() for at in rows) == list(range(len(numbers)))
    assert len(groups) <= 10


def test_a_difference_between_groups_is_that_of_newcombes_example():
    """56 of 70 against 48 of 80: method 10 in Statistics in Medicine 17 (1998), 873."""
    groups = {
        name: {"n": n, "accuracy": hits / n, "intervals": {"accuracy": wilson(hits / n, n)}}
        for name, (hits, n) in {"a": (56, 70), "b": (48, 80)}.items()
    }
    (row,) = group_differences(groups)
    assert (row["group"], row["reference"]) == ("a", "b")
    assert [row[k] for k in ("difference", "low", "high")] == pytest.approx(
        [0.2, 0.0524, 0.3339], abs=1e-4
    )
