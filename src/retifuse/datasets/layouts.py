"""How the public data sets lie on disk. A new one is a row here, not a reader."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from retifuse.datasets.classes import UNGRADABLE


@dataclass(frozen=True)
class Table:
    pattern: str  # of the file's name
    split: str
    image_folders: tuple[str, ...]  # relative to the table


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """A set of DR grades in tables. The first table must be there; the others may."""

    name: str
    tables: tuple[Table, ...]
    header: tuple[str, str] | None  # the image and label columns; None for "name grade" lines
    renames: Mapping[str, str] = field(default_factory=dict)


TABLE_LAYOUTS = (
    TableLayout(
        name="DDR",
        tables=(
            Table("train.txt", "train", ("train",)),
            Table("valid.txt", "val", ("valid",)),
            Table("test.txt", "test", ("test",)),
        ),
        header=None,
        renames={"5": UNGRADABLE},
    ),
    TableLayout(
        name="APTOS",
        tables=(Table("train.csv", "train", ("train_images",)),),
        header=("id_code", "diagnosis"),
    ),
    TableLayout(
        name="EyePACS",
        tables=(
            Table("trainLabels.csv", "train", ("train", "../train")),
            Table("retinopathy_solution.csv", "test", ("test", "../test")),
        ),
        header=("image", "level"),
    ),
    TableLayout(
        name="IDRiD",
        tables=(
            Table(
                "*IDRiD*Grading*Training*Labels.csv",
                "train",
                ("../1. Original Images/a. Training Set", "train"),
            ),
            Table(
                "*IDRiD*Grading*Testing*Labels.csv",
                "test",
                ("../1. Original Images/b. Testing Set", "test"),
            ),
        ),
        header=("Image name", "Retinopathy grade"),
    ),
)

# Kermany's class folders, beside which the download holds chest X-rays or a second copy.
KERMANY_ROOTS = ("OCT2017*", "OCT", "CellData/OCT")

# OCTID comes as one archive for each class, and only its file names carry the label.
OCTID_NAME = re.compile(r"(?P<label>NORMAL|AMRD|CSR|DR|MH)\d+\.jpe?g")
OCTID_RENAMES = {"AMRD": "AMD"}

_NAMES_WITH_PATIENTS = (
    re.compile(r"(CNV|DME|DRUSEN|NORMAL)-(?P<patient>\d+)-\d+\.\w+", re.IGNORECASE),  # Kermany
    re.compile(r"(?P<patient>\d+)_(?P<eye>left|right)\.\w+"),  # EyePACS
)


def patient_and_eye(file_name: str) -> tuple[str, str]:
    """What a public set's file name tells; empty where it tells nothing."""
    for pattern in _NAMES_WITH_PATIENTS:
        if match := pattern.fullmatch(file_name):
            return match["patient"], match.groupdict().get("eye", "")
    return "", ""
