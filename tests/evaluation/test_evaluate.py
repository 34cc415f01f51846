import csv
import json
import shutil

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom, write_series
from drawing import OCT_CLASSES, bscan, fundus, resaved, save, write_table
from PIL import Image

import retifuse
from retifuse import RetifuseError
from retifuse.models.folder import write_manifest
from retifuse.tasks import Task


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def outside(root, **folders):
    for number, (folder, label) in enumerate(folders.items()):
        for scan in range(3):
            save(root / folder / f"{scan}.png", bscan(8000 + 10 * number + scan, label))
    return root


def test_the_runs_own_data_is_scored_on_the_runs_test_split(oct_data, oct_run, shell, tmp_path):
    result = shell("evaluate", oct_data, "--model", oct_run, "-o", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    held_out = [row for row in read_rows(oct_run / "split.csv") if row["split"] == "test"]
    assert [(row["file"], row["truth"]) for row in read_rows(tmp_path / "predictions.csv")] == [
        (row["image"], row["label"]) for row in held_out
    ]
    assert (metrics["n"], metrics["n_patients"], metrics["n_seen_in_training"]) == (16, 8, 0)
    assert (result.status, metrics["accuracy"], metrics["coverage"]) == (0, 1, 1)
    assert "1.000 (0.676 to 1.000)" in result.out  # Wilson's, for eight patients
    assert "1.000 (0.676 to 1.000)" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_training_images_are_never_scored_silently(oct_data, oct_run):
    everything = retifuse.evaluate(oct_data, oct_run, split="all").metrics
    assert (everything["n"], everything["n_excluded"]) == (32, 48)
    with pytest.raises(RetifuseError, match="48 images were left out"):
        retifuse.evaluate(oct_data, oct_run / "model", split="train")
    forced = retifuse.evaluate(oct_data, oct_run, split="train", overlap="score").metrics
    assert forced["n_seen_in_training"] == 48
    assert "not a test" in forced["notes"][0]


def test_a_renamed_copy_and_a_new_scan_of_a_training_patient_are_caught(
    oct_data, oct_run, tmp_path
):
    trained = next(row for row in read_rows(oct_run / "split.csv") if row["split"] == "train")
    outside(tmp_path, CNV="CNV")
    pixels = np.asarray(Image.open(oct_data / trained["image"]))
    save(tmp_path / "CNV" / "copy.png", resaved(pixels, 1.5, 95))
    save(tmp_path / "CNV" / f"CNV-{trained['patient']}-9.png", bscan(7000, "CNV"))
    assert retifuse.evaluate(tmp_path, oct_run).metrics["n_excluded"] == 2
    assert retifuse.evaluate(tmp_path, oct_run, overlap="new-patients").metrics["n_excluded"] == 1


def test_a_model_apart_from_its_run_says_that_it_cannot_check(oct_run, tmp_path):
    model = shutil.copytree(oct_run / "model", tmp_path / "model")
    metrics = retifuse.evaluate(outside(tmp_path / "data", DME="DME"), model).metrics
    assert metrics["n_seen_in_training"] is None
    assert "could not be checked" in metrics["notes"][0]


def test_classes_are_matched_by_name_not_by_order(oct_run, tmp_path):
    (outside(tmp_path, Normal="NORMAL", dme="DME") / "CNV").mkdir()
    metrics = retifuse.evaluate(tmp_path, oct_run).metrics
    assert metrics["confusion_matrix"] == np.diag([0, 3, 0, 3]).tolist()


def test_an_unknown_class_lists_both_sides(oct_run, tmp_path):
    with pytest.raises(RetifuseError, match="'AMD' is none of CNV, DME, DRUSEN, NORMAL"):
        retifuse.evaluate(outside(tmp_path, AMD="CNV", NORMAL="NORMAL"), oct_run)
    with pytest.raises(RetifuseError, match="--map CNV=AMD --map DRUSEN=AMD") as refusal:
        retifuse.evaluate(tmp_path, oct_run)
    assert str(refusal.value).split("--map ")[1] == "CNV=AMD "
    with pytest.raises(RetifuseError, match='"AMD=CLASS"') as refusal:  # it cannot merge classes
        retifuse.calibrate(tmp_path, oct_run, tmp_path.with_name("calibrated"))
    assert "CNV=AMD" not in str(refusal.value)
    with pytest.raises(RetifuseError, match="--map names CVN"):
        retifuse.evaluate(tmp_path, oct_run, class_map={"CVN": "AMD"})


def test_merged_classes_add_their_probabilities(oct_run, oct_model, shell, tmp_path):
    data = outside(tmp_path / "data", AMD="DRUSEN", MH="DME", NORMAL="NORMAL")
    maps = ["--map", "CNV=AMD", "--map", "drusen=AMD", "--map", "MH="]
    assert shell("evaluate", data, "--model", oct_run, "-o", tmp_path, *maps).status == 0
    rows = read_rows(tmp_path / "predictions.csv")
    assert (
        [row["truth"] for row in rows]
        == [row["label"] for row in rows]
        == 3 * ["AMD"] + 3 * ["NORMAL"]
    )
    for row in rows:
        plain = oct_model.predict(data / row["file"])[0].probabilities
        assert float(row["p_AMD"]) == pytest.approx(plain["CNV"] + plain["DRUSEN"], abs=1e-5)


def test_images_without_a_label_are_counted_beside_the_accuracy(oct_run, shell, tmp_path):
    data = outside(tmp_path / "data", DME="DME")
    save(data / "DME" / "photo.png", fundus())
    (data / "DME" / "empty.png").touch()
    volume = np.stack([bscan(8500 + n, name) for n, name in enumerate(["NORMAL", "DME", "DME"])])
    write_dicom(data / "DME" / "volume.dcm", dicom(volume, TOMOGRAPHY))
    result = shell("evaluate", data, "--model", oct_run, "-o", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert [metrics[key] for key in ("n", "n_rejected", "n_error", "accuracy")] == [6, 1, 1, 1]
    assert result.status == 1
    assert "4 (66.7%) got a label" in result.out


def test_with_every_image_rejected_nothing_is_defined(dr_run, tmp_path):
    metrics = retifuse.evaluate(outside(tmp_path / "data", PDR="DME"), dr_run, tmp_path).metrics
    assert (metrics["n_rejected"], metrics["coverage"], metrics["accuracy"]) == (3, 0, None)


def test_files_missing_from_another_split_do_not_matter(dr_data, dr_run, tmp_path):
    rows = [[dr_data.parent / "images" / "003", 3, "test"], ["gone.png", 0, "train"]]
    table = write_table(tmp_path / "t.csv", "image,label,split", rows)
    assert retifuse.evaluate(table, dr_run).metrics["n"] == 1


def test_a_map_from_training_moves_labels_and_not_the_models_classes(
    dr_data, tiny_recipe, tmp_path
):
    referable = {"1": "0", "2": "1", "3": "1", "4": "1"}
    options = {
        "recipe": tiny_recipe,
        "epochs": 1,
        "overrides": {"preprocessing.modality": "fundus"},
    }
    run = retifuse.train(dr_data, tmp_path, class_map=referable, **options)
    metrics = retifuse.evaluate(dr_data, run, class_map=referable).metrics
    assert {name: scores["n"] for name, scores in metrics["per_class"].items()} == {"0": 6, "1": 9}
    with pytest.raises(RetifuseError, match="into one"):
        retifuse.evaluate(dr_data, run, class_map={"1": "0"})


def test_bare_0_and_1_are_not_taken_for_grades(dr_run, tmp_path):
    for label in (0, 1):
        save(tmp_path / str(label) / "a.png", fundus(700 + label, 4 * label))
    with pytest.raises(RetifuseError, match="need not be DR grades"):
        retifuse.evaluate(tmp_path, dr_run)
    merged = {"MILD": "0", "NO_DR": "0", "MODERATE": "1", "SEVERE": "1", "PDR": "1"}
    assert retifuse.evaluate(tmp_path, dr_run, class_map=merged).truth == ["0", "1"]


def test_a_test_image_that_was_damaged_since_is_missed_aloud(oct_data, oct_run, tmp_path):
    data = shutil.copytree(oct_data, tmp_path / "data")
    held_out = next(row for row in read_rows(oct_run / "split.csv") if row["split"] == "test")
    (data / held_out["image"]).write_bytes(b"")
    assert "15 of the run's 16" in retifuse.evaluate(data, oct_run).metrics["notes"][0]


def test_grades_bring_kappa_and_referable_dr(dr_data, dr_run):
    result = retifuse.evaluate(dr_data, dr_run)
    assert (result.metrics["split"], result.metrics["n"], result.truth[0]) == ("test", 15, "SEVERE")
    for key in (
        "quadratic_kappa",
        "referable_sensitivity",
        "referable_specificity",
        "referable_auc",
    ):
        low, high = result.metrics["intervals"][key]
        assert low <= result.metrics[key] <= high
        assert result.metrics[key] > 0.5


def test_class_names_stay_text_in_the_report(oct_run, tmp_path):
    name = "<script>$x^{$"
    data = outside(tmp_path / "data", **dict(zip(OCT_CLASSES, OCT_CLASSES, strict=True)))
    retifuse.evaluate(data, oct_run, tmp_path, class_map={"CNV": name})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_results_never_overwrite_a_run(oct_data, oct_run):
    with pytest.raises(RetifuseError, match="folder of their own"):
        retifuse.evaluate(oct_data, oct_run, oct_run)


def test_by_patient_the_worst_eye_is_the_truth_and_the_answer(oct_run, clinic):
    result = retifuse.evaluate(clinic, oct_run, by="patient", prevalence=0.1)
    assert result.truth == ["DME", "NORMAL", "CNV", "DME"]
    assert [row.label for row in result.predictions] == ["DME", "NORMAL", "CNV", "NORMAL"]
    referred = [row.action != "clear" for row in result.predictions]
    rate = 0.1 * np.mean(np.delete(referred, 1)) + 0.9 * referred[1]
    assert result.metrics["screening"]["referral_rate"] == pytest.approx(rate)
    assert retifuse.evaluate(clinic, oct_run, by="eye").metrics["n"] == 8


def test_figures_break_down_by_any_column(oct_run, oct_data, clinic, shell, tmp_path):
    shell("evaluate", clinic, "--model", oct_run, "-o", tmp_path / "r", "--breakdown", "site_name")
    groups = json.loads((tmp_path / "r" / "metrics.json").read_text())["breakdown"]["site_name"]
    assert {name: (group["n"], group["accuracy"]) for name, group in groups.items()} == {
        "North": (4, 1),
        "<b>South": (2, 1),
        "(empty)": (2, 0.5),
    }
    assert "&lt;b&gt;South" in (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    for data, message in ((clinic, "no column 'sex'"), (oct_data, "needs a label table")):
        with pytest.raises(RetifuseError, match=message):
            retifuse.evaluate(data, oct_run, breakdown=["sex"])


def test_five_grades_are_scored_on_three_class_labels(dr_run, tmp_path):
    for name, grade in (("NO_DR", 0), ("NPDR", 2), ("PDR", 4)):
        save(tmp_path / name / "a.png", fundus(600 + grade, grade))
    result = retifuse.evaluate(tmp_path, dr_run)
    model = retifuse.load(dr_run)
    stages = [
        model.tasks[0].balanced_stage(row.label, np.array([*row.probabilities.values()]))
        for row in model.predict(tmp_path)
    ]
    assert "MILD needs referral, but the model is set to clear it" in result.metrics["notes"][-1]
    assert result.metrics["classes"] == result.truth == ["NO_DR", "NPDR", "PDR"]
    assert [row.label for row in result.predictions] == stages


def test_a_models_own_answers_are_not_taken_for_the_truth(oct_run, clinic, tmp_path):
    retifuse.evaluate(clinic, oct_run, tmp_path)
    with pytest.raises(RetifuseError, match="not true labels"):
        retifuse.evaluate(tmp_path / "predictions.csv", oct_run)
    again = retifuse.evaluate(
        tmp_path / "predictions.csv", oct_run, columns=retifuse.Columns(label="truth")
    )
    assert again.metrics["accuracy"] == 7 / 8


def test_the_trainings_map_serves_again_for_words_but_not_for_numbers(oct_run, tmp_path):
    folder = shutil.copytree(oct_run / "model", tmp_path / "model")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["provenance"]["class_map"] = {"wet AMD": "CNV", "1": "DME", "absent": "DME"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    save(tmp_path / "data" / "wet AMD" / "a.png", bscan(7001, "CNV"))
    result = retifuse.evaluate(tmp_path / "data", folder)
    assert (result.truth, result.metrics["map"]) == (["CNV"], {"wet AMD": "CNV"})
    save(tmp_path / "data" / "1" / "b.png", bscan(7002))
    with pytest.raises(retifuse.RetifuseError, match="the label '1' is none of"):
        retifuse.evaluate(tmp_path / "data", folder)
    assert retifuse.evaluate(tmp_path / "data", folder, class_map={"1": None}).truth == ["CNV"]


@pytest.mark.parametrize("by", ["image", "eye", "patient"])
def test_the_action_that_is_scored_is_that_of_predict_over_all_inputs(oct_model, clinic, by):
    save(clinic.parent / "photo.png", fundus())
    (clinic.parent / "empty.png").touch()
    with clinic.open("a") as table:
        table.write("photo.png,CNV,p4,L,\nempty.png,NORMAL,p5,L,\n")
    result = retifuse.evaluate(clinic, oct_model, by=by)
    answers = retifuse.sum_up(oct_model.predict(clinic), by)
    actions = {row.file.rpartition("/")[2].rpartition("\\")[2]: row.action for row in answers}
    assert {row.file: row.action for row in result.predictions} == actions
    cleared = np.array([row.action == "clear" for row in result.predictions])
    sick = np.array(result.truth) != "NORMAL"
    assert len(sick) == (6 if by == "patient" else 10)
    assert list(result.metrics)[:2] == ["missed_share", "cleared_share"]
    assert result.metrics["missed_share"] == pytest.approx(cleared[sick].mean())
    assert result.metrics["cleared_share"] == pytest.approx(cleared[~sick].mean())
    assert result.metrics["screening"]["sensitivity"] == pytest.approx(1 - cleared[sick].mean())


def test_a_scale_of_the_users_own_is_never_guessed_and_its_worst_grade_counts(
    oct_run, shell, tmp_path
):
    drawn = {"R3": "CNV", "R2": "DME", "R1": "DRUSEN", "R0": "NORMAL"}
    model, manifest = shutil.copytree(oct_run / "model", tmp_path / "m"), retifuse.info(oct_run)
    task = Task(name="label", kind="categorical", classes=tuple(drawn), temperature=0.5)
    write_manifest(model, manifest.model_copy(update={"tasks": (task,)}))
    rows = []
    for at, label in enumerate("R0 R3 R3 R0 R1 R0 R0 R0 R1 R2".split()):
        name = save(tmp_path / f"{at}.png", bscan(8900 + at, drawn[label])).name
        rows.append((name, label, f"p{at // 2}", "LR"[at % 2]))
    table = write_table(tmp_path / "t.csv", "image,label,patient,eye", rows)
    refusal = shell("evaluate", table, "--model", model, "-o", tmp_path / "r", "--by", "patient")
    assert refusal.status == 2
    assert "--classes" in refusal.err
    scale = {"classes": ["R0", "R1", "R2", "R3"], "refer_from": "R2"}
    result = retifuse.evaluate(table, model, by="patient", **scale)
    assert result.truth == [row.label for row in result.predictions] == "R3 R3 R1 R0 R2".split()
    assert [row.action == "refer" for row in result.predictions] == [True, True, False, False, True]
    assert (result.metrics["n_to_refer"], result.metrics["missed_share"]) == (3, 0)
    assert any("no action of its own" in note for note in result.metrics["notes"])
    fitted = retifuse.calibrate(table, model, tmp_path / "fitted", **scale)
    assert retifuse.evaluate(table, fitted, by="patient", overlap="score").truth == result.truth


def test_a_run_has_one_validation_accuracy(dr_data, dr_run, shell):
    stored = json.loads((dr_run / "metrics.json").read_text())
    again = retifuse.evaluate(dr_data, dr_run, split="val").metrics
    ended = shell("train", dr_data, "-o", dr_run, "--recipe", dr_run / "recipe.toml")
    assert ended.status == 0, ended.err
    printed = ended.out
    page = (dr_run / "report.html").read_text(encoding="utf-8")
    for key in ("accuracy", "missed_share", "cleared_share", "referable_sensitivity"):
        assert (stored[key], stored["intervals"][key]) == (again[key], again["intervals"][key])
        figure = "{:.3f} ({:.3f} to {:.3f})".format(stored[key], *stored["intervals"][key])
        assert figure in printed
        assert figure in page
    assert f"right on {stored['accuracy']:.1%}" in page
    before, after = (line for line in printed.splitlines() if "missed share" in line)
    assert before.startswith("Before")
    assert f"cleared share {stored['cleared_share']:.1%}" in after


def test_by_eye_a_series_counts_by_its_summary_as_in_predict(oct_model, tmp_path):
    frames = [bscan(9100 + at, "DME" if at == 2 else "NORMAL") for at in range(5)]
    write_series(tmp_path / "DME", frames, ImageLaterality="R")
    (scored,) = retifuse.evaluate(tmp_path, oct_model, by="eye").predictions
    (answer,) = retifuse.sum_up(oct_model.predict(tmp_path), "eye")
    assert (scored.action, scored.reason) == (answer.action, answer.reason)
    assert (scored.action, scored.case.label) == ("review", "DME")
