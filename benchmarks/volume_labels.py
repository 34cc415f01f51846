"""Whether labels of whole volumes teach a network which slices are diseased.

    python benchmarks/volume_labels.py TABLE WORK [KEY=VALUE]...

TABLE lists labelled B-scans with their patient and split, as Kermany's. Each volume is built from
healthy scans of one split; in a diseased one, three neighbouring slices are scans of one disease.
Training sees only the volumes' labels. The test volumes are then scored slice by slice.
"""

import csv
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import binomtest

import retifuse
from retifuse.cli.options import parse_settings
from retifuse.spreadsheets import write_table

SLICES, DISEASED = 16, 3
LABELS = ("NORMAL", "CNV", "NORMAL", "DME", "DRUSEN")
VOLUMES = {"train": 90, "val": 20, "test": 25}


def build(table: Path, work: Path) -> dict[str, dict[Path, str]]:
    """Returns the source and the label of each test volume's slices."""
    with table.open(encoding="utf-8") as file:
        scans = list(csv.DictReader(file))
    random, rows, truth = np.random.default_rng(0), [], {}
    for split, count in VOLUMES.items():
        own = random.permutation([scan for scan in scans if scan["split"] == split])
        pools = {name: cycle([s["image"] for s in own if s["label"] == name]) for name in LABELS}
        for number, label in enumerate(islice(cycle(LABELS), count)):
            first, path = random.integers(SLICES - DISEASED + 1), work / f"{split}-{number}.tif"
            labels = [label if first <= at < first + DISEASED else "NORMAL" for at in range(SLICES)]
            files = [table.parent / next(pools[name]) for name in labels]
            if not path.exists():
                pages = [Image.open(file).convert("L").resize((512, 496)) for file in files]
                pages[0].save(path, save_all=True, append_images=pages[1:])
            rows.append({"image": path.name, "label": label, "split": split})
            truth |= {str(path): dict(zip(files, labels, strict=True))} if split == "test" else {}
    write_table(work / "labels.csv", [row for row in rows if row["split"] != "test"])
    return truth


def show(title: str, hits: list[bool]) -> None:
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    print(f"{title}: {sum(hits)} of {len(hits)} ({low:.2f} to {high:.2f})")


def main(table: Path, work: Path, settings: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    truth, output = build(table, work), work / "-".join(["run", *settings])
    options = {"recipe": "oct-quick", "backbone": "convnext_atto.d2_in1k"}
    run = retifuse.train(work / "labels.csv", output, overrides=parse_settings(settings), **options)
    model, slices, volumes = retifuse.load(run), {}, []
    for path, labels in truth.items():
        *rows, summary = model.predict(path)
        for (source, label), row in zip(labels.items(), rows, strict=True):
            slices[source] = label != "NORMAL", row.label != "NORMAL"  # each scan counts once
        volumes.append((set(labels.values()) != {"NORMAL"}, summary.action))
    found = list(slices.values())
    show("Diseased slices called diseased", [called for is_sick, called in found if is_sick])
    show("Healthy slices called diseased", [called for is_sick, called in found if not is_sick])
    for action in ("refer", "clear"):
        show(f"Diseased volumes, {action}", [one == action for is_sick, one in volumes if is_sick])
        show(
            f"Healthy volumes, {action}", [one == action for is_sick, one in volumes if not is_sick]
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
