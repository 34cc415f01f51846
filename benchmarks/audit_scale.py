"""Time and peak memory of `retifuse audit` on drawn B-scans of Kermany's size and number.

python benchmarks/audit_scale.py FOLDER [COUNT ...]

The images take about 45 kB each and are kept in FOLDER for the next time. Every hundredth is a
re-saved, resized copy of another patient's scan, which the audit has to find.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from drawing import OCT_CLASSES, bscan, resaved, save, write_table

COPY_EVERY = 100
SCANS_PER_PATIENT = 20


def draw(folder: Path, number: int) -> tuple[str, str, int]:
    is_copy = number % COPY_EVERY == COPY_EVERY - 1
    seed = number - 50 if is_copy else number
    label = OCT_CLASSES[seed // SCANS_PER_PATIENT % 4]
    name = f"{label}/{number}.jpeg"
    if not (folder / name).exists():
        pixels = bscan(seed, label, size=(512, 496))
        save(folder / name, resaved(pixels, 0.75) if is_copy else pixels, quality=90)
    return name, label, number // SCANS_PER_PATIENT


def measure(folder: Path, count: int) -> dict[str, float]:
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(partial(draw, folder), range(count), chunksize=200))
    table = write_table(folder / f"{count}.csv", "image,label,patient", rows)
    report = folder / f"{count}.json"
    start = time.perf_counter()
    command = [sys.executable, "-m", "retifuse", "audit", table, "-o", report]
    _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start

    findings = json.loads(report.read_bytes())["findings"]
    groups = [sorted(int(Path(file).stem) for file in f["files"]) for f in findings if f["files"]]
    planted = sum(group == [group[0], group[0] + 50] for group in groups)
    return {
        "images": count,
        "seconds": round(seconds, 1),
        "peak_mb": usage.ru_maxrss // 1024,
        "copies_planted": count // COPY_EVERY,
        "copies_found": planted,
        "false_groups": len(groups) - planted,
    }


if __name__ == "__main__":
    for count in sys.argv[2:] or (11_000, 110_000):
        print(json.dumps(measure(Path(sys.argv[1]), int(count))), flush=True)
