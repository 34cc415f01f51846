"""No model is scored on what it, or a model before it, has learnt from."""

import csv
import shutil

import numpy as np
import pytest
from drawing import bscan, oct_folders, resaved, save, write_table
from PIL import Image

import retifuse
from retifuse import RetifuseError
from retifuse.datasets.loader import load_dataset
from retifuse.evaluation.selection import Candidates, select


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return oct_folders(tmp_path_factory.mktemp("site"), patients=6, first=1000)


def parts_of(run):
    with (run / "split.csv").open() as file:
        return {row["image"]: row["split"] for row in csv.DictReader(file)}


def test_a_calibrated_copy_remembers_its_run_and_its_calibration(oct_run, oct_data, site, tmp_path):
    fitted = retifuse.calibrate(site, oct_run, tmp_path / "ours")
    with pytest.raises(RetifuseError, match="48 images were left out"):
        retifuse.evaluate(site, fitted)
    scored = {row.file for row in retifuse.evaluate(oct_data, fitted).predictions}
    assert scored == {name for name, part in parts_of(oct_run).items() if part == "test"}
    assert not any(b"1001" in path.read_bytes() for path in fitted.folder.glob("*.json"))


def test_patients_held_out_from_calibration_are_the_ones_scored(oct_run, site, tmp_path):
    fitted = retifuse.calibrate(site, oct_run, tmp_path / "ours", hold_out=0.5)
    metrics = retifuse.evaluate(site, fitted).metrics
    assert fitted.manifest.calibration.images == metrics["n"] == metrics["n_excluded"] == 24
    assert (metrics["n_patients"], metrics["n_seen_in_training"]) == (12, 0)


def test_a_record_follows_its_model_when_folders_are_renamed(oct_run, oct_data, site, tmp_path):
    retifuse.calibrate(oct_data, oct_run, tmp_path / "clinic")
    retifuse.calibrate(site, oct_run, tmp_path / "new")
    (tmp_path / "clinic").rename(tmp_path / "old")
    (tmp_path / "new").rename(tmp_path / "clinic")
    assert retifuse.evaluate(site, tmp_path / "old").metrics["n"] == 48
    with pytest.raises(RetifuseError, match="48 images were left out"):
        retifuse.evaluate(site, tmp_path / "clinic")


def test_nothing_is_held_out_beside_a_test_split(oct_run, oct_data, tmp_path):
    with pytest.raises(RetifuseError, match="Leave out --hold-out"):
        retifuse.calibrate(oct_data, oct_run, tmp_path / "ours", hold_out=0.3)


def test_a_renamed_copy_and_a_respelt_patient_are_known(oct_run, site, tmp_path):
    fitted = retifuse.calibrate(site, oct_run, tmp_path / "ours")
    original = np.asarray(Image.open(site / "DME" / "DME-1100-1.png"))
    for name, pixels in {
        "a": resaved(original, 1, 90),
        "b": bscan(88888),
        "c": bscan(99999),
    }.items():
        save(tmp_path / f"{name}.png", pixels)
    rows = [("a", "DME", "x"), ("b", "NORMAL", "001300"), ("c", "NORMAL", "y")]
    table = write_table(tmp_path / "new.csv", "image,label,patient", rows)
    assert [row.file for row in retifuse.evaluate(table, fitted).predictions] == ["c.png"]


def test_validation_images_are_scored_only_on_request(oct_run, oct_data, tmp_path):
    data = shutil.copytree(oct_data, tmp_path / "data")
    save(data / "DME" / "DME-9000-1.png", bscan(90000, "DME"))
    assert retifuse.evaluate(data, oct_run).metrics["n"] == 16 + 1
    assert retifuse.evaluate(data, oct_run, split="all").metrics["n"] == 16 + 16 + 1


def test_going_on_with_more_data_validates_and_tests_on_nothing_learnt(
    oct_run, oct_data, site, tmp_path
):
    data = shutil.copytree(oct_data, tmp_path / "data")
    shutil.copytree(site, data, dirs_exist_ok=True)
    run = retifuse.train(data, tmp_path / "run", start_from=oct_run, epochs=1, seed=5).folder
    before, after = parts_of(oct_run), parts_of(run)
    assert {after[name] for name, part in before.items() if part == "train"} == {"train"}
    assert set(after.values()) == {"train", "val", "test"}


def test_a_model_apart_from_its_record_says_so_and_so_do_its_heirs(oct_run, site, tmp_path):
    alone = shutil.copytree(oct_run / "model", tmp_path / "alone")
    for model in (alone, retifuse.calibrate(site, alone, tmp_path / "heir", hold_out=0.5)):
        metrics = retifuse.evaluate(site, model).metrics
        assert metrics["n_seen_in_training"] is None
        assert any("could not be checked" in note for note in metrics["notes"])


@pytest.mark.parametrize(
    ("model", "data", "n"), [("oct", "kermany", 141), ("fundus", "idrid", 104)]
)
def test_a_starter_knows_its_own_public_images(shared, model, data, n):
    cases = load_dataset(shared / data, retifuse.Columns(split="none")).cases
    (selection,) = select(
        [Candidates(retifuse.load(model), cases, lambda *_: None)], None, "exclude"
    )
    assert len(selection.cases) == n


def test_new_images_of_learnt_patients_stay_in_training(oct_run, site, tmp_path, caplog):
    data = shutil.copytree(site, tmp_path / "data")
    learnt = [name for name, part in parts_of(oct_run).items() if part == "train"][::3]
    for at, name in enumerate(learnt):
        save(data / name, bscan(70000 + at, name.split("/")[0]))
    parts = parts_of(retifuse.train(data, tmp_path / "run", start_from=oct_run, epochs=1).folder)
    assert {parts[name] for name in learnt} == {"train"}
    assert "or their patients, trained" not in caplog.text
    rows = [(name, name.split("/")[0], "val" if name in learnt else "train") for name in parts]
    table = write_table(data / "given.csv", "image,label,split", rows)
    retifuse.train(table, tmp_path / "given", start_from=oct_run, epochs=1)
    assert f"{len(learnt)} validation images, or their patients, trained" in caplog.text
