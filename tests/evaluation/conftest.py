import pytest
from drawing import bscan, fundus, save, write_table
from serving import stub_models


@pytest.fixture
def clinic(tmp_path):
    """Two eyes of each of four patients; the last label is wrong."""
    drawn = ["NORMAL", "DME", "NORMAL", "NORMAL", "CNV", "DRUSEN", "NORMAL", "NORMAL"]
    rows = []
    for at, label in enumerate(drawn):
        name = save(tmp_path / f"secret{at // 2}-{at}.png", bscan(8800 + at, label)).name
        truth, site = "DME" if at == 7 else label, ["North", "north", "<b>South", ""][at // 2]
        rows.append((name, truth, f"secret{at // 2}", "LR"[at % 2], site))
    return write_table(tmp_path / "clinic.csv", "image,label,patient,eye,Site name", rows)


@pytest.fixture(scope="session")
def three_tasks(tmp_path_factory):
    """It grades drawings rightly, finds oedema in those of grade 4, and marks their exudates."""
    return stub_models.fundus_model(tmp_path_factory.mktemp("three-tasks"))


@pytest.fixture(scope="session")
def graded(tmp_path_factory):
    """Four eyes of each grade. Oedema is assessed in half, and a healthy-looking eye has it."""
    root, rows = tmp_path_factory.mktemp("sets") / "graded", []
    for at in range(20):
        grade = at % 5
        name = save(root / f"{at}.png", fundus(300 + at, grade)).name
        oedema = int(grade == 4 or at == 0) if at < 10 else ""
        rows.append((name, grade, oedema, 40 + 2 * at))
    return write_table(root / "labels.csv", "image,dr,dme,age", rows)


@pytest.fixture(scope="session")
def outlined(tmp_path_factory):
    """A set with masks and no other label."""
    root, rows = tmp_path_factory.mktemp("sets") / "outlined", []
    for at in range(4):
        photo = fundus(400 + at, 2)
        save(root / f"{at}.png", photo)
        save(root / "masks" / f"{at}.png", photo[..., 1] == 235)
        rows.append((f"./{at}.png", f"masks/{at}.png"))
    return write_table(root / "labels.csv", "image,mask_hard_exudates", rows)
