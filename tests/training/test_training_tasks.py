import csv

import numpy as np
import torch
from drawing import save, write_table
from lesions import exudate_mask, photograph
from safetensors.torch import load_file

import retifuse
from retifuse.networks.heads import NO_LABEL, ClassificationHead
from retifuse.presets import DR_GRADES


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def graded_table(root, grades, header="image,grade,patient", first=1000):
    """Two photographs for each patient."""
    rows = []
    for number, grade in enumerate(grades):
        save(root / f"{number}.png", photograph(first + number, grade))
        rows.append((f"{number}.png", f"R{grade}", f"P{first + number // 2}"))
    return write_table(root / "labels.csv", header, rows)


def test_sets_with_different_labels_train_one_model(lesion_run):
    kinds = {task.name: task.kind for task in retifuse.info(lesion_run).tasks}
    assert kinds == {"grade": "ordinal", "scar": "binary", "lesions": "segmentation"}
    split = read_rows(lesion_run.folder / "split.csv")
    trained = {
        (r["source"], bool(r["label"]), bool(r["scar"])) for r in split if r["split"] == "train"
    }
    assert trained == {("masked", True, False), ("scarred", True, True), ("scarred", False, True)}
    tasks, validated = lesion_run.metrics()["tasks"], [r for r in split if r["split"] == "val"]
    assert tasks["grade"]["n"] == sum(bool(row["label"]) for row in validated)
    assert tasks["scar"]["n"] == sum(bool(row["scar"]) for row in validated)
    assert min(tasks["grade"]["accuracy"], tasks["scar"]["accuracy"]) > 0.8
    page = lesion_run.report.read_text(encoding="utf-8")
    assert "scar" in page
    assert "exudates" in page


def test_an_empty_cell_teaches_nothing():
    logits = torch.randn(2, 5, requires_grad=True)
    labels = torch.tensor([NO_LABEL, 3])
    ClassificationHead(1, DR_GRADES).loss(logits, labels, ordinal_weight=1).sum().backward()
    assert logits.grad.abs().sum(1).bool().tolist() == [False, True]


def test_a_finding_that_only_the_recipe_names_is_found_and_referred(lesion_run):
    model = retifuse.load(lesion_run)
    rows = model.predict([photograph(500 + at, 0, has_scar=at < 5) for at in range(10)])
    assert [row.results["scar"].label for row in rows] == 5 * ["true"] + 5 * ["false"]
    assert [row.action == "refer" for row in rows] == 5 * [True] + 5 * [False]


def test_drawn_masks_are_learnt_in_the_photographs_own_geometry(lesion_run):
    photo = photograph(600, 1)
    found = retifuse.load(lesion_run).segment(photo, *photo.shape[1::-1])["exudates"] > 0.5
    truth = exudate_mask(photo) > 0
    assert 2 * np.sum(found & truth) / (found.sum() + truth.sum()) > 0.6
    assert lesion_run.metrics()["tasks"]["lesions"]["per_class"]["exudates"]["aupr"] > 0.7


def test_going_on_without_masks_keeps_the_lesion_head(lesion_run, shell, tmp_path):
    table = graded_table(tmp_path / "data", 8 * [0, 1, 2])
    result = shell(
        "train", table, "-o", tmp_path / "run", "--from", lesion_run.folder, "--epochs", 1
    )
    assert result.status == 0
    assert "no labels for scar" in result.err
    assert [task.kind for task in retifuse.info(tmp_path / "run").tasks] == [
        "ordinal",
        "segmentation",
    ]
    old, new = (
        load_file(run / "model/weights.safetensors")
        for run in (lesion_run.folder, tmp_path / "run")
    )
    kept = {name for name in new if torch.equal(old[name], new[name])}
    assert {name for name in old if name.startswith("segmentation.")} <= kept
    assert "heads.0.weight" not in kept
    assert retifuse.load(tmp_path / "run").predict(photograph(600, 1))[0].counts["exudates"] > 0


def test_a_student_learns_its_teachers_lesions_without_masks(lesion_run, tmp_path):
    student = {"stream": {"backbone": "test_resnet", "pretrained": False}, "epochs": 40}
    overrides = {"student": student | {"learning_rate": 0.005}}
    table = graded_table(tmp_path / "data", 16 * [0, 1, 2])
    run = retifuse.train(
        table, tmp_path / "run", start_from=lesion_run, epochs=1, overrides=overrides
    )
    photo = photograph(600, 1)
    found = retifuse.load(run).segment(photo, *photo.shape[1::-1])["exudates"] > 0.5
    truth = exudate_mask(photo) > 0
    assert 2 * np.sum(found & truth) / (found.sum() + truth.sum()) > 0.5


def test_an_own_scale_gives_the_truth_and_action_of_each_patient(lesion_recipe, shell, tmp_path):
    table, run = graded_table(tmp_path / "data", 16 * [0, 1, 2, 3]), tmp_path / "run"
    options = ["--recipe", lesion_recipe, "--set", "tasks=[]", "--epochs", 15]
    scale = ["--classes", "R0,R1,R2,R3", "--refer-from", "R2"]
    assert shell("train", table, "-o", run, *options, *scale).status == 0
    (task,) = retifuse.info(run).tasks
    assert (task.kind, task.normal, task.referred) == ("ordinal", ("R0",), ("R2", "R3"))
    new = graded_table(tmp_path / "new", [0, 3, 3, 0, 0, 0, 1, 0], first=2000)
    result = retifuse.evaluate(new, run, by="patient")
    assert result.truth == ["R3", "R3", "R0", "R1"]
    assert [row.action == "refer" for row in result.predictions] == [True, True, False, False]
