import csv
import json
import subprocess
import sys

import pytest
from drawing import OCT_CLASSES, bscan, save
from servers import wait_for

import retifuse
from retifuse.inference import heatmaps
from retifuse.models.classifier import Model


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
    output, named, seen = tmp_path / "out.jsonl", Model.predict_named, []
    output.write_text("earlier results")

    def watched(self, sources):
        for rows in named(self, sources):
            seen.append(rows[0].file.rpartition("-")[2].removesuffix(".png"))
            if len(seen) == 9:
                raise KeyboardInterrupt
            yield rows

    monkeypatch.setattr(Model, "predict_named", watched)
    with pytest.raises(KeyboardInterrupt):
        retifuse.predict(scans, output, models=[oct_run])
    assert output.read_text() == "earlier results"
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
    explain, drawn = heatmaps.explain, []

    def watched(*arguments):
        drawn.append(arguments)
        if len(drawn) == 8:
            raise KeyboardInterrupt
        return explain(*arguments)

    monkeypatch.setattr(heatmaps, "explain", watched)
    with pytest.raises(KeyboardInterrupt):
        retifuse.predict(scans, tmp_path / "out.jsonl", **options)
    min((tmp_path / "maps").glob("*.png")).unlink()
    retifuse.predict(scans, tmp_path / "out.jsonl", **options)
    paths = {row["heatmap"] for row in rows_of(tmp_path / "out.jsonl") if row["label"]}
    assert paths == set(map(str, (tmp_path / "maps").iterdir()))
    assert (len(paths), len(drawn)) == (12, 14)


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
    arguments = ["predict", *3 * ["in"], "--model", oct_run, "-o"]
    for more in (["one.jsonl"], ["ray.jsonl", "--ray", "local"]):
        command = [sys.executable, "-m", "retifuse", *arguments, *more]
        assert subprocess.call(command, cwd=tmp_path, timeout=240) == 1
    assert rows_of(tmp_path / "ray.jsonl") == rows_of(tmp_path / "one.jsonl")
