import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from retifuse.evaluation.summary import summarise
from scipy.stats import binomtest
from sklearn import metrics as reference

from retifuse.presets import DR_GRADES, DR_STAGES
from retifuse.scoring.intervals import intervals, wilson
from retifuse.scoring.metrics import Key, Scorer


def scorer_of(matrix, classes=DR_STAGES):
    size = len(classes)
    truth, predicted = np.divmod(np.repeat(np.arange(size * size), np.ravel(matrix)), size)
    return Scorer(classes, truth, np.eye(size)[predicted])


def summary_of(matrix, classes=DR_STAGES):
    return summarise(scorer_of(matrix, classes), np.arange(np.sum(matrix)))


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
    assert [[scores[metric, name] for metric in metrics] for name in DR_STAGES] == by_class
    assert [scores[Key(name)] for name in ("accuracy", *(f"macro_{m}" for m in metrics))] == overall


@given(st.integers(0, 10_000))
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
    low, _ = intervals(Scorer("ab", truth, np.eye(2)[called]), groups)[Key("recall", "b")]
    assert low == pytest.approx(0.256, abs=1e-3)
