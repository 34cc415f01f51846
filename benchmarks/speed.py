"""Speed and peak memory beside the alternatives, in one run. It needs an idle POSIX machine.

python benchmarks/speed.py DATA [PART...] [--keras PYTHON SCRIPT] [--papers RUN RUN] [--epochs N]

DATA holds kermany, idrid and fundus-originals. SCRIPT prints a JSON line with `network`, `predict`
and `train` for each paper's network, under a PYTHON that has TensorFlow. The runs are those of
conv-vit and fundus-concat. Without them, those comparisons are left out. --epochs shortens both
trainings of a recipe's comparison.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.presets import DR_GRADES
from retifuse.spreadsheets import write_table

HERE = Path(__file__).parent
RETIFUSE = [sys.executable, "-m", "retifuse"]
# Each prints its images per second, after loading and a first answer.
OURS = """
import json, sys, time, retifuse
model, folders, paths = retifuse.load(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
model.predict(paths[0])
start = time.perf_counter()
assert all(row.label for row in model.predict(paths, **folders))
print(len(paths) / (time.perf_counter() - start))
"""
TIMM = f"""
import json, sys, time, timm
sys.path.append({str(HERE)!r})
from plain_timm import probabilities
network, size, paths = timm.create_model(sys.argv[1]).eval(), json.loads(sys.argv[2]), sys.argv[3:]
probabilities(network, paths[:1], size)
start = time.perf_counter()
probabilities(network, paths, size, workers=2)
print(len(paths) / (time.perf_counter() - start))
"""


def run(*command):
    """Its output, seconds and peak megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command[:4]
    return output, time.perf_counter() - start, round(usage.ru_maxrss / 1024)


def show(work, **figures):
    rounded = {key: round(v, 3) if isinstance(v, float) else v for key, v in figures.items()}
    print(json.dumps({"work": work} | rounded), flush=True)


def starters(options, _):
    scans = sorted(options.data.glob("kermany/*/*"))
    photos = 8 * sorted(options.data.glob("fundus-originals/IDRiD*"))
    for name, paper, paths in (("oct", "conv_vit", scans), ("fundus", "fundus_concat", photos)):
        manifest = retifuse.info(name)
        ours, _, memory = run(sys.executable, "-c", OURS, name, "{}", *paths)
        size = list(manifest.preprocessing.shape[1::-1])
        theirs, _, their_memory = run(sys.executable, "-c", TIMM, *manifest.streams, size, *paths)
        figures = {"per_second": float(ours), "mb": memory, "timm": float(theirs)}
        figures |= {"timm_mb": their_memory, "against_timm": float(ours) / float(theirs)}
        if keras := options.keras.get(paper):
            figures |= {"keras": keras["predict"], "against_keras": float(ours) / keras["predict"]}
        show(f"starter {name}", **figures)


def papers(options, _):
    for folder, (name, batch) in zip(
        options.papers, (("conv_vit", 64), ("fundus_concat", 16)), strict=False
    ):
        output, _, memory = run(sys.executable, HERE / "paper_networks.py", folder, batch)
        for task, ours in json.loads(output).items():
            keras = options.keras.get(name, {}).get(task)
            show(
                f"{name}, {task}",
                per_second=ours,
                keras=keras,
                ratio=keras and ours / keras,
                mb=memory,
            )


def overlays(options, scratch):
    """How many predictions' time a prediction with its pictures takes."""
    scans = sorted(options.data.glob("kermany/*/*"))[::4]
    photos = sorted(options.data.glob("fundus-originals/IDRiD*"))
    for name, paths, kinds in (
        ("oct", scans, ["heatmaps"]),
        ("fundus", photos, ["heatmaps", "lesions"]),
    ):
        plain, *rates = (
            float(run(sys.executable, "-c", OURS, name, json.dumps(folders), *paths)[0])
            for folders in ({}, *({kind: str(scratch)} for kind in kinds))
        )
        show(f"overlays of {name}", **dict(zip(kinds, plain / np.array(rates), strict=True)))


def oct_recipe(options, scratch):
    against_plain("oct", options.data / "kermany" / "labels.csv", scratch, options.epochs)


def fundus_recipe(options, scratch):
    """On IDRiD's training part, of which every third photograph validates."""
    cases = [c for c in load_dataset(options.data / "idrid").cases if c.split == "train"]
    rows = [
        {"image": case.path.resolve(), "label": DR_GRADES.classes[int(case.label)]}
        | {"split": "train" if at % 3 else "val"}
        for at, case in enumerate(cases)
    ]
    write_table(table := scratch / "labels.csv", rows)
    against_plain("fundus", table, scratch, options.epochs, "--size", 512)


def against_plain(recipe, table, scratch, epochs, *settings):
    """The time and the validation scores of a plain fine-tune, and of `retifuse train`."""
    # Imported late, because a child's peak memory is never below its parent's.
    from sklearn.metrics import accuracy_score, cohen_kappa_score

    plain = [HERE / "plain_timm.py", table, "-o", scratch, "--score", f"{table}:val", *settings]
    trainings = {
        "plain": ([sys.executable, *plain], scratch / f"{table.parent.name}-val.csv"),
        "ours": (
            [*RETIFUSE, "train", table, "-o", scratch / "run"],
            scratch / "run/validation.csv",
        ),
    }
    for name, (command, predictions) in trainings.items():
        _, seconds, peak = run(*command, *(("--epochs", epochs) if epochs else ()))
        with predictions.open(encoding="utf-8-sig") as file:
            pairs = [(row["truth"], row["label"]) for row in csv.DictReader(file)]
        scores = {"n": len(pairs), "accuracy": accuracy_score(*zip(*pairs, strict=True))}
        if recipe == "fundus":
            scores["kappa"] = cohen_kappa_score(
                *zip(*pairs, strict=True), labels=DR_GRADES.classes, weights="quadratic"
            )
        show(f"recipe {recipe}, {name}", seconds=seconds, mb=peak, **scores)


def cold(options, _):
    commands = {
        "import timm": [sys.executable, "-c", "import timm"],
        "--help": [*RETIFUSE, "--help"],
        "one scan": [*RETIFUSE, "predict", next(options.data.glob("kermany/*/*"))],
        "one photograph": [*RETIFUSE, "predict", next(options.data.glob("fundus-originals/ID*"))],
    }
    rounds = [{name: run(*command)[1:] for name, command in commands.items()} for _ in range(5)]
    medians = {name: np.median([one[name] for one in rounds], axis=0).tolist() for name in commands}
    for name, (seconds, memory) in medians.items():
        show(name, seconds=seconds, mb=memory, of_timm=seconds / medians["import timm"][0])


def memory(options, scratch):
    """One file in a hundred is a scan; the rest are tiny blanks, to keep the run short."""
    Image.new("L", (16, 16)).save(blank := scratch / "blank.png")
    scan = next(options.data.glob("kermany/*/*")).resolve()
    for count in (10_000, 100_000):
        for number in range(count):
            link = scratch / str(count) / f"{number // 1000}" / f"scan-{number}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blank if number % 100 else scan)
        _, seconds, peak = run(*RETIFUSE, "predict", scratch / str(count), "-o", scratch / "a.csv")
        show(f"{count} files", seconds=seconds, mb=peak)


def others(options, scratch):
    """Each at a size and at ten times that."""
    scans = sorted(options.data.glob("kermany/*/*"))
    narrow = [image for image in map(Image.open, scans) if image.width == 512]
    for factor in (1, 10):
        rows = "".join(f"{path.resolve()},{path.parent.name}\n" for path in scans[:: 10 // factor])
        (table := scratch / "labels.csv").write_text("image,label\n" + rows)
        volume = scratch / "volume.tif"
        narrow[0].save(volume, save_all=True, append_images=narrow[1 : 25 * factor])
        scoring = ["--model", "oct", "--overlap", "score", "-o", scratch / "r"]
        drawing = [*scans[: 2 * factor], "--heatmaps", scratch / "h"]
        commands = {
            f"audit, {rows.count(',')} scans": ["audit", table],
            f"evaluate, {rows.count(',')} scans": ["evaluate", table, *scoring],
            f"embed, {rows.count(',')} scans": ["embed", table, "-o", scratch / "features.npz"],
            f"a volume of {25 * factor}": ["predict", volume],
            f"{2 * factor} heat maps": ["predict", *drawing],
        }
        for name, command in commands.items():
            _, seconds, peak = run(*RETIFUSE, *command)
            show(name, seconds=seconds, mb=peak)


def folds(options, scratch):
    """Three folds of the recipe `oct-quick`, at a size and at ten times that."""
    scans = sorted(options.data.glob("kermany/*/*"))
    for chosen in (scans[::10], scans):
        rows = [{"image": path.resolve(), "label": path.parent.name} for path in chosen]
        write_table(table := scratch / "labels.csv", rows)
        settings = ["--recipe", "oct-quick", "--folds", 3, "-o", scratch / str(len(rows))]
        _, seconds, peak = run(*RETIFUSE, "train", table, *settings)
        show(f"3 folds, {len(rows)} scans", seconds=seconds, mb=peak)


PARTS = {
    part.__name__: part
    for part in (starters, overlays, papers, cold, memory, others, folds, oct_recipe, fundus_recipe)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--keras", nargs=2, default=())
    parser.add_argument("--papers", nargs=2, default=())
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    lines, _, peak = run(*options.keras) if options.keras else ("", 0, None)
    options.keras = {line["network"]: line for line in map(json.loads, lines.splitlines())}
    if options.keras:
        show("keras", mb=peak, **options.keras)
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](options, Path(folder))
