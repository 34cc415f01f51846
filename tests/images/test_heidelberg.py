import sys

import numpy as np
import pytest
from device_files import write_e2e, write_vol
from drawing import bscan

import retifuse.images
from retifuse.errors import UnreadableImageError
from retifuse.images.reader import read_scans

pytest.importorskip("eyepy", reason="needs the devices extra")

FRAMES = [bscan(seed) for seed in range(5)]


def close(frames, expected):
    return np.abs(np.array(frames, int) - expected).max() <= 1


def test_a_vol_file(tmp_path):
    (scan,) = read_scans(write_vol(tmp_path / "a.vol", FRAMES, patient="0042", eye="OS"))
    assert close(scan.frames, FRAMES)
    assert (scan.patient, scan.eye, scan.modality) == ("0042", "left", "oct")


def test_an_id_outside_ascii_is_read_and_the_file_is_left_as_it_is(tmp_path):
    path = write_vol(tmp_path / "a.vol", FRAMES, patient="MÜLLER-1")
    content = path.read_bytes()
    (scan,) = read_scans(path)
    assert close(scan.frames, FRAMES)
    assert (scan.patient, path.read_bytes()) == ("MÜLLER-1", content)


def test_the_date_and_the_spacing(tmp_path):
    (vol,) = read_scans(write_vol(tmp_path / "a.vol", FRAMES))
    (e2e,) = read_scans(write_e2e(tmp_path / "a.e2e", [(b"R", FRAMES)]))
    assert (vol.date, vol.spacing, vol.has_header) == ("20160215", (0.0114, 0.0039), True)
    assert (e2e.date, e2e.spacing, e2e.has_header) == ("20160215", None, True)


def test_a_circle_scan_is_turned_away(tmp_path):
    (scan,) = read_scans(write_vol(tmp_path / "a.vol", FRAMES[:1], pattern=2))
    assert not scan.frames
    assert "optic disc" in scan.refusal


def test_each_series_of_an_e2e_file_keeps_its_own_eye(tmp_path):
    series = [(b"R", FRAMES[:2]), (b"L", FRAMES[2:]), (None, FRAMES[:1])]
    scans = read_scans(write_e2e(tmp_path / "a.E2E", series))
    assert [(s.patient, s.eye) for s in scans] == [("P-007", eye) for eye in ("right", "left", "")]
    assert all(close(scan.frames, frames) for scan, (_, frames) in zip(scans, series, strict=True))


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_truncated_files(tmp_path, share):
    e2e = write_e2e(tmp_path / "a.e2e", [(b"R", FRAMES)])
    for path in (e2e, write_vol(tmp_path / "a.vol", FRAMES)):
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
        with pytest.raises(UnreadableImageError, match="truncated"):
            read_scans(path)


def test_without_the_extra_the_file_is_an_error_that_names_it(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "retifuse.images.heidelberg", raising=False)
    monkeypatch.delattr(retifuse.images, "heidelberg", raising=False)
    monkeypatch.setitem(sys.modules, "eyepy.core.utils", None)
    with pytest.raises(UnreadableImageError, match=r"\[devices\]"):
        read_scans(write_vol(tmp_path / "a.vol", FRAMES))
