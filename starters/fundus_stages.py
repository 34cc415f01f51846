"""The stages that train the starter `fundus`. Each goes on from the one before."""

from pathlib import Path

from tables import rows_of

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.spreadsheets import write_table

IDRID_REPEATS = 2
# How often a source's photographs are drawn. APTOS's are small, and ODIR's grades are coarse.
SOURCE_WEIGHTS = {
    "aptos": 0.3,
    "odir": 0.85,
    "deepdrid": 1.2,
    "eyepacs": 1.8,
    "idrid": 1.8,
    "idrid-lesions": 8,
}
TERMS = (
    "Trained on APTOS 2019 (Aravind Eye Hospital): non-commercial research use only.",
    "Trained on IDRiD by Porwal, Pachade and Kokare: credit them (CC BY 4.0).",
    "Trained on DeepDRiD by Liu et al. (reported as CC BY-SA 4.0).",
    "Trained on HEI-MED by Giancardo et al., and with the EyeQ labels by Fu et al.: "
    "non-commercial research use only.",
    "Trained on EyePACS and ODIR-2019, whose terms are not confirmed.",
)


def small_sets(data, corpus, work, start):
    """The DR grade alone: on APTOS, then with IDRiD, then on larger pictures."""
    recipe = Path(__file__).with_name("fundus-first.toml")
    run = retifuse.train(data / "aptos", work / "fundus-aptos", recipe=recipe)
    rows = [_row(case, case.split) for case in load_dataset(data / "aptos").cases]
    for number, case in enumerate(load_dataset(data / "idrid").cases):
        split = "val" if case.split == "train" and number % 5 == 0 else case.split
        rows += [_row(case, split)] * (IDRID_REPEATS if split == "train" else 1)
    write_table(table := work / "both.csv", rows)
    overrides = {"training.small_first": 0, "training.learning_rate": 0.0002, "training.epochs": 4}
    run = retifuse.train(table, work / "fundus-both", start_from=run, overrides=overrides)
    overrides = {"preprocessing.size": 416, "training.learning_rate": 0.0001, "training.epochs": 1}
    return retifuse.train(table, work / "fundus-416", start_from=run, overrides=overrides)


def all_tasks(data, corpus, work, start):
    schedule = {"epochs": 2, "images_per_epoch": 12_000, "small_first": 0.78, "warmup": 0.04}
    return _train(sets(data, corpus, work), work / "fundus-tasks", start, **schedule)


def full_size(data, corpus, work, start):
    """Every picture at 512 px, which microaneurysms need."""
    schedule = {"epochs": 1, "images_per_epoch": 18_400, "small_first": 0, "warmup": 0.03}
    return _train(sets(data, corpus, work), work / "fundus-512", start, mask_share=0.12, **schedule)


def more_glaucoma(data, corpus, work, start):
    """A longer stage, with twice as much glaucoma, and more of APTOS's severe eyes."""
    schedule = {"epochs": 1, "images_per_epoch": 40_000, "small_first": 0.55, "warmup": 0.02}
    tables, weights = sets(data, corpus, work, glaucoma_repeats=4), SOURCE_WEIGHTS | {"aptos": 0.5}
    return _train(tables, work / "fundus", start, source_weights=weights, **schedule)


def _train(tables, output, start, **training):
    training = {"source_weights": SOURCE_WEIGHTS} | training
    overrides = {f"training.{key}": value for key, value in training.items()}
    overrides["trust.missed_share"] = 0.04  # so that 5 % may hold at other clinics
    return retifuse.train(tables, output, recipe="fundus", start_from=start, overrides=overrides)


def sets(data, corpus, work, glaucoma_repeats=2):
    """ODIR's training photographs of glaucoma and AMD are few, so they are listed repeatedly."""
    rows = rows_of(corpus / "odir")
    rare = [r for r in rows if r["split"] == "train" and "1" in (r["glaucoma"], r["amd"])]
    rows += rare + [r for r in rare if r["glaucoma"] == "1"] * (glaucoma_repeats - 2)
    write_table(table := work / "odir.csv", rows)
    names = ("deepdrid", "eyepacs", "idrid", "idrid-lesions", "hei-med")
    return [data / "aptos", table, *(corpus / name for name in names)]


def _row(case, split):
    return {"image": case.path.resolve(), "label": case.label, "split": split}


STAGES = (small_sets, all_tasks, full_size, more_glaucoma)
