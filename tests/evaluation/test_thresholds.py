import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retifuse.calibration.thresholds import (
    ValidationSet,
    confidence_threshold,
    fit_task,
    fit_temperature,
    risk_threshold,
)
from retifuse.datasets.dataset import Case
from retifuse.inference.predictions import Prediction
from retifuse.models.classifier import softmax
from retifuse.models.manifest import TrustSettings
from retifuse.models.ood import MahalanobisDetector
from retifuse.presets import DR_GRADES, OCT_CLASSES, binary_task
from retifuse.scoring.metrics import Key, Scorer
from retifuse.scoring.screening import screening


def calibrated(random, count):
    logits = random.normal(0, 3, (count, 4))
    truth = (softmax(logits).cumsum(axis=1) < random.random((count, 1))).sum(axis=1)
    return logits, truth


def fitted(logits, truth, sources=None, groups=None, notes=None):
    evidence = ValidationSet(
        logits=logits,
        truth=truth,
        weights=np.ones(len(truth)),
        groups=np.arange(len(truth)) if groups is None else groups,
        sources=np.zeros(len(truth)) if sources is None else sources,
        is_caught=np.zeros(len(truth), bool),
    )
    return fit_task(
        DR_GRADES, evidence, TrustSettings(), [] if notes is None else notes, is_main=True
    )


@pytest.mark.parametrize("factor", [0.5, 1, 4])
def test_the_temperature_undoes_overconfidence(factor):
    logits, truth = calibrated(np.random.default_rng(0), 5000)
    assert fit_temperature(factor * logits, truth, np.ones(5000)) == pytest.approx(factor, rel=0.06)


@pytest.mark.parametrize("count", [4, 20, 200])
def test_a_set_without_errors_gives_no_extreme_values(count):
    truth, weights = np.arange(count) % 4, np.ones(count)
    logits = 12 * np.eye(4)[truth]
    confidence = softmax(logits, fit_temperature(logits, truth, weights)).max(axis=1)
    assert confidence == pytest.approx(1 - 1 / (count + 2), abs=1e-3)
    threshold, is_shown = confidence_threshold(confidence, truth < 0, weights, 0.05)
    assert (threshold, is_shown) == (0.7, count == 200)
    task = fitted(12 * np.eye(5)[truth], truth)
    assert 0.02 <= task.thresholds.clear <= task.thresholds.referable <= 0.5


def test_the_aims_hold_on_new_images_in_most_draws():
    random, kept = np.random.default_rng(0), []
    logits, truth = calibrated(random, 50_000)
    confidence, is_wrong = softmax(logits).max(axis=1), logits.argmax(axis=1) != truth
    chances = random.beta(3, 1.5, 50_000)
    for rows in random.integers(50_000, size=(60, 400)):
        sure, _ = confidence_threshold(confidence[rows], is_wrong[rows], np.ones(400), 0.1)
        referred, _ = risk_threshold(chances[rows], np.ones(400), 0.1)
        kept.append((is_wrong[confidence >= sure].mean(), np.mean(chances >= referred)))
    errors, sensitivities = np.transpose(kept)
    assert np.mean(errors <= 0.1) > 0.8
    assert np.mean(sensitivities >= 0.9) > 0.8
    assert errors.mean() > 0.05
    assert sensitivities.mean() < 0.95


def test_calibration_error_and_coverage_by_hand():
    chances = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    scorer = Scorer(binary_task("a"), np.array([0, 0, 1, 0]), chances, is_ok=chances[:, 0] > 0.9)
    assert scorer.score()[Key("calibration_error")] == pytest.approx((0.05 + 0.15) / 2)
    assert scorer.score()[Key("ok_accuracy")] == 1
    assert [point["accuracy"] for point in scorer.curves()["accuracy_by_coverage"]] == [
        1,
        1,
        1,
        0.75,
    ]


def test_predictive_values_at_a_stated_prevalence_count_the_ungradable_as_referred():
    actions = 8 * ["refer"] + ["retake", "clear"] + 8 * ["clear"] + ["retake", "review"]
    rows = [
        Prediction(case=Case(name="a", targets={"label": truth}), action=action)
        for action, truth in zip(actions, 10 * ["DME"] + 10 * ["NORMAL"], strict=True)
    ]
    figures = screening(rows, [OCT_CLASSES], np.arange(20), 0.1)
    expected = {"sensitivity": 0.9, "specificity": 0.8, "ppv": 1 / 3, "npv": 72 / 73}
    for name, value in (expected | {"referral_rate": 0.27}).items():
        low, high = figures["intervals"][name]
        assert low < figures[name] == pytest.approx(value)
        assert value < high


@given(st.integers(0, 999))
def test_the_detector_tells_a_left_out_group_even_between_two_known_ones(seed):
    random = np.random.default_rng(seed)
    centre, groups = random.normal(0, 3, 20), np.arange(200) % 2

    def around(points):
        return (points + random.normal(size=(200, 20))).astype(np.float32)

    known = np.outer(2 * groups - 1, centre)
    detector = MahalanobisDetector.fit(around(known), groups)
    assert np.median(detector.distance(around(0))) > np.quantile(
        detector.distance(around(known)), 0.97
    )


def test_a_threshold_meets_its_sensitivity_however_low_it_must_be():
    """Three in ten of the referable eyes look healthy, and they are rare among the healthy."""
    truth = np.r_[np.zeros(5000, int), np.full(100, 2)]
    logits = 8 * np.eye(5)[np.r_[np.zeros(5030, int), np.full(70, 2)]]
    logits += np.random.default_rng(0).normal(0, 0.3, logits.shape)
    task = fitted(logits, truth)
    risks = task.risk(softmax(logits, task.temperature))[truth == 2]
    assert task.thresholds.referable < 0.02
    assert np.mean(risks >= task.thresholds.referable) >= 0.9
    assert np.mean(risks < task.thresholds.clear) <= 0.05


def test_the_missed_share_holds_in_a_small_source_that_is_harder():
    random, sources = np.random.default_rng(0), np.arange(2000) < 80
    truth = 2 * (np.arange(2000) % 2)
    logits = np.where(sources, 1, 8)[:, np.newaxis] * np.eye(5)[truth] - [0, 0, 0, 9, 9]
    logits += random.normal(0, 2, logits.shape)
    task = fitted(logits, truth, sources)
    risks = task.risk(softmax(logits, task.temperature))[sources & (truth == 2)]
    assert np.mean(risks < task.thresholds.clear) <= 0.05


@pytest.mark.parametrize("patients", [44, 45])
def test_many_images_of_few_sick_patients_show_no_missed_share(patients):
    truth, notes = np.repeat([2, 0], 450), []
    groups = np.r_[np.arange(450) % patients, 100 + np.arange(450)]
    fitted(8 * np.eye(5)[truth], truth, groups=groups, notes=notes)
    expected = "Too few patients need referral (44) to show a missed share of 5% or less."
    assert notes == [expected] * (patients < 45)
