import csv

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import bscan, save, write_table
from hypothesis import given
from hypothesis import strategies as st

import retifuse
from retifuse import RetifuseError
from retifuse.networks.heads import NO_LABEL
from retifuse.presets import binary_task, task_for
from retifuse.training.bags import find_keys, on_keys
from retifuse.training.batches import Bags, TrainingData

SLICES = 12


def volume(seed, is_sick):
    """Oedema shows on two neighbouring slices, if at all."""
    sick = {1 + seed % 9, 2 + seed % 9} if is_sick else set()
    labels = ["DME" if at in sick else "NORMAL" for at in range(SLICES)]
    return [bscan(100 * seed + at, label, (96, 80)) for at, label in enumerate(labels)], labels


def test_labels_of_volumes_and_eyes_teach_which_slices_are_diseased(tiny_recipe, tmp_path):
    rows = []
    for seed in range(24):  # most eyes come as one file, and some as a file for each slice
        slices, _ = volume(seed, is_sick := seed % 2)
        if seed < 20:
            slices[0] *= seed != 0
            write_dicom(path := tmp_path / f"v{seed}.dcm", dicom(np.stack(slices), TOMOGRAPHY))
            paths = [path]
        else:
            paths = [save(tmp_path / f"s{seed}-{at}.png", one) for at, one in enumerate(slices)]
        rows += [(one.name, "DME" if is_sick else "NORMAL", f"P{seed}", "left") for one in paths]
    table = write_table(tmp_path / "labels.csv", "image,label,patient,eye", rows)
    overrides = {"split": {"train": 0.6, "val": 0.4, "test": 0}, "trust.gate": False}
    overrides |= {"training.learning_rate": 0.001}
    options = {"recipe": tiny_recipe, "epochs": 14, "overrides": overrides, "by": "eye"}
    run = retifuse.train(table, tmp_path / "run", **options)

    model = retifuse.load(run)
    for seed in range(50, 54):
        slices, labels = volume(seed, is_sick := seed % 2)
        write_dicom(path := tmp_path / "new.dcm", dicom(np.stack(slices), TOMOGRAPHY))
        *found, summary = model.predict(path)
        assert [row.label for row in found] == labels
        assert (summary.action == "refer") == is_sick
    with (run.folder / "split.csv").open() as file:
        eyes = {row["patient"] for row in csv.DictReader(file) if row["split"] == "val"}
    assert (run.metrics()["n"], run.metrics()["accuracy"]) == (len(eyes), 1)
    assert model.manifest.calibration.images == len(eyes)


@given(st.integers(0, 9999))
def test_a_disease_is_learnt_only_from_the_pictures_that_show_it_most(seed):
    random, tasks = np.random.default_rng(seed), (task_for(("DME", "NORMAL")), binary_task("hole"))
    bags, rows = random.integers(6, size=40), np.arange(40)
    labels = random.integers(NO_LABEL, 2, size=(6, 2))[bags]
    data = TrainingData(
        inputs=None,
        tasks=tasks,
        labels=labels,
        bags=Bags(bags),
        sources=np.full(40, ""),
        train=rows,
        val=rows,
    )
    probabilities = random.dirichlet([1, 1], (2, 40))
    epoch, draws = on_keys(data, rows, find_keys(data, rows, probabilities, 0.01), random)
    assert np.array_equal(bags[draws], bags)
    is_taught = epoch.targets[draws] == (0, 1)
    assert np.array_equal(is_taught.any(axis=1), (labels == (0, 1)).any(axis=1))
    for at, task in np.argwhere(is_taught):
        risks = probabilities[task, :, task]
        assert risks[draws[at]] == risks[bags == bags[at]].max()


def test_a_diseased_slice_is_chosen_even_while_it_is_taken_for_another_disease():
    rows = np.arange(2)
    data = TrainingData(
        inputs=None,
        tasks=(task_for(("CNV", "DME", "NORMAL")),),
        labels=np.zeros((2, 1), int),
        bags=Bags(np.zeros(2, int)),
        sources=np.full(2, ""),
        train=rows,
        val=rows,
    )
    probabilities = np.array([[0.3, 0.1, 0.6], [0.2, 0.75, 0.05]])
    assert find_keys(data, rows, [probabilities], 0.5)[:, 0].tolist() == [False, True]


def test_labels_of_eyes_need_known_eyes(oct_data, tiny_recipe, tmp_path):
    with pytest.raises(RetifuseError, match="an eye column, or leave out --by eye"):
        retifuse.train(oct_data, tmp_path, recipe=tiny_recipe, by="eye")
