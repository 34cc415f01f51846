import os
import sys
from pathlib import Path

import pytest
from device_files import dicom, write_dicom
from drawing import fundus

from retifuse.errors import UnreadableImageError
from retifuse.images.discovery import LESIONS_SUFFIX, find_images, subfolders
from retifuse.images.reader import read_scans

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and long paths")


def names_in(folder):
    return [path.name for path in find_images(folder).images]


@posix_only
def test_a_link_to_itself_costs_only_itself(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("a.png", "inner/z.png"):
        (tmp_path / name).touch()
    for name, target in {"loop": "loop", "loop.png": "loop.png", "x": "y", "y": "x"}.items():
        (tmp_path / name).symlink_to(target)
    assert names_in(tmp_path) == ["a.png", "z.png", "loop.png"]
    assert subfolders(tmp_path) == [tmp_path / "inner"]
    with pytest.raises(UnreadableImageError, match="repair the link"):
        read_scans(tmp_path / "loop.png")


@pytest.mark.skipif(sys.platform != "linux", reason="needs paths of 4,096 bytes")
def test_folders_too_deep_to_recurse_or_to_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for level in range(2100):
        os.mkdir("d")
        os.chdir("d")
        if level == 1200:
            Path("deep.png").touch()
    try:
        too_long, image = find_images(tmp_path).images
    finally:
        for _ in range(2100):  # pytest's own clean-up recurses
            Path("deep.png").unlink(missing_ok=True)
            os.chdir("..")
            os.rmdir("d")
    assert image.name == "deep.png"
    with pytest.raises(UnreadableImageError, match="shorter path"):
        read_scans(too_long)


def test_lesion_outputs_are_passed_over(tmp_path):
    inputs = ["a.2.png", "a.png", "a.red-free.jpg", "b.haemorrhages.png"]
    outputs = ["a.haemorrhages.png", "a.2.exudates.png", f"a{LESIONS_SUFFIX}", "a.2.lesions.png"]
    for name in inputs + outputs:
        (tmp_path / name).touch()
    assert names_in(tmp_path) == inputs


def test_a_failed_copy_among_dicom_files_is_not_passed_over(tmp_path):
    write_dicom(tmp_path / "disc" / "IM1", dicom(fundus()))
    for name, size in (("disc/IM2", 0), ("disc/IM3", 84), ("disc/LOCKFILE", 0), ("done", 0)):
        (tmp_path / name).write_bytes(bytes(size))
    assert [path.name for path in find_images(tmp_path).images] == ["IM1", "IM2", "IM3"]
