"""The figures of a starter's card: each source's test split, scored by `evaluate`.

python benchmarks/starters.py oct|fundus DATA CORPUS WORK [SPLIT]

WORK takes the reports.
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import retifuse

FIGURES = """missed_share cleared_share normal_cleared_share accuracy quadratic_kappa referable_auc
auc macro_auc""".split()


def show(source, **figures):
    print(json.dumps({"source": source} | figures), flush=True)


def with_interval(metrics, intervals, name):
    return [value and round(value, 3) for value in (metrics[name], *(intervals[name] or ()))]


def score(model, data, work, split, **options):
    name = data.name
    result = retifuse.evaluate(data, model, work / f"{name}-{split}", split=split, **options)
    metrics = result.metrics
    counts = {key: metrics[key] for key in ("n", "n_excluded", "n_ok", "actions")}
    show(name, **counts, **shares(metrics))
    for task, own in metrics["tasks"].items():
        if own["kind"] == "segmentation":
            for lesion, figures in own["per_class"].items() if own["n"] else ():
                bounds = own["intervals"]["per_class"][lesion]
                show(name, task=lesion, n=figures["n"], aupr=with_interval(figures, bounds, "aupr"))
        elif own["n"]:
            by_truth = {k: v["actions"] for k, v in own["actions_by_truth"].items() if v["n"]}
            show(name, task=task, n=own["n"], **shares(own), actions=by_truth)
    return result


def shares(metrics):
    known = [name for name in FIGURES if metrics.get(name) is not None]
    return {name: with_interval(metrics, metrics["intervals"], name) for name in known}


def tally(source, rows):
    found = sum(row.results["other_disease"].label == "true" for row in rows if row.results)
    answers = Counter(row.action for row in rows) + Counter(row.status for row in rows)
    show(source, n=len(rows), other_disease=found, **answers)


def rows_of(folder):
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        return [row | {"image": (folder / row["image"]).resolve()} for row in csv.DictReader(file)]


def fundus(data, corpus, work, split):
    model = retifuse.load("fundus")
    names = ("idrid-lesions", "idrid", "eyepacs", "deepdrid", "odir")
    for folder in (data / "aptos", *(corpus / name for name in names)):
        result = score(model, folder, work, split)
    for disease in ("glaucoma", "amd"):
        sick = {row["image"] for row in rows_of(folder) if row[disease] == "1"}
        tally(disease, [row for row in result.predictions if row.case.path.resolve() in sick])


def oct(data, corpus, work, split):
    model = retifuse.load("oct")
    for folder in (data / "kermany", corpus / "kermany-train"):
        score(model, folder, work, split)
    for label in ("NORMAL", "ERM", "AMD"):
        own = [r for r in rows_of(corpus / "octdl") if (r["label"], r["split"]) == (label, split)]
        tally(f"octdl {label}", model.predict([row["image"] for row in own]))
    others = dict.fromkeys(("CNV", "DRUSEN", "NORMAL"), "NO_DME")
    score(model, data / "mexico-oct", work, split, class_map=others)
    if split == "test":
        tally("macular holes", model.predict(data / "macular-holes"))
        volumes = model.predict([data / "oct-volumes", *data.glob("device-files/*.vol")])
        for row in retifuse.sum_up(volumes, "eye"):
            show(Path(row.file).name, action=row.action, label=row.label, reason=row.reason)


if __name__ == "__main__":
    name, *folders = sys.argv[1:5]
    Path(folders[2]).mkdir(parents=True, exist_ok=True)
    {"oct": oct, "fundus": fundus}[name](*map(Path, folders), [*sys.argv[5:], "test"][0])
