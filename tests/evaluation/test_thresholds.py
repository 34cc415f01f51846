import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retifuse.calibration.thresholds import (
    confidence_threshold,
    fit_temperature,
    referral_threshold,
)
from retifuse.inference.postprocessing import softmax
from retifuse.inference.predictions import Prediction
from retifuse.models.ood import MahalanobisDetector
from retifuse.scoring.metrics import Key, Scorer
from retifuse.scoring.screening import screening


def calibrated(random, count):
    logits = random.normal(0, 3, (count, 4))
    truth = (softmax(logits).cumsum(axis=1) < random.random((count, 1))).sum(axis=1)
    return logits, truth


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
    assert 0.02 <= referral_threshold(confidence, weights, 0.9)[0] <= 0.8


def test_the_aims_hold_on_new_images_in_most_draws():
    random, kept = np.random.default_rng(0), []
    logits, truth = calibrated(random, 50_000)
    confidence, is_wrong = softmax(logits).max(axis=1), logits.argmax(axis=1) != truth
    chances = random.beta(3, 1.5, 50_000)
    for rows in random.integers(50_000, size=(60, 400)):
        sure, _ = confidence_threshold(confidence[rows], is_wrong[rows], np.ones(400), 0.1)
        referred, _ = referral_threshold(chances[rows], np.ones(400), 0.9)
        kept.append((is_wrong[confidence >= sure].mean(), np.mean(chances >= referred)))
    errors, sensitivities = np.transpose(kept)
    assert np.mean(errors <= 0.1) > 0.8
    assert np.mean(sensitivities >= 0.9) > 0.8
    assert errors.mean() > 0.05
    assert sensitivities.mean() < 0.95


def test_calibration_error_and_coverage_by_hand():
    chances = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    scorer = Scorer("AB", np.array([0, 0, 1, 0]), chances, is_ok=chances[:, 0] > 0.9)
    assert scorer.score()[Key("calibration_error")] == pytest.approx((0.05 + 0.15) / 2)
    assert scorer.score()[Key("ok_accuracy")] == 1
    assert [point["accuracy"] for point in scorer.curves()["accuracy_by_coverage"]] == [
        1,
        1,
        1,
        0.75,
    ]


def test_predictive_values_at_a_stated_prevalence_count_the_ungradable_as_referred():
    answers = 8 * ["DME"] + [None, "NORMAL"] + 8 * ["NORMAL"] + [None, "DME"]
    rows = [Prediction(file="a", label=label) for label in answers]
    figures = screening(rows, 10 * ["DME"] + 10 * ["NORMAL"], ("DME", "NORMAL"), np.arange(20), 0.1)
    expected = {"sensitivity": 0.9, "specificity": 0.8, "ppv": 1 / 3, "npv": 72 / 73}
    for name, value in (expected | {"referral_rate": 0.27}).items():
        low, high = figures["intervals"][name]
        assert low < figures[name] == pytest.approx(value)
        assert value < high


@given(st.integers(0, 999))
def test_a_cloud_tells_a_left_out_group_even_between_two_known_ones(seed):
    random = np.random.default_rng(seed)
    centre, groups = random.normal(0, 3, 20), np.arange(200) % 2

    def around(points):
        return (points + random.normal(size=(200, 20))).astype(np.float32)

    known = np.outer(2 * groups - 1, centre)
    cloud = MahalanobisDetector.fit(around(known), groups)
    assert np.median(cloud.distance(around(0))) > np.quantile(cloud.distance(around(known)), 0.97)
