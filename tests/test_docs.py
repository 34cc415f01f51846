"""The manual's examples run as written, on drawn images, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
import typer
from drawing import oct_folders, write_table

from retifuse.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/README.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    timm = pytest.importorskip("timm", reason="needs the train extra")
    try:
        timm.create_model("convnext_atto.d2_in1k", pretrained=True)
    except Exception:
        pytest.skip("needs the model hub")
    root = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", root / "examples")
    oct_folders(root / "data", patients=5, scans=1)
    scans = sorted(oct_folders(root / "scans", patients=6, first=1000, scans=1).glob("*/*"))
    rows = [
        (path.relative_to(root), path.parent.name, "AB"[at % 2]) for at, path in enumerate(scans)
    ]
    write_table(root / "clinic.csv", "image,label,site", rows)
    book = openpyxl.Workbook()
    for line in (["Macula clinic, 2026"], [], ["Hospital No", "Photo", "Diagnosis"]):
        book.active.append(line)
    for at, path in enumerate(sorted(root.glob("data/*/*"))):
        book.active.append([f"H{at}", path.stem, path.parent.name.title()])
    book.save(root / "ours.xlsx")
    return root


def test_the_examples_run(folder, shell, monkeypatch):
    monkeypatch.chdir(folder)
    ran = 0
    for page in sorted(PAGES, key=lambda page: page.name != "train.md"):  # it makes runs/oct
        for line in "".join(blocks(page, "sh")).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            result = shell(*arguments)
            assert (program, result.status) == ("retifuse", 0), f"{line}\n{result.err}"
            ran += 1
        for code in blocks(page, "python"):
            exec(code, {})
    assert ran >= 10


def test_the_commands_that_cannot_run_here_have_valid_options():
    text = "".join(block for page in PAGES for block in blocks(page, "console"))
    lines = re.findall(r"^retifuse (.*)", text.replace("\\\n", ""), re.M)
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert len(lines) >= 10


def test_the_example_recipes_are_valid(tmp_path):
    from retifuse.training.recipe import load_recipe

    (text,) = blocks(ROOT / "docs" / "recipes.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    assert load_recipe(tmp_path / "example.toml").student


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
