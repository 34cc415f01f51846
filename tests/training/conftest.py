from importlib.util import find_spec

import pytest
from drawing import save, write_table
from lesions import LESION_RECIPE, exudate_mask, photograph

import retifuse

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="session")
def lesion_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "lesions.toml"
    path.write_text(LESION_RECIPE)
    return path


@pytest.fixture(scope="session")
def lesion_data(tmp_path_factory):
    """One set has grades and some masks. The other has a further finding, and only some grades."""
    root, tables = tmp_path_factory.mktemp("sets"), {"masked": [], "scarred": []}
    for number in range(96):
        name, grade = "masked" if number < 48 else "scarred", number % 3
        has_scar = name == "scarred" and number % 2
        save(root / name / f"{number}.png", photo := photograph(number, grade, has_scar))
        if name == "scarred":
            cells = "" if number % 8 < 2 else f"R{grade}", "yes" if has_scar else "no"
        elif number % 4:
            mask = save(root / name / "masks" / f"m{number}.png", exudate_mask(photo))
            cells = f"R{grade}", f"masks/{mask.name}"
        else:
            cells = f"R{grade}", ""
        tables[name].append((f"{number}.png", *cells))
    return [
        write_table(root / name / "labels.csv", f"image,grade,{column}", tables[name])
        for name, column in (("masked", "mask_exudates"), ("scarred", "scar"))
    ]


@pytest.fixture(scope="session")
def lesion_run(tmp_path_factory, lesion_data, lesion_recipe):
    return retifuse.train(lesion_data, tmp_path_factory.mktemp("lesion-run"), recipe=lesion_recipe)
