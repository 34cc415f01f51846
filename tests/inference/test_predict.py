import csv
import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from device_files import PHOTO, TOMOGRAPHY, dicom, write_dicom, write_e2e
from drawing import OCT_CLASSES, bscan, fundus, save
from drawn_rows import with_case
from PIL import Image
from pydicom import uid

import retifuse


def test_a_folder_with_bad_files_gets_a_row_for_each(oct_run, shell, tmp_path):
    for label in OCT_CLASSES:
        save(tmp_path / "deep" / f"{label}.png", bscan(9000, label))
    (tmp_path / "cut.png").write_bytes((tmp_path / "deep" / "CNV.png").read_bytes()[:900])
    (tmp_path / "notes.txt").write_text("not an image")
    save(tmp_path / "photo.jpg", fundus())
    write_dicom(tmp_path / "scanner", dicom(bscan(), uid.CTImageStorage))

    result = shell("predict", tmp_path, tmp_path / "absent.png", "--model", oct_run)
    header, *rows = csv.reader(io.StringIO(result.out))
    assert result.status == 1
    assert header == [
        *"file frame patient eye status label confidence reason".split(),
        *(f"p_{name}" for name in OCT_CLASSES),
        *"action date model quality ood_score".split(),
    ]
    assert [tuple(row[4:6]) for row in rows] == [
        ("error", ""),
        *(("ok", label) for label in OCT_CLASSES),
        ("rejected", ""),
        ("rejected", ""),
        ("error", ""),
    ]
    assert "truncated" in rows[0][7]
    assert sum(map(float, rows[1][8:12])) == pytest.approx(1, abs=1e-5)
    assert "skipped 1 " in result.err


def test_a_folder_that_cannot_be_listed_gets_a_row(oct_model, tmp_path, monkeypatch):
    save(tmp_path / "a.png", bscan())
    save(tmp_path / "locked" / "b.png", bscan())
    scandir = os.scandir

    def refuse(path):
        if os.path.basename(path) == "locked":
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    assert [row.status for row in oct_model.predict(tmp_path)] == ["ok", "error"]


def test_files_arrays_and_pil_images_agree_alone_and_in_a_batch(oct_model, tmp_path):
    pixels = bscan(9001, "DME")
    path = save(tmp_path / "a.png", pixels)
    forms = [path, str(path), pixels, np.dstack([pixels] * 3), Image.fromarray(pixels)]
    alone = [row for form in forms for row in oct_model.predict(form)]
    rows = alone + oct_model.predict(iter(forms))
    assert len(rows) == 10
    assert all(row.probabilities == pytest.approx(rows[0].probabilities, abs=1e-5) for row in rows)


@pytest.mark.parametrize(
    ("slices", "status", "label", "reason"),
    [
        ("NORMAL NORMAL NORMAL", "ok", "NORMAL", "NORMAL on slices 1-3 of 3"),
        ("NORMAL DME DME DME NORMAL DME", "ok", "DME", "DME on slices 2-4, 6 of 6"),
        ("NORMAL NORMAL CNV NORMAL", "uncertain", "CNV", "CNV on slice 3 of 4; with so few slices"),
        ("CNV DME DME NORMAL", "uncertain", "DME", "DME on slices 2, 3; CNV on slice 1 of 4"),
        ("DRUSEN DRUSEN DRUSEN CNV CNV", "ok", "CNV", "DRUSEN on slices 1-3; CNV on slices 4, 5"),
        ("NORMAL blank NORMAL", "uncertain", "NORMAL", "slice 2 could not be judged"),
        ("blank blank", "rejected", None, "no retina"),
    ],
)
def test_a_volume_has_a_row_per_slice_and_a_summary(
    oct_model, tmp_path, slices, status, label, reason
):
    frames = [bscan(9100 + n, name) * (name != "blank") for n, name in enumerate(slices.split())]
    volume = dicom(np.array(frames, np.uint8), TOMOGRAPHY, PatientID="07", ImageLaterality="R")
    *rows, summary = oct_model.predict(write_dicom(tmp_path / "volume", volume))
    assert [(row.frame, row.label or "blank") for row in rows] == list(enumerate(slices.split(), 1))
    assert (summary.frame, summary.patient, summary.eye) == ("all", "07", "right")
    assert (summary.status, summary.label) == (status, label)
    assert reason in summary.reason


def test_each_eye_in_one_file_has_its_own_summary(oct_model, tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    series = [(b"R", [bscan(1, "DME"), bscan(2, "DME")]), (b"L", [bscan(3), bscan(4)])]
    rows = oct_model.predict(write_e2e(tmp_path / "a.e2e", series))
    assert [(row.frame, row.eye, row.label) for row in rows] == [
        *((frame, "right", "DME") for frame in (1, 2, "all")),
        *((frame, "left", "NORMAL") for frame in (3, 4, "all")),
    ]


def test_a_line_scan_beside_a_volume_counts_for_its_patient(oct_model, tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    series = [(b"R", [bscan(1), bscan(2)]), (b"L", [bscan(3, "CNV")])]
    rows = [
        with_case(row, patient="7")
        for row in oct_model.predict(write_e2e(tmp_path / "a.e2e", series))
    ]
    assert [row.label for row in retifuse.sum_up(rows, "patient")] == ["CNV"]


@pytest.mark.parametrize(
    ("second", "status"),
    [("black", "uncertain"), ("cut", "uncertain"), ("wide", "uncertain"), ("CT", "ok")],
)
def test_an_eye_that_failed_clears_no_patient_but_another_object_does_no_harm(
    oct_run, lesion_model, tmp_path, second, status
):
    save(tmp_path / "7_left.jpeg", fundus(900))
    if second == "black":
        save(tmp_path / "7_right.jpeg", 0 * fundus())
    else:
        kind = {"CT": uid.CTImageStorage, "wide": "1.2.840.10008.5.1.4.1.1.77.1.5.5"}.get(
            second, PHOTO
        )
        path = write_dicom(
            tmp_path / "a", dicom(fundus(), kind, PatientID="7", ImageLaterality="R")
        )
        path.write_bytes(path.read_bytes()[: -9000 if second == "cut" else None])
    (row,) = retifuse.sum_up(retifuse.load(oct_run, lesion_model).predict(tmp_path), "patient")
    assert row.action == "review"  # the right eye is not seen in any case
    assert (row.label, row.status, row.referable) == (
        "NO_DR",
        status,
        False if status == "ok" else None,
    )


def test_a_photograph_stored_under_the_oct_class_is_read_as_one(oct_run, lesion_model, tmp_path):
    path = write_dicom(tmp_path / "a", dicom(fundus(900, 4), TOMOGRAPHY, Modality="OP"))
    (row,) = retifuse.load(oct_run, lesion_model).predict(path)
    assert (row.modality, row.action) == ("fundus", "refer")
    assert "holds fundus images" in retifuse.load(oct_run).predict(path)[0].reason


def test_a_name_pattern_gives_patients_eyes_and_visits(oct_run, shell, tmp_path):
    for day, eye, label in (("2024-01-31", "OD", "CNV"), ("2026-01-31", "OS", "NORMAL")):
        save(tmp_path / "Ann Lee" / day / f"{eye}_x.png", bscan(1, label))
    options = ["--model", oct_run, "--name-pattern", "{patient}/{date}/{eye}_*", "--by", "visit"]
    rows = csv.DictReader(io.StringIO(shell("predict", tmp_path, *options).out))
    assert [(row["patient"], row["date"], row["label"]) for row in rows] == [
        ("Ann Lee", "2024-01-31", "CNV"),
        ("Ann Lee", "2026-01-31", "NORMAL"),
    ]
    assert "only fields are" in shell("predict", tmp_path, "--name-pattern", "{id}").err


@pytest.mark.parametrize(
    "arguments",
    [
        "predict a.png --by eye --by patient",
        "predict a.png -o a.csv --output b.csv",
        "embed a.png -o a.npz --model oct --model fundus",
    ],
)
def test_a_repeated_option_is_refused(shell, arguments):
    result = shell(*arguments.split())
    assert (result.status, "is given 2 times" in result.err) == (2, True)


def test_five_grade_models_add_referable(dr_run, shell, tmp_path):
    paths = [save(tmp_path / f"{grade}.png", fundus(900, grade)) for grade in (0, 4)]
    paths += [save(tmp_path / "black.png", 0 * fundus()), save(tmp_path / "oct.png", bscan())]
    result = shell("predict", *paths, "--model", dr_run / "model", "-o", tmp_path / "p.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert (result.status, result.out) == (0, "")
    assert [row["referable"] for row in rows] == [False, True, None, None]
    assert [row["status"] for row in rows[2:]] == ["rejected", "rejected"]


def test_a_patient_id_stays_text_in_a_spreadsheet(oct_run, shell, tmp_path):
    path = write_dicom(tmp_path / "a.dcm", dicom(bscan(), TOMOGRAPHY, PatientID="=1+1"))
    (row,) = csv.DictReader(io.StringIO(shell("predict", path, "--model", oct_run).out))
    assert row["patient"] == "'=1+1"


def test_the_model_folder_stands_alone_and_names_no_file_or_patient(
    oct_run, oct_data, shell, tmp_path
):
    copy = shutil.copytree(oct_run / "model", tmp_path / "elsewhere")
    content = b"".join(path.read_bytes() for path in copy.iterdir())
    for private in (str(oct_data), "DME-100", "site-packages", "retifuse/networks"):
        assert private.encode() not in content
    described = json.loads(shell("info", copy, "--json").out)
    assert described["classes"] == list(OCT_CLASSES)
    assert f"{described['parameters']:,}" in shell("info", copy).out
    assert retifuse.load(copy).predict(bscan(9002, "CNV"))[0].label == "CNV"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("manifest.json", "{", "damaged"),
        ("manifest.json", '{"format_version": 99}', "Upgrade retifuse"),
        ("manifest.json", '{"format_version": 1}', "tasks: Field required"),
        ("model.onnx", "junk", "model.onnx is damaged"),
    ],
)
def test_a_damaged_model_is_a_clear_error(oct_run, shell, tmp_path, file, content, message):
    copy = shutil.copytree(oct_run / "model", tmp_path / "model")
    (copy / file).write_text(content)
    result = shell("predict", "a.png", "--model", copy)
    assert result.status == 2
    assert message in result.err


WITHOUT_PYTORCH = """
import os, sys
sys.modules.update(dict.fromkeys(["torch", "timm", "onnx", "safetensors", "eyepy", "fastapi"]))
import retifuse
data, run, output = sys.argv[1:]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
print(len(retifuse.load(run).predict(data)), retifuse.audit(data).n)
print(retifuse.evaluate(data, run, output).metrics["n"])
retifuse.calibrate(data, run, output + "/ours").predict(data + "/CNV/CNV-0-1.png", heatmaps=output)
from retifuse import *
try:
    train(data, output)
except retifuse.RetifuseError as error:
    print(error)
"""


def test_all_but_training_works_without_pytorch(oct_data, oct_run, tmp_path):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, oct_data, oct_run, tmp_path]
    counts, scored, refusal = subprocess.check_output(command, text=True).splitlines()
    assert (counts, scored) == ("80 80", "16")
    assert 'pip install "retifuse[train]"' in refusal
