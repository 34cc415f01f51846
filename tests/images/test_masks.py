import cv2
import numpy as np
import pytest
from PIL import Image

from retifuse.errors import UnreadableImageError
from retifuse.images.masks import read_mask


def spots(levels, line=cv2.LINE_8):
    mask = np.zeros((240, 240), np.uint8)
    for at, level in enumerate(levels):
        cv2.circle(mask, (40 + 70 * at, 100), 4 + 12 * at, level, -1, line)
    return mask


@pytest.mark.parametrize("levels", [(1, 2, 3), (85, 170, 255), (255, 1), (2, 1)])
def test_a_label_map_loses_no_class_unnoticed(tmp_path, levels):
    Image.fromarray(mask := spots(levels)).save(tmp_path / "a.png")
    with pytest.raises(UnreadableImageError, match="label map"):
        read_mask(tmp_path / "a.png", mask)


@pytest.mark.parametrize(("name", "quality"), [("a.png", 0), ("a.jpg", 95), ("a.jpg", 20)])
@pytest.mark.parametrize("blur", [0.1, 3])
def test_soft_edges_and_compression_are_no_further_levels(tmp_path, name, quality, blur):
    mask = cv2.GaussianBlur(spots([255] * 3, cv2.LINE_AA), (0, 0), blur)
    Image.fromarray(mask).save(tmp_path / name, quality=quality)
    assert np.mean((read_mask(tmp_path / name, mask) > 0) != (mask > 127)) < 0.002


@pytest.mark.parametrize("level", [0, 1, 255])
def test_a_mask_may_have_any_one_level(tmp_path, level):
    Image.fromarray(mask := spots([level] * 3)).save(tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "a.png", mask), (mask > 0) * 255)
