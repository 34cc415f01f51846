"""Real files that were once misread. They are not part of the project."""

import numpy as np
import pytest

import retifuse
from retifuse.images.composite import find_bscan
from retifuse.images.reader import read_scans


@pytest.fixture
def cases(shared):
    if not (folder := shared.parent / "cases").is_dir():
        pytest.skip("needs the files in ../shared/cases")
    return folder


def scan_of(path):
    (scan,) = read_scans(path)
    return scan


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("four-frames-declared-as-one.dcm", ["NORMAL", "DME", "DME", "DME", "DME"]),  # and all
        ("signed-jpeg-ls.dcm", ["DME"]),
        ("jpeg-12-bit.dcm", ["DME"]),
    ],
)
def test_bscans_get_their_labels(cases, name, labels):
    assert [row.label for row in retifuse.load("oct").predict(cases / "images" / name)] == labels


@pytest.mark.parametrize("name", ["jpeg-marked-planar.dcm", "planar-16-bit.tif"])
def test_planar_files_show_their_photograph(shared, cases, name):
    (original,) = scan_of(shared / "idrid" / "test" / "IDRiD_005.jpg").frames
    (frame,) = scan_of(cases / "images" / name).frames
    assert np.abs(frame.astype(int) - original).mean() < 1.5


def test_levels_from_0_to_100_give_the_8_bit_scan(shared, cases):
    (original,) = scan_of(shared / "kermany" / "CNV" / "CNV-564246-1.jpeg").frames
    (frame,) = scan_of(cases / "images" / "levels-0-to-100.dcm").frames
    assert np.abs(frame.astype(int) - original).max() <= 3


def test_a_scan_of_the_disc_is_refused(cases):
    assert "Optic nerve head" in scan_of(cases / "images" / "optic-nerve-head.dcm").refusal


def test_an_umlaut_changes_only_the_id(shared, cases):
    scan = scan_of(cases / "images" / "umlaut-in-id.vol")
    assert np.array_equal(scan.frames, scan_of(shared / "device-files" / "Linescan_1.vol").frames)
    assert (scan.patient, scan.date) == ("MÜLLER-1", "20170111")
    assert scan.spacing == pytest.approx((0.01182, 0.00387), abs=1e-5)


def test_two_hospitals_differ_by_their_issuer(cases):
    scans = map(scan_of, sorted((cases / "two-hospitals").iterdir()))
    assert [(scan.patient, scan.issuer) for scan in scans] == [("P1", "HOSP-A"), ("P1", "HOSP-B")]


def test_only_exports_have_an_infrared_image(shared):
    exports = [find_bscan(scan_of(path).frames[0]) for path in shared.glob("spectralis-*/*.jpg")]
    assert {round(box.left * 1264) for box in exports} == {496}
    plain = sorted([*shared.glob("kermany/*/*"), *shared.glob("m*/images/*")])[::10]
    assert {find_bscan(scan_of(path).frames[0]) for path in plain} == {None}


def test_two_hospitals_give_two_patients(cases):
    rows = retifuse.sum_up(retifuse.load().predict(cases / "two-hospitals"), "patient")
    assert [row.case.issuer for row in rows] == ["HOSP-A", "HOSP-B"]


def test_an_export_gets_the_answer_of_its_bare_bscan(shared):
    paths, starters = sorted(shared.glob("spectralis-*/*.jpg"))[::4], retifuse.load()
    bare = starters.predict([scan_of(path).frames[0][:, 496:] for path in paths])
    assert all(row.label for row in bare)
    assert [(row.results, row.reason) for row in starters.predict(paths)] == [
        (row.results, row.reason) for row in bare
    ]


@pytest.mark.parametrize("name", ["amd-1.tif", "amd-2.tif"])
def test_a_diseased_volume_is_referred(shared, name):
    assert retifuse.load("oct").predict(shared / "oct-volumes" / name)[-1].action == "refer"


def test_the_starters_handle_spoiled_and_dim_pictures(cases):
    names = ("left-half-dark.png", "healthy-heavily-compressed.jpg", "levels-0-to-100.dcm")
    dark, blocky, dim = retifuse.load().predict([cases / "images" / name for name in names])
    assert dark.action != "clear"
    assert blocky.status != "ok" or blocky.label == "NO_DR"
    assert dim.label == "CNV"
