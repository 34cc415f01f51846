"""What the starters turn away, and what they let through.

python benchmarks/gates.py DATA OTHER...

DATA holds mexico-oct, eyepacs and aptos. OTHER are folders of pictures that show no retina; each
goes to both models, in grey to `oct` so that the check for colour cannot help.
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import retifuse
from retifuse.images.discovery import find_images
from retifuse.images.pixels import to_grey
from retifuse.images.reader import read_scans


def tally(title, model, sources):
    rows = model.predict(sources)
    counts = Counter(row.status for row in rows)
    counts["ok as NO_DR"] = sum(row.status == "ok" and row.label == "NO_DR" for row in rows)
    print(json.dumps({"pictures": title, "n": len(rows)} | +counts), flush=True)


def listed(folder, keep):
    with (folder / "labels.csv").open() as file:
        return [folder / row["image"] for row in csv.DictReader(file) if keep(row)]


def grey(paths):
    return [to_grey(read_scans(path)[0].frames[0]) for path in paths]


if __name__ == "__main__":
    data, *others = map(Path, sys.argv[1:])
    oct_model, fundus_model = retifuse.load("oct"), retifuse.load("fundus")
    strangers = [path for folder in others for path in find_images(folder).images]
    scans = listed(data / "mexico-oct", lambda row: row["split"] == "test")
    tally("no retina, to oct", oct_model, grey(strangers))
    tally("no retina, to fundus", fundus_model, strangers)
    tally("photographs in grey, to oct", oct_model, grey(listed(data / "eyepacs", bool)))
    tally("another clinic's B-scans, to fundus", fundus_model, scans)
    tally("another clinic's B-scans, to oct", oct_model, scans)
    for quality in ("good", "usable", "reject"):
        # starters/gates.py leaves these patients out.
        unseen = listed(
            data / "eyepacs",
            lambda row, wanted=quality: row["quality"] == wanted and int(row["patient"]) % 3 == 0,
        )
        tally(f"EyePACS, {quality}", fundus_model, unseen)
