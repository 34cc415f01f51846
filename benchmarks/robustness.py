"""How an OCT model's accuracy holds when the scans are changed as other devices change them.

python benchmarks/robustness.py DATA MODEL [SPLIT]

A scan without a label counts as wrong. The changes are not those of training's augmentation.
"""

import json
import sys

import cv2
import numpy as np

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.images.reader import read_scans
from retifuse.scoring.intervals import wilson

random = np.random.default_rng(0)


def cropped(scan):
    """To the rows that hold tissue, found otherwise than preprocessing finds them."""
    is_margin = cv2.dilate((scan > 250).astype(np.uint8), np.ones((9, 9))) > 0
    smooth = cv2.GaussianBlur(np.where(is_margin, 0, scan).astype(np.uint8), (0, 0), 4)
    rows = np.flatnonzero((smooth > 0.45 * smooth.max()).mean(axis=1) > 0.02)
    return scan[max(0, rows[0] - 10) : rows[-1] + 10]


def scaled(across, down):
    return lambda scan: cv2.resize(scan, None, fx=across, fy=down, interpolation=cv2.INTER_AREA)


CHANGES = {
    "none": lambda scan: scan,
    "cropped to the retina": cropped,
    "twice as wide": scaled(2, 1),
    "1.5 times as tall": scaled(1, 1.5),
    "halved": scaled(0.5, 0.5),
    "gamma 0.6": lambda scan: 255 * (scan / 255) ** 0.6,
    "gamma 1.6": lambda scan: 255 * (scan / 255) ** 1.6,
    "noise of 20 levels": lambda scan: scan + random.normal(0, 20, scan.shape),
    "speckle of 25 %": lambda scan: scan * random.normal(1, 0.25, scan.shape),
}

if __name__ == "__main__":
    data, model, split = [*sys.argv[1:], "test"][:3]
    cases = [case for case in load_dataset(data).cases if case.split == split]
    scans, loaded = [read_scans(s.path)[0].frames[0] for s in cases], retifuse.load(model)
    for name, change in CHANGES.items():
        rows = loaded.predict([change(scan).clip(0, 255).astype(np.uint8) for scan in scans])
        right = sum(row.label == case.label for row, case in zip(rows, cases, strict=True))
        counts = {
            status: sum(row.status == status for row in rows) for status in ("ok", "rejected")
        }
        bounds = np.round(wilson(right / len(rows), len({s.patient for s in cases})), 3).tolist()
        print(
            json.dumps(
                {"change": name, "right": right, "n": len(rows), "interval": bounds} | counts
            )
        )
