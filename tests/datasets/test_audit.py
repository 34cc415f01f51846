import json

import numpy as np
import pytest
from device_files import dicom, write_dicom
from drawing import bscan, fundus, resaved, save, write_table
from pydicom import uid

import retifuse
from retifuse.datasets.duplicates import ImageHashes, copy_groups
from retifuse.datasets.fingerprints import LENGTH


def found(audit):
    return sorted((f.kind, f.severity, sorted(f.files)) for f in audit.findings)


def test_clean_data_has_counts_and_no_findings(oct_data, shell, tmp_path):
    result = shell("audit", oct_data, "-o", tmp_path / "audit.json")
    report = json.loads((tmp_path / "audit.json").read_text())
    assert (result.status, report["findings"]) == (0, [])
    assert (report["n"], report["n_patients"], report["by_class"]["DME"]) == (80, 40, 20)
    assert report["by_patient"]["100"] == 2


@pytest.mark.parametrize("draw", [fundus, bscan])
def test_every_planted_fault_is_found_and_nothing_else(tmp_path, shell, draw):
    pictures = {f"{number}.png": draw(number, size=(480, 400)) for number in range(30)}
    pictures |= {
        "exact.bmp": pictures["0.png"],
        "resaved.png": resaved(pictures["1.png"], quality=70),
        "halved.png": resaved(pictures["2.png"], 0.5, 90),
    }
    for name, pixels in pictures.items():
        save(tmp_path / name, pixels)
    (tmp_path / "broken.png").write_bytes(b"")
    rows = [[f"{number}.png", "ab"[number % 2], f"p{number}", "train"] for number in range(29)]
    rows += [
        ["29.png", "b", "p3", "test"],
        ["exact.bmp", "a", "", "train"],
        ["resaved.png", "a", "", "train"],
        ["halved.png", "a", "", "test"],
        ["broken.png", "b", "", "train"],
        ["gone.png", "b", "", "train"],
    ]
    table = write_table(tmp_path / "labels.csv", "image,label,patient,split", rows)
    assert found(retifuse.audit(table)) == [
        ("duplicate", "warning", ["0.png", "exact.bmp"]),
        ("duplicate_across_splits", "fault", ["2.png", "halved.png"]),
        ("label_conflict", "fault", ["1.png", "resaved.png"]),
        ("patient_across_splits", "fault", ["29.png", "3.png"]),
        ("unknown_patient", "warning", ["broken.png", "exact.bmp", "halved.png", "resaved.png"]),
        ("unreadable", "fault", ["broken.png"]),
        ("unreadable", "fault", ["gone.png"]),
    ]
    result = shell("audit", table)
    assert result.status == 1
    assert "row 36: no file for 'gone.png'" in result.out


def test_a_size_that_gives_the_class_away_and_imbalance_are_warnings(tmp_path):
    for number in range(80):
        label, width = ("DME", 256) if number < 18 else ("NORMAL", 192)
        save(tmp_path / label / f"{number}.png", bscan(number, size=(width, 160)))
    audit = retifuse.audit(tmp_path)
    assert found(audit) == [("imbalance", "warning", []), ("shortcut", "warning", [])]
    assert "picture size alone" in audit.findings[1].message


@pytest.mark.parametrize("nobody", ["", "ANONYMOUS"])
def test_dicom_ids_count_as_patients_but_empty_ones_do_not(tmp_path, nobody):
    places = {"train/a": "P1", "test/a": "p1", "train/b": nobody, "test/b": nobody}
    for number, (place, patient) in enumerate(places.items()):
        write_dicom(tmp_path / place / "IM1", dicom(fundus(number), PatientID=patient))
    assert found(retifuse.audit(tmp_path)) == [
        ("patient_across_splits", "fault", ["test/a/IM1", "train/a/IM1"]),
        ("unknown_patient", "warning", ["test/b/IM1", "train/b/IM1"]),
    ]


def test_a_blank_picture_is_a_fault_and_deep_planar_colour_is_not(tmp_path):
    save(tmp_path / "a" / "black.png", 0 * fundus())
    deep = dicom(fundus() * np.uint16(257), bits=16)
    deep.compress(uid.RLELossless, encoding_plugin="pydicom")
    write_dicom(tmp_path / "b" / "IM1", deep)
    assert found(retifuse.audit(tmp_path)) == [("unreadable", "fault", ["a/black.png"])]


def test_the_search_finds_weak_matches_among_thousands():
    random = np.random.default_rng(0)
    prints = random.normal(0, 20, (4000, LENGTH))
    prints[-200:] = 0.8 * prints[:200] + 0.6 * prints[-200:]
    digests = random.integers(256, size=(4000, 16), dtype=np.uint8)
    groups = copy_groups(ImageHashes(digests, prints.astype(np.int8), np.ones(4000, bool)))
    assert np.array_equal(groups[:200], groups[-200:])
    assert len(set(groups)) == 3800
