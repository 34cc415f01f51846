"""Rows in a notebook and in a terminal, embeddings, and what is said of a batch."""

import io
import os
import sys

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import OCT_CLASSES, bscan, fundus, oct_folders, save
from drawn_rows import DR, sure

import retifuse


@pytest.fixture
def scans(tmp_path):
    save(tmp_path / "in" / "7_OD.png", bscan(1, "DME"))
    save(tmp_path / "in" / "blank.png", 0 * bscan())
    write_dicom(tmp_path / "in" / "volume", dicom(np.stack([bscan(2), bscan(3)]), TOMOGRAPHY))
    return tmp_path / "in"


def test_a_dataframe_is_the_table_of_the_command(oct_model, oct_run, scans, shell):
    pandas, _ = (pytest.importorskip(n, reason="needs the dev extra") for n in ("pandas", "polars"))
    rows = oct_model.predict(scans)
    printed = pandas.read_csv(io.StringIO(shell("predict", scans, "--model", oct_run).out))
    for table in (rows.to_dataframe(), rows.to_dataframe("polars")):
        assert list(table.columns) == list(printed.columns)
        assert table["p_DME"].to_numpy() == pytest.approx(printed["p_DME"].to_numpy(), nan_ok=True)
    assert list(retifuse.sum_up(rows, "eye").to_dataframe().columns) == oct_model.columns
    assert list(oct_model.predict([]).to_dataframe().columns) == oct_model.columns


def test_without_pandas_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(retifuse.RetifuseError, match="pip install pandas"):
        retifuse.Predictions().to_dataframe()


def test_rows_show_themselves_briefly_and_names_stay_text():
    rows = retifuse.Predictions(30 * [sure(DR, "PDR", name="<b>\x1b.png")])
    head, first, *_, last = repr(rows).splitlines()
    assert head.split() == ["file", "action", "label", "confidence", "status"]
    assert first.split() == ["<b>\\x1b.png", "refer", "PDR", "0.992", "ok"]
    assert last == "20 of 30 rows. Actions: 30 refer."
    assert "&lt;b&gt;" in rows._repr_html_()
    assert repr(rows[0]).endswith("action='refer', status='ok', label='PDR', confidence=0.992)")


def test_a_terminal_gets_a_table_and_the_counts_by_action(oct_run, scans, shell, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = shell("predict", scans, "--model", oct_run)
    folder, head, *lines = (line for line in result.out.splitlines() if not line.startswith(" "))
    assert folder == f"In {scans}{os.sep}"
    assert head.split()[:6] == ["file", "frame", "patient", "eye", "action", "label"]
    assert [line.split()[0] for line in lines] == ["7_OD.png", "blank.png", "volume"]
    assert lines[0].index("refer") == lines[1].index("retake") == head.index("action")
    assert "the scan is blank" in result.out
    assert "Actions: 1 refer, " in result.err


@pytest.mark.parametrize("count", [12, 60])
def test_a_batch_unlike_the_calibration_data_is_pointed_out(oct_run, tmp_path, caplog, count):
    data = oct_folders(tmp_path / "site", patients=count // 4, first=2000, scans=1)
    model = retifuse.calibrate(data, oct_run, tmp_path / "ours")
    assert (model.manifest.calibration.median_ood_score is None) == (count < 50)
    usual = [bscan(9200 + at, OCT_CLASSES[at % 4]) for at in range(40)]
    shifted = [np.roll(scan, 14, axis=0) for scan in usual]
    model.predict(usual)
    model.predict(shifted[:5])
    assert "unlike the model's calibration data" not in caplog.text
    model.predict(shifted)
    assert "unlike the model's calibration data" in caplog.text


def test_embed_saves_what_the_last_layer_takes(oct_model, oct_run, scans, shell, tmp_path):
    result = shell("embed", scans, "--model", oct_run, "-o", tmp_path / "e.npz")
    assert (result.status, "blank.png is left out" in result.err) == (0, True)
    with np.load(tmp_path / "e.npz", allow_pickle=False) as saved:
        assert saved["file"].tolist() == [str(scans / n) for n in ("7_OD.png", *2 * ["volume"])]
        assert saved["frame"].tolist() == [0, 1, 2]
        embedding = saved["embedding"]
    scores = [row.ood_score for row in oct_model.predict(scans) if row.label][:3]
    assert list(map(oct_model.ood.score, embedding)) == pytest.approx(scores)
    assert np.array_equal(oct_model.embed(bscan(1, "DME")).embedding, embedding[:1])
    pytest.importorskip("pandas", reason="needs the dev extra")
    assert oct_model.embed(scans).to_dataframe().shape == (3, 2 + embedding.shape[1])


def test_embed_replaces_only_its_own_files(oct_run, scans, tmp_path):
    for _ in range(2):
        retifuse.embed(scans, tmp_path / "e.npz", model=oct_run)
    np.savez(tmp_path / "mine.npz", weights=[1])
    for name, message in (("mine.npz", "would be lost"), ("e.csv", "ends in .npz")):
        with pytest.raises(retifuse.RetifuseError, match=message):
            retifuse.embed(scans, tmp_path / name, model=oct_run)


def test_embeddings_of_two_models_are_not_mixed(pytestconfig):
    stored = pytestconfig.rootpath / "tests" / "stored"
    with pytest.raises(retifuse.RetifuseError, match="Choose one with --model"):
        retifuse.load(stored / "format-3", stored / "format-3-fundus").embed([bscan(), fundus()])
    with pytest.raises(retifuse.RetifuseError, match="format 1"):
        retifuse.embed(bscan(), model=stored / "format-1")
