import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from drawing import bscan, fundus, oct_folders, save

import retifuse
from retifuse import RetifuseError
from retifuse.datasets.index import index_cases
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.seen_images import SeenImages

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return oct_folders(tmp_path_factory.mktemp("site"), patients=4, first=1000)


def test_a_new_folder_holds_the_refitted_model_and_the_old_one_is_untouched(
    oct_run, site, shell, tmp_path
):
    before = (oct_run / "model" / "manifest.json").read_bytes()
    command = ["calibrate", site, "--model", oct_run, "-o", tmp_path / "ours", "--error-rate", 0.2]
    assert shell(*command).status == 0
    fit = retifuse.info(tmp_path / "ours").calibration
    assert (fit.images, fit.aims.error_rate) == (32, 0.2)
    assert (oct_run / "model" / "manifest.json").read_bytes() == before
    assert retifuse.load(tmp_path / "ours").predict(bscan(1, "CNV"))[0].label == "CNV"
    assert "is in use" in shell(*command).err


def test_labels_that_contradict_the_model_lower_its_confidence(oct_run, oct_model, site, tmp_path):
    data = shutil.copytree(site, tmp_path / "data")
    for path in sorted((data / "DME").iterdir())[::2]:
        path.rename(data / "CNV" / f"other-{path.name}")
    fitted, scan = retifuse.calibrate(data, oct_run, tmp_path / "ours"), bscan(1, "DME")
    assert fitted.predict(scan)[0].confidence < oct_model.predict(scan)[0].confidence - 0.03


def test_neither_training_nor_test_images_calibrate(oct_data, oct_run, tmp_path):
    assert retifuse.calibrate(oct_data, oct_run, tmp_path / "a").manifest.calibration.images == 16
    with pytest.raises(RetifuseError, match="48 images were left out"):
        retifuse.calibrate(oct_data, oct_run, tmp_path / "b", split="train")


def test_a_calibration_that_fails_leaves_nothing(oct_run, tmp_path):
    for number in range(12):
        save(tmp_path / "data" / "DME" / f"{number}.png", fundus(number))
    with pytest.raises(RetifuseError, match="None of these images"):
        retifuse.calibrate(tmp_path / "data", oct_run, tmp_path / "ours")
    with pytest.raises(RetifuseError, match="shares"):
        retifuse.calibrate(tmp_path / "data", oct_run, tmp_path / "ours", error_rate=5)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_model_of_an_unusual_kind_takes_its_own_pictures_and_no_others(oct_model):
    noise = np.random.default_rng(0).integers(256, size=(160, 192), dtype=np.uint8)
    page = np.where(np.add.outer(np.arange(400) % 20 < 8, np.zeros(300)) * noise[0, 0], 30, 220)
    rows = oct_model.predict([bscan(4321, "DME"), noise, page.astype(np.uint8), fundus()[..., 1]])
    assert [row.status for row in rows] == ["ok", "rejected", "rejected", "rejected"]


@pytest.mark.parametrize(("number", "confidence"), [(1, 0.992715), (2, 0.857588), (3, 0.857837)])
def test_a_stored_run_answers_as_it_did(tmp_path, number, confidence):
    run = FORMAT_1.with_name(f"format-{number}")
    (row,) = retifuse.load(run).predict(bscan(9002, "CNV"), heatmaps=tmp_path / "maps")
    assert (row.status, row.label) == ("ok", "CNV")
    assert row.confidence == pytest.approx(confidence, abs=1e-4)
    assert Path(row.heatmap).is_file()
    data = oct_folders(tmp_path / "data", patients=5, scans=1)
    metrics = retifuse.evaluate(data, run, tmp_path / "results").metrics
    assert (metrics["split"], metrics["n"]) == ("test", 4)


def test_a_model_of_format_1_gains_calibration_and_a_gate(site, tmp_path):
    retifuse.calibrate(site, FORMAT_1, tmp_path / "ours")
    manifest = json.loads((tmp_path / "ours" / "manifest.json").read_text())
    assert manifest["format_version"] == 4
    assert "kind" in manifest["checks"]
    assert "non-commercial" in manifest["provenance"]["terms"][0]


def test_a_stored_record_still_knows_its_images(tmp_path):
    data = oct_folders(tmp_path, patients=5, scans=1)
    seen = index_cases(load_dataset(data).cases)
    assert (
        SeenImages.load(FORMAT_1.with_name("format-3") / "model.seen.npz")
        .contains(seen.hashes)
        .sum()
        == 12
    )


def test_calibrate_prints_the_shares_that_evaluate_finds_before_and_after(
    oct_run, site, shell, tmp_path
):
    printed = shell("calibrate", site, "--model", oct_run, "-o", tmp_path / "ours").out
    for stage, model in (("Before", oct_run), ("After", tmp_path / "ours")):
        found = retifuse.evaluate(site, model, overlap="score").metrics
        missed = f"{found['missed_share']:.1%} ({found['n_missed']} of 24)"
        cleared = f"{found['cleared_share']:.1%} ({found['n_cleared']} of 8)"
        (line,) = (line for line in printed.splitlines() if line.startswith(stage))
        assert f"missed share {missed}, cleared share {cleared}" in line


def test_images_of_which_none_needs_referral_move_no_threshold(oct_run, tmp_path):
    for number in range(12):
        save(tmp_path / "data" / "NORMAL" / f"{number}.png", bscan(5000 + number))
    fitted = retifuse.calibrate(tmp_path / "data", oct_run, tmp_path / "ours").manifest
    assert fitted.tasks == retifuse.info(oct_run).tasks
    assert any("No image needs referral" in note for note in fitted.calibration.notes)
