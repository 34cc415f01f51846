import csv
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from drawing import bscan, fundus, oct_folders, save
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import retifuse
from retifuse import RetifuseError
from retifuse.images.preprocess import preprocess
from retifuse.images.reader import read_scans
from retifuse.presets import task_for
from retifuse.training import checkpoints, hardware, loop
from retifuse.training.batches import Bags, TrainingData, split_into_batches
from retifuse.training.recipe import load_recipe
from retifuse.training.stages import build_network, run_stages

CPU = hardware.Hardware(torch.device("cpu"), "float32")
CNN_AND_VIT = {
    "streams": [
        {"backbone": "test_resnet", "pretrained": False, "pool": "flatten"},
        {"backbone": "small-vit", "size": 24, "vit": {"depth": 1, "width": 8, "mlp": [8]}},
    ],
    "fusion": {"method": "sum", "width": 16},
    "head": {"hidden": [16], "dropout": 0.3, "blocks": [[8]]},
    "training.epochs": 2,
    "training.batch_size": 16,
    "training.images_per_epoch": 32,
    "training.other_devices": True,
}


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def same_weights(first, second):
    one, other = (load_file(run / "model" / "weights.safetensors") for run in (first, second))
    return all(torch.equal(one[name], other[name]) for name in one)


def assert_onnx_agrees_with_pytorch(run, path):
    model, recipe = retifuse.load(run), load_recipe(run / "recipe.toml")
    network = build_network(recipe, model.tasks).eval()
    checkpoints.load_weights(run / "model" / "weights.safetensors", network)
    pixels = preprocess(read_scans(path)[0].frames[0], recipe.preprocessing)
    logits = network(torch.from_numpy(pixels[None])).logits[0]
    expected = (logits / model.manifest.calibration.temperature).softmax(1)[0].tolist()
    assert list(model.predict(path)[0].probabilities.values()) == pytest.approx(expected, abs=1e-4)


def test_a_finished_run(oct_run):
    assert {path.name for path in oct_run.glob("[!.]*")} == {
        *"model recipe.toml split.csv history.csv metrics.json".split(),
        *"report.html audit.json run.json ledger.npz figures tables validation.csv".split(),
    }
    history = read_rows(oct_run / "history.csv")
    assert len(history) == 40
    assert float(history[-1]["train_loss"]) < float(history[0]["train_loss"]) / 10


def test_pytorch_and_onnx_agree_from_the_file_on(oct_run, lesion_run, tmp_path):
    assert_onnx_agrees_with_pytorch(oct_run, save(tmp_path / "scan.jpg", bscan(7, "DME")))
    assert_onnx_agrees_with_pytorch(lesion_run.folder, save(tmp_path / "photo.jpg", fundus(99, 2)))


def noise(**more):
    """Random pictures and labels, which can only be learnt by heart."""
    random = np.random.default_rng(0)
    return TrainingData(
        inputs=random.integers(256, size=(48, 32, 32, 1), dtype=np.uint8),
        tasks=(task_for(("DME", "NORMAL")),),
        labels=random.integers(2, size=(12, 1)).repeat(4, axis=0),
        sources=np.full(48, ""),
        train=np.arange(16),
        val=np.arange(16, 48),
        **more,
    )


def trained(recipe, data, folder):
    network = build_network(recipe, data.tasks)
    return network, run_stages(network, recipe, data, CPU, folder)


@pytest.mark.parametrize("keep", ["best", "last"])
def test_the_weights_of_the_lowest_validation_loss_are_kept(tiny_recipe, tmp_path, keep):
    recipe, data = load_recipe(tiny_recipe, {"training.epochs": 20, "training.keep": keep}), noise()
    network, history = trained(recipe, data, tmp_path)
    losses = [record["val_loss"] for record in history]
    logits = network.eval()(torch.from_numpy(data.inputs[data.val])).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.labels[data.val, 0]))
    assert min(losses) < losses[-1] - 0.05
    assert loss.item() == pytest.approx(min(losses) if keep == "best" else losses[-1], abs=1e-4)


def test_frozen_streams_train_their_attention_and_nothing_else(tiny_recipe, tmp_path):
    stream = {"backbone": "test_resnet", "pretrained": False, "attention": True, "size": 64}
    overrides = {"streams": [stream], "training.tuning": "frozen", "training.epochs": 2}
    recipe, data = load_recipe(tiny_recipe, overrides), noise()
    start, end = build_network(recipe, data.tasks), trained(recipe, data, tmp_path)[0].state_dict()
    changed = {name for name, one in start.state_dict().items() if not torch.equal(one, end[name])}
    assert changed == {name for name in end if ".attention." in name or "heads." in name}


@pytest.mark.parametrize(
    ("tuning", "stages", "bags"),
    [("joint", 1, None), ("separate", 3, None), ("joint", 1, Bags(np.arange(48) // 4))],
)
def test_stopping_at_any_step_changes_nothing(
    tiny_recipe, tmp_path, monkeypatch, tuning, stages, bags
):
    recipe = load_recipe(tiny_recipe, CNN_AND_VIT | {"training.tuning": tuning})
    data, save_checkpoint = noise(bags=bags), checkpoints.save_checkpoint
    whole, history = trained(recipe, data, tmp_path / "whole")

    def save_and_stop(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(checkpoints, "save_checkpoint", save_and_stop)
        for _ in range(stages * 2 * 2):
            with pytest.raises(KeyboardInterrupt):
                trained(recipe, data, tmp_path / "broken")
    broken, again = trained(recipe, data, tmp_path / "broken")

    torch.testing.assert_close(broken.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [one["train_loss"] for one in again] == [one["train_loss"] for one in history]
    assert len(history) == 2 * stages


def test_the_same_command_resumes_after_a_kill(oct_data, oct_run, tiny_recipe, shell, tmp_path):
    arguments = ["train", oct_data, "-o", tmp_path, "--recipe", tiny_recipe]
    with subprocess.Popen([sys.executable, "-m", "retifuse", *arguments]) as process:
        while process.poll() is None and not (tmp_path / "checkpoint/stage-0.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert "has not finished" in shell("info", tmp_path).err
    result = shell(*arguments)
    assert result.status == 0
    assert "Resuming" in result.err
    if hardware.pick_device(None).type == "cpu":
        assert same_weights(oct_run, tmp_path)


def test_nothing_is_ever_overwritten(oct_data, oct_run, tiny_recipe, shell, tmp_path):
    def contents():
        return {path: path.stat().st_mtime_ns for path in oct_run.rglob("*")}

    def train(data, folder, *more):
        return shell("train", data, "-o", folder, "--recipe", tiny_recipe, *more)

    before = contents()
    moved = shutil.copytree(oct_data, tmp_path / "moved")
    assert "already finished" in train(moved, oct_run).err
    assert "training.seed is 0 there, not 1" in train(oct_data, oct_run, "--seed", 1).err
    save(moved / "CNV" / "CNV-0-1.png", bscan(5555, "CNV"))
    assert "images, labels or splits differ" in train(moved, oct_run).err
    assert train(oct_data, moved).status == 2
    assert contents() == before
    assert not (moved / "run.json").exists()


def test_two_processes_cannot_share_a_run(oct_data, tiny_recipe, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(RetifuseError, match="Another command"):
        retifuse.train(oct_data, tmp_path, recipe=tiny_recipe)


def test_leaks_and_unreadable_files_stay_out_and_are_named(tiny_recipe, shell, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    oct_folders(data / "train", patients=4)
    oct_folders(data / "test", patients=1, first=50)
    shutil.copy(data / "test/DME/DME-150-1.png", data / "train/DME/copy.png")
    save(data / "train/CNV/CNV-50-9.png", bscan(4444, "CNV"))
    (data / "train/CNV/empty.png").touch()
    settings = ["--epochs", 1, "--set", "training.tuning=frozen"]
    result = shell("train", data, "-o", run, "--recipe", tiny_recipe, *settings)
    parts = {row["image"]: row["split"] for row in read_rows(run / "split.csv")}
    assert parts["train/DME/copy.png"] == parts["train/CNV/CNV-50-9.png"] == "leaking"
    assert (result.status, parts["train/CNV/empty.png"]) == (1, "unreadable")
    assert all((part == "test") == name.startswith("test") for name, part in parts.items())
    for text in (result.err, (run / "report.html").read_text(encoding="utf-8")):
        assert "2 images left the training side" in text


def test_a_run_that_could_not_start_does_not_hold_its_folder(tiny_recipe, tmp_path):
    data = oct_folders(tmp_path / "data", patients=3, scans=1)
    for path in data.glob("DME/*"):
        path.write_bytes(b"damaged")
    with pytest.raises(RetifuseError, match="No image is left of DME"):
        retifuse.train(data, tmp_path / "run", recipe=tiny_recipe)
    assert not list((tmp_path / "run").glob("[!.]*"))


@given(st.integers(2, 500), st.integers(2, 70))
def test_no_batch_holds_a_single_image(count, size):
    batches = split_into_batches(np.arange(count), size)
    assert np.concatenate(batches).tolist() == list(range(count))
    assert all(2 <= len(batch) <= max(size, 3) for batch in batches)


def test_bfloat16_trains(tiny_recipe, tmp_path):
    recipe, data = load_recipe(tiny_recipe, {"training.epochs": 8}), noise()
    network, mixed = build_network(recipe, data.tasks), hardware.Hardware(CPU.device, "bfloat16")
    losses = [one["train_loss"] for one in run_stages(network, recipe, data, mixed, tmp_path / "a")]
    assert losses[-1] < losses[0]
    assert losses != [one["train_loss"] for one in trained(recipe, data, tmp_path / "b")[1]]


@pytest.mark.parametrize(("seconds", "precision"), [((2, 1), "bfloat16"), ((1, 0.9), "float32")])
def test_a_cpu_uses_bfloat16_where_it_is_faster_and_sticks_to_that(
    tmp_path, monkeypatch, seconds, precision
):
    timings = iter(seconds)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(hardware, "_step_seconds", lambda *_: next(timings))
    subject = (torch.device("cpu"), torch.nn.Linear(2, 2), torch.zeros(2, 2))
    assert [hardware.pick_precision(*subject) for _ in range(2)] == [precision] * 2
