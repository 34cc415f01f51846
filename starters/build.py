"""Rebuilds a starter model inside the package. Repeat the command to resume.

    python starters/build.py oct|fundus DATA WORK

DATA holds kermany, aptos and idrid; WORK takes the runs. The gates are built by gates.py.
"""

import logging
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from compact import halve

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.models.folder import (
    ONNX_FILE,
    STARTERS_FOLDER,
    WEIGHTS_FILE,
    read_manifest,
    write_manifest,
)
from retifuse.models.provenance import TrainingProvenance, record_path
from retifuse.spreadsheets import write_table

IDRID_REPEATS = 2  # the only photographs at full resolution, and a fifth of all
TERMS = {
    "oct": (
        "Trained on B-scans by Kermany, Zhang and Goldbaum (2018): credit them (CC BY 4.0).",
        "Its gate also saw APTOS 2019 photographs: non-commercial research use only.",
    ),
    "fundus": (
        "Trained on APTOS 2019 (Aravind Eye Hospital): non-commercial research use only.",
        "Trained on IDRiD by Porwal, Pachade and Kokare: credit them (CC BY 4.0).",
    ),
}


def train_oct(data, work):
    return retifuse.train(data / "kermany", work / "oct", recipe="oct", epochs=24)


def train_fundus(data, work):
    """First on APTOS alone, which shows how the recipe carries over; then on both; then larger."""
    first = retifuse.train(data / "aptos", work / "fundus-aptos", recipe="fundus")
    rows = [_row(case, case.split) for case in load_dataset(data / "aptos").cases]
    for number, case in enumerate(load_dataset(data / "idrid").cases):
        split = "val" if case.split == "train" and number % 5 == 0 else case.split
        rows += [_row(case, split)] * (IDRID_REPEATS if split == "train" else 1)
    write_table(table := work / "both.csv", rows)
    overrides = {"training.small_first": 0, "training.learning_rate": 0.0002, "training.epochs": 4}
    overrides["trust.error_rate"] = 0.14  # IDRiD's grades are harder to hit exactly
    second = retifuse.train(table, work / "fundus", start_from=first, overrides=overrides)
    return train_larger(table, work, second)


def train_larger(table, work, start):
    overrides = {"preprocessing.size": 416, "training.learning_rate": 0.0001, "training.epochs": 1}
    return retifuse.train(table, work / "fundus-416", start_from=start, overrides=overrides)


def _row(case, split):
    return {"image": case.path.resolve(), "label": case.label, "split": split}


def install(run, name):
    folder = STARTERS_FOLDER / name
    shutil.copytree(run.model, folder, dirs_exist_ok=True)
    halve(folder / ONNX_FILE, folder / WEIGHTS_FILE)
    manifest = read_manifest(folder)
    origin = manifest.provenance.model_copy(update={"terms": TERMS[name], "started_from": ""})
    write_manifest(folder, manifest.model_copy(update={"provenance": origin}))
    record(TrainingProvenance.of(run.model).passed_on(), folder)


def record(exposure, folder):
    """Lets `evaluate` leave out the starter's own images. Codes alone: no id, name or label."""
    replace(exposure, patients=np.full(len(exposure.codes), "")).save(record_path(folder))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("retifuse").setLevel(logging.INFO)
    name, data, work = sys.argv[1], *map(Path, sys.argv[2:])
    install({"oct": train_oct, "fundus": train_fundus}[name](data, work), name)
