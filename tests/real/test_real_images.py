"""Checks on public images, which are not part of the project."""

import numpy as np
import pydicom
import pytest
from drawing import resaved, save

import retifuse
from retifuse.datasets.fingerprints import fingerprint, similarity
from retifuse.datasets.loader import load_dataset
from retifuse.errors import UnreadableImageError
from retifuse.images.fundus import crop_to_retina
from retifuse.images.pixels import to_grey
from retifuse.images.preprocess import Preprocessing, preprocess
from retifuse.images.reader import read_scans


def pixels_of(path):
    return read_scans(path)[0].frames[0]


def files_of(audit, kind):
    return [set(finding.files) for finding in audit.findings if finding.kind == kind]


def test_the_audit_finds_idrids_copy_across_its_split(shared):
    audit = retifuse.audit(shared / "idrid")
    assert {name: sum(row.values()) for name, row in audit.by_split.items()} == {
        "train": 413,
        "test": 103,
    }
    crossing = files_of(audit, "duplicate_across_splits")
    assert {"train/IDRiD_118.jpg", "test/IDRiD_064.jpg"} in crossing


def test_the_audit_finds_aptos_conflicts_and_its_shortcut(shared):
    audit = retifuse.audit(shared / "aptos")
    assert len(files_of(audit, "label_conflict")) >= 20
    assert any("frame shape" in finding.message for finding in audit.findings)


@pytest.mark.parametrize("name", ["kermany", "mexico-oct", "eyepacs"])
def test_copies_are_found_and_different_eyes_are_not_confused(shared, tmp_path, name):
    cases = load_dataset(shared / name).cases
    for case in cases:
        link = tmp_path / "NORMAL" / case.patient / case.path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(case.path)
    planted = cases[::20]
    for case in planted:
        copy = resaved(pixels_of(case.path), 0.75, 75)
        save(tmp_path / "NORMAL" / case.patient / f"copy-{case.path.stem}.png", copy)
    groups = files_of(retifuse.audit(tmp_path), "duplicate")
    for group in groups:  # the second clinic has a few files twice, under two patients
        originals = {(tmp_path / file).read_bytes() for file in group if "copy-" not in file}
        assert len(originals) == 1, group
    assert sum("copy-" in file for group in groups for file in group) == len(planted)


def test_grey_photographs_from_one_camera_are_not_alike(shared):
    paths = sorted((shared / "idrid" / "test").iterdir())
    prints = np.array([fingerprint(to_grey(pixels_of(path))) for path in paths])
    assert np.triu(similarity(prints[:, None], prints), 1).max() < 0.6


def test_the_crop_holds_on_every_photograph(shared):
    folders = ("aptos", "idrid", "eyepacs", "fundus-originals")
    paths = [path for folder in folders for path in (shared / folder).rglob("*.jp*g")]
    assert len(paths) > 3600
    for path in paths:
        photo = pixels_of(path)
        crop = crop_to_retina(photo)
        assert crop.sum() > 0.95 * photo.sum(), f"{path} lost some retina"
        assert np.mean(crop[..., 0] > 0) > 0.75, f"{path} kept some border"


def test_no_white_margin_reaches_the_network(shared):
    settings = Preprocessing(modality="oct", size=84)
    for path in (shared / "kermany").rglob("*.jpeg"):
        scan = preprocess(pixels_of(path), settings)
        assert max(edge.mean() for edge in (scan[0], scan[-1], scan[:, 0], scan[:, -1])) < 110, path


def test_heidelberg_samples(shared):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    (line,) = read_scans(shared / "device-files" / "Linescan_1.vol")
    assert (np.shape(line.frames), line.patient, line.eye) == ((1, 496, 768), "01234", "right")
    (volume,) = read_scans(shared / "device-files" / "test_volume.vol")
    assert np.shape(volume.frames) == (10, 40, 50)
    assert 100 < np.mean(volume.frames) < 155  # noise, stored as grey levels


@pytest.mark.parametrize("name", ["e2e_minimized.E2E", "fda_minimized.fda", "fds_minimized.fds"])
def test_samples_that_cannot_be_read_say_how_to_export(shared, name):
    with pytest.raises(UnreadableImageError, match=r"export|devices"):
        read_scans(shared / "device-files" / name)


def test_the_scanning_laser_sample_is_turned_away_yet_its_jpeg_lossless_decodes(shared, tmp_path):
    path = shared / "device-files" / "sample-op.dcm"
    (scan,) = read_scans(path)
    assert "scanning laser" in scan.refusal
    assert (scan.patient, scan.eye) == ("0819", "right")
    dataset = pydicom.dcmread(path)
    del dataset.AcquisitionDeviceTypeCodeSequence
    dataset.save_as(tmp_path / "unmarked")
    assert pixels_of(tmp_path / "unmarked").shape == (1536, 1536)


def test_the_oct_starter_grades_another_clinics_scans(shared):
    others = dict.fromkeys(("CNV", "DRUSEN", "NORMAL"), "NO_DME")
    metrics = retifuse.evaluate(shared / "mexico-oct", "oct", split="val", class_map=others).metrics
    assert metrics["coverage"] >= 0.95
    assert metrics["macro_auc"] > 0.95


def test_each_image_of_a_mixed_export_goes_to_its_own_starter(shared):
    paths = [
        shared / "fundus-originals" / "IDRiD_001.jpg",
        next((shared / "kermany/CNV").iterdir()),
    ]
    photo, scan = retifuse.load().predict(paths)
    assert (photo.modality, photo.referable, scan.modality, scan.label) == (
        "fundus",
        True,
        "oct",
        "CNV",
    )
