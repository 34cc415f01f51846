import csv
import re

import numpy as np
import pytest
import torch
from drawing import oct_folders

import retifuse
from retifuse import RetifuseError
from retifuse.comparison.cost import measure
from retifuse.comparison.scores import Truth, score_variants, vote
from retifuse.comparison.trials import Trials
from retifuse.comparison.variants import list_variants
from retifuse.networks.layers import MapAttention
from retifuse.presets import task_for
from retifuse.training.recipe import load_recipe

CNN = {"backbone": "test_resnet", "pretrained": False}
VIT = {"backbone": "small-vit", "size": 16, "vit": {"patch": 8, "depth": 1, "width": 8, "mlp": [8]}}
SMALL = {"streams": [CNN, VIT], "fusion.width": 8, "training.epochs": 2, "training.batch_size": 24}


def test_the_default_rows_are_those_of_the_papers_tables():
    recipe = load_recipe("conv-vit")
    variants = list_variants(recipe, recipe.streams, [0, 1])
    assert len({v.streams for v in variants if v.kind in ("full", "subset")}) == 7
    assert {(v.streams, v.fusion.method) for v in variants if v.kind == "attention"} == {
        *(((0,), "concat"), ((1,), "concat"), ((0, 1), "concat")),
        *(((0, 1, 2), "concat"), ((0, 1, 2), "sum")),
    }
    assert len({variant.name for variant in variants}) == 14


def test_a_majority_beats_one_sure_member_and_probabilities_break_ties():
    sure, mild = np.array([0.99, 0.01]), np.array([0.49, 0.51])
    assert vote([sure, mild, mild]).argmax() == 1
    assert vote([mild, sure]).argmax() == 0
    assert vote([sure, mild, mild]).sum() == pytest.approx(1)


def test_noise_is_no_win_and_pairing_finds_a_small_steady_gain():
    random, targets = np.random.default_rng(0), np.arange(400) % 2
    full = np.where(random.random(400) < 0.7, targets, 1 - targets)
    shuffled = np.where(random.permutation(full == targets), targets, 1 - targets)
    mended = full.copy()
    mended[np.flatnonzero(full != targets)[:10]] ^= 1
    truth = Truth(
        task=task_for(("A", "B")), targets=targets, groups=np.arange(400), merging=np.eye(2)
    )
    rows = score_variants(np.eye(2)[np.array([full, shuffled, mended, 1 - full])][:, None], truth)
    assert [row["verdict"] for row in rows] == [
        "reference",
        "no clear difference",
        "better",
        "worse",
    ]
    assert rows[2]["difference"] == pytest.approx(10 / 400)


def test_multiply_accumulates_include_attention():
    cost = measure(MapAttention(16, heads=2, head_width=4), torch.zeros(2, 16, 3, 3))
    assert cost.macs == 9 * 16 * 24 + 2 * 9 * 9 * 8 + 9 * 8 * 16


def test_a_comparison_resumes_and_reports(oct_data, tiny_recipe, tmp_path, monkeypatch):
    outside = oct_folders(tmp_path / "outside", patients=2, first=2000)
    merged = {"CNV": "AMD", "DRUSEN": "AMD"}
    options = {"recipe": tiny_recipe, "overrides": SMALL, "seeds": 2, "device": "cpu"}
    options |= {"external": outside, "external_map": merged}
    whole = retifuse.compare(oct_data, tmp_path / "whole", **options)
    keep, kept = Trials._save_probabilities, []

    def keep_and_stop(self, path, *arguments):
        keep(self, path, *arguments)
        kept.append(path.name)
        if len(kept) in (3, 8):
            raise KeyboardInterrupt

    monkeypatch.setattr(Trials, "_save_probabilities", keep_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            retifuse.compare(oct_data, tmp_path / "broken", **options)
    broken = retifuse.compare(oct_data, tmp_path / "broken", **options)
    assert len(kept) == len(set(kept)) == 2 * 7
    for key in ("macro_auc", "external_macro_auc"):
        assert [row[key] for row in broken.rows] == [row[key] for row in whole.rows]
    assert retifuse.compare(oct_data, tmp_path / "broken", **options) == broken
    with pytest.raises(RetifuseError, match=r"another run.*--external-map"):
        retifuse.compare(
            oct_data, tmp_path / "broken", **options | {"external_map": {"CNV": "DME"}}
        )

    with (tmp_path / "whole" / "comparison.csv").open() as file:
        rows = {row["variant"]: row for row in csv.DictReader(file)}
    assert len(rows) == 8
    assert {"recall_CNV", "external_recall_AMD", "seed_sd"} < rows["majority vote"].keys()
    singles = sum(int(rows[name]["macs"]) for name in ("test_resnet", "small-vit"))
    assert int(rows["majority vote"]["macs"]) == singles
    page = (tmp_path / "whole" / "report.html").read_text(encoding="utf-8")
    assert "streams were frozen" in page
    assert not re.search(r"(CNV|DME|DRUSEN|NORMAL)-\d", page)


def test_tuning_in_full_compares_with_and_without_the_lesion_evidence(
    lesion_data, lesion_recipe, shell, tmp_path
):
    command = ["compare", *lesion_data, "--recipe", lesion_recipe, "-o", tmp_path, "--epochs", 1]
    result = shell(*command, "--tune")
    assert result.status == 0
    assert re.search(r"The segmentation task .*: the model without it differs by", result.out)
    with (tmp_path / "comparison.csv").open() as file:
        rows = {row["kind"]: row for row in csv.DictReader(file)}
    assert rows["segmentation"]["variant"] == "test_resnet, without lesions"
    assert int(rows["segmentation"]["parameters"]) < int(rows["full"]["parameters"])
    assert "tuned in full" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "holds another run" in shell(*command).err
