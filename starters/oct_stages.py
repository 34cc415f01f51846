"""The training of the starter `oct`."""

import retifuse
from retifuse.datasets.loader import load_dataset
from retifuse.spreadsheets import write_table

# Healthy scans also carry the synthetic findings. Real oedema and membranes are few.
REPEATS = {"NORMAL": 2, "DME": 2, "ERM": 3}
TERMS = (
    "Trained on B-scans by Kermany, Zhang and Goldbaum (2018): credit them (CC BY 4.0).",
    "Trained on OCTDL by Kulyabin et al., whose terms are not confirmed.",
    "Its input check also saw APTOS 2019 photographs: non-commercial research use only.",
)


def all_tasks(data, corpus, work, start):
    overrides = {
        "training.epochs": 6,
        "training.images_per_epoch": 7000,
        "training.balance": 0,
        "training.warmup": 0.05,
        "training.learning_rate": 0.0002,
        "trust.missed_share": 0.02,
        "trust.error_rate": 0.08,  # the public labels often confuse CNV and drusen
    }
    return retifuse.train(
        sets(data, corpus, work), work / "oct", recipe="oct", start_from=start, overrides=overrides
    )


def sets(data, corpus, work):
    """A membrane is `other_disease`, and has none of the four classes. Nor has OCTDL's AMD."""
    tables = []
    for folder in (data / "kermany", corpus / "kermany-train", corpus / "octdl"):
        rows = []
        for case in load_dataset(folder).cases:
            row = {
                "image": case.path.resolve(),
                "label": "" if case.label in ("ERM", "AMD") else case.label,
                "other_disease": int(case.label == "ERM"),
                "patient": case.patient,
                "split": case.split,
            }
            rows += [row] * (REPEATS.get(case.label, 1) if case.split == "train" else 1)
        tables.append(work / f"{folder.name}.csv")
        write_table(tables[-1], rows)
    return tables


STAGES = (all_tasks,)
