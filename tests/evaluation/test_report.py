"""A report stands alone, names nobody, and prints."""

import base64
import csv
import io
import re
from datetime import date

import cv2
import numpy as np
import pytest
from drawing import bscan, fundus, save, write_table
from PIL import Image

import retifuse
from retifuse.presets import DR_GRADES
from retifuse.reports import plots
from retifuse.scoring.metrics import Scorer


def pictures_in(report):
    found = re.findall(r"image/jpeg;base64,([^\"]+)", report.read_text(encoding="utf-8"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one))), int) for one in found]


@pytest.mark.parametrize("show_ids", [False, True])
def test_a_report_stands_alone_and_names_no_one_unless_asked(oct_run, clinic, tmp_path, show_ids):
    retifuse.evaluate(clinic, oct_run, tmp_path / "r", show_ids=show_ids)
    page = (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    assert ("secret3-7.png: DME" if show_ids else "Row 9: DME") in page
    assert ("secret" in page) == show_ids
    assert page.count(' src="') == page.count(' src="data:') == 11
    assert re.search(f"<title>Evaluation of oct-run.* on clinic, {date.today().year}-", page)
    with (tmp_path / "r" / "tables" / "metrics.csv").open() as file:
        values = {row["metric"]: row["value"] for row in csv.DictReader(file)}
    assert (next(iter(values)), values["accuracy"]) == ("missed_share", "0.875")
    figures = {path.stem for path in (tmp_path / "r" / "figures").glob("*.svg")}
    assert figures == {"flow", "confusion", "roc", "risk", "decision", "calibration", "coverage"}


@pytest.mark.parametrize("modality", ["oct", "fundus"])
def test_no_picture_shows_a_name_that_is_burned_in_beside_the_retina(
    modality, oct_run, three_tasks, tmp_path
):
    """Two reports on pictures that differ only in the name must show the same pictures."""
    shown = []
    for at, name in enumerate(["DOE", "ROX"]):
        pixels = bscan(7, "CNV") if modality == "oct" else fundus(7, 2, size=(400, 240))
        cv2.putText(pixels, name, (4, 16), cv2.FONT_HERSHEY_PLAIN, 1, (230, 230, 230))
        letter = np.full_like(pixels, 200)  # which the model rejects
        cv2.putText(letter, name, (40, 100), cv2.FONT_HERSHEY_PLAIN, 3, (0, 0, 0), 3)
        save(tmp_path / name / "a.png", letter if modality == "oct" else letter[..., 0])
        save(tmp_path / name / "b.png", pixels)
        wrong = "NORMAL" if modality == "oct" else "NO_DR"
        table = write_table(tmp_path / name / "t.csv", "image,label", [("a", wrong), ("b", wrong)])
        retifuse.evaluate(table, oct_run if modality == "oct" else three_tasks, tmp_path / str(at))
        shown.append(pictures_in(tmp_path / str(at) / "report.html"))
    assert len(shown[0]) == 4  # the mistake, and three stages of preprocessing
    assert shown[0][0][:20, :60].max() < 8
    assert all(np.abs(one - other).max() < 8 for one, other in zip(*shown, strict=True))


def test_numbers_are_binned_and_the_groups_compared(three_tasks, graded, tmp_path):
    metrics = retifuse.evaluate(graded, three_tasks, tmp_path, breakdown=["age:50"]).metrics
    groups = metrics["breakdown"]["age"]
    assert {name: own["n"] for name, own in groups.items()} == {"under 50": 5, "50 and over": 15}
    missed = metrics["group_differences"]["age"][0]
    assert (missed["metric"], missed["difference"]) == ("missed_share", 1 / 4)
    assert missed["low"] < 0 < missed["high"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Differences from the largest group, 50 and over" in page
    assert f"0.250 <small>({missed['low']:.3f} to {missed['high']:.3f})" in page


def test_curves_differ_without_colour_and_their_legend_covers_nothing():
    random = np.random.default_rng(0)
    figure = plots.roc_curves(Scorer(DR_GRADES, np.arange(50) % 5, random.dirichlet([1] * 5, 50)))
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    assert len({line.get_marker() for line in legend.get_lines()}) == 6
    assert not legend.get_window_extent().overlaps(axes.get_tightbbox())


def test_an_evaluation_shows_itself_and_becomes_a_dataframe(three_tasks, graded):
    result = retifuse.evaluate(graded, three_tasks, class_map={"PDR": "<b>"})
    assert repr(result).startswith("Of the 13 images that need referral, the model clears 1")
    assert "&lt;b&gt;" in result._repr_html_()
    assert list(result.to_dataframe()["truth"]) == result.truth
    first = result.to_dataframe("polars", table="metrics").row(0)
    assert first == ("missed_share", 1 / 13, *result.metrics["intervals"]["missed_share"])
    with pytest.raises(retifuse.RetifuseError, match="Choose from: predictions"):
        result.to_dataframe(table="other")


def test_an_audit_shows_itself_without_naming_its_patients(clinic):
    (clinic.parent / "secret0-0.png").unlink()
    found = retifuse.audit(clinic)
    assert repr(found).startswith("7 images of 4 known patients: 1 CNV")
    assert "secret1" not in repr(found) + found._repr_html_()
    assert list(found.to_dataframe()["kind"]) == [finding.kind for finding in found.findings]
