"""Volumes that come as a file for each B-scan."""

import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, item, write_dicom, write_series, write_xml
from drawing import bscan, fundus
from drawn_rows import OCT, sure

import retifuse
from retifuse.inference.series import join_series

SICK = ["NORMAL", "NORMAL", "DME", "DME", "NORMAL"]
FRAMES = [bscan(9100 + at, label) for at, label in enumerate(SICK)]
HEALTHY = [bscan(9100 + at) for at in range(5)]


def table(rows):
    return [(row.frame, row.label) for row in rows]


def test_a_series_gives_the_rows_of_the_same_volume_in_one_file(oct_model, tmp_path):
    write_series(tmp_path / "series", FRAMES)
    whole = oct_model.predict(write_dicom(tmp_path / "one", dicom(np.array(FRAMES), TOMOGRAPHY)))
    rows = oct_model.predict(tmp_path / "series")
    assert table(rows) == [*enumerate(SICK, 1), ("all", "DME")]
    assert [(r.probabilities, r.reason) for r in rows] == [
        (r.probabilities, r.reason) for r in whole
    ]


def test_mixed_series_stay_apart_and_count_by_their_summaries(oct_run, shell, tmp_path):
    write_series(tmp_path / "in", FRAMES, ImageLaterality="R")
    write_series(tmp_path / "in", HEALTHY, "1.2.4", start=6, ImageLaterality="L")
    result = shell("predict", tmp_path / "in", "--model", oct_run, "--by", "eye")
    rows = {row["eye"]: row for row in csv.DictReader(io.StringIO(result.out))}
    assert {eye: row["label"] for eye, row in rows.items()} == {"right": "DME", "left": "NORMAL"}
    assert rows["right"]["reason"] == "DME on slices 3, 4 of 5"


def test_a_series_gets_one_dicom_report(oct_run, tmp_path):
    pytest.importorskip("highdicom", reason="needs the serve extra")
    write_series(tmp_path / "in", FRAMES, StudyInstanceUID="1.2")
    options = {"models": [oct_run], "dicom_reports": tmp_path / "reports"}
    retifuse.predict(tmp_path / "in", tmp_path / "out.csv", **options)
    (report,) = (tmp_path / "reports").iterdir()
    assert b"DME on slices 3, 4 of 5" in report.read_bytes()


@pytest.mark.parametrize(("fault", "note"), [("lost", "1 missing"), ("cut", "slice 3 could not")])
def test_a_lost_or_damaged_slice_is_named(mapping_model, tmp_path, fault, note):
    path = write_series(tmp_path, HEALTHY)[2]
    path.unlink() if fault == "lost" else path.write_bytes(path.read_bytes()[:-9000])
    summary = retifuse.load(mapping_model).predict(tmp_path)[-1]
    assert (summary.frame, summary.action, note in summary.reason) == ("all", "review", True)


@pytest.mark.parametrize(
    ("kept", "header", "note"),
    [
        (slice(2, 5), {}, "2 missing"),
        (slice(0, 3), {"ImagesInAcquisition": 5}, "2 missing"),
        (slice(1, 4), {"NumberOfSeriesRelatedInstances": 5}, "2 missing"),
        (slice(0, 1), {"ImagesInAcquisition": 5}, "only 1 of 5 slices"),
    ],
)
def test_a_series_that_is_cut_short_is_not_cleared(mapping_model, tmp_path, kept, header, note):
    model, paths = retifuse.load(mapping_model), write_series(tmp_path, HEALTHY, **header)
    assert model.predict(tmp_path)[-1].action == "clear"
    summary = model.predict(paths[kept])[-1]
    assert (summary.action, summary.status, note in summary.reason) == ("review", "uncertain", True)
    assert retifuse.sum_up([summary], "eye")[0].action == "review"


def test_a_series_that_is_cut_short_is_referred_by_its_own_slice_numbers(oct_model, tmp_path):
    summary = oct_model.predict(write_series(tmp_path, FRAMES)[1:])[-1]
    assert summary.action == "refer"
    assert summary.reason == "DME on slices 3, 4 of 5; 1 missing from the series"


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3), (1, 3, 5), (10, 20, 30)])
def test_a_complete_series_may_be_numbered_in_several_ways(numbers):
    assert frames_after_joining(*(("a/1", "s", n) for n in numbers)) == [[1, 2, 3, "all"]]


@pytest.mark.parametrize("end", [1, -1])
def test_a_heidelberg_export_that_is_cut_short_names_the_lost_file(oct_model, tmp_path, end):
    listed = write_xml(tmp_path, [("L", "Volume", HEALTHY)]).read_text("cp1252")
    name = re.findall(r"\w+\.tif", listed)[end]
    (tmp_path / name).unlink()
    (row,) = oct_model.predict(tmp_path)
    assert (row.status, row.action, name in row.reason) == ("error", "retake", True)


def test_the_position_in_the_stack_comes_before_the_instance_number(oct_model, tmp_path):
    for at, frame in enumerate(FRAMES):
        dataset = dicom(frame, TOMOGRAPHY, SeriesInstanceUID="1.2", InstanceNumber=3 * at % 5)
        content = [item(InStackPositionNumber=at + 1)]
        dataset.PerFrameFunctionalGroupsSequence = [item(FrameContentSequence=content)]
        write_dicom(tmp_path / str(9 - at), dataset)
    assert table(oct_model.predict(tmp_path))[:-1] == list(enumerate(SICK, 1))


def test_photographs_in_one_series_are_no_volume(oct_model, tmp_path):
    for at in (1, 2):
        write_dicom(tmp_path / str(at), dicom(fundus(), SeriesInstanceUID="1.2", InstanceNumber=at))
    assert [row.frame for row in oct_model.predict(tmp_path)] == [None, None]


def frames_after_joining(*files):
    normal = sure(OCT, "NORMAL")
    rows = (
        [replace(normal, case=replace(normal.case, name=name), series=series, position=(0, number))]
        for name, series, number in files
    )
    return [[row.frame for row in own] for _, own in join_series(enumerate(rows))]


def test_copies_steps_and_other_folders():
    volume = [("a/1", "s", 20), ("b/x", "", 0), ("c/1", "s", 10), ("d/1", "s", 30)]
    assert frames_after_joining(*2 * volume) == 2 * [[1, 2, 3, "all"], [None]]
    assert frames_after_joining(*3 * [("a/1", "s", 0)]) == 3 * [[None]]


def test_a_finished_series_does_not_hold_back_a_long_job():
    normal = sure(OCT, "NORMAL", name="b/x")
    own = replace(sure(OCT, "NORMAL", name="a/x"), series="s")
    files = enumerate([*([replace(own, position=(at,))] for at in (1, 2)), *9000 * [[normal]]])
    assert len(next(join_series(files))[1]) == 3
    assert next(files)[0] < 5000


def test_a_folder_with_heidelbergs_xml_is_one_volume(oct_model, tmp_path):
    write_xml(tmp_path / "export", [("L", "Volume", FRAMES)])
    rows = oct_model.predict(tmp_path)
    assert table(rows) == [*enumerate(SICK, 1), ("all", "DME")]
    (eye,) = retifuse.sum_up(rows, "eye")
    assert (eye.patient, eye.eye, eye.date, eye.action) == ("Ü7", "left", "2026-03-01", "refer")


@pytest.mark.parametrize(
    ("start", "count", "lost", "note"),
    [
        (0, None, None, ""),
        (1001, None, None, ""),
        (26, 5, None, ""),
        (2, 5, None, ""),
        (1001, None, 0, "1 missing"),
        (0, 5, 0, "1 missing"),
        (26, 5, 0, "1 missing"),
        (26, 5, 2, "1 missing"),
        (26, 5, 4, "1 missing"),
        (26, 1, None, "25 missing"),
    ],
)
def test_a_late_start_is_complete_if_the_files_show_it(
    mapping_model, tmp_path, start, count, lost, note
):
    paths = write_series(tmp_path, HEALTHY, start=start, ImagesInAcquisition=count)
    summary = retifuse.load(mapping_model).predict([p for at, p in enumerate(paths) if at != lost])
    assert (summary[-1].action, note in summary[-1].reason) == ("review" if note else "clear", True)
