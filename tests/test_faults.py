"""Whatever goes wrong around a command, it says so and loses nothing."""

import errno
import json
import os
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from drawing import bscan, oct_folders, save, write_table
from filelock import FileLock

import retifuse
from retifuse.models.folder import STARTERS_FOLDER

PHOTO = Path(__file__).parents[1] / "examples" / "fundus.jpg"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return oct_folders(tmp_path_factory.mktemp("site"), patients=4, first=1000, scans=1)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.suffix != ".journal"}


@contextmanager
def disk_full_after(writes, monkeypatch):
    calls = count()

    def fsync(_):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


@pytest.mark.parametrize(
    ("command", "output", "writes"),
    [("predict", "a.csv", 0), ("audit", "a.json", 0), ("evaluate", "a", 1), ("evaluate", "a", 8)],
)
def test_a_full_disk_leaves_the_earlier_results(
    oct_run, oct_data, site, shell, tmp_path, monkeypatch, command, output, writes
):
    options = ["-o", tmp_path / output, *(["--model", oct_run] if command != "audit" else [])]
    shell(command, oct_data, *options)
    before = contents(tmp_path)
    with disk_full_after(writes, monkeypatch):
        result = shell(command, site, *options)
    assert result.status == 2
    assert f"{tmp_path / output}: No space left on device. Free some space" in result.err
    assert contents(tmp_path) == before


def test_a_training_outlasts_a_disk_that_keeps_filling(
    site, tiny_recipe, shell, tmp_path, monkeypatch
):
    command = ["train", site, "-o", tmp_path, "--recipe", tiny_recipe, "--epochs", 2]
    for writes in (0, 3, 5, 6, 7, 8, 4, 4):
        with disk_full_after(writes, monkeypatch):
            result = shell(*command)
        assert (result.status, "No space left" in result.err) == (2, True)
    assert shell(*command).status == 0
    assert not list(tmp_path.rglob("*.partial"))
    assert retifuse.load(tmp_path).predict(bscan())[0].label


@pytest.mark.parametrize(
    ("command", "output", "lock"),
    [
        ("predict", "a.csv", ".a.csv.lock"),
        ("audit", "a.json", ".a.json.lock"),
        ("evaluate", "a", "a/.lock"),
        ("calibrate", "a", ".a.lock"),
    ],
)
def test_two_commands_cannot_share_an_output(oct_run, site, shell, tmp_path, command, output, lock):
    options = ["-o", tmp_path / output, *(["--model", oct_run] if command != "audit" else [])]
    with FileLock(tmp_path / lock):
        result = shell(command, site, *options)
    assert (result.status, "Another command is writing" in result.err) == (2, True)
    assert shell(command, site, *options).status == 0
    assert not list(tmp_path.glob(".*"))


def test_results_overwrite_no_labels_and_nothing_foreign(oct_run, site, shell, tmp_path):
    labels = write_table(tmp_path / "labels.csv", "scan,dx", [("a.png", "DME")])
    (tmp_path / "report.html").write_text("my own")
    (tmp_path / "metrics.json").write_text("{}")
    before = contents(tmp_path)
    assert "another table" in shell("predict", site, "--model", oct_run, "-o", labels).err
    assert "overwritten" in shell("evaluate", site, "--model", oct_run, "-o", tmp_path).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", ["bit", "cut", "gone"])
@pytest.mark.parametrize(
    "name",
    [
        "model.onnx",
        "model.int8.onnx",
        "weights.safetensors",
        "classes.npz",
        "gate.onnx",
        "gate.npz",
    ],
)
def test_no_damaged_model_answers(shell, tmp_path, name, damage):
    path = shutil.copytree(STARTERS_FOLDER / "fundus", tmp_path / "model") / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "bit" else content[:1000])
    if damage == "gone":
        path.unlink()
    result = shell("predict", PHOTO, "--model", path.parent)
    if (name, damage) == ("weights.safetensors", "gone"):  # the int8 network has its own
        assert result.out == shell("predict", PHOTO, "--model", "fundus").out != ""
        return
    assert (result.status, result.out) == (2, "")
    assert name in result.err
    assert "Copy the model folder again" in result.err


@pytest.mark.parametrize("name", ["ledger.npz", "run.json", "audit.json"])
def test_a_damaged_run_is_named(oct_run, oct_data, tiny_recipe, shell, tmp_path, name):
    run = shutil.copytree(oct_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:50])
    if name == "ledger.npz":
        result = shell("evaluate", oct_data, "--model", run, "-o", tmp_path / "results")
    else:
        result = shell("train", oct_data, "-o", run, "--recipe", tiny_recipe)
    assert (result.status, f"{name} is damaged" in result.err) == (2, True)


def test_a_run_of_a_newer_format_is_left_alone(oct_run, oct_data, tiny_recipe, shell, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    result = shell("train", oct_data, "-o", tmp_path, "--recipe", tiny_recipe)
    assert (result.status, "Upgrade retifuse" in result.err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_too_little_memory_frees_the_folder_for_a_smaller_batch(
    site, tiny_recipe, shell, tmp_path, monkeypatch
):
    from retifuse.training.loop import Trainer

    torch = pytest.importorskip("torch")
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**50))
    result = shell("train", site, "-o", tmp_path, "--recipe", tiny_recipe, "--device", "cpu")
    assert (result.status, "training.batch_size" in result.err) == (2, True)
    assert not list(tmp_path.glob("[!.]*"))


def test_a_crash_does_not_look_like_work_done(shell, tmp_path, monkeypatch):
    monkeypatch.setattr("retifuse.inference.job.Sources", None)
    assert shell("predict", save(tmp_path / "a.png", bscan())).status == 2
