"""The file layouts of the public data sets. To support a new one, add an entry here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from retifuse.presets import UNGRADABLE


@dataclass(frozen=True)
class SplitTable:
    pattern: str  # of the file's name
    split: str
    image_folders: tuple[str, ...]  # relative to the table


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """A label table for each split. Any of the tables may be absent."""

    name: str
    tables: tuple[SplitTable, ...]
    image_column: str | None = None
    label_column: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  # its headings, by task
    has_header: bool = True  # if not, the lines are "name grade"
    grades: Mapping[str, str] | None = None  # the DR grades it may have, and what each means


_FIVE_GRADES = {grade: grade for grade in "01234"}
OEDEMA_RISK = "Risk of macular edema"  # from 0 to 2, in IDRiD and in Messidor


TABLE_LAYOUTS = (
    TableLayout(
        name="DDR",
        tables=(
            SplitTable("train.txt", "train", ("train",)),
            SplitTable("val*.txt", "val", ("valid", "val")),
            SplitTable("test.txt", "test", ("test",)),
        ),
        has_header=False,
        grades=_FIVE_GRADES | {"5": UNGRADABLE},
    ),
    TableLayout(
        name="APTOS",
        tables=(
            SplitTable("train.csv", "train", ("train_images",)),
            SplitTable("val*.csv", "val", ("val_images", "train_images")),
            SplitTable("test.csv", "test", ("test_images", "train_images")),
        ),
        image_column="id_code",
        label_column="diagnosis",
        grades=_FIVE_GRADES,
    ),
    TableLayout(
        name="EyePACS",
        tables=(
            SplitTable("trainLabels.csv", "train", ("train", "../train")),
            SplitTable("retinopathy_solution.csv", "test", ("test", "../test")),
        ),
        image_column="image",
        label_column="level",
        grades=_FIVE_GRADES,
    ),
    TableLayout(
        name="IDRiD",
        tables=(
            SplitTable(
                "*IDRiD*Grading*Training*Labels.csv",
                "train",
                ("../1. Original Images/a. Training Set", "train"),
            ),
            SplitTable(
                "*IDRiD*Grading*Testing*Labels.csv",
                "test",
                ("../1. Original Images/b. Testing Set", "test"),
            ),
        ),
        image_column="Image name",
        label_column="Retinopathy grade",
        aliases={"dr": "Retinopathy grade", "dme": OEDEMA_RISK},
        grades=_FIVE_GRADES,
    ),
    TableLayout(
        name="a table for each split",
        tables=(
            SplitTable("train.csv", "train", ("train",)),
            SplitTable("val*.csv", "val", ("val", "valid")),
            SplitTable("test.csv", "test", ("test",)),
        ),
    ),
)

# Kermany's class folders, beside which the download holds chest X-rays or a second copy.
KERMANY_ROOTS = ("OCT2017*", "OCT", "CellData/OCT")

# OCTID comes as one archive for each class, and only its file names carry the label.
OCTID_NAME = re.compile(r"(?P<label>NORMAL|AMRD|CSR|DR|MH)\d+\.jpe?g")
OCTID_RENAMES = {"AMRD": "AMD"}
