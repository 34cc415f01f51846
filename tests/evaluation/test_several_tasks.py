"""Calibration, `evaluate` and the report work for each task, and for several data sets."""

import csv
import json
import shutil

import pytest
from drawing import fundus, save, write_table

import retifuse
from retifuse.evaluation.results import check_output


@pytest.fixture(scope="module")
def results(three_tasks, graded, outlined, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    retifuse.evaluate([graded, outlined], three_tasks, folder, breakdown=["source"])
    return folder


@pytest.fixture(scope="module")
def metrics(results):
    return json.loads((results / "metrics.json").read_text())


def test_each_task_is_scored_where_it_has_a_truth(metrics):
    dr, dme, lesions = metrics["tasks"].values()
    assert [own["n"] for own in (metrics, dr, dme, lesions)] == [24, 20, 10, 4]
    assert dme["confusion_matrix"] == [[7, 0], [1, 2]]
    assert (dme["sensitivity"], dme["specificity"]) == pytest.approx((2 / 3, 1))
    low, high = lesions["intervals"]["per_class"]["hard_exudates"]["aupr"]
    assert 0.8 < low < lesions["per_class"]["hard_exudates"]["aupr"] < high


def test_the_one_action_is_judged_by_each_truth_and_by_all(metrics):
    dr, dme, _ = metrics["tasks"].values()
    missed = [(own["n_missed"], own["n_to_refer"]) for own in (metrics, dr, dme)]
    assert missed == [(1, 13), (0, 12), (1, 3)]
    cleared = {name: own["cleared_share"] for name, own in dr["actions_by_truth"].items()}
    assert cleared == {"NO_DR": 1, "MILD": 1, "MODERATE": 0, "SEVERE": 0, "PDR": 0}
    assert dme["actions_by_truth"]["true"]["actions"]["refer"] == 2
    assert (metrics["n_others"], metrics["n_normal"], metrics["normal_cleared_share"]) == (7, 3, 1)


def test_sources_are_told_apart_and_every_task_is_reported(results, metrics):
    sources = metrics["breakdown"]["source"]
    assert {name: (own["n"], own["tasks"]["lesions"]["n"]) for name, own in sources.items()} == {
        "graded": (20, 0),
        "outlined": (4, 4),
    }
    page = (results / "report.html").read_text(encoding="utf-8")
    for text in ("on graded, outlined", "Task: dme", "Pixel AUPR of lesions", "NO_DR with dme"):
        assert text in page
    with (results / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["truth_dme"] for row in rows[8:12]] == ["false", "true", "", ""]


def test_a_set_with_masks_only_is_scored_alone(three_tasks, outlined, shell, tmp_path):
    result = shell("evaluate", outlined, "--model", three_tasks, "-o", tmp_path)
    assert (result.status, "Pixel AUPR, hard_exudates" in result.out) == (0, True)
    assert "undefined" not in result.out + (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_set_without_a_split_is_not_dropped_beside_one_with(three_tasks, outlined, tmp_path):
    rows = [
        (save(tmp_path / f"{at}.png", fundus(at)).name, 0, "test" if at else "train")
        for at in range(3)
    ]
    table = write_table(
        tmp_path / "split.csv", "image,dr,split", [*rows[:2], (rows[2][0], 4, "test")]
    )
    flow = retifuse.evaluate([table, outlined], three_tasks).metrics["flow"]
    assert (flow["given"], flow["other_splits"], flow["images"]) == (7, 1, 6)


def test_a_further_scale_has_its_own_worst_grade_and_kappa(three_tasks, tmp_path):
    model = shutil.copytree(three_tasks, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    scale = {"kind": "ordinal", "classes": ["M0", "M1"], "normal": ["M0"], "referred": ["M1"]}
    manifest["tasks"][1] |= scale | {"name": "maculopathy"}
    (model / "manifest.json").write_text(json.dumps(manifest))
    eyes = [(0, "M0"), (4, "M1"), (4, "M1"), (0, ""), (0, "M0"), (1, "M0"), (2, ""), (2, "")]
    rows = [
        (save(tmp_path / f"{at}.png", fundus(300 + at, grade)).name, grade, label, f"p{at // 2}")
        for at, (grade, label) in enumerate(eyes)
    ]
    table = write_table(tmp_path / "t.csv", "image,dr,maculopathy,patient", rows)
    own = retifuse.evaluate(table, model, by="patient").metrics["tasks"]["maculopathy"]
    assert (own["n"], own["confusion_matrix"], own["quadratic_kappa"]) == (3, [[1, 0], [0, 2]], 1)


def test_calibration_fits_each_task_and_counts_as_evaluate_does(
    three_tasks, graded, outlined, tmp_path
):
    fitted = retifuse.calibrate([graded, outlined], three_tasks, tmp_path / "ours")
    metrics = retifuse.evaluate([graded, outlined], fitted, overlap="score").metrics
    after = fitted.manifest.calibration.after
    counts = [metrics[key] for key in ("n_to_refer", "n_missed", "n_others", "n_cleared")]
    assert [after.to_refer, after.missed, after.others, after.cleared] == counts
    assert (fitted.manifest.calibration.before.missed, after.missed) == (1, 0)
    assert all(task.temperature != 1 for task in fitted.tasks[:2])


def test_merged_or_renamed_grades_keep_their_order_and_their_referrals(three_tasks, graded):
    for pairs in ({"PDR": "R3"}, {"SEVERE": "urgent", "PDR": "urgent"}):
        metrics = retifuse.evaluate(graded, three_tasks, class_map=pairs).metrics
        assert (metrics["tasks"]["dr"]["n_to_refer"], metrics["quadratic_kappa"]) == (12, 1)


def test_grades_of_oedema_are_never_scored_as_dr(three_tasks, dr_run, graded, tmp_path):
    rows = [(graded.with_name(f"{grade}.png"), grade, int(grade == 4)) for grade in range(5)]
    table = write_table(tmp_path / "t.csv", "image,dr,Risk of macular edema", rows)
    columns = retifuse.Columns(label="Risk of macular edema")
    tasks = retifuse.evaluate(table, three_tasks, columns=columns).metrics["tasks"]
    assert (tasks["dr"]["accuracy"], tasks["dme"]["confusion_matrix"]) == (1, [[4, 0], [0, 1]])
    with pytest.raises(retifuse.RetifuseError, match="another finding"):
        retifuse.evaluate(table, dr_run, columns=columns)


@pytest.mark.parametrize(("own", "kept"), [(0.2, None), (0.01, 0.01)])
def test_a_stated_missed_share_holds_for_every_task(three_tasks, graded, tmp_path, own, kept):
    model = shutil.copytree(three_tasks, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["tasks"][1]["missed_share"] = own
    (model / "manifest.json").write_text(json.dumps(manifest))
    fitted = retifuse.calibrate(graded, model, tmp_path / "ours", missed_share=0.03)
    assert fitted.tasks[1].missed_share == kept
    note = f"for dme (3) to show a missed share of {kept or 0.03:.0%}"
    assert note in " ".join(fitted.manifest.calibration.notes)


def test_cleared_ungradable_images_are_counted(three_tasks, graded, tmp_path):
    labels = {0: "ungradable", 4: "U/G", 5: "poor", 10: "other", 2: 2, 15: 0, 9: 4}
    rows = [(graded.with_name(f"{at}.png"), label, "test") for at, label in labels.items()]
    rows.append((graded.with_name("1.png"), "ungradable", "train"))
    table = write_table(tmp_path / "t.csv", "image,dr,split", rows)
    pairs = {"poor": "ungradable", "other": ""}
    metrics = retifuse.evaluate(table, three_tasks, class_map=pairs).metrics
    assert (metrics["n"], metrics["n_ungradable"], metrics["n_ungradable_cleared"]) == (3, 3, 2)
    assert "The model clears 2 of 3 images labelled ungradable." in metrics["notes"]


def test_a_column_of_the_users_own_is_never_lost(results, three_tasks, graded, tmp_path):
    table = shutil.copytree(results, tmp_path / "again") / "predictions.csv"
    check_output(table.parent, {"same": retifuse.load(three_tasks)})
    check_output(table.parent, {"another": retifuse.load("oct")})
    table.write_text(edited := table.read_text().replace("\n", ",my_grade\n", 1))
    with pytest.raises(retifuse.RetifuseError, match="would be lost: 'my_grade'"):
        retifuse.evaluate(graded, three_tasks, table.parent)
    assert table.read_text() == edited


def test_the_report_says_how_a_doubtful_scale_was_read(three_tasks, graded, tmp_path):
    model = shutil.copytree(three_tasks, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["tasks"][1]["positive"] = ["2"]
    (model / "manifest.json").write_text(json.dumps(manifest))
    assert "1 counts as present" in " ".join(retifuse.evaluate(graded, model).metrics["notes"])
