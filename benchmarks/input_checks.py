"""What the starters do with poor pictures, and with pictures that show no retina.

    python benchmarks/input_checks.py DATA CORPUS [SPLIT]

The sick eyes are spoiled in simpler ways than those that trained the input checks.
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from skimage import data as samples

import retifuse
from retifuse.images.degrade import compressed
from retifuse.images.encoding import at_most
from retifuse.images.pixels import to_grey, to_rgb
from retifuse.images.reader import read_scans

# Those of scikit-image's pictures that trained nothing.
STRANGERS = "page moon checkerboard colorwheel microaneurysms logo binary_blobs".split()


def darkened(rows, columns, gain):
    def spoil(picture):
        height, width = picture.shape[:2]
        result = picture.copy()
        part = np.s_[
            round(rows[0] * height) : round(rows[1] * height),
            round(columns[0] * width) : round(columns[1] * width),
        ]
        result[part] = result[part] * gain
        return result

    return spoil


def blurred(share):
    return lambda picture: cv2.GaussianBlur(picture, (0, 0), share * picture.shape[1])


def centre_only(photo):
    """A round field of about 20 degrees. It can show the macula or the disc, but seldom both."""
    down, across = np.ogrid[-1 : 1 : len(photo) * 1j, -1 : 1 : photo.shape[1] * 1j]
    return photo * (np.hypot(down, across) < 0.42)[..., np.newaxis]


SPOILERS = {
    "fundus": {
        "left half dark": darkened((0, 1), (0, 0.5), 0.05),
        "lower half dark": darkened((0.5, 1), (0, 1), 0.15),
        "right part cut off": lambda picture: picture[:, : round(0.55 * picture.shape[1])],
        "blurred": blurred(0.008),
        "96 pixels wide": lambda picture: at_most(picture, 96),
        "JPEG quality 8": lambda picture: compressed(at_most(picture, 512), 8),
    },
    "oct": {
        "blurred": blurred(0.012),
        "middle in shadow": darkened((0, 1), (0.3, 0.7), 0.05),
        "64 pixels wide": lambda picture: at_most(picture, 64),
    },
}


def tally(title, model, sources):
    rows = [row for source in sources for row in model.predict(source)]
    counts = Counter(row.action for row in rows) + Counter(row.status for row in rows)
    print(json.dumps({"pictures": title, "n": len(rows)} | counts), flush=True)


def listed(folder, split, column, values):
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    return [folder / row["image"] for row in rows if row[column] in values]


def read(path):
    return at_most(read_scans(path)[0].frames[0], 1024)


def main(data, corpus, split):
    models = {name: retifuse.load(name) for name in SPOILERS}
    sets = [corpus / name for name in ("eyepacs", "deepdrid", "odir", "idrid")]
    sick = {
        "fundus": [path for one in sets for path in listed(one, split, "dr", ("2", "3", "4"))][::4],
        "oct": listed(corpus / "kermany-train", split, "label", ("CNV", "DME", "DRUSEN"))[::2],
    }
    for name, model in models.items():
        pictures = list(map(read, sick[name]))
        for title, spoil in SPOILERS[name].items():
            tally(f"{name}, to refer, {title}", model, (spoil(one).copy() for one in pictures))
        strangers = [getattr(samples, one)() for one in STRANGERS]
        strangers = [cv2.convertScaleAbs(1.0 * one, alpha=255 / one.max()) for one in strangers]
        form = to_grey if name == "oct" else to_rgb
        strangers = [form(one[..., :3] if one.ndim == 3 else one) for one in strangers]
        others = [form(read(path)) for path in sick["fundus" if name == "oct" else "oct"]]
        tally(f"{name}, no retina or the other modality", model, strangers + others)
    fundus, eyepacs = models["fundus"], corpus / "eyepacs"
    healthy = map(read, listed(corpus / "deepdrid", split, "dr", ("0",))[::2])
    tally("fundus, healthy, JPEG quality 12", fundus, (compressed(one, 12) for one in healthy))
    normal = map(read, listed(corpus / "odir", split, "keywords", ("normal fundus",))[::2])
    tally("fundus, healthy, the centre only", fundus, map(centre_only, normal))
    for quality in ("good", "usable", "reject"):
        tally(f"fundus, rated {quality}", fundus, listed(eyepacs, split, "quality", (quality,)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [*sys.argv[3:], "test"][0])
