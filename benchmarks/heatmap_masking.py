"""Whether a heat map shows what the model relies on.

python benchmarks/heatmap_masking.py DATA MODEL [COUNT]

On test images that are rightly called diseased, the hottest tenth of the network's input is
filled with its surroundings. So is a region of the same shape elsewhere on the retina: moved
along a B-scan, or turned about a photograph's centre. The fill is not the one that made the map.
"""

import json
import sys

import cv2
import numpy as np

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.images.preprocess import preprocess
from retifuse.images.reader import read_scans
from retifuse.inference.overlays import evidence_for
from retifuse.presets import match_class


def elsewhere(mask, modality):
    """Of several moves, the three that overlap the region least."""
    if modality == "oct":
        moved = [np.roll(mask, mask.shape[1] * step // 8, axis=1) for step in range(1, 8)]
    else:
        moved = [np.rot90(one, turns) for one in (mask, mask.T) for turns in range(4)][1:]
    return sorted(moved, key=lambda other: np.sum(other & mask))[:3]


def filled(pixels, mask):
    return cv2.inpaint(pixels, mask.astype(np.uint8), 3, cv2.INPAINT_TELEA).reshape(pixels.shape)


def drops(model, case):
    """In the label's probability; for a grade, in that of the grade or worse."""
    settings, task = model.manifest.preprocessing, model.tasks[0]
    label = match_class(case.label, task)
    if label in (None, *task.normal) or model.predict(case.path)[0].label != label:
        return None
    pixels = preprocess(read_scans(case.path)[0].frames[0], settings)
    values = evidence_for(model, pixels, model.run([pixels])[0], label).whole
    hottest = values >= np.sort(values, axis=None)[-values.size // 10]
    masks = [hottest, *elsewhere(hottest, settings.modality)]
    probabilities = model.probabilities([pixels, *(filled(pixels, mask) for mask in masks)])
    at = model.classes.index(label)
    own = probabilities[:, at:].sum(axis=1) if task.kind == "ordinal" else probabilities[:, at]
    return own[0] - own[1], own[0] - own[2:].mean()


if __name__ == "__main__":
    data, name, count = [*sys.argv[1:], 30][:3]
    model, random, found = retifuse.load(name), np.random.default_rng(0), []
    cases = [case for case in load_dataset(data).cases if case.split == "test"]
    for at in random.permutation(len(cases)):
        if len(found) < int(count) and (pair := drops(model, cases[at])):
            found.append(pair)
    hot, other = np.transpose(found)
    gaps = random.choice(hot - other, (2000, len(found))).mean(axis=1)
    figures = {"hottest": hot.mean(), "elsewhere": other.mean(), "wins": np.mean(hot > other)}
    figures["gap_interval"] = np.percentile(gaps, [2.5, 97.5])
    print(json.dumps({"n": len(found)} | {k: np.round(v, 3).tolist() for k, v in figures.items()}))
