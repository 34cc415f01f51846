import cv2
import numpy as np
import pytest
from drawing import OCT_CLASSES, bscan, fundus
from hypothesis import given
from hypothesis import strategies as st

from retifuse.errors import RejectedImageError
from retifuse.images.redaction import retina_only


def with_name(frame, origin, level=255):
    """The frame with a name drawn on, and where the ink is."""
    ink = np.zeros(frame.shape[:2], np.uint8)
    cv2.putText(ink, "DOE, JANE 1951", origin, cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 2)
    marked = frame.copy()
    marked[ink > 127] = level
    return marked, ink > 127


@given(
    st.sampled_from(OCT_CLASSES),
    st.integers(0, 350),
    st.integers(14, 50) | st.integers(450, 495),
    st.integers(120, 255),
)
def test_text_above_or_below_the_retina_is_gone(label, x, y, level):
    scan = bscan(x, label, size=(512, 496))
    marked, ink = with_name(scan, (x, y), level)
    redacted = retina_only(marked, "oct")
    assert not redacted[ink].any()
    assert np.mean(redacted[scan > 60] == scan[scan > 60]) > 0.97


def test_a_name_on_a_white_bar_is_gone():
    scan = bscan(size=(512, 496))
    scan[20:60, 10:500] = 255
    assert not retina_only(with_name(scan, (30, 48), 0)[0], "oct")[:100].any()


@pytest.mark.parametrize(("surround", "level"), [(0, 255), (0, 90), (255, 0)])
@pytest.mark.parametrize("origin", [(2, 16), (40, 90), (0, 240), (230, 20), (440, 440)])
def test_text_beside_or_touching_the_circle_is_gone(surround, level, origin):
    photo, inside = fundus(size=(600, 480), surround=surround), fundus(size=(600, 480)).any(axis=2)
    marked, ink = with_name(photo, origin, level)
    redacted = retina_only(marked, "fundus")
    assert not redacted[~inside].any()
    assert np.mean((redacted == photo).all(axis=2)[inside & ~ink]) > 0.9


@pytest.mark.parametrize("modality", ["oct", "fundus"])
def test_a_picture_without_a_retina_is_rejected(modality):
    blank = np.zeros((300, 400), np.uint8)
    for frame in (blank, with_name(blank, (120, 150))[0]):
        with pytest.raises(RejectedImageError, match="no retina found"):
            retina_only(frame, modality)
