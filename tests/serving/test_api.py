import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import Mock

import httpx
import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import OCT_CLASSES, bscan, fundus, save
from fastapi.testclient import TestClient
from servers import wait_for

import retifuse
from retifuse.inference.predictor import Predictor
from retifuse.serving.api import create_app
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import Access, Limits
from retifuse.serving.station.workspace import Workspace
from retifuse.serving.uploads import UploadStore


def upload(*paths):
    return [("files", (path.name, path.read_bytes())) for path in paths]


@pytest.fixture
def client(oct_stub, data_directory):
    with ExitStack() as stack:

        def make(token=None, local=True, **limits):
            batcher = stack.enter_context(closing(RequestBatcher(Predictor([oct_stub]))))
            store = stack.enter_context(closing(UploadStore()))
            workspace = Workspace(data_directory, batcher.predictor.models())
            access = Access(token=token or "made", is_api_open=not token, is_loopback=local)
            options = {"access": access, "limits": Limits(**limits)}
            app = create_app(batcher, store, workspace=workspace, **options)
            return TestClient(app, "http://localhost:8000"), batcher

        yield make


def test_it_answers_as_predict_does(address, oct_stub, fundus_stub, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [
        save(tmp_path / "DME-12-1.png", bscan(1, "DME")),
        save(tmp_path / "b.jpg", fundus(1, 4)),
    ]
    paths.append(write_dicom(tmp_path / "v", dicom(np.stack([bscan(1), bscan(2)]), TOMOGRAPHY)))
    paths += [tmp_path / "cut.png", tmp_path / "empty.png"]
    paths[-2].write_bytes(paths[0].read_bytes()[:500])
    paths[-1].touch()
    names = [path.name for path in paths]
    shell("predict", *names, "--model", oct_stub, "--model", fundus_stub, "-o", "rows.jsonl")
    expected = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    rows = httpx.post(f"{address}/v1/predict", files=upload(*paths), trust_env=False).json()
    assert rows == [pytest.approx(row, abs=1e-5) for row in expected]
    assert [row["modality"] for row in rows] == ["oct", "fundus", "oct", "oct", "oct", None, None]
    assert [row["status"] for row in rows[-2:]] == ["error", "error"]


def test_rows_carry_the_action_every_task_and_the_lesion_counts(address, tmp_path):
    photos = [save(tmp_path / f"{grade}.png", fundus(1, grade)) for grade in (0, 4)]
    healthy, sick = httpx.post(
        f"{address}/v1/predict", files=upload(*photos), trust_env=False
    ).json()
    assert [healthy[key] for key in ("action", "dme", "n_hard_exudates")] == ["clear", False, 0]
    assert (sick["label"], sick["action"], sick["dme"]) == ("PDR", "refer", True)
    assert healthy["p_dme"] < 0.01 < 0.5 < sick["p_dme"]
    assert 5 < sick["n_hard_exudates"] <= 48  # of the drawn spots, some touch


def test_it_describes_itself_and_keeps_no_upload(client, tmp_path, monkeypatch):
    scan = save(tmp_path / "in" / "a.png", bscan())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    api, _ = client()
    assert api.get("/health").json()["status"] == "ok"
    body = api.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]["requestBody"]
    assert body["content"]["multipart/form-data"]["schema"]["required"] == ["files"]
    assert api.post("/v1/predict", files=upload(scan)).status_code == 200
    assert api.post("/v1/pictures", files={"file": b"junk"}).status_code == 422
    (folder,) = tmp_path.glob("retifuse-uploads-*/files")
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "clinic.example:8000"}, 403),
        ({"Host": "localhost.clinic.example"}, 403),
        ({"Origin": "http://clinic.example"}, 403),
        ({"Origin": "http://localhost:9000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_on_loopback_it_refuses_foreign_hosts_and_origins(client, headers, status):
    assert client()[0].get("/v1/models", headers=headers).status_code == status


def test_a_token_guards_all_but_the_empty_page_and_the_health(client):
    api, _ = client(token="open sesame", local=False)
    assert [api.get(path).status_code for path in ("/", "/health", "/v1/models")] == [200, 200, 401]
    for token, status in (("open", 401), ("open sesame", 200)):
        headers = {"Authorization": f"Bearer {token}", "Host": "clinic.example"}
        assert api.post("/v1/predict", files={"files": b""}, headers=headers).status_code == status


def test_off_loopback_it_does_not_start_unguarded(shell, monkeypatch):
    monkeypatch.delenv("RETIFUSE_TOKEN", raising=False)
    assert "needs a token" in shell("serve", "--host", "0.0.0.0").err
    monkeypatch.setenv("RETIFUSE_TOKEN", 16 * "x")
    assert "--dicom-caller" in shell("serve", "--host", "0.0.0.0", "--dicom-port", 11112).err


def test_a_port_in_use_is_a_clear_error(address, oct_stub, shell):
    result = shell("serve", "--model", oct_stub, "--port", address.rpartition(":")[2])
    assert (result.status, "Cannot listen" in result.err) == (2, True)


def test_too_much_gets_413_with_or_without_a_stated_length(client):
    api, _ = client(request_bytes=1000)
    request = api.build_request("POST", "/v1/predict", files={"files": 2000 * b"x"})
    kind = {"Content-Type": request.headers["Content-Type"]}
    assert api.post("/v1/predict", content=iter([request.read()]), headers=kind).status_code == 413
    assert api.send(request).status_code == 413


def test_waiting_requests_share_a_batch_and_too_many_get_503(client, tmp_path, monkeypatch):
    api, batcher = client(waiting_requests=4)
    answer, gate, sizes = batcher.predictor.predict_cases, threading.Event(), []

    def held(inputs):
        sizes.append(len(inputs := list(inputs)))
        gate.wait()
        return answer(inputs)

    monkeypatch.setattr(batcher.predictor, "predict_cases", held)
    scans = [upload(save(tmp_path / f"{name}.png", bscan(1, name))) for name in OCT_CLASSES]
    with api, ThreadPoolExecutor(4) as pool:
        try:
            replies = [pool.submit(api.post, "/v1/predict", files=scans[0])]
            wait_for(lambda: sizes)
            replies += [pool.submit(api.post, "/v1/predict", files=scan) for scan in scans[1:]]
            wait_for(lambda: batcher._jobs.qsize() == 3)
            assert api.post("/v1/predict", files=scans[0]).status_code == 503
            health = api.get("/health").json()
            assert (health["status"], health["trouble"][:10]) == ("degraded", "4 requests")
        finally:
            gate.set()
        assert tuple(reply.result().json()[0]["label"] for reply in replies) == OCT_CLASSES
        assert api.get("/health").json() == {"status": "ok", "version": retifuse.__version__}
    assert sizes == [1, 3]


def test_a_fault_in_one_file_gives_it_an_error_row_and_logs_no_name(
    client, tmp_path, monkeypatch, caplog
):
    api, batcher = client()
    answer = batcher.predictor.predict_cases

    def failing(inputs):
        for case, source in inputs:
            if "Smith" in case.name:
                raise ValueError(case.name)
            yield from answer([(case, source)])

    monkeypatch.setattr(batcher.predictor, "predict_cases", failing)
    scans = [save(tmp_path / f"{name}.png", bscan()) for name in ("a", "Smith", "b")]
    rows = api.post("/v1/predict", files=upload(*scans)).json()
    assert [row["label"] for row in rows] == ["NORMAL", None, "NORMAL"]
    assert "Smith" not in caplog.text


def test_rows_can_be_summed_up_by_patient(client, tmp_path):
    scans = {"7_left.png": bscan(9001), "7_right.png": bscan(9002, "CNV")}
    files = upload(*(save(tmp_path / name, scan) for name, scan in scans.items()))
    (row,) = client()[0].post("/v1/predict?by=patient", files=files).json()
    assert (row["patient"], row["label"]) == ("7", "CNV")


def test_the_files_of_a_dicom_series_in_one_request_are_a_volume(client, tmp_path):
    paths = [
        write_dicom(
            tmp_path / str(number),
            dicom(bscan(number, "DME"), TOMOGRAPHY, SeriesInstanceUID="1.2", InstanceNumber=number),
        )
        for number in (2, 1)
    ]
    rows = client()[0].post("/v1/predict", files=upload(*paths)).json()
    assert [(row["file"], row["frame"]) for row in rows] == [("1", 1), ("2", 2), ("1", "all")]


def test_file_names_are_kept_and_other_fields_are_passed_over(client):
    files = [("files", ("眼/ö.png", b"")), ("other", ("b.png", b"x")), ("files", ("c", b"x"))]
    rows = client()[0].post("/v1/predict", files=files, data={"note": "x"}).json()
    assert [row["file"] for row in rows] == ["眼/ö.png", "c"]


def test_a_body_that_is_not_as_described_gets_the_remedy(client):
    api, _ = client()
    whole = api.build_request("POST", "/v1/predict", files={"files": b"picture"})
    kind = {"Content-Type": whole.headers["Content-Type"]}
    for options, status, remedy in [
        ({"json": {}}, 422, "multipart/form-data"),
        ({"files": {"file": b"x"}}, 422, "`files`"),
        ({"files": {"files": (None, b"a.png")}}, 422, "`filename`"),
        ({"files": 1001 * [("files", b"")]}, 400, "1000 files"),
        ({"content": whole.read()[:-20], "headers": kind}, 400, "cut short"),
        ({"content": b"junk", "headers": kind}, 400, "damaged"),
        ({"content": b"junk", "headers": {"Content-Type": "multipart/form-data"}}, 400, "damaged"),
    ]:
        response = api.post("/v1/predict", **options)
        assert (response.status_code, remedy in response.json()["detail"]) == (status, True)


def test_it_recovers_from_a_full_or_cleared_temporary_folder(client, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    api, _ = client()
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkdtemp", Mock(side_effect=OSError(28, "No space left")))
        assert api.post("/v1/predict", files={"files": b""}).status_code == 503
    assert "No space left" in api.get("/health").json()["trouble"]
    next(tmp_path.glob("*/files")).rmdir()
    assert api.post("/v1/predict", files={"files": b""}).status_code == 200
    assert api.get("/health").json()["status"] == "ok"
