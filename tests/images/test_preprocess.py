import warnings
from contextlib import suppress

import cv2
import numpy as np
import pytest
from drawing import bscan, fundus, resaved
from hypothesis import given
from hypothesis import strategies as st

from retifuse.errors import RejectedImageError
from retifuse.images.fundus import crop_to_retina
from retifuse.images.preprocess import Preprocessing, preprocess

OCT = Preprocessing(modality="oct", size=84)
FUNDUS = Preprocessing(modality="fundus", size=224)


def difference(first, second, settings):
    return np.abs(preprocess(first, settings).astype(int) - preprocess(second, settings))


@given(
    width=st.integers(260, 900),
    height=st.integers(200, 400),
    radius=st.floats(0.3, 0.62),
    surround=st.sampled_from([0, 9, 128, 255]),
    exposure=st.floats(0.15, 3),
)
def test_the_crop_is_the_box_around_the_retina(width, height, radius, surround, exposure):
    photo = fundus(size=(max(width, height), height), radius=radius)
    retina = photo.any(axis=2)
    photo = np.clip(photo * exposure, 0, 255).astype(np.uint8)
    photo[~retina] = surround
    _, _, box_width, box_height = cv2.boundingRect(retina.astype(np.uint8))
    slack = 0.025 * photo.shape[1]
    assert crop_to_retina(photo).shape[:2] == pytest.approx((box_height, box_width), abs=slack)


@pytest.mark.parametrize("surround", [0, 255])
def test_a_time_stamp_changes_nothing(surround):
    plain = fundus(size=(900, 600), surround=surround)
    stamped = cv2.putText(plain.copy(), "12:30 OD", (8, 30), 0, 0.9, (255 - surround,) * 3, 2)
    assert difference(stamped, plain, FUNDUS).max() == 0


def test_a_white_surround_ends_up_black():
    white = resaved(fundus(size=(900, 600), surround=255), quality=90)
    assert difference(white, fundus(size=(900, 600)), FUNDUS).mean() < 6
    assert preprocess(white, FUNDUS)[:20, :20].max() == 0


def test_a_screenshot_with_a_white_margin_around_the_black_frame():
    photo = fundus(size=(600, 480))
    padded = np.pad(photo, ((60, 60), (90, 90), (0, 0)), constant_values=255)
    assert crop_to_retina(padded).shape == pytest.approx(crop_to_retina(photo).shape, abs=8)


def test_a_photograph_that_is_all_retina_is_kept_whole():
    inside = fundus()[70:170, 90:210]
    assert np.array_equal(crop_to_retina(inside), inside)


@pytest.mark.parametrize("settings", [OCT, FUNDUS])
@pytest.mark.parametrize("level", [0, 3, 128, 255])
def test_a_blank_picture_has_no_retina(settings, level):
    with pytest.raises(RejectedImageError, match="no retina"):
        preprocess(np.full((200, 300, 3), level, np.uint8), settings)


def test_clahe_changes_only_green():
    with_clahe = Preprocessing(modality="fundus", size=224, clahe={})
    changed = preprocess(fundus(), with_clahe) != preprocess(fundus(), FUNDUS)
    assert changed.any(axis=(0, 1)).tolist() == [False, True, False]


def test_a_wide_scan_keeps_both_ends():
    scan = bscan(size=(1500, 300))
    scan[100:130, :40] = scan[100:130, -40:] = 220
    assert preprocess(scan, OCT)[30:34, [1, -2]].min() > 150


def with_margins(scan, level):
    wedges = [[(0, 0), (511, 0), (511, 70), (0, 15)], [(0, 495), (0, 440), (300, 495)]]
    for wedge in wedges:
        scan = cv2.fillPoly(scan.copy(), [np.array(wedge)], level)
    return scan


def test_white_rotation_margins_look_like_background():
    scan = bscan(size=(512, 496))
    white = resaved(with_margins(scan, 255), quality=90)
    assert difference(white, scan, OCT).max() <= 8
    assert difference(white, with_margins(scan, 0), OCT).max() <= 8


def test_a_saturated_layer_that_touches_a_margin_is_kept():
    scan = bscan(size=(512, 496))
    scan[280:292] = scan[:, :20] = 255
    assert preprocess(scan, OCT)[48, 8:-1].min() > 200


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 255, 0), (255, 0, 0)])
@pytest.mark.parametrize("place", [(10, 10), (440, 10), (10, 440), (0, 456)])
def test_a_burned_in_icon_is_erased(colour, place):
    scan = bscan(size=(512, 496))
    marked = np.dstack([scan] * 3)
    cv2.rectangle(marked, (*place, 40, 40), colour, 2)
    cv2.putText(marked, "T N", (place[0] + 4, place[1] + 25), 0, 0.5, colour, 2)
    assert difference(marked, scan, OCT).max() <= 8


FLAT = Preprocessing(modality="oct", size=128, height=64, normalise=True)
EVEN = Preprocessing(modality="fundus", size=128, normalise=True)


def likeness(one, other):
    return np.corrcoef(*(cv2.blur(picture, (3, 3)).ravel() for picture in (one, other)))[0, 1]


@given(st.integers(0, 99), st.floats(-0.2, 0.2), st.floats(0.6, 1.6), st.floats(0.7, 1.5))
def test_a_flattened_scan_forgets_tilt_scale_and_gamma(seed, tilt, stretch, gamma):
    scan = bscan(seed, size=(384, 320))
    matrix, size = np.array([[1, 0, 0], [tilt, stretch, -192 * tilt]]), (384, int(320 * stretch))
    other = cv2.warpAffine(scan, matrix, size, borderMode=cv2.BORDER_REFLECT)
    other = (255 * (other / 255) ** gamma).astype(np.uint8)
    assert likeness(preprocess(scan, FLAT), preprocess(other, FLAT)) > 0.9


@given(st.integers(0, 99), st.floats(-0.3, 0.3), st.tuples(*[st.floats(0.5, 1)] * 3))
def test_a_normalised_photograph_forgets_lighting_and_colour(seed, slope, gains):
    photo = fundus(seed, 2)
    light = np.linspace(1 - abs(slope), 1, photo.shape[1])[:: 1 if slope > 0 else -1, None] * gains
    plain, lit = preprocess(photo, EVEN), preprocess((photo * light).astype(np.uint8), EVEN)
    assert np.abs(plain.astype(int) - lit).mean() < 2.5


@given(st.integers(0, 999), st.integers(8, 90), st.integers(8, 90), st.sampled_from([FLAT, EVEN]))
def test_normalising_any_picture_gives_pixels_or_a_rejection(seed, height, width, settings):
    random = np.random.default_rng(seed)
    picture = random.integers(256, size=(height, width, 3), dtype=np.uint8)
    picture *= random.random((height, width, 1)) < random.random() ** 4
    with suppress(RejectedImageError), warnings.catch_warnings(action="error"):
        assert preprocess(picture, settings).shape == settings.shape
