"""Builds a starter's input check, from the training splits alone."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import cv2
import numpy as np
import torch
from check_network import CheckNetwork, Features, QualityHead
from compact import halve
from landmarks import brightness_at, macula_place
from sklearn.linear_model import LogisticRegression
from spoiling import SPOILERS, both_in_view
from strangers import stranger
from tables import rows_of
from torch import nn

from retifuse.errors import RejectedImageError
from retifuse.images.bscan import stretched
from retifuse.images.degrade import compressed, degraded, noisier, regraded
from retifuse.images.encoding import at_most
from retifuse.images.fundus import crop_to_retina
from retifuse.images.pixels import resize, to_grey
from retifuse.images.reader import read_scans
from retifuse.models.folder import GATE_FILE, KIND_FILE
from retifuse.models.input_check import SHAPES, thumbnail
from retifuse.models.ood import MahalanobisDetector
from retifuse.models.runtime import FEATURES, LOGITS
from retifuse.training.export import export_onnx

STRANGERS = 2400
_SPOILED_COPIES = {"oct": 2, "fundus": 3}
FARTHEST = {"oct": 3.2, "fundus": 3.3}  # times the median distance of a retina from the centre
# Added to the logit for poor. On validation data, good pictures lie far below the threshold.
CAUTION = {"oct": 1.8, "fundus": 1.1}
UNKNOWN = (np.nan, np.nan)
# Whether a picture is poor, and whether it is ungradable. DeepDRiD's "poor" is often gradable.
TARGETS = {"good": (0, 0), "usable": (0.4, 0), "reject": (1, 0.8), "poor": (np.nan, 0.1)}
TARGETS |= {"shadowed": (1, 0.05)}
# As shares of the retina's brightness: a macula that cannot be read, and one that surely can.
_DARK_MACULA, _LIT_MACULA = 0.35, 0.45
_UNCLEAR_MEDIA = ("cataract", "quality", "dust", "opacity", "offset", "invisible")


def training_rows(folder):
    return rows_of(folder, "train")


def read(row):
    return at_most(read_scans(row["image"], min_side=448)[0].frames[0], 560)


def photographs(data, corpus):
    """Each with its quality, where that is known. All of ODIR's worst diseases are among them."""
    for row in (*training_rows(data / "aptos")[::4], *training_rows(corpus / "idrid")):
        yield read(row), "good"
    for row in (*training_rows(corpus / "eyepacs"), *training_rows(corpus / "deepdrid")):
        if row["quality"] or row["dr"] in ("3", "4"):
            yield read(row), row["quality"]
    for at, row in enumerate(training_rows(corpus / "odir")):
        is_unclear = any(word in row["keywords"] for word in _UNCLEAR_MEDIA)
        if row["dr"] in ("3", "4") or at % (3 if row["other_disease"] == "1" else 6) == 0:
            yield read(row), "" if is_unclear else "good"


def scans(data, corpus):
    folders = (data / "kermany", corpus / "kermany-train", corpus / "octdl")
    return ((to_grey(read(row)), "good") for folder in folders for row in training_rows(folder))


def another_camera(photo, random):
    photo = photo[:: random.choice([-1, 1]), :: random.choice([-1, 1])].copy()
    if random.random() < 0.3:  # a narrower field, or one that is cut at the top and bottom
        rows, columns = (random.uniform(0, (0.14, 0.05)) * photo.shape[:2]).astype(int)
        photo = photo[rows : len(photo) - rows, columns : photo.shape[1] - columns].copy()
    return degraded(photo, random) if random.random() < 0.3 else regraded(photo, random, 0.35)


def another_scanner(scan, random):
    """Another depth of field, background and contrast."""
    dark = np.where(scan < 240, scan, np.median(scan)).astype(np.uint8)
    retina = int(np.argmax(cv2.blur(dark.mean(axis=1, keepdims=True), (1, 31))))
    scan = dark if random.random() < 0.6 else scan
    if random.random() < 0.5:
        scan = scan[max(0, retina - random.integers(70, 250)) : retina + random.integers(40, 250)]
    if random.random() < 0.3:
        fill = int(np.median(scan) * random.random())
        scan = np.pad(scan, (random.integers(200, size=2), (0, 0)), constant_values=fill)
    if random.random() < 0.2:  # a narrower field, or an oblique one
        scan = scan[:, random.integers(100) : -random.integers(1, 100)]
    scan = resize(np.ascontiguousarray(scan[:, :: random.choice([-1, 1])]), 320, 320)
    scan = noisier(regraded(scan, random, 0.6), random, 25 * (random.random() < 0.6))
    return cv2.convertScaleAbs(scan, alpha=random.uniform(0.6, 1.3), beta=random.uniform(0, 25))


def judged_with_macula(photo, quality):
    """Graders call a photograph of the disc good even if its macula lies in shadow."""
    brightness = brightness_at(photo, macula_place(photo))
    if brightness >= _LIT_MACULA or quality == "reject":
        return quality
    return "shadowed" if brightness < _DARK_MACULA else "poor"


def saved(picture, random):
    """Half are compressed, so that compression does not tell a spoiled copy from a good one."""
    return compressed(picture, int(random.integers(70, 98))) if random.random() < 0.5 else picture


def examples(pictures, modality, random):
    """Each picture as other devices would show it; each good one is also spoiled."""
    vary = another_camera if modality == "fundus" else another_scanner
    for picture, quality in pictures:
        with suppress(RejectedImageError):
            if modality == "fundus":
                picture = crop_to_retina(picture)
                quality = judged_with_macula(picture, quality)
            for _ in range(4 if quality in ("usable", "shadowed", "reject") else 2):
                yield vary(picture, random), TARGETS.get(quality, UNKNOWN)
            if quality != "good":
                continue
            if modality == "fundus":
                yield saved(both_in_view(vary(picture, random), random), random), TARGETS[quality]
            for spoil in random.choice(SPOILERS[modality], _SPOILED_COPIES[modality]):
                worse = spoil(vary(picture, random), strength := random.random(), random)
                yield saved(worse, random), (1, min(1, 1.5 * strength))


def thumbnails(labelled, modality):
    for picture, target in labelled:
        with suppress(RejectedImageError):
            retina = crop_to_retina(picture) if modality == "fundus" else stretched(picture)
            yield thumbnail(retina, modality), target


def extract(features, labelled, modality):
    """The means, the maps and the targets."""
    parts, remaining = [], thumbnails(labelled, modality)
    while batch := list(islice(remaining, 16)):
        pictures, targets = (torch.from_numpy(np.array(one)) for one in zip(*batch, strict=True))
        means, maps = features(pictures)
        parts.append((means, maps.half(), targets.float()))
    return [torch.cat(one) for one in zip(*parts, strict=True)]


def kind_head(retinas, strangers):
    """A logistic regression, as a layer for features as they come."""
    features = np.r_[retinas, strangers]
    mean, spread = features.mean(axis=0), features.std(axis=0) + 0.02
    truth = np.arange(len(features)) < len(retinas)
    fit = LogisticRegression(C=0.01, max_iter=500).fit((features - mean) / spread, truth)
    layer = nn.Linear(features.shape[1], 1).requires_grad_(False)
    layer.weight[0] = torch.from_numpy(slopes := fit.coef_[0] / spread)
    layer.bias[0] = float(fit.intercept_[0] - slopes @ mean)
    return layer


def gather(modality, data, corpus):
    random, features = np.random.default_rng(0), Features()
    own = (photographs if modality == "fundus" else scans)(data, corpus)
    if modality == "fundus":
        others = (
            (read(row)[..., None] * random.uniform(0.3, 1, 3)).astype(np.uint8)
            for row in training_rows(data / "kermany")[::6]
        )
    else:
        others = map(read, training_rows(data / "aptos")[::8])
    strangers = chain((stranger(random) for _ in range(STRANGERS)), others)
    retinas = extract(features, examples(own, modality, random), modality)
    return *retinas, extract(features, ((one, UNKNOWN) for one in strangers), modality)[0]


def fit(modality, folder, means, maps, targets, strangers):
    torch.manual_seed(0)
    quality = QualityHead(means.shape[1], maps.shape[1]).fit(means, maps, targets)
    quality.requires_grad_(False).output[-1].bias[0] += CAUTION[modality]
    network = CheckNetwork(Features(), kind_head(means.numpy(), strangers.numpy()), quality)
    export_onnx(folder / GATE_FILE, network.eval(), SHAPES[modality], [LOGITS, FEATURES])
    halve(folder / GATE_FILE)
    detector = MahalanobisDetector.fit(means.numpy()[::2])
    distances = detector.distance(means[targets[:, 0] != 1].numpy())
    threshold = FARTHEST[modality] * float(np.median(distances))
    replace(detector, threshold=threshold).save(folder / KIND_FILE)


def build(modality, data, corpus, folder):
    fit(modality, folder, *gather(modality, data, corpus))
