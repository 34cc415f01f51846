import csv
import json
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice

import pytest
from device_files import write_series, write_xml
from drawing import OCT_CLASSES, bscan, save, write_table
from servers import wait_for

import retifuse
from retifuse.inference import overlay_writer
from retifuse.inference.predictor import Predictor


@contextmanager
def interrupted_after(count, monkeypatch):
    whole = Predictor.predict_cases

    def cut_short(self, sources):
        yield from islice(whole(self, sources), count)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "predict_cases", cut_short)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.fixture
def scans(tmp_path):
    for at in range(12):
        save(tmp_path / "in" / f"DME-{at // 2}-{at:02}.png", bscan(at, OCT_CLASSES[at % 4]))
    (tmp_path / "in" / "DME-1-broken.png").write_text("no picture")
    return tmp_path / "in"


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_goes_on_where_it_stopped_but_not_past_a_changed_file(
    oct_run, scans, tmp_path, monkeypatch
):
    output, named, seen = tmp_path / "out.jsonl", Predictor.predict_cases, []
    retifuse.predict(scans / "DME-0-00.png", output, models=[oct_run])
    earlier = output.read_text()

    def watched(self, sources):
        for rows in named(self, sources):
            seen.append(rows[0].file.rpartition("-")[2].removesuffix(".png"))
            if len(seen) == 9:
                raise KeyboardInterrupt
            yield rows

    monkeypatch.setattr(Predictor, "predict_cases", watched)
    with pytest.raises(KeyboardInterrupt):
        retifuse.predict(scans, output, models=[oct_run])
    assert output.read_text() == earlier
    save(scans / "DME-2-05.png", bscan(99, "NORMAL"))
    retifuse.predict(scans, output, models=[oct_run])
    assert seen[9:] == ["broken", "05", "06", "07", "08", "09", "10", "11"]
    retifuse.predict(scans, tmp_path / "whole.jsonl", models=[oct_run])
    assert rows_of(output) == [
        pytest.approx(row, abs=1e-6) for row in rows_of(tmp_path / "whole.jsonl")
    ]
    assert not list(tmp_path.glob(".*journal"))


def test_a_real_kill_and_a_line_cut_short_lose_no_row(oct_run, scans, shell, tmp_path):
    output, journal = tmp_path / "out.csv", tmp_path / ".out.csv.journal"
    arguments = ["predict", *30 * [scans], "--model", oct_run, "-o", output]
    with subprocess.Popen([sys.executable, "-m", "retifuse", *arguments]) as process:
        wait_for(lambda: journal.exists() and journal.stat().st_size > 3000)
        process.kill()
    journal.write_bytes(journal.read_bytes()[:-20])
    assert "Resuming after" in shell(*arguments).err
    with output.open() as file:
        files = [row["file"] for row in csv.DictReader(file)]
    assert files == 30 * sorted(map(str, scans.iterdir()))


def test_a_resume_draws_only_the_heat_maps_that_are_missing(oct_run, scans, tmp_path, monkeypatch):
    options = {"models": [oct_run], "heatmaps": tmp_path / "maps"}
    explain, drawn = overlay_writer.evidence_for, []

    def watched(*arguments):
        drawn.append(arguments)
        if len(drawn) == 8:
            raise KeyboardInterrupt
        return explain(*arguments)

    monkeypatch.setattr(overlay_writer, "evidence_for", watched)
    monkeypatch.setattr(overlay_writer, "map_in_order", lambda work, items, ahead: map(work, items))
    with pytest.raises(KeyboardInterrupt):
        retifuse.predict(scans, tmp_path / "out.jsonl", **options)
    min((tmp_path / "maps").glob("*.png")).unlink()
    retifuse.predict(scans, tmp_path / "out.jsonl", **options)
    paths = {row["heatmap"] for row in rows_of(tmp_path / "out.jsonl") if row["label"]}
    assert paths == set(map(str, (tmp_path / "maps").iterdir()))
    assert (len(paths), len(drawn)) == (12, 14)


def test_a_series_that_a_kill_cut_in_two_gets_one_summary(oct_run, tmp_path, monkeypatch):
    write_series(
        tmp_path / "in", [bscan(at, "DME" if at in (2, 3) else "NORMAL") for at in range(6)]
    )
    output = tmp_path / "out.jsonl"
    with interrupted_after(3, monkeypatch):
        retifuse.predict(tmp_path / "in", output, models=[oct_run])
    retifuse.predict(tmp_path / "in", output, models=[oct_run])
    assert [row["frame"] for row in rows_of(output)] == [1, 2, 3, 4, 5, 6, "all"]
    assert rows_of(output)[-1]["reason"] == "DME on slices 3, 4 of 6"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "mine"}'),
        ("a.jsonl", '{"status": "done", "confidence": 1}'),
        ("a.jsonl", "[1, 2]"),
        ("a.jsonl", "no JSON"),
        ("a.csv", "image,label"),
        ("a.csv", "file,frame,status,label,confidence,truth"),
        ("a.csv", "file,frame,status,label,confidence,reading"),
    ],
)
def test_no_other_table_is_overwritten(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(retifuse.RetifuseError, match="would be lost"):
        retifuse.predict("a.png", tmp_path / name)
    assert (tmp_path / name).read_text() == content


def test_routing_changes_no_answer(oct_run, tmp_path):
    path = save(tmp_path / "large.jpg", bscan(1, "DME", size=(1536, 1100)))
    routed = retifuse.load(oct_run, "fundus").predict(path)
    assert routed == retifuse.load(oct_run).predict(path)


def test_by_patient_gives_a_row_for_each(oct_run, scans, tmp_path):
    retifuse.predict(scans, tmp_path / "out.jsonl", models=[oct_run], by="patient")
    known = [
        (row["patient"], row["label"]) for row in rows_of(tmp_path / "out.jsonl") if row["label"]
    ]
    assert known == list(zip("012345", 3 * ["CNV", "DRUSEN"], strict=True))


def test_an_answer_does_not_depend_on_its_batch(oct_model, scans):
    alone = [row for path in sorted(scans.iterdir()) for row in oct_model.predict(path)]
    assert oct_model.predict(scans) == alone


def test_ray_gives_the_rows_of_one_process(oct_run, scans, tmp_path):
    pytest.importorskip("ray", reason="needs the cluster extra")
    write_series(scans, [bscan(at, "DME") for at in range(3)])
    arguments = ["predict", *3 * ["in"], "--model", oct_run, "-o"]
    for more in (["one.jsonl"], ["ray.jsonl", "--ray", "local"]):
        command = [sys.executable, "-m", "retifuse", *arguments, *more]
        assert subprocess.call(command, cwd=tmp_path, timeout=240) == 1
    assert rows_of(tmp_path / "ray.jsonl") == rows_of(tmp_path / "one.jsonl")
    assert [row["frame"] for row in rows_of(tmp_path / "ray.jsonl")].count("all") == 3


def test_an_array_never_gets_the_row_of_an_earlier_one(oct_run, tmp_path, monkeypatch):
    output = tmp_path / "out.jsonl"
    with interrupted_after(1, monkeypatch):
        retifuse.predict(2 * [bscan(1, "NORMAL")], output, models=[oct_run])
    retifuse.predict(2 * [bscan(1, "CNV")], output, models=[oct_run])
    assert [row["label"] for row in rows_of(output)] == ["CNV", "CNV"]


def test_a_path_that_does_not_match_the_name_pattern_has_no_patient(oct_model, tmp_path):
    for name in ("Ann/visit_1.png", "Bo/1_left.png"):
        save(tmp_path / name, bscan(1))
    table = write_table(tmp_path / "list.csv", "image", [["Ann/visit_1.png"], ["Bo/1_left.png"]])
    for inputs in (tmp_path, table):
        rows = oct_model.predict(inputs, name_pattern="{patient}/visit_*")
        assert [(row.patient, row.eye) for row in rows] == [("Ann", ""), ("", "left")]


def test_a_tables_eye_does_not_relabel_a_file_that_holds_both(oct_model, tmp_path):
    series = [("L", "Section", [bscan(1)]), ("R", "Section", [bscan(2, "CNV")])]
    write_xml(tmp_path / "export", series)
    (export,) = (tmp_path / "export").glob("*.xml")
    rows = oct_model.predict(
        write_table(tmp_path / "list.csv", "image,patient,eye", [(export, "P1", "left")])
    )
    assert [(row.patient, row.eye) for row in rows] == [("P1", "left"), ("P1", "right")]


@pytest.mark.parametrize("added", ["my_grade", "n_visits", "DME", "other", ""])
@pytest.mark.parametrize("delimiter", ",;")
def test_a_column_of_the_users_own_is_never_lost(tmp_path, added, delimiter):
    content = delimiter.join([*retifuse.load().predictor.columns, added]) + "\n"
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(retifuse.RetifuseError, match=f"would be lost: '{added}'"):
        retifuse.predict("a.png", tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == content


def test_the_table_of_another_model_is_replaced(oct_run, tmp_path):
    further = ['"p_wet, treated"', "cup", "p_cup_large", "p_cup_small", "heatmap", "stream_shares"]
    (tmp_path / "a.csv").write_text(",".join([*retifuse.load().predictor.columns, *further]))
    assert retifuse.predict("a.png", tmp_path / "a.csv", models=[oct_run]) == {"error": 1}
