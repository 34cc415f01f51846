import numpy as np
import pytest
from device_files import write_xml
from drawing import bscan, save

from retifuse.errors import UnreadableImageError
from retifuse.images.discovery import find_images
from retifuse.images.reader import read_scans

FRAMES = [bscan(at) for at in range(4)]


def test_each_series_is_read_in_its_order_and_a_circle_scan_is_refused(tmp_path):
    series = [("R", "Volume", FRAMES), ("L", "Section", FRAMES[:1]), ("L", "Circle", FRAMES[:1])]
    volume, line, circle = read_scans(write_xml(tmp_path, series))
    assert np.array_equal(volume.frames, FRAMES)
    assert (volume.patient, volume.eye, volume.date) == ("Ü7", "right", "20260301")
    assert (len(line.frames), line.eye, circle.frames) == (1, "left", [])
    assert "circle scan" in circle.refusal


def test_a_folder_gives_the_xml_in_place_of_its_pictures(tmp_path):
    write_xml(tmp_path, [("R", "Volume", FRAMES)])
    save(tmp_path / "other.png", bscan())
    (tmp_path / "notes.xml").write_text("<notes/>")
    assert [path.name for path in find_images(tmp_path).images] == ["export.xml", "other.png"]


def test_a_damaged_xml_hides_no_picture(tmp_path):
    path = write_xml(tmp_path, [("R", "Volume", FRAMES)])
    path.write_bytes(path.read_bytes()[:-50])
    assert len(find_images(tmp_path).images) == 6
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_scans(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b".tif", b"x.tif", "is missing"),
        (b"<HEDX>", b'<!DOCTYPE HEDX [<!ENTITY a "b">]><HEDX>', "known format"),
        (b"OCT", b"ANGIO", "lists no B-scans"),
    ],
)
def test_a_faulty_export_says_what_is_wrong(tmp_path, old, new, message):
    path = write_xml(tmp_path, [("R", "Volume", FRAMES)])
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UnreadableImageError, match=message):
        read_scans(path)


def test_only_pictures_in_its_own_folder_are_read(tmp_path):
    path = write_xml(tmp_path, [("R", "Volume", FRAMES)])
    (inner := tmp_path / "inner").mkdir()
    (inner / "a.xml").write_bytes(path.read_bytes().replace(b"file:///C:\\XMLDATA\\", b"../"))
    with pytest.raises(UnreadableImageError, match="is missing"):
        read_scans(inner / "a.xml")
