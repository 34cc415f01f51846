import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from device_files import TOMOGRAPHY, dicom, write_dicom, write_vol
from drawing import bscan, save

from retifuse.images import limits

UNDER_A_CAP = """
import resource, sys
import retifuse.images.dicom, retifuse.images.heidelberg
from retifuse.errors import UnreadableImageError
from retifuse.images.reader import read_scans

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 64 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        print("read", len(read_scans(path)))
    except UnreadableImageError as error:
        print(error)
"""


def png_claiming(path, width, height):
    content = bytearray(save(path, bscan()).read_bytes())
    struct.pack_into(">II", content, 16, width, height)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_within_64_mb(tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    huge = save(tmp_path / "huge.png", bscan())
    with huge.open("r+b") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)  # sparse
    tifffile.imwrite(tmp_path / "pages.tif", np.zeros((limits.MAX_FRAMES + 1, 16, 16), np.uint8))
    vol = write_vol(tmp_path / "a.vol", [bscan()])
    vol.write_bytes(vol.read_bytes()[:12] + struct.pack("<3I", 2000, 2000, 2000))
    claims = [
        {"Rows": 60000, "Columns": 60000},
        {"NumberOfFrames": 10**6},
        {"Rows": 2000, "Columns": 2000, "NumberOfFrames": 2000},
    ]
    paths = [
        huge,
        png_claiming(tmp_path / "wide.png", 9000, 9000),
        png_claiming(tmp_path / "bomb.png", 10**5, 10**5),
        tmp_path / "pages.tif",
        vol,
        *(
            write_dicom(tmp_path / f"{number}.dcm", dicom(bscan(), TOMOGRAPHY, **claim))
            for number, claim in enumerate(claims)
        ),
    ]
    command = [sys.executable, "-c", UNDER_A_CAP, *paths, save(tmp_path / "fine.png", bscan())]
    *refusals, last = subprocess.check_output(command, text=True).splitlines()
    assert ["limit" in line for line in refusals] == [True] * len(paths), refusals
    assert last == "read 1"
