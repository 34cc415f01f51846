"""The workspace's routes, as the page uses them."""

import io
import json
import re
import socket
from dataclasses import replace

import numpy as np
import pytest
import stub_models
from device_files import TOMOGRAPHY, dicom, write_dicom, write_e2e
from drawing import bscan, fundus, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from servers import free_port, wait_for
from test_dicom_node import store, volume

import retifuse
from retifuse.datasets.dataset import Case
from retifuse.images.discovery import find_images
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor
from retifuse.presets import binary_task
from retifuse.serving.dicom_node import DicomNode
from retifuse.serving.server import create_listener
from retifuse.serving.station.cards import render_card
from retifuse.serving.station.cases import Reading, Scale, StoredCase
from retifuse.tasks import Task, Thresholds


def names(worklist):
    return [[case["name"] for case in patient["cases"]] for patient in worklist["patients"]]


def test_the_worklist_has_each_patients_eyes_and_visits_together_by_urgency(station):
    grades = {
        "1_left.png": 0,
        "2025-01-05/2_left.png": 1,
        "1_right.png": 0,
        "2026-01-05/2_left.png": 0,
        "3_left.png": 0,
        "2026-01-05/002_right.png": 4,
        "unknown.png": 2,
    }
    ids = {name: station.add(name, fundus(1 + at, grades[name])) for at, name in enumerate(grades)}
    station.read(ids["1_left.png"], "NO_DR")
    everything = station.worklist()
    assert names(everything)[:2] == [
        ["2026-01-05/002_right.png", "2026-01-05/2_left.png", "2025-01-05/2_left.png"],
        ["unknown.png"],
    ]
    patients = {one["id"]: (one["action"], one["reason"]) for one in everything["patients"]}
    assert [patients[id] for id in "213"] == [
        ("refer", ""),
        ("clear", ""),
        ("review", "left eye only"),
    ]
    counts = station.worklist(reviewed=False, action="clear")["counts"]
    assert [counts[key] for key in ("refer", "clear", "unreviewed", "reviewed")] == [2, 4, 4, 1]
    assert names(station.worklist(reviewed=True)) == [["1_right.png", "1_left.png"]]
    assert names(station.worklist(search="npdr MODERATE")) == [["unknown.png"]]
    assert names(station.worklist(search="%")) == names(station.worklist(search="' OR 1")) == []


def test_one_id_under_two_issuers_is_two_patients(station, tmp_path):
    for seed, issuer in enumerate(("North", "South")):
        image = dicom(fundus(seed), PatientID="P1", IssuerOfPatientID=issuer)
        station.add(issuer, write_dicom(tmp_path / issuer, image))
    assert sorted(one["issuer"] for one in station.worklist()["patients"]) == ["North", "South"]


@pytest.mark.parametrize(
    ("label", "more", "action"),
    [
        ("MILD", {}, "clear"),
        ("MODERATE", {}, "refer"),
        ("NO_DR", {"further": {"dme": "true"}}, "refer"),
        ("NO_DR", {"refer": True}, "refer"),
        ("UNGRADABLE", {}, "retake"),
        ("UNGRADABLE", {"further": {"dme": "true"}}, "refer"),
    ],
)
def test_a_reading_decides_the_action_everywhere(station, label, more, action):
    case = station.add("7_left.png", fundus(1, 0 if action == "refer" else 4))
    read = station.read(case, label, **more).json()
    assert (read["action"], read["readings"][0]["reader"]) == (action, "Grader 2")
    assert re.fullmatch(r"20\d\d-\d\d-\d\dT[\d:]{8}[+-][\d:]{5}", read["readings"][0]["time"])
    assert station.worklist()["counts"][action] == 1
    assert len(station.table("referrals")) == (action == "refer")
    (row,) = station.table("results")
    assert (row["action"], row["reading"]) == (action, label)
    assert row["model_action"] != action
    assert row["label"] == label.replace("UNGRADABLE", "")
    assert row["referable"] == {"MODERATE": "true", "UNGRADABLE": ""}.get(label, "false")
    assert row["dme"] == ("true" if "further" in more else "" if action == "retake" else "false")


def test_a_users_own_scale_needs_no_known_class_name(station, tmp_path):
    classes = ("PDR", "R1", "R2", "R3", "NO_DR")  # misleading on purpose
    task = Task(name="label", kind="ordinal", classes=classes).with_order(classes, "R3")
    station.predictor = Predictor([stub_models.fundus_model(tmp_path, (task,))])
    station.restart()
    ids = [station.add(f"{grade}.png", fundus(1, grade)) for grade in range(5)]
    assert station.api.get("/cases").json() == ids[::-1]
    actions = [station.read(ids[0], label).json()["action"] for label in classes]
    assert actions == ["clear", "clear", "clear", "refer", "refer"]


@given(
    st.lists(st.floats(0.001, 1), min_size=5, max_size=5), st.floats(0, 1), st.floats(0.01, 0.99)
)
def test_confirming_never_drops_a_referred_finding_and_referrals_come_first(odds, p, threshold):
    oedema = binary_task("dme").model_copy(update={"thresholds": Thresholds(referable=threshold)})
    scale = Scale("stub", "fundus", (stub_models.DR, oedema))
    results = [task_result(stub_models.DR, np.array(odds) / sum(odds))]
    results.append(task_result(oedema, np.array([1 - p, p])))
    case = StoredCase(answer=with_results(Prediction(case=Case(name="")), results), scale=scale)
    assert case.proposal.action == "refer" or p < threshold
    mildest = Reading(scale=scale, labels={"dr": "NO_DR", "dme": "false"}, refer=True)
    assert (case.urgency >= replace(case, readings=[mildest]).urgency) == (case.action == "refer")


def test_a_reading_is_not_overwritten_unseen_and_a_repeat_changes_nothing(station):
    case = station.add("a.png", fundus(1))
    (first,) = station.read(case, "PDR").json()["readings"]
    assert station.read(case, "PDR", replaces=None).json()["readings"] == [first]
    refused = station.read(case, "NO_DR", reader="Grader 3", replaces=None)
    assert (refused.status_code, "Grader 2 has meanwhile" in refused.text) == (409, True)
    _, second = station.read(case, "MILD").json()["readings"]
    assert station.api.delete(f"/cases/{case}/readings/{first['id']}").status_code == 409
    for _ in range(2):
        undone = station.api.delete(f"/cases/{case}/readings/{second['id']}").json()
        assert (undone["readings"], undone["action"]) == ([first], "refer")


def test_bad_requests_are_refused_and_change_nothing(station):
    case = station.add("a.png", fundus(1))
    for fields in ({"reader": " "}, {"labels": {}}, {"model": "other"}, {"further": {"dme": "?"}}):
        assert station.read(case, "PDR", **fields).status_code == 422
    assert station.read(case, "CNV").status_code == 422
    for path in (f"/cases/{2**70}", f"/cases/{case}/frames/1/picture", "/worklist?action=x"):
        assert station.api.get(path).status_code == 422
    assert station.case(case)["readings"] == []


def test_every_route_has_the_guards_of_the_api(station):
    station.restart(request_bytes=9000, json_bytes=1000)
    routes = [
        (method, station.address + re.sub(r"{\w+}", "1", path))
        for path, methods in station.app.openapi()["paths"].items()
        for method in methods
        if "workspace" in path
    ]
    assert len(routes) >= 15
    token = {"Authorization": station.api.headers.pop("Authorization")}
    for method, path in routes:
        assert station.api.request(method, path).status_code == 401
        wrong = {"Authorization": "Bearer open"}
        assert station.api.request(method, path, headers=wrong).status_code == 401
        for foreign in ({"Origin": "http://clinic.example"}, {"Host": "clinic.example"}):
            assert station.api.request(method, path, headers=token | foreign).status_code == 403
        if method == "post":
            body = bytes(10_000 if path.endswith("files") else 2000)
            assert station.api.post(path, content=body, headers=token).status_code == 413
    headers = station.api.get("/worklist", headers=token).headers
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert headers["Cache-Control"] == "no-store"


def test_it_passes_over_what_predict_does(station, fundus_stub, tmp_path):
    photo = save(tmp_path / "day" / "a.png", fundus(1, 2))
    retifuse.load(fundus_stub).predict(photo, heatmaps=photo.parent, lesions=photo.parent / "out")
    save(photo.parent / "no-extension", fundus(2), format="PNG")
    save(photo.parent / ".hidden" / "b.png", fundus(3))
    for name in ("letter.docx", "broken.jpg", "Thumbs.db", "README"):
        (photo.parent / name).write_text("text")
    files = [path for path in photo.parent.rglob("*") if path.is_file()]
    paths = [path.relative_to(tmp_path).as_posix() for path in files]
    for path in set(paths) - set(station.api.post("/intake", json=paths).json()["passed_over"]):
        station.api.post("/files", files={"files": (path, (tmp_path / path).read_bytes())})
    kept = sorted(tmp_path / name for (name,) in names(station.worklist()))
    assert (kept, len(kept), len(files)) == (find_images(photo.parent).images, 3, 10)


def test_the_downloads_hold_both_modalities_and_evaluate_takes_the_labels(
    station, fundus_stub, oct_stub, tmp_path
):
    frames = np.stack([bscan(1), bscan(2, "DME"), bscan(3, "DME")])
    station.read(station.add("v", write_dicom(tmp_path / "v", dicom(frames, TOMOGRAPHY))), "NORMAL")
    station.add("=cmd.png", bscan(1, "CNV"))
    station.read(station.add("7_left.png", fundus(1)), "SEVERE", note="+1")
    station.read(station.add("8_left.png", fundus(2, 1)), "MILD")
    station.read(station.add("9_left.png", fundus(3)), "UNGRADABLE")
    columns = ("file", "modality", "decided_by", "note")
    assert [[row[name] for name in columns] for row in station.table("referrals")] == [
        ["'=cmd.png", "oct", "model", ""],
        ["7_left.png", "fundus", "reader", "'+1"],
    ]
    rows = [row for row in station.table("results") if row["file"] == "v"]
    assert [row["action"] for row in rows] == ["", "", "", "clear"]
    assert [row["model_label"] for row in rows] == ["NORMAL", "DME", "DME", "DME"]
    for kind, model, accuracy in (("fundus", fundus_stub, 0.5), ("volumes", oct_stub, 0)):
        (table := tmp_path / "t.csv").write_bytes(station.api.get(f"/reviewed-{kind}.csv").content)
        assert retifuse.evaluate(table, model).metrics["accuracy"] == accuracy


def test_each_series_of_a_file_is_a_case_with_its_own_pictures(station, tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    series = [(b"R", [bscan(1), bscan(2)]), (b"L", [bscan(3, "DME"), bscan(4, "DME")])]
    right = station.add("a.e2e", write_e2e(tmp_path / "a.e2e", series))
    picture = station.api.get(f"/cases/{right + 1}/frames/1/picture").content
    assert np.abs(np.asarray(Image.open(io.BytesIO(picture)), int) - bscan(4, "DME")).max() <= 3
    for case, files in ((right, 1), (right + 1, 0)):
        station.api.post("/deletions", json=[case])
        assert len(list(station.folder.glob("images/*"))) == files


@pytest.mark.parametrize(("orientation", "size"), [(1, (3300, 2500)), (6, (2500, 3300))])
def test_the_preview_of_a_large_jpeg_gives_the_size_of_the_full_picture(
    station, tmp_path, orientation, size
):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    photo = Image.fromarray(fundus(1)).resize((3300, 2500), Image.Resampling.NEAREST)
    case = station.add("a.jpg", save(tmp_path / "a.jpg", photo, exif=exif))
    for full in (False, True):
        response = station.api.get(f"/cases/{case}/frames/0/picture", params={"full": full})
        geometry = json.loads(response.headers["Picture-Geometry"])
        assert (geometry["width"], geometry["height"]) == size
        scale = 1 if full else 1600 / 3300
        assert Image.open(io.BytesIO(response.content)).size == tuple(
            round(scale * n) for n in size
        )


def test_connections_send_small_responses_without_delay():
    with (
        create_listener("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_outlines_lie_around_the_lesions(station):
    photo = fundus(1, size=(900, 500))
    photo[140:160, 380:400] = (250, 235, 110)
    case = station.add("a.png", photo)
    (lesions,) = station.api.get(f"/cases/{case}/frames/0/lesions").json()
    (polygon,) = np.array(lesions["polygons"]) * (900, 500)
    assert station.case(case)["model"]["lesions"] == {lesions["name"]: 1} == {"Hard exudates": 1}
    assert [*polygon.min(axis=0), *polygon.max(axis=0)] == pytest.approx(
        [376, 136, 404, 164], abs=5
    )


def test_a_median_grade_that_is_not_the_likeliest_is_explained(station, tmp_path):
    answer = station.workspace.case(station.add("a.png", fundus(1))).answer
    main = task_result(stub_models.DR, np.array([0.4, 0.05, 0.25, 0.2, 0.1]))
    row = with_results(answer, [main, answer.results["dme"]])
    (case,), _ = station.workspace.add(save(tmp_path / "b.png", fundus(2)), [row])
    assert station.case(case.id)["model"]["notes"][-1].startswith(
        "No DR has the longest bar, but Moderate NPDR or worse is more likely than not (55%)."
    )


def test_the_dicom_nodes_images_become_cases(station, tmp_path):
    image, port = volume(), free_port()
    node = DicomNode(station.batcher, tmp_path, callers=(), pacs=None, workspace=station.workspace)
    with node.listening("127.0.0.1", port):
        assert store(port, *2 * [write_dicom(tmp_path / "a.dcm", image)]) == 0
        wait_for(lambda: not any(tmp_path.glob("inbox/*")))
    (patient,) = station.worklist()["patients"]
    (case,) = patient["cases"]
    assert (patient["id"], case["eye"], case["action"]) == ("P-77", "left", "refer")
    assert case["name"] == f"DICOM node/{image.SOPInstanceUID}"
    assert station.api.get(f"/cases/{case['id']}/frames/2/picture").status_code == 200


def test_a_card_has_its_limits_apart_and_no_markup_of_its_own():
    card = render_card(stub_models.CARD + "\n## More\n\n![x](x.png) [text](other.md) <img src=x>")
    assert "<strong>only drawings</strong>" in card["limits"]
    assert ("<table>" in card["rest"], "More" in card["limits"]) == (True, False)
    assert not re.search("<(script|img|a)", card["rest"])
    assert render_card("") == {"limits": "", "rest": ""}
