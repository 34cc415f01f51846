import csv
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
from drawing import bscan, write_table
from hypothesis import given
from hypothesis import strategies as st

import retifuse
from retifuse import RetifuseError
from retifuse.datasets import index
from retifuse.datasets.dataset import Case
from retifuse.images.preprocess import preprocess
from retifuse.images.reader import read_scans
from retifuse.models.classifier import softmax
from retifuse.models.runtime import Runtime
from retifuse.training import pipeline
from retifuse.training.folds import HELD_OUT, assign_folds
from retifuse.training.recipe import load_recipe


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def folds_of(patients, overrides, copies=None, sites=None, pinned=None):
    cases = [
        Case(name=f"{at}", patient=f"P{one}", targets={"label": "AB"[one % 2]}, others=(site,))
        for at, (one, site) in enumerate(zip(patients, sites or [""] * len(patients), strict=True))
    ]
    recipe = load_recipe("oct-quick", {"split.folds": 3} | overrides)
    copies = np.arange(len(cases)) if copies is None else np.array(copies)
    return assign_folds(cases, copies, np.ones(len(cases), bool), recipe, pinned)


def site_table(oct_data, path, heading="site", site=lambda at: ("Leeds", "York", "Hull")[at % 3]):
    """The last patient of each class is for testing."""
    rows = [
        (one, one.parent.name, site(at // 2), "test" if at % 20 >= 18 else "train")
        for at, one in enumerate(sorted(oct_data.glob("*/*")))
    ]
    return write_table(path, f"image,label,{heading},split", rows)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 400)), min_size=20, max_size=80))
def test_each_image_is_held_out_once_and_apart_from_its_patient_and_copies(images):
    patients, copies = map(np.array, zip(*images, strict=True))
    parts = folds_of(patients.tolist(), {}, copies).parts
    assert (np.sum(parts == HELD_OUT, axis=0) == 1).all()
    for own in parts:
        for keys in (patients, copies):
            assert len(set(zip(keys, own, strict=True))) == len(set(keys))


def test_folds_are_stratified_and_follow_their_own_seed_alone():
    patients = list(range(60))
    first = folds_of(patients, {})
    assert set(Counter(zip(first.of_cases, np.array(patients) % 2, strict=True)).values()) == {10}
    assert folds_of(patients, {"training.seed": 5}).of_cases == first.of_cases
    assert folds_of(patients, {"split.seed": 5}).of_cases != first.of_cases
    assert load_recipe("oct", {"training.seed": 5}).split_seed == 5
    assert load_recipe("oct", {"training.seed": 5, "split.seed": 0}).split_seed == 0


@pytest.mark.parametrize(("keep", "has_val"), [("best", True), ("last", False)])
def test_the_best_epoch_is_chosen_on_images_of_the_other_folds(keep, has_val):
    parts = folds_of(list(range(60)), {"training.keep": keep}).parts
    assert [("val" in own, np.sum(own == HELD_OUT)) for own in parts] == 3 * [(has_val, 20)]


def test_a_patient_of_two_sites_trains_neither_sites_network():
    sites = ["Leeds", "york", "leeds", "York", "Hull", "Hull"]
    overrides = {"split.fold_column": "site", "training.keep": "last"}
    folds = folds_of([0, 0, 1, 2, 3, 4], overrides, sites=sites)
    assert folds.names.tolist() == ["Hull", "Leeds", "york"]
    assert folds.parts[:, :2].tolist() == [
        2 * ["train"],
        [HELD_OUT, "leaking"],
        ["leaking", HELD_OUT],
    ]


def test_what_trained_the_base_model_is_never_held_out():
    folds = folds_of([at // 2 for at in range(60)], {}, pinned=np.arange(60) < 9)
    assert [bool(name) for name in folds.of_cases] == 10 * [False] + 50 * [True]
    assert (folds.parts[:, :10] == "train").all()
    assert (folds.parts == "val").any(axis=1).all()


def test_a_cross_validation_resumes_and_gives_an_ensemble(
    oct_data, tiny_recipe, shell, tmp_path, monkeypatch
):
    table, run = site_table(oct_data, tmp_path / "labels.csv"), tmp_path / "run"
    command = ["train", table, "-o", run, "--recipe", tiny_recipe, "--fold-column", "site"]
    command += ["--set", "streams=[{backbone='test_resnet', pretrained=false}]"]
    command += ["--set", "trust.gate=false"]
    command += ["--set", "training.tuning=frozen", "--set", "head.blocks=[[]]", "--epochs", 8]
    calls, export, read = Counter(), pipeline.export_model, index.read_scans

    def counted_export(folder, *arguments):
        calls["export"] += 1
        if calls["export"] == 2:
            raise KeyboardInterrupt
        export(folder, *arguments)
        shutil.copy(folder / "model.onnx", tmp_path / f"member-{calls['export']}.onnx")

    def counted_read(*arguments, **options):
        calls["decode"] += 1
        return read(*arguments, **options)

    monkeypatch.setattr(pipeline, "export_model", counted_export)
    monkeypatch.setattr(index, "read_scans", counted_read)
    assert shell(*command).status != 0
    result = shell(*command)
    assert (result.status, calls) == (0, {"export": 1 + 3, "decode": 80})
    assert "fold 1 of 3" not in result.err

    rows, given = read_rows(run / "out_of_fold.csv"), read_rows(table)
    assert [(r["truth"], r["fold"]) for r in rows] == [
        (row["label"], row["site"]) for row in given if row["split"] == "train"
    ]
    model, members = retifuse.load(run), list(map(Runtime, sorted(tmp_path.glob("member-*"))))
    settings, task = model.manifest.preprocessing, model.tasks[0]
    for row, source in zip(rows[:6:2], given[:6:2], strict=True):
        picture = preprocess(read_scans(oct_data / source["image"])[0].frames[0], settings)
        logits = members[["Hull", "Leeds", "York"].index(row["fold"])].run([picture])["logits"]
        own = [float(row[f"p_{name}"]) for name in task.classes]
        assert own == pytest.approx(softmax(logits[0], task.temperature), abs=1e-5)
    picture = preprocess(bscan(9999, "DME"), settings)
    mean = np.mean([member.run([picture])["logits"] for member in members], axis=0)
    assert model.runtime.run([picture])["logits"] == pytest.approx(mean, abs=1e-4)
    convolutions = [
        sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)
        for path in (run / "model" / "model.onnx", tmp_path / "member-1.onnx")
    ]
    assert convolutions[0] == convolutions[1]  # the frozen stream is shared

    metrics = pipeline.Run(run).metrics()
    for name, own in [*metrics["folds"].items(), ("", metrics)]:
        hits = [row["label"] == row["truth"] for row in rows if name in ("", row["fold"])]
        assert (own["n"], own["accuracy"]) == (len(hits), pytest.approx(np.mean(hits)))
    assert model.manifest.calibration.images == 72
    for text in (result.out, (run / "report.html").read_text(encoding="utf-8")):
        assert all(name in text for name in ("Hull", "Leeds", "York", "(SD "))
    assert pipeline.BaseModel(run).recipe({}).split.folds is None


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        (lambda at: at % 4, {"folds": 3}, "has 4 values.*Say --folds 4"),
        (lambda at: at % 3 or "", {"folds": 2}, "none for labels.csv row 2"),
        (lambda at: at, {"fold_column": "fold"}, "Name one with 2 to 20"),
        (lambda at: at // 10, {"folds": 4}, "No image is left of CNV to train on in the fold 0"),
        (str, {"folds": 1}, "split.folds"),
    ],
)
def test_folds_that_cannot_work_are_refused(
    oct_data, tiny_recipe, tmp_path, site, options, message
):
    table = site_table(oct_data, tmp_path / "labels.csv", "fold", site)
    with pytest.raises(RetifuseError, match=message):
        retifuse.train(table, tmp_path / "run", recipe=tiny_recipe, **options)
    assert not list((tmp_path / "run").glob("[!.]*"))
