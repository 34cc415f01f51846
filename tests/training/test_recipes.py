import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from drawing import bscan, fundus, oct_folders
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import retifuse
from retifuse import RetifuseError
from retifuse.images.preprocess import preprocess
from retifuse.models.folder import read_manifest, write_manifest
from retifuse.models.runtime import Runtime
from retifuse.networks.heads import ClassificationHead
from retifuse.presets import DR_GRADES, task_for
from retifuse.training.batches import Sampler, TrainingData, training_batch
from retifuse.training.fine_tuning import BaseModel
from retifuse.training.recipe import BUILT_IN, TrainingSettings, load_recipe

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"


def data_of(inputs, classes, labels):
    rows = np.arange(len(labels))
    return TrainingData(
        inputs=inputs,
        tasks=(task_for(classes),),
        labels=np.array(labels)[:, None],
        sources=np.full(len(labels), ""),
        train=rows,
        val=rows,
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_recipe_is_valid(name):
    assert load_recipe(name).name == name


@pytest.mark.parametrize(("balance", "rare"), [(0, 10), (0.5, 25), (1, 50)])
def test_balance_shows_rare_classes_more_and_discards_no_image(balance, rare):
    data = data_of(None, ("A", "B"), 90 * [0] + 10 * [1])
    sampler = Sampler(data, TrainingSettings(balance=balance))
    epochs = [sampler.epoch_order(np.random.default_rng(seed)) for seed in range(20)]
    assert np.mean([np.sum(rows >= 90) for rows in epochs]) == pytest.approx(rare, abs=1.5)
    assert len(np.unique(epochs)) == 100


@pytest.mark.parametrize(("size", "most_repeats"), [(20, 1), (250, 3)])
def test_images_per_epoch_draws_that_many_and_as_evenly_as_it_can(size, most_repeats):
    data = data_of(None, ("A", "B"), 50 * [0, 1])
    sampler = Sampler(data, TrainingSettings(images_per_epoch=size))
    epochs = [sampler.epoch_order(np.random.default_rng(seed)) for seed in range(50)]
    assert {(len(rows), np.bincount(rows).max()) for rows in epochs} == {(size, most_repeats)}
    assert len(np.unique(epochs)) == 100


@settings(max_examples=15)
@given(st.integers(0, 9999), st.sampled_from(["oct", "fundus"]), st.floats(0, 1))
def test_augmentation_is_seeded_and_changes_each_picture_and_no_diseased_label(
    seed, name, progress
):
    recipe = load_recipe(name, {"preprocessing.size": 64})
    picture = preprocess(bscan(seed) if name == "oct" else fundus(seed), recipe.preprocessing)
    data = data_of(np.stack([picture] * 3), ("CNV", "DME", "NORMAL"), [0, 1, 2])
    batch, again = (
        training_batch(data, data.train, recipe.training, progress, random)
        for random in map(np.random.default_rng, [seed, seed])
    )
    assert torch.equal(batch.inputs, again.inputs)
    assert len({one.tobytes() for one in (picture, *batch.inputs.numpy())}) == 4
    assert np.array_equal(data.inputs[0], picture)
    assert data.targets[:, 0].tolist() == [0, 1, 2]
    assert batch.inputs.dtype == torch.uint8
    assert batch.labels[:, 0].tolist() in ([0, 1, 2], [0, 1, 1])


def test_the_ordinal_loss_minds_a_far_miss_more_than_a_near_one():
    head = ClassificationHead(1, DR_GRADES)
    near, far = head.loss(5 * torch.eye(5)[[1, 4]], torch.tensor([0, 0]), ordinal_weight=1)
    assert far > near + 2


def test_a_student_is_exported_and_learns_from_its_teacher_alone(oct_data, tiny_recipe, tmp_path):
    vit = {
        "patch": 8,
        "width": 8,
        "depth": 1,
        "heads": 1,
        "head_width": 8,
        "block_mlp": 8,
        "mlp": [16],
    }
    student = {"stream": {"backbone": "small-vit", "vit": vit}, "epochs": 25}
    overrides = {"student": student | {"teacher_share": 1.0, "learning_rate": 0.01}}
    overrides |= {"training.small_first": 0.3, "training.epochs": 25}
    run = retifuse.train(oct_data, tmp_path, recipe=tiny_recipe, overrides=overrides)
    with (tmp_path / "history.csv").open() as file:
        assert {row["stage"] for row in csv.DictReader(file)} == {"network", "student (small-vit)"}
    assert retifuse.info(run).parameters < 5000
    assert retifuse.evaluate(oct_data, run).metrics["accuracy"] > 0.8
    assert BaseModel(run).recipe({}).streams[0].vit.width == 8


def test_going_on_keeps_the_streams_and_the_known_classes(shell, tmp_path):
    data = oct_folders(tmp_path / "data", patients=5, first=3000, scans=1)
    (data / "DRUSEN").rename(data / "AMD")
    shutil.rmtree(data / "CNV")
    still = ["--epochs", 1, "--set", "training.learning_rate=1e-9"]
    assert shell("train", data, "-o", tmp_path / "run", "--from", FORMAT_1, *still).status == 0
    old, new = (
        load_file(run / "model/weights.safetensors") for run in (FORMAT_1, tmp_path / "run")
    )
    assert retifuse.info(tmp_path / "run").classes == ("AMD", "DME", "NORMAL")
    assert torch.allclose(new.pop("heads.0.weight")[1:], old["head.1.weight"][[1, 3]], atol=1e-6)
    assert all(torch.allclose(new[key], old[key], atol=1e-6) for key in new if "streams" in key)
    metrics = retifuse.evaluate(
        data, tmp_path / "run"
    ).metrics  # the old run's record was passed on
    assert (metrics["notes"], metrics["n_seen_in_training"]) == ([], 0)
    with pytest.raises(RetifuseError, match="do not fit"):
        retifuse.train(data, tmp_path / "other", start_from=FORMAT_1, recipe="oct")


@pytest.mark.parametrize("name", ["oct", "fundus"])
def test_a_starters_one_copy_of_weights_serves_pytorch_too(name):
    start, model = BaseModel(name), retifuse.load(name)
    recipe = start.recipe({})
    picture = preprocess(bscan() if name == "oct" else fundus(), recipe.preprocessing)
    logits = start.network(recipe, model.tasks).eval()(torch.from_numpy(picture[None])).logits[0]
    assert Runtime(model.folder / "model.onnx").run([picture])["logits"] == pytest.approx(
        logits.detach().numpy(), abs=0.01
    )


@pytest.mark.parametrize("name", ["oct", "fundus"])
def test_going_on_from_a_starter_leaves_the_sampling_of_its_data_behind(name):
    training = BaseModel(name).recipe({}).training
    assert (training.images_per_epoch, training.source_weights) == (None, {})
    assert training == load_recipe(name).training


def test_going_on_from_a_run_keeps_its_own_training_settings(oct_run, tmp_path):
    folder = shutil.copytree(oct_run / "model", tmp_path / "model")
    manifest = read_manifest(folder)
    manifest.provenance.recipe["name"] = "oct"
    manifest.provenance.recipe["training"] |= {"images_per_epoch": 64, "learning_rate": 0.0123}
    write_manifest(folder, manifest)
    training = BaseModel(folder).recipe({}).training
    assert (training.images_per_epoch, training.learning_rate) == (None, 0.0123)


def test_a_class_that_was_left_out_is_uncertain(oct_data, tiny_recipe, tmp_path):
    run = retifuse.train(
        oct_data, tmp_path, recipe=tiny_recipe, class_map={"DRUSEN": ""}, epochs=15
    )
    scans = [bscan(7000 + at, label) for label in ("DRUSEN", "NORMAL") for at in range(10)]
    are_ok = [row.status == "ok" for row in retifuse.load(run).predict(scans)]
    assert sum(are_ok[:10]) <= 2
    assert sum(are_ok[10:]) >= 8, [(r.label, r.reason) for r in retifuse.load(run).predict(scans)]
