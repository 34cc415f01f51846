import json
import re
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pydicom
import pytest
import stub_models
from device_files import TOMOGRAPHY, compressed, dicom, item, write_dicom
from drawing import bscan, fundus, save
from pydicom import uid
from servers import free_port, program, running, serving, wait_for

from retifuse import predict
from retifuse.inference.predictor import Predictor
from retifuse.presets import binary_task
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.dicom_node import DicomNode
from retifuse.tasks import Thresholds


def in_a_study(dataset, **more):
    dataset.update({key: uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID")})
    dataset.update({"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jö"})
    dataset.update({"PatientID": "P-77", "ImageLaterality": "L"} | more)
    return dataset


def volume():
    return in_a_study(dicom(np.stack([bscan(1), bscan(2, "DME"), bscan(3, "DME")]), TOMOGRAPHY))


def jpeg_photo():
    dataset = dicom(fundus(1, 4), photometric="YBR_FULL_422")
    return in_a_study(compressed(dataset, [fundus(1, 4)], uid.JPEGBaseline8Bit, format="JPEG"))


def dumped(path):
    done = subprocess.run([program("dsrdump"), "+Pc", "+U8", path], capture_output=True, check=True)
    assert b"E: " not in done.stderr
    return done.stdout.decode()


def store(port, *paths, title="CAMERA"):
    command = [program("storescu"), "-R", "-xy", "-aet", title, "127.0.0.1", str(port), *paths]
    return subprocess.run(command, capture_output=True).returncode


def test_predict_reports_on_dicom_files_in_their_study(oct_stub, shell, tmp_path):
    source = volume()
    write_dicom(tmp_path / "in" / "volume", source)
    write_dicom(tmp_path / "in" / "no-study", dicom(bscan(), TOMOGRAPHY))
    save(tmp_path / "in" / "plain.png", bscan())
    for _ in range(2):
        result = shell(
            "predict", tmp_path / "in", "--model", oct_stub, "--dicom-reports", tmp_path / "sr"
        )
    assert "no-study gets no DICOM report" in result.err
    (path,) = (tmp_path / "sr").iterdir()
    report = pydicom.dcmread(path)
    assert (report.StudyInstanceUID, report.PatientName) == (source.StudyInstanceUID, "Müller^Jö")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    text = dumped(path)
    for part in ("312912001,SCT", '"Left"', "(ok,99RETIFUSE", "Algorithm Version", "slices 2, 3"):
        assert part in text


def report_items(model, grade, folder):
    """The coded answers and the numbers in the report on a photograph, by their names."""
    source = write_dicom(folder / "photo.dcm", in_a_study(dicom(fundus(1, grade))))
    predict(source, models=[model], dicom_reports=folder / "sr")
    (path,) = (folder / "sr").iterdir()
    return dict(re.findall(r',"([^"]+)"\)=(?:\([^"]*)?"([^"]*)"', dumped(path)))


def test_a_report_has_the_action_every_task_and_the_lesion_counts(fundus_stub, tmp_path):
    healthy, sick = (report_items(fundus_stub, grade, tmp_path / str(grade)) for grade in (0, 4))
    names = ("Action", "Referable DR", "Diabetic macular edema")
    assert [healthy[name] for name in names] == ["clear", "No", "No"]
    assert [sick[name] for name in names] == ["refer", "Yes", "Yes"]
    assert sick["Finding"] == "Proliferative diabetic retinopathy"
    assert float(healthy["Probability of dme"]) < 0.5 < float(sick["Probability of dme"])
    assert float(healthy["Number of hard_exudates"]) == 0 < float(sick["Number of hard_exudates"])


def test_a_dr_model_without_oedema_says_so(tmp_path):
    items = report_items(stub_models.fundus_model(tmp_path, (stub_models.DR,)), 0, tmp_path)
    assert (items["Action"], items["Diabetic macular edema"]) == ("clear", "not assessed")


@pytest.mark.parametrize(
    ("referable", "expected"), [(1e-30, ["refer", "Yes"]), (0.5, ["review", "Undetermined"])]
)
def test_a_finding_that_is_not_cleared_never_reads_as_absent(tmp_path, referable, expected):
    limits = Thresholds(referable=referable, clear=0)
    oedema = binary_task("dme").model_copy(update={"thresholds": limits})
    model = stub_models.fundus_model(tmp_path, (stub_models.DR, oedema, stub_models.LESIONS))
    items = report_items(model, 0, tmp_path)
    assert [items["Action"], items["Diabetic macular edema"]] == expected


def test_dcmtk_sends_and_a_kill_and_a_pacs_that_is_down_lose_nothing(
    oct_stub, fundus_stub, tmp_path
):
    orthanc, node, pacs, web = program("Orthanc"), free_port(), free_port(), free_port()
    folder, images = tmp_path / "node", [volume(), jpeg_photo()]
    paths = [write_dicom(tmp_path / f"{at}.dcm", image) for at, image in enumerate(images)]
    options = [
        "--model",
        oct_stub,
        "--model",
        fundus_stub,
        "--dicom-port",
        node,
        "--dicom-folder",
        folder,
    ]
    options += ["--dicom-caller", "CAMERA", "--pacs", f"ORTHANC@127.0.0.1:{pacs}"]

    with (
        (tmp_path / "log").open("w") as log,
        serving(own := free_port(), *options, wait_on=node, stderr=log),
    ):
        assert subprocess.call([program("echoscu"), "-aet", "CAMERA", "127.0.0.1", str(node)]) == 0
        assert store(node, paths[0], title="STRANGER") != 0
        assert store(node, paths[0]) == 0
        wait_for(lambda: "the PACS does not answer" in (tmp_path / "log").read_text())
        health = httpx.get(f"http://127.0.0.1:{own}/health", trust_env=False).json()
        assert (health["status"], health["dicom"]["outbox"]) == ("degraded", 1)
        assert "'STRANGER' at 127.0.0.1 was refused" in (tmp_path / "log").read_text()
        (folder / "reports").rmdir()  # archived
        assert store(node, paths[1]) == 0  # and it is killed at once
    logged = (tmp_path / "log").read_text().replace("--dicom-caller", "")
    assert not any(name in logged for name in ("P-77", "ller"))

    settings = {"StorageDirectory": str(tmp_path / "pacs"), "DicomPort": pacs, "HttpPort": web}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    with running([orthanc, tmp_path / "orthanc.json"], web), serving(free_port(), *options):
        wait_for(
            lambda: len(list(folder.glob("reports/*"))) == 2 and not any(folder.glob("*box/*.dcm"))
        )
        studies = httpx.get(f"http://127.0.0.1:{web}/studies?expand", trust_env=False).json()
    assert {study["MainDicomTags"]["StudyInstanceUID"] for study in studies} == {
        image.StudyInstanceUID for image in images
    }
    assert any("Referable DR" in dumped(path) for path in folder.glob("reports/*"))


def test_the_manuals_orthanc_routes_an_image_and_gets_its_report(oct_stub, tmp_path):
    orthanc, node, pacs, web = program("Orthanc"), free_port(), free_port(), free_port()
    page = (Path(__file__).parents[2] / "docs" / "pacs.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S))
    settings = json.loads(blocks["json"].replace("11112", str(node)))
    settings |= {"StorageDirectory": str(tmp_path / "pacs"), "DicomPort": pacs, "HttpPort": web}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    (tmp_path / "route.lua").write_text(blocks["lua"])
    options = ["--model", oct_stub, "--dicom-port", node, "--pacs", f"ORTHANC@127.0.0.1:{pacs}"]
    with (
        running([orthanc, tmp_path / "orthanc.json"], web),
        serving(free_port(), *options, wait_on=node, cwd=tmp_path),
        httpx.Client(base_url=f"http://127.0.0.1:{web}", trust_env=False) as client,
    ):
        scan = in_a_study(volume(), Modality="OPT")
        assert store(pacs, write_dicom(tmp_path / "scan.dcm", scan)) == 0
        wait_for(lambda: len(client.get("/series").json()) == 2)
        assert len(client.get("/studies").json()) == 1


@pytest.mark.parametrize("damage", ["pixels", "study"])
def test_a_damaged_image_is_set_aside_and_holds_up_no_other(
    oct_stub, tmp_path, damage, monkeypatch
):
    for wait in ("SERIES_WAIT_SECONDS", "RETRY_SECONDS"):  # a damaged file may be one B-scan
        monkeypatch.setattr(f"retifuse.serving.dicom_node.{wait}", 0.1)
    broken, batcher, port = volume(), RequestBatcher(Predictor([oct_stub])), free_port()
    delattr(broken, "PixelData" if damage == "pixels" else "StudyInstanceUID")
    paths = [write_dicom(tmp_path / name, one) for name, one in (("a", broken), ("b", volume()))]
    with DicomNode(batcher, tmp_path, callers=(), pacs=None).listening("127.0.0.1", port):
        assert store(port, *paths) == 0
        wait_for(lambda: not any(tmp_path.glob("inbox/*")))
    batcher.close()
    assert len(list(tmp_path.glob("failed/*"))) == 1
    assert len(list(tmp_path.glob("reports/*"))) == 1 + (damage == "pixels")


def test_a_header_cut_inside_a_sequence_blocks_nothing(oct_stub, tmp_path):
    broken = volume()
    broken.AnatomicRegionSequence = [item(CodeMeaning="cut here")]
    broken["AnatomicRegionSequence"].is_undefined_length = True
    path = write_dicom(tmp_path / "inbox" / "1.dcm", broken)
    path.write_bytes(path.read_bytes().partition(b"cut here")[0])
    write_dicom(tmp_path / "inbox" / "2.dcm", volume())
    batcher = RequestBatcher(Predictor([oct_stub]))
    with DicomNode(batcher, tmp_path, callers=(), pacs=None).listening("127.0.0.1", free_port()):
        wait_for(lambda: not any(tmp_path.glob("inbox/*")))
    batcher.close()
    assert [len(list(tmp_path.glob(f"{name}/*"))) for name in ("failed", "reports")] == [1, 1]


def test_placeholder_dates_get_a_report_and_a_corrected_eye_gets_a_new_one(oct_stub, tmp_path):
    source = volume()
    with pydicom.config.disable_value_validation():
        source.update({"PatientBirthDate": "00000000", "StudyTime": "10:10:10"})
        for side in "LR":
            source.ImageLaterality = side
            write_dicom(tmp_path / "in" / side, source)
        predict(tmp_path / "in", models=[oct_stub], dicom_reports=tmp_path / "sr")
    assert sorted('"Left"' in dumped(path) for path in (tmp_path / "sr").iterdir()) == [False, True]
