import cv2
import numpy as np
import pytest
import tifffile
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import bscan
from hypothesis import given
from hypothesis import strategies as st

from retifuse.images.pixels import to_frames
from retifuse.images.reader import read_scans

SCAN = bscan()
SCAN[:12], SCAN[-3:] = 255, 0  # a white margin, and true black


def error_of(frame):
    return np.abs(frame.astype(int) - SCAN).max()


@pytest.mark.parametrize("white", [100, 215, 255, 1000, 3500, 4095, 5000, 60000])
def test_any_range_in_any_format_gives_the_8_bit_scan(tmp_path, white):
    stored = np.rint(SCAN / 255 * white).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), stored)
    for kind in ("u2", "i4", "f4"):
        tifffile.imwrite(tmp_path / f"{kind}.tif", stored.astype(kind))
    for bits in (16, max(12, white.bit_length())):
        write_dicom(tmp_path / f"{bits}.dcm", dicom(stored, TOMOGRAPHY, bits=bits))
    write_dicom(tmp_path / "inverse.dcm", dicom(65535 - stored, TOMOGRAPHY, "MONOCHROME1", 16))
    for path in tmp_path.iterdir():
        assert error_of(read_scans(path)[0].frames[0]) <= 1, path.name


@given(st.integers(100, 2**30), st.sampled_from([0, -0.5, -1, 1]))
def test_neither_range_nor_offset_matters(white, offset):
    stored = np.rint((SCAN / 255 + offset) * white).astype(np.int64)
    assert error_of(to_frames([stored])[0]) <= 2


def test_a_hot_pixel_does_not_set_the_range():
    stored = np.rint(SCAN / 255 * 1000).astype(np.uint16)
    stored[0, 0] = 30000
    assert error_of(to_frames([stored])[0]) == 0


def test_a_dark_frame_stays_darker_than_the_others():
    bright, dark = to_frames([SCAN * np.uint16(2), SCAN.astype(np.uint16)])
    assert (bright.max(), dark.max()) == (255, 128)


def test_8_bit_pixels_are_never_stretched():
    dark = SCAN // 3
    assert np.array_equal(to_frames([dark]), [dark])
    assert np.array_equal(read_scans(dark.astype(int))[0].frames, [dark])


@pytest.mark.parametrize("level", [0, 3, 500, 65535])
def test_a_blank_picture_stays_blank(level):
    assert np.ptp(to_frames([np.full((20, 20), level, np.uint16)])) == 0
