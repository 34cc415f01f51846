import os
import sys
from dataclasses import dataclass
from pathlib import Path

import drawing
import pytest
from hypothesis import settings

import retifuse
from retifuse.cli.main import main
from retifuse.progress import log

os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes share the cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

TINY_RECIPE = """
[preprocessing]
modality = "oct"
size = 32

[[streams]]
backbone = "small-vit"
vit = { patch = 8, width = 16, depth = 1, heads = 2, head_width = 8, block_mlp = 16, mlp = [32] }

[split]
train = 0.6
val = 0.2
test = 0.2

[training]
epochs = 40
batch_size = 8
learning_rate = 0.003
flips = ["horizontal"]
"""


def pytest_collection_modifyitems(items):
    """The manual's examples take the longest, so they start first."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real images in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    pytest.importorskip("torch", reason="needs the train extra")
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def oct_data(tmp_path_factory):
    return drawing.oct_folders(tmp_path_factory.mktemp("oct"), patients=10)


@pytest.fixture(scope="session")
def oct_run(tmp_path_factory, oct_data, tiny_recipe):
    return retifuse.train(oct_data, tmp_path_factory.mktemp("oct-run"), recipe=tiny_recipe).folder


@pytest.fixture(scope="session")
def oct_model(oct_run):
    return retifuse.load(oct_run)


@pytest.fixture(scope="session")
def dr_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("dr")
    rows = []
    for number in range(60):
        drawing.save(root / "images" / f"{number:03}.png", drawing.fundus(number, number % 5))
        rows.append((f"{number:03}", number % 5, ("train", "train", "val", "test")[number % 4]))
    return drawing.write_table(root / "labels.csv", "image,label,split", rows)


@pytest.fixture(scope="session")
def dr_run(tmp_path_factory, dr_data, tiny_recipe):
    overrides = {"preprocessing.modality": "fundus", "preprocessing.clahe": {"tiles": 2}}
    folder = tmp_path_factory.mktemp("dr-run")
    return retifuse.train(dr_data, folder, recipe=tiny_recipe, overrides=overrides).folder


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def shell(monkeypatch, capsys):
    """Runs the command as its entry point does."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["retifuse", *map(str, arguments)])
        monkeypatch.setattr(log, "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code, *capsys.readouterr())

    return run
