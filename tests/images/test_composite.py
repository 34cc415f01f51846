import numpy as np
import pytest
from drawing import OCT_CLASSES, bscan, fundus

from retifuse.images.composite import find_bscan, is_photograph
from retifuse.images.pixels import to_grey, to_rgb
from retifuse.images.preprocess import Preprocessing, prepare_picture
from retifuse.images.redaction import retina_only

INFRARED = to_grey(fundus(size=(496, 496), radius=1))


@pytest.mark.parametrize("width", [512, 768, 1024])
@pytest.mark.parametrize("bar", [0, 100])
def test_the_bscan_beside_the_infrared_image_is_found(width, bar):
    export = np.pad(np.hstack([INFRARED, bscan(size=(width, 496))]), ((0, bar), (0, 0)))
    box = find_bscan(export)
    rows, columns = export.shape
    found = (box.left * columns, box.width * columns, box.height * rows)
    assert found == pytest.approx((496, width, 496))


@pytest.mark.parametrize("label", OCT_CLASSES)
@pytest.mark.parametrize("width", [300, 512, 1536])
def test_a_plain_bscan_has_none(label, width):
    scan = bscan(label=label, size=(width, 496))
    assert find_bscan(scan) is None
    assert find_bscan(np.pad(scan, ((0, 0), (496, 0)), constant_values=255)) is None


@pytest.mark.parametrize("normalise", [False, True])
def test_an_export_is_preprocessed_mapped_and_redacted_as_its_bare_bscan(normalise):
    scan, place = bscan(label="DME", size=(768, 496)), np.s_[:496, 496:]
    export = np.pad(np.hstack([INFRARED, scan]), ((0, 100), (0, 0)))
    settings = Preprocessing(modality="oct", size=128, height=64, normalise=normalise)
    whole, bare = prepare_picture(export, settings), prepare_picture(scan, settings)
    assert np.array_equal(whole.pixels, bare.pixels)
    assert np.array_equal(whole.retina, bare.retina)
    values = bare.pixels[..., 0].astype(np.float32)
    heat = whole.window.put_back(values, 1264, 596)
    assert np.abs(heat[place] - bare.window.put_back(values, 768, 496)).mean() < 0.1
    assert not heat[:, :490].any()
    redacted = retina_only(export, "oct")
    assert np.array_equal(redacted[place], retina_only(scan, "oct"))
    assert redacted.sum() == redacted[place].sum()


def test_green_scan_lines_do_not_make_an_export_a_photograph():
    export = to_rgb(np.hstack([INFRARED, bscan(size=(512, 496))]))
    export[60:440, 60:440, 1] = 200
    assert (is_photograph(export), is_photograph(fundus())) == (False, True)
