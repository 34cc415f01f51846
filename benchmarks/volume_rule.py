"""How often the volume rule clears simulated volumes of each size.

python benchmarks/volume_rule.py [VOLUMES]

Each slice is doubtful, out of distribution, poor or blank with a probability of 5 %, and a sure
false finding with 0.2 %, independently. A diseased volume also has a lesion over 3 % of its slices.
"""

import math
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "inference"))
from drawn_rows import DOUBTS, SLICES, with_case

from retifuse.inference.volumes import summarise_volume

if __name__ == "__main__":
    volumes, random = int([*sys.argv[1:], 300][0]), np.random.default_rng(0)
    names = ["normal", "DME", *DOUBTS]
    shares = [0.948, 0.002, *len(DOUBTS) * [0.05 / len(DOUBTS)]]
    print("slices, healthy cleared, healthy referred, diseased cleared; each of", volumes)
    for count in (19, 25, 49, 61, 97, 128, 256, 512):
        rows = [[with_case(SLICES[name], frame=at + 1) for name in names] for at in range(count)]
        width, actions = math.ceil(0.03 * count), {False: [], True: []}
        for is_diseased in volumes * [False, True]:
            kinds = random.choice(len(names), count, p=shares)
            start = random.integers(count - width + 1)
            kinds[start : start + width * is_diseased] = names.index("DME")
            slices = [own[kind] for own, kind in zip(rows, kinds, strict=True)]
            actions[is_diseased].append(summarise_volume(slices).action)
        healthy, diseased = actions.values()
        print(count, healthy.count("clear"), healthy.count("refer"), diseased.count("clear"))
