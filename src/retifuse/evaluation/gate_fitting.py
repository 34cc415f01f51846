"""Giving a model the starter's gate, and adapting that to its images."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retifuse.inference.cloud import Cloud, Features
from retifuse.inference.folder import (
    GATE_FILE,
    KIND_FILE,
    OWN_FILE,
    STARTERS_FOLDER,
)
from retifuse.inference.gate import KIND_NAMES, Gate, Impression
from retifuse.inference.manifest import (
    Check,
)
from retifuse.inference.model import Model

GATE_TERMS = "Its gate learnt from APTOS 2019, among others: non-commercial research use only."
_UNUSUAL_SHARE = 0.1  # if the gate refuses more of the labelled images, it does not know the device


def open_gate(model: Model) -> Gate:
    """A model keeps its own copy, so that a later release does not change its answers."""
    modality = model.manifest.preprocessing.modality
    for name in (GATE_FILE, KIND_FILE):
        if not (model.folder / name).exists():
            shutil.copyfile(STARTERS_FOLDER / modality / name, model.folder / name)
    return Gate(model.folder, modality, ())


def fit_gate(model: Model, looks: Sequence[Sequence[Impression]], notes: list[str]) -> list[Check]:
    """`looks` are of each image and then its degraded copies.

    Labelled images are of the right kind and mostly gradable, whatever the gate thinks.
    """
    modality, count = model.manifest.preprocessing.modality, len(looks)
    refused = sum(not seen.is_the_kind for seen, *_ in looks)
    checks: list[Check] = ["kind"]
    if refused > _UNUSUAL_SHARE * count:
        _own_cloud(looks).save(model.folder / OWN_FILE)
        checks.append("own")
        notes.append(
            f"{refused} of {count} images do not look like {KIND_NAMES[modality]}. The "
            "model will take pictures like them."
        )
    elif "own" in model.manifest.checks:
        checks.append("own")
    if modality == "fundus":
        unfit = sum(seen.is_poor or not seen.is_the_kind for seen, *_ in looks)
        if unfit <= count / 2:
            checks.append("quality")
        elif "quality" in model.manifest.checks and refused <= count / 2:
            checks.append("quality")
            notes.append(f"{unfit} of {count} photographs are poor, and will be uncertain.")
        else:
            notes.append(
                f"{unfit} of {count} labelled photographs count as poor or unusual, so "
                "the measure of quality does not fit this camera. The model will not judge quality."
            )
    return checks


def _own_cloud(looks: Sequence[Sequence[Impression]]) -> Cloud:
    """Its reach is measured on images that did not shape it."""

    def features(some: Sequence[Sequence[Impression]]) -> Features:
        return np.array([seen.features for copies in some for seen in copies])

    distances = Cloud.fit(features(looks[::2])).distance(features(looks[1::2] or looks))
    return replace(Cloud.fit(features(looks)), reach=float(1.5 * np.quantile(distances, 0.99)))
