import itertools
import multiprocessing
import os
import random
import re
import shutil
import sqlite3
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
import stub_models
from drawing import bscan, fundus, save
from servers import free_port, serving
from stations import parse_csv, png

import retifuse
from retifuse.datasets.dataset import Case
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor
from retifuse.serving import server
from retifuse.serving.station import downloads, presentation
from retifuse.serving.station.cases import Reading
from retifuse.serving.station.records import Records
from retifuse.serving.station.workspace import DATABASE_FILE, Filter, Workspace

MODEL = SimpleNamespace(name="stub", modality="fundus", tasks=(stub_models.DR,))


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_default_is_a_private_folder_in_the_data_directory(
    oct_stub, data_directory, monkeypatch
):
    monkeypatch.setattr(server.uvicorn.Server, "run", lambda *_: None)
    retifuse.serve(oct_stub, port=0, workspace=False)
    assert not any(data_directory.iterdir())
    retifuse.serve(oct_stub, port=0)
    paths = [data_directory / "workspace" / name for name in ("", "images", DATABASE_FILE)]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in paths]
    assert modes == [0o700, 0o700, 0o600] or sys.platform == "win32"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_workspace_that_was_restored_with_open_rights_is_closed_again(tmp_path):
    folder = shutil.copytree(stub_models.STORED / "workspace-1", tmp_path / "restored")
    folder.chmod(0o755)
    Workspace(folder)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, folder / DATABASE_FILE))


def test_each_start_has_a_new_token_and_a_given_one_is_never_shown(oct_stub, monkeypatch, capsys):
    folder, tokens = server.default_folder(), []

    def run(*_):
        tokens.extend(path.read_text() for path in folder.glob("token-*"))

    monkeypatch.setattr(server.uvicorn.Server, "run", run)
    for given in (None, None, "open sesame"):
        retifuse.serve(oct_stub, port=0, token=given)
    printed = capsys.readouterr().err
    assert re.findall(r"/#token=(\S+)", printed) == tokens
    assert (len(set(tokens)), "sesame" in printed) == (2, False)
    assert not any(folder.glob("token-*"))


def test_by_default_only_the_owner_reaches_the_cases_and_a_kill_loses_none(oct_stub, tmp_path):
    port, folder = free_port(), tmp_path / "a #1? 100% ö"
    with (
        serving(port, "--model", oct_stub, "--workspace", folder),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=60) as api,
    ):
        api.post("/predict", files={"files": ("unkept.png", png(bscan(1)))}).raise_for_status()
        api.get("/models").raise_for_status()
        owner = {"Authorization": f"Bearer {(folder / f'token-{port}').read_text()}"}
        files = {"files": ("kept.png", png(bscan(2)))}
        api.post("/workspace/files", files=files, headers=owner).raise_for_status()
        assert api.get("/workspace/results.csv").status_code == 401
        assert api.post("/workspace/deletions", json=[1]).status_code == 401
    modes = [path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))]
    assert modes == 5 * [0] or sys.platform == "win32"
    workspace = Workspace(folder)
    (case,) = workspace.cases(workspace.ids(Filter()))
    assert (case.answer.file, workspace.image_path(case).read_bytes()) == (
        "kept.png",
        png(bscan(2)),
    )
    assert b"unkept" not in everything_in(folder)


def steps(first):
    for number in itertools.count(first):
        kinds = ["add", "MILD", "PDR", *["undo"] * (number % 2), *["delete"] * (number % 3 == 0)]
        yield from ((number, kind) for kind in kinds)


def content_of(number):
    return random.Random(number).randbytes(50_000)


def work_until_killed(folder, first, pipe):
    workspace = Workspace(folder, [MODEL])
    for number, kind in steps(first):
        if kind == "add":
            (source := folder.with_name("source")).write_bytes(content_of(number))
            (case,), _ = workspace.add(source, [Prediction(case=Case(name=str(number)))])
        elif kind == "undo":
            case = workspace.undo(case.id, case.reading.id)
        elif kind == "delete":
            workspace.delete([case.id])
        else:
            reading = Reading(scale=workspace.scale("stub"), labels={"dr": kind}, reader="A")
            case = workspace.record(case.id, reading, case.reading and case.reading.id)
        pipe.send_bytes(b".")


def after(state, done):
    state = dict(state)
    for number, kind in done:
        labels = state.pop(number, ())
        if kind != "delete":
            state[number] = {"add": (), "undo": labels[:-1]}.get(kind, (*labels, kind))
    return state


@pytest.mark.skipif(sys.platform == "win32", reason="starts its processes by forking")
def test_random_kills_lose_nothing_that_was_acknowledged(tmp_path):
    """Set RETIFUSE_KILLS for a longer run."""
    context, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["retifuse.serving.server", "pytest", "httpx"])
    folder, state = tmp_path / "workspace", {}
    for kill in range(int(os.environ.get("RETIFUSE_KILLS", 20))):
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=work_until_killed, args=(folder, 10_000 * kill, theirs))
        worker.start()
        theirs.close()
        acknowledged = len(b"".join(ours.recv_bytes() for _ in range(chance.randint(1, 8))))
        time.sleep(chance.uniform(0, 0.02))
        worker.kill()
        worker.join()
        with suppress(EOFError), ours:
            while True:
                acknowledged += len(ours.recv_bytes())

        workspace = Workspace(folder)
        cases = workspace.cases(workspace.ids(Filter()))
        found = {int(one.answer.file): tuple(r.label for r in one.readings) for one in cases}
        begun = list(itertools.islice(steps(10_000 * kill), acknowledged + 1))
        assert found in (after(state, begun[:-1]), after(state, begun))
        assert {path.name for path in folder.glob("images/*")} == {one.file for one in cases}
        for case in cases:
            assert workspace.image_path(case).read_bytes() == content_of(int(case.answer.file))
        referred = {one.id for one in cases if one.action == "refer"}
        assert set(workspace.ids(Filter(action="refer"))) == referred
        state = found
    with closing(sqlite3.connect(folder / DATABASE_FILE)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_two_servers_may_share_a_workspace(tmp_path):
    def add_and_delete(worker):
        (source := tmp_path / f"{worker}.bin").write_bytes(b"the same file")
        for _ in range(10):
            workspace = Workspace(tmp_path / "shared")
            (case,), _ = workspace.add(source, [Prediction(case=Case(name="a"))])
            workspace.delete([case.id])
        return workspace.add(source, [Prediction(case=Case(name="a"))])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_and_delete, range(3)))
    workspace = Workspace(tmp_path / "shared")
    (case,) = workspace.cases(workspace.ids(Filter()))
    assert workspace.image_path(case).read_bytes() == b"the same file"


def test_the_stored_workspace_of_version_1_opens(tmp_path):
    folder = shutil.copytree(stub_models.STORED / "workspace-1", tmp_path / "old")
    workspace = Workspace(folder)  # its models are gone
    rows = parse_csv(downloads.referrals(workspace))
    assert [(row["patient"], row["finding"], row["reader"]) for row in rows] == [
        ("7", "Proliferative DR + Macular oedema", "Grader 2"),
        ("", "Macular oedema", ""),
    ]
    photo, volume = workspace.cases(workspace.ids(Filter(action="refer")), with_slices=True)
    assert [reading.label for reading in photo.readings] == ["MILD", "PDR"]
    assert (photo.answer.label, photo.answer.counts) == ("NO_DR", {"hard_exudates": 0})
    assert len(presentation.detail(workspace, volume, [])["slices"]) == 3
    assert workspace.image_path(volume).is_file()
    assert workspace.undo(photo.id, photo.reading.id).action == "clear"


def test_a_folder_that_is_no_sound_workspace_is_refused_and_left_alone(station, tmp_path):
    save(tmp_path / "mine" / "images" / "a.png", bscan())
    with pytest.raises(retifuse.RetifuseError, match="holds other files"):
        Workspace(tmp_path / "mine")
    with pytest.raises(retifuse.RetifuseError, match="name another with --workspace"):
        Workspace(tmp_path / "mine" / "images" / "a.png" / "below")

    station.add("a.png", bscan())
    database = station.folder / DATABASE_FILE
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 99")
    for content, remedy in (
        (database.read_bytes(), "Upgrade retifuse"),
        (b"junk" * 2000, "from a backup"),
        (b"", "from a backup"),
    ):
        database.write_bytes(content)
        with pytest.raises(retifuse.RetifuseError, match=remedy):
            Workspace(station.folder)
        assert len(list(station.folder.glob("images/*"))) == 1


def test_a_full_disk_is_reported_and_leaves_no_half_case(station, monkeypatch):
    def full(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        response = station.api.post("/files", files={"files": ("a.png", png(bscan()))})
    assert (response.status_code, "No space left" in response.json()["detail"]) == (503, True)
    assert (station.worklist()["is_empty"], list(station.folder.glob("images/*"))) == (True, [])
    assert station.case(station.add("a.png", bscan()))["title"] == "Normal"


def test_the_same_file_is_one_case_and_keeps_its_name_and_reading(station):
    first = station.add("7_left.png", fundus(1))
    assert station.add("8_right.png", fundus(1)) == first
    station.read(first, "PDR")
    (again,) = station.api.post("/files", files={"files": ("b.png", png(fundus(1)))}).json()
    (case,) = again["cases"]
    assert (again["outcome"], case["name"], case["eye"]) == ("known", "7_left.png", "left")
    assert case["title"] == "Proliferative DR"
    assert station.add("1_left.png", b"") != station.add("2_left.png", b"")  # two failed copies


def test_cases_outlive_their_model_and_unread_ones_take_the_new_ones_answer(station, tmp_path):
    photos = {"7_left.png": fundus(1, 4), "7_right.png": fundus(2, 4)}
    read, unread = (station.add(*one) for one in photos.items())
    station.read(read, "SEVERE")
    scale = stub_models.DR.model_copy(
        update={"classes": tuple("ABCDE"), "normal": ("A",), "referred": ("E",), "preset": None}
    )
    station.predictor = Predictor([stub_models.fundus_model(tmp_path, (scale,))])
    station.restart()
    assert "no longer being served" in station.api.get(f"/cases/{read}/frames/0/heatmap").text
    assert [station.add(*one) for one in photos.items()] == [read, unread]
    (patient,) = station.worklist()["patients"]
    assert [case["title"] for case in patient["cases"]] == ["E", "Severe NPDR"]
    assert [row["label"] for row in station.table("results")] == ["E", "SEVERE"]


def test_deleting_leaves_no_trace_and_gives_no_id_again(station):
    kept, gone = station.add("a.png", fundus(1)), station.add("Smith_left.png", fundus(2))
    station.read(gone, "PDR", note="Smith's note")
    assert station.api.get(f"/cases/{gone}/frames/0/picture").status_code == 200
    assert station.api.post("/deletions", json=[gone, 999]).json() == {"deleted": 1}
    assert not re.search(b"(?i)smith", left := everything_in(station.folder))
    assert (png(fundus(1)) in left, png(fundus(2)) in left) == (True, False)
    assert station.api.get(f"/cases/{gone}/frames/0/picture").status_code == 404
    assert station.add("c.png", fundus(3)) not in (kept, gone)


def test_a_page_of_the_worklist_loads_only_its_own_cases(station, monkeypatch):
    monkeypatch.setattr(presentation, "PATIENTS_PER_PAGE", 3)
    workspace = station.workspace
    answer = workspace.case(station.add("a.png", fundus(1, 2))).answer
    for number in range(20):
        (source := station.folder.with_name("source")).write_text(str(number))
        workspace.add(source, [replace(answer, case=Case(name="a", patient=str(number // 2)))])
    decoded, decode = [], Records.from_json
    monkeypatch.setattr(Records, "from_json", lambda *a: decoded.append(1) or decode(*a))
    pages = [station.worklist(page=page) for page in range(4)]
    assert [one["id"] for page in pages for one in page["patients"]] == ["", *"0123456789"]
    assert (pages[0]["pages"], len(decoded)) == (4, 21)
