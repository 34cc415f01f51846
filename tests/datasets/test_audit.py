import json

import numpy as np
import pytest
from device_files import dicom, write_dicom
from drawing import bscan, fundus, resaved, save, write_table
from pydicom import uid

import retifuse
from retifuse.datasets.duplicates import ImageHashes, copy_groups
from retifuse.datasets.fingerprints import LENGTH
from retifuse.datasets.index import index_cases
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.seen_images import SeenImages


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


def drawn_table(folder, header, rows, first=0):
    names = [save(folder / f"{at}.png", fundus(first + at)).name for at in range(len(rows))]
    rows = [(name, *row) for name, row in zip(names, rows, strict=True)]
    return write_table(folder / "labels.csv", f"image,{header}", rows)


@pytest.mark.parametrize(("one", "other"), [("0042", "42"), ("RX-7", "rx 007"), ("42.0", "042")])
def test_one_patient_in_two_spellings_may_not_cross_splits(tmp_path, one, other):
    table = drawn_table(
        tmp_path, "label,patient,split", [("a", one, "train"), ("b", other, "test")]
    )
    audit = retifuse.audit(table)
    assert [fault.kind for fault in audit.faults] == ["patient_across_splits"]
    assert audit.n_patients == 1


@pytest.mark.parametrize("content", ['{"format_version": 4, "findings": []}', "[]", "notes"])
def test_an_audit_replaces_only_an_audit(tmp_path, shell, content):
    table, output = drawn_table(tmp_path, "label", [("a",), ("b",)]), tmp_path / "out.json"
    assert [shell("audit", table, "-o", output).status for _ in range(2)] == [0, 0]
    output.write_text(content)
    assert shell("audit", table, "-o", output).status == 2
    assert output.read_text() == content


def test_each_task_is_counted_and_checked(tmp_path, shell):
    save(tmp_path / "masks" / "fits.png", np.full((120, 150), 255, np.uint8))
    save(tmp_path / "masks" / "square.png", np.full((99, 99), 255, np.uint8))
    rows = [("R0", 0, "fits.png"), ("R0", 1, ""), ("R2", "", "square.png"), ("", 1, "")]
    table = drawn_table(tmp_path, "grade,dme,mask_exudates", rows)
    save(tmp_path / "1.png", fundus(0))
    audit = retifuse.audit(table, columns=retifuse.Columns(label=["grade", "dme"]))
    assert audit.by_task == {
        "grade": {"R0": 2, "R2": 1},
        "dme": {"false": 1, "true": 2},
        "masks": {"exudates": 2},
    }
    assert found(audit) == [
        ("label_conflict", "fault", ["0.png", "1.png"]),
        ("unreadable", "fault", ["2.png"]),
    ]
    printed = shell("audit", table, "--label-column", "grade", "--label-column", "dme").out
    assert "dme: 1 false, 2 true" in printed
    assert "its mask square.png is 99 x 99" in printed


def test_a_table_of_masks_alone(tmp_path, shell):
    save(tmp_path / "mask.png", np.full((120, 150), 255, np.uint8))
    result = shell("audit", drawn_table(tmp_path, "mask_exudates", [("mask.png",)] * 2))
    assert (result.status, "masks: 2 exudates" in result.out) == (0, True)
    assert result.out.splitlines()[1].split() == ["all", "2", "unknown"]


def test_several_sets_are_audited_as_one(tmp_path):
    first = drawn_table(tmp_path / "x", "label,split", [("a", "train"), ("b", "test")])
    second = drawn_table(tmp_path / "y", "label", [("b",), ("a",)], first=1)
    audit = retifuse.audit([first, second])
    assert audit.by_source == {"x": 2, "y": 2}
    assert found(audit) == [("duplicate", "warning", ["x/1.png", "y/0.png"])]


@pytest.mark.parametrize("draw", [fundus, bscan])
def test_a_mirrored_copy_is_a_copy(tmp_path, draw):
    for number in range(6):
        save(tmp_path / "train" / "a" / f"{number}.png", draw(number))
    save(tmp_path / "test" / "a" / "flipped.jpg", draw(2)[:, ::-1])
    save(tmp_path / "test" / "a" / "other.jpg", draw(9)[:, ::-1])
    assert found(retifuse.audit(tmp_path)) == [
        ("duplicate_across_splits", "fault", ["test/a/flipped.jpg", "train/a/2.png"])
    ]
    index = index_cases(load_dataset(tmp_path).cases)
    seen = SeenImages.of(index.hashes, np.arange(2, 8), index.patients, trained=True)
    assert seen.contains(index.hashes)[:2].tolist() == [True, False]
