"""Tables as clinics write them, which all describe the same 20 photographs."""

import pytest
from loading import labelled


def listing(table):
    dataset = labelled(table)
    dataset.require_sound()
    return [(case.path, case.patient[-4:], case.eye, case.label) for case in dataset.cases]


def test_every_table_reads_as_the_clean_one(shared):
    folder = shared.parent / "cases" / "tables"
    if not folder.is_dir():
        pytest.skip("needs the tables in ../shared/cases")
    clean = listing(folder / "clean.csv")
    assert len(clean) == 20
    other_scales = {
        "no-pdr-mixed-spelling": {"PDR": "SEVERE"},
        "r0-to-r3": {"NO_DR": "R0", "MILD": "R1", "MODERATE": "R2", "SEVERE": "R2", "PDR": "R3"},
    }
    for table in folder.glob("*.*"):
        renamed = other_scales.get(table.stem, {})
        assert listing(table) == [(*row, renamed.get(label, label)) for *row, label in clean], table


def test_idrid_as_its_publishers_give_it(shared):
    dataset = labelled(shared / "idrid", label=["Retinopathy grade", "Risk of macular edema"])
    dataset.require_sound()
    assert len(dataset.cases) == 516
    assert [len(task.classes) for task in dataset.tasks] == [5, 3]
