import numpy as np
import pytest
from drawing import OCT_CLASSES, bscan, fundus

from retifuse.images.composite import find_bscan
from retifuse.images.pixels import to_grey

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
