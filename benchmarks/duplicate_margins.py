"""How far copies and different images of a data set lie from the duplicate threshold.

python benchmarks/duplicate_margins.py DATA ...

Compares every pair, so it also shows whether the audit's fast search misses any.
"""

import json
import sys
from pathlib import Path

import numpy as np

from retifuse.datasets import duplicates
from retifuse.datasets.fingerprints import fingerprint, similarity
from retifuse.datasets.index import index_cases
from retifuse.datasets.loader import load_dataset
from retifuse.images.reader import read_scans

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from drawing import resaved

COPIES = {
    "quality 60": (1, 60),
    "3/4 size, quality 75": (0.75, 75),
    "half size, quality 85": (0.5, 85),
}


def measure(data: str) -> dict[str, object]:
    seen = index_cases(load_dataset(data).cases)
    images = seen.hashes
    colour = images.is_colour.mean() > 0.5
    threshold = duplicates.COLOUR_THRESHOLD if colour else duplicates.GREY_THRESHOLD
    unit = images.fingerprints.astype(np.float32)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    cosines, groups = np.triu(unit @ unit.T, 1), duplicates.copy_groups(images)
    together = groups[:, None] == groups
    result = {
        "data": Path(data).name,
        "threshold": threshold,
        "closest_other_pair": round(float(cosines[~together].max()), 2),
        "missed_by_the_search": int(np.sum((cosines >= threshold) & ~together)),
    }
    chosen = np.linspace(0, len(unit) - 1, 200, dtype=int)
    originals = [read_scans(seen.cases[index].path)[0].frames[0] for index in chosen]
    for name, (scale, quality) in COPIES.items():
        copies = np.array([fingerprint(resaved(one, scale, quality)) for one in originals])
        found = similarity(copies, images.fingerprints[chosen]) >= threshold
        result[name] = f"{found.sum()} of {len(found)}"
    return result


if __name__ == "__main__":
    for data in sys.argv[1:]:
        print(json.dumps(measure(data)), flush=True)
