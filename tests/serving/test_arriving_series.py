"""A DICOM series with one file for each B-scan, in the reading station and in the DICOM node."""

import io
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
import stub_models
from device_files import TOMOGRAPHY, write_series
from drawing import bscan
from PIL import Image
from servers import free_port, wait_for
from test_associations import associated

import retifuse
from retifuse.inference.predictor import Predictor
from retifuse.models.folder import read_manifest, write_manifest
from retifuse.serving import dicom_node

SICK = [bscan(at, "DME" if at > 2 else "NORMAL") for at in range(5)]
HEALTHY = [bscan(at) for at in range(5)]


def series(folder, frames, uid="1.2.3"):
    return write_series(folder, frames, uid, StudyInstanceUID="1.2", ImageLaterality="L")


def send(station, *paths, more=False):
    """Returns the case of the last file."""
    files = [("files", (path.name, path.read_bytes())) for path in paths]
    response = station.api.post("/files", files=files, params={"more": more}).raise_for_status()
    return station.case(response.json()[-1]["cases"][0]["id"])


def actions(station):
    return [station.case(number)["action"] for number in station.api.get("/cases").json()]


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_the_station_answers_as_predict_and_clears_nothing_early(
    station, oct_stub, tmp_path, seed
):
    paths = series(tmp_path / "in", SICK) + series(tmp_path / "in", HEALTHY, "1.2.4")
    for path in random.Random(seed).sample(paths + paths[:2], 12):
        assert send(station, path, more=True)["action"] != "clear"
    station.api.post("/complete", json=station.api.get("/cases").json()).raise_for_status()
    assert actions(station) == ["refer", "clear"]
    columns = ("file", "frame", "label", "action", "reason")
    expected = retifuse.load(oct_stub).predict(paths)
    assert [[row[name] for name in columns] for row in station.table("results")] == [
        [row.file.removeprefix(str(paths[0].parent))[1:], str(row.frame)]
        + [getattr(row, name) for name in columns[2:]]
        for row in expected
    ]


def test_each_slice_has_its_own_picture_and_deleting_removes_all_files(station, tmp_path):
    paths = series(tmp_path, SICK)
    paths[1].write_bytes(paths[1].read_bytes()[:-9000])
    case = send(station, *reversed(paths))["id"]
    station.restart()
    for at in (0, 3, 4):
        picture = station.api.get(f"/cases/{case}/frames/{at}/picture").content
        assert np.array_equal(Image.open(io.BytesIO(picture)), SICK[at])
    for at in (1, 5):
        assert station.api.get(f"/cases/{case}/frames/{at}/picture").status_code == 422
    assert station.api.get(f"/cases/{case}/frames/4/heatmap").status_code == 200
    station.read(case, "DME")
    assert station.table("reviewed-volumes") == []  # no one file stands for it
    assert station.api.post("/deletions", json=[case]).json() == {"deleted": 1}
    assert not any(station.folder.glob("images/*"))


@pytest.mark.parametrize(("label", "title"), [("NORMAL", "Macular oedema"), ("CNV", "CNV")])
def test_a_reading_of_a_part_stands_only_if_it_refers(station, tmp_path, label, title):
    paths = series(tmp_path, SICK)
    part = send(station, *paths[:3])
    station.read(part["id"], label).raise_for_status()
    assert send(station, *paths[:3])["is_reviewed"]  # the same files change nothing
    whole = send(station, *paths[3:])
    assert (whole["id"], whole["action"], whole["title"]) == (part["id"], "refer", title)
    assert station.read(part["id"], "NORMAL", version=part["version"]).status_code == 409
    assert station.read(part["id"], "NORMAL", version=whole["version"]).status_code == 200


def test_another_copy_of_a_healthy_slice_is_not_cleared(station, tmp_path):
    send(station, *series(tmp_path / "a", SICK))
    send(station, *series(tmp_path / "b", [bscan(77)]))
    assert actions(station) == ["refer", "review"]


def test_damaged_slices_that_come_first_join_the_volume_too(station, tmp_path):
    paths = series(tmp_path, HEALTHY)
    for path in paths[:2]:
        path.write_bytes(path.read_bytes()[:-9000])
    assert len(send(station, *paths)["slices"]) == 5
    assert actions(station) == ["review"]


def test_the_answers_of_two_models_are_not_mixed(station, tmp_path):
    paths = series(tmp_path / "in", HEALTHY)
    send(station, *paths[:3])
    other = stub_models.oct_model(tmp_path / "model")
    manifest = read_manifest(other)
    tasks = (manifest.tasks[0].model_copy(update={"temperature": 0.4}),)
    write_manifest(other, manifest.model_copy(update={"tasks": tasks}))
    station.predictor = Predictor([other])
    station.restart()
    assert send(station, *paths[3:])["action"] == "review"
    assert send(station, *paths)["action"] == "clear"


@pytest.fixture
def node(station, tmp_path, monkeypatch):
    """Starts a node, and gives a function that sends files and returns the new reports' texts."""
    monkeypatch.setattr(dicom_node, "RETRY_SECONDS", 0.05)
    folder = tmp_path / "node"

    def transfer(port, *parts, end="release"):
        monkeypatch.setattr(dicom_node, "SERIES_WAIT_SECONDS", 3600)
        for paths in parts:
            with associated(port, sop_class=TOMOGRAPHY) as association:
                for path in paths:
                    assert association.send_c_store(path).Status == 0
                getattr(association, end)()
        monkeypatch.setattr(dicom_node, "SERIES_WAIT_SECONDS", 0.2)
        wait_for(lambda: not any(folder.glob("inbox/*")))
        reports = [path.replace(tmp_path / path.name) for path in folder.glob("reports/*")]
        return [str(pydicom.dcmread(path)) for path in reports]

    @contextmanager
    def running(workspace=station.workspace):
        one = dicom_node.DicomNode(
            station.batcher, folder, callers=(), pacs=None, workspace=workspace
        )
        with one.listening("127.0.0.1", port := free_port()):
            yield lambda *parts, **options: transfer(port, *parts, **options)

    return running


def reported(texts):
    return sorted(a for a in ("refer", "review", "clear") for text in texts if f"'{a}'" in text)


def test_the_node_writes_one_report_for_a_series_as_predict_does(node, station, oct_stub, tmp_path):
    sick, healthy = series(tmp_path / "in", SICK), series(tmp_path / "in", HEALTHY, "1.2.4")
    with node() as transfer:
        reports = transfer(sick[:1], [*healthy, *sick[1:3]], sick[3:])
    assert reported(reports) == ["clear", "refer"]
    assert actions(station) == ["refer", "clear"]
    retifuse.predict(tmp_path / "in", models=[oct_stub], dicom_reports=tmp_path / "sr")
    assert all((tmp_path / path.name).exists() for path in (tmp_path / "sr").iterdir())


def test_a_transfer_that_broke_off_is_not_cleared_until_the_rest_comes(node, station, tmp_path):
    paths = series(tmp_path / "in", HEALTHY)
    with node() as transfer:
        assert reported(transfer(paths[:3], end="abort")) == actions(station) == ["review"]
        assert reported(transfer(paths[3:])) == actions(station) == ["clear"]


def test_a_late_healthy_slice_is_reported_with_its_series(node, tmp_path):
    paths = series(tmp_path / "in", SICK)
    with node(workspace=None) as transfer:
        assert reported(transfer(paths[1:])) == reported(transfer(paths[:1])) == ["refer"]


def test_after_a_restart_no_part_of_a_series_is_cleared(node, station, tmp_path):
    sick, healthy = series(tmp_path / "in", SICK), series(tmp_path / "in", HEALTHY, "1.2.4")
    with node() as transfer:
        transfer(sick[2:])
    shutil.copy(healthy[0], tmp_path / "node" / "inbox" / "left-by-a-kill.dcm")
    with node() as transfer:
        assert reported(transfer(sick[:2])) == ["review", "review"]
    assert actions(station) == ["refer", "review"]


def test_only_the_damaged_slice_is_set_aside(node, tmp_path):
    paths = series(tmp_path / "in", HEALTHY)
    damaged = pydicom.dcmread(paths[2])
    del damaged.PixelData
    with node() as transfer:
        assert reported(transfer([*paths[:2], damaged, *paths[3:]])) == ["review"]
    assert len(list(tmp_path.glob("node/failed/*"))) == 1
