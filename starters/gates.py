"""Builds the gates: linear classifiers on the features of a frozen ImageNet network.

    python starters/gates.py DATA

DATA holds kermany, aptos, idrid and eyepacs. No test split is used, nor any picture of the
EyePACS patients that `is_held_out` names.
"""

import csv
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from compact import halve
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from strangers import spoiled, stranger
from torch import nn

from retifuse.datasets.loader import load_dataset
from retifuse.errors import RejectedImageError
from retifuse.images.degrade import degraded, noisier, regraded
from retifuse.images.fundus import crop_to_retina
from retifuse.images.pixels import resize
from retifuse.images.reader import read_scans
from retifuse.models.folder import (
    GATE_FILE,
    KIND_FILE,
    STARTERS_FOLDER,
    read_manifest,
    write_manifest,
)
from retifuse.models.input_check import SIDES, check_input
from retifuse.models.ood import MahalanobisDetector
from retifuse.models.runtime import FEATURES, LOGITS
from retifuse.training.export import export_onnx

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
STRANGERS = 2400
# Times the median distance of a retina from the centre. Disease changes a B-scan far more.
REACH = {"oct": 3.4, "fundus": 2.4}
POOR_AMONG_GOOD, UNGRADABLE_AMONG_USABLE = 0.03, 0.1  # the shares that the thresholds allow


class GateNetwork(nn.Module):
    """The mean of every stage's features: early ones show sharpness, late ones content."""

    def __init__(self):
        super().__init__()
        self.stages = timm.create_model(BACKBONE, pretrained=True, features_only=True)
        self.mean, self.std = (
            255 * torch.tensor(self.stages.pretrained_cfg[key]).view(1, 3, 1, 1)
            for key in ("mean", "std")
        )
        self.output = nn.Linear(sum(self.stages.feature_info.channels()), 3)
        self.eval().requires_grad_(False)
        self.output.weight.zero_()
        self.output.bias.fill_(-1)

    def forward(self, images):
        maps = self.stages((images.permute(0, 3, 1, 2).float() - self.mean) / self.std)
        features = torch.cat([one.mean((2, 3)) for one in maps], dim=1)
        return self.output(features), features

    def features(self, pictures, modality):
        views = torch.from_numpy(np.stack([check_input(one, modality) for one in pictures]))
        return torch.cat([self(batch)[1] for batch in views.split(16)]).numpy()

    def set_output(self, row, weights, bias):
        self.output.weight[row], self.output.bias[row] = torch.from_numpy(weights), float(bias)

    def save(self, modality, retinas, strangers):
        features = np.r_[retinas, strangers]
        self.set_output(0, *linear(features, np.arange(len(features)) < len(retinas)))
        cloud, folder = MahalanobisDetector.fit(retinas), STARTERS_FOLDER / modality
        folder.mkdir(parents=True, exist_ok=True)
        replace(cloud, reach=REACH[modality] * np.median(cloud.distance(retinas))).save(
            folder / KIND_FILE
        )
        shape = (SIDES[modality], SIDES[modality], 1 if modality == "oct" else 3)
        export_onnx(folder / GATE_FILE, self, shape, [LOGITS, FEATURES])
        halve(folder / GATE_FILE)
        write_manifest(folder, read_manifest(folder))  # for its checksums


def linear(features, truth, weights=None, strength=0.01):
    """Weights and bias of a logistic regression, for features as they come."""
    mean, spread = features.mean(axis=0), features.std(axis=0) + 0.02
    fit = LogisticRegression(C=strength, max_iter=500).fit(
        (features - mean) / spread, truth, weights
    )
    slopes = fit.coef_[0] / spread
    return slopes, fit.intercept_[0] - slopes @ mean


def is_held_out(patient):
    return int(patient) % 3 == 0


def pictures(data, step=1):
    cases = [s for s in load_dataset(data).cases if s.split != "test"]
    return (read_scans(case.path)[0].frames[0] for case in cases[::step])


def cropped(photos):
    for photo in photos:
        with suppress(RejectedImageError):
            yield resize(crop_to_retina(photo), 224, 224)


def reframed(scan, random):
    """A B-scan with another depth of field, background and contrast."""
    dark = np.where(scan < 240, scan, np.median(scan)).astype(np.uint8)
    retina = int(np.argmax(cv2.blur(dark.mean(axis=1, keepdims=True), (1, 31))))
    scan = dark if random.random() < 0.6 else scan
    if random.random() < 0.5:
        scan = scan[max(0, retina - random.integers(70, 250)) : retina + random.integers(40, 250)]
    if random.random() < 0.3:
        fill = int(np.median(scan) * random.random())
        scan = np.pad(scan, (random.integers(200, size=2), (0, 0)), constant_values=fill)
    if random.random() < 0.2:  # a narrower field, or an oblique one
        scan = scan[:, random.integers(130) : -random.integers(1, 130)]
    scan = noisier(regraded(resize(np.ascontiguousarray(scan), 256, 256), random, 0.7), random, 25)
    return cv2.convertScaleAbs(scan, alpha=random.uniform(0.5, 1.3), beta=random.uniform(0, 25))


def build_oct(data, random):
    network, scans = GateNetwork(), list(pictures(data / "kermany"))
    retinas = network.features((reframed(scan, random) for scan in 3 * scans), "oct")
    others = [*(stranger(random) for _ in range(STRANGERS)), *pictures(data / "aptos", 8)]
    network.save("oct", retinas, network.features(others, "oct"))


def build_fundus(data, random):
    network = GateNetwork()
    sound = [*cropped(pictures(data / "aptos", 2)), *cropped(pictures(data / "idrid"))]
    turned = [np.ascontiguousarray(np.rot90(photo, random.integers(4))) for photo in sound]
    varied = (
        degraded(p, random) if random.random() < 0.5 else regraded(p, random, 0.5) for p in turned
    )
    gradable = network.features(varied, "fundus")
    ruined = network.features((spoiled(photo, random) for photo in turned[::2]), "fundus")

    with (data / "eyepacs" / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if not is_held_out(row["patient"])]
    photos = list(cropped(read_scans(data / "eyepacs" / r["image"])[0].frames[0] for r in rows))
    flips = [
        photo[::down, ::across].copy() for down in (1, -1) for across in (1, -1) for photo in photos
    ]
    rated = network.features(flips, "fundus")
    quality, patients = (np.array([row[key] for row in 4 * rows]) for key in ("quality", "patient"))

    def fit(among):
        among = among[quality[among] != "usable"]
        is_reject = quality[among] == "reject"
        truth = np.r_[np.zeros(len(gradable)), np.ones(len(ruined)), is_reject]
        weights = np.r_[np.full(len(gradable) + len(ruined), 0.5), np.where(is_reject, 3, 1)]
        return linear(np.r_[gradable, ruined, rated[among]], truth, weights, strength=0.003)

    scores = np.zeros(len(rated))
    for known, unseen in GroupKFold(5).split(rated, groups=patients):
        slopes, bias = fit(known)
        scores[unseen] = rated[unseen] @ slopes + bias
    poor = np.quantile(scores[quality == "good"], 1 - POOR_AMONG_GOOD)
    ungradable = np.quantile(scores[quality == "usable"], 1 - UNGRADABLE_AMONG_USABLE)
    slopes, bias = fit(np.arange(len(rated)))
    network.set_output(1, slopes, bias - poor)
    network.set_output(2, slopes, bias - ungradable)

    tinted = [
        (scan[..., None] * random.uniform(0.3, 1, 3)).astype(np.uint8)
        for scan in pictures(data / "kermany", 6)
    ]
    others = cropped([*(stranger(random) for _ in range(STRANGERS)), *tinted])
    network.save("fundus", np.r_[gradable, ruined, rated], network.features(others, "fundus"))


if __name__ == "__main__":
    build_oct(Path(sys.argv[1]), np.random.default_rng(0))
    build_fundus(Path(sys.argv[1]), np.random.default_rng(1))
