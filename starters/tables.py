"""The label tables of the starters' data sets."""

import csv


def rows_of(folder, split=None):
    """The rows of its `labels.csv`, or of one split, with each image's full path."""
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if split in (None, row["split"])]
    return [row | {"image": (folder / row["image"]).resolve()} for row in rows]
