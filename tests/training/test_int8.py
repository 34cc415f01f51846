import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
from drawing import bscan, oct_folders
from lesions import photograph

import retifuse
from retifuse.datasets.dataset import Case
from retifuse.images.preprocess import preprocess
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.inference.predictions import Prediction
from retifuse.models.runtime import Runtime
from retifuse.presets import DR_GRADES
from retifuse.tasks import Thresholds
from retifuse.training import quantising
from retifuse.training.export import export_onnx


def largest_int8_weight(path):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return max(np.abs(one.astype(int)).max() for one in tensors if one.dtype == np.int8)


def test_int8_is_used_where_it_agrees_and_cannot_saturate_without_vnni(
    tiny_recipe, shell, tmp_path
):
    data = oct_folders(tmp_path / "data", patients=16)
    overrides = {
        "streams": 2 * [{"backbone": "test_resnet", "pretrained": False}],
        "training.epochs": 12,
        "trust.gate": False,
    }
    overrides |= {"split": {"train": 0.5, "val": 0.5, "test": 0}}
    run = retifuse.train(data, tmp_path / "run", recipe=tiny_recipe, overrides=overrides)
    assert "int8: int8 gave float32's label on 100.0% of 128" in shell("info", run.folder).out
    assert largest_int8_weight(run.model / "model.int8.onnx") == 64
    assert retifuse.load(run).predict(bscan(5, "DME"))[0].label == "DME"


class Pooled(torch.nn.Module):
    def __init__(self, last_width=40):
        super().__init__()
        self.backbone = timm.create_model(
            "convnext_atto",
            dims=(16, 40, 40, last_width),
            depths=(1, 1, 1, 1),
            ls_init_value=0.5,
            num_classes=8,
        )
        torch.nn.init.normal_(self.backbone.stages[2].blocks[0].mlp.fc1.bias)

    def forward(self, images):
        return self.backbone(images.permute(0, 3, 1, 2) / 255)


def test_a_convnexts_pointwise_layers_become_int8_matrix_products(tmp_path):
    torch.manual_seed(0)
    export_onnx(tmp_path / "model.onnx", Pooled().eval(), (64, 32, 3), ["logits"])
    quantising.quantise_dynamic(tmp_path)
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.int8.onnx").graph.node]
    assert (kinds.count("MatMulInteger"), kinds.count("Conv")) == (2 * 3, 4 + 4)
    assert largest_int8_weight(tmp_path / "model.int8.onnx") == 64
    pictures = np.random.default_rng(0).integers(256, size=(4, 64, 32, 3), dtype=np.uint8)
    full, small = (
        Runtime(tmp_path / name).run(pictures)["logits"]
        for name in ("model.onnx", "model.int8.onnx")
    )
    assert 0 < np.abs(full - small).max() < 0.05 * full.std()


def test_narrow_layers_can_stay_in_float(tmp_path):
    export_onnx(tmp_path / "model.onnx", Pooled(80).eval(), (64, 32, 3), ["logits"])
    quantising.quantise_dynamic(tmp_path, float_width=64)
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.int8.onnx").graph.node]
    assert kinds.count("MatMulInteger") == 2


def test_a_finished_model_with_masks_gets_int8_only_if_those_agree(
    lesion_run, tmp_path, monkeypatch
):
    folder, grades = shutil.copytree(lesion_run.model, tmp_path / "model"), np.arange(50) % 2 * 2
    settings, before = retifuse.info(folder).preprocessing, Runtime(folder / "model.onnx")
    pictures = np.stack(
        [preprocess(photograph(700 + at, g), settings) for at, g in enumerate(grades)]
    )
    for name in ("AGREEMENT", "ACTION_AGREEMENT"):  # so that the masks decide
        monkeypatch.setattr(quantising, name, 0.5)
    assert quantising.add_int8(folder, pictures, np.zeros(50, bool)).used
    assert retifuse.info(folder).int8.used
    assert Runtime(folder / "model.int8.onnx").output_shapes == before.output_shapes
    monkeypatch.setattr(quantising, "MAP_AGREEMENT", 1)
    assert "other masks" in quantising.add_int8(folder, pictures, np.zeros(50, bool)).reason
    assert not retifuse.info(folder).int8.used
    assert not (folder / "model.int8.onnx").exists()


def graded(no_dr, mild, moderate):
    task = DR_GRADES.model_copy(update={"thresholds": Thresholds(referable=0.4, clear=0.1)})
    result = task_result(task, np.array([no_dr, mild, moderate, 0, 0]))
    return with_results(Prediction(case=Case(name="")), [result])


@pytest.mark.parametrize(
    ("count", "full", "small", "is_sick", "refusal"),
    [
        (3, (0.6, 0.4, 0), (0.4, 0.6, 0), False, "label on 98.5%"),
        (5, (0.91, 0, 0.09), (0.89, 0, 0.11), False, "action on 97.5%"),
        (1, (0.89, 0, 0.11), (0.91, 0, 0.09), True, "cleared more"),
        (1, (0.59, 0, 0.41), (0.61, 0, 0.39), True, "referred fewer"),
        (1, (0.89, 0, 0.11), (0.91, 0, 0.09), False, None),
        (1, (0.9, 0, 0.1), (0.901, 0, 0.099), True, None),  # the picture that set the threshold
    ],
)
def test_int8_is_refused_for_other_labels_or_actions(count, full, small, is_sick, refusal):
    rest = (200 - count) * [graded(1, 0, 0)]
    rows = [count * [graded(*one)] + rest for one in (full, small)]
    result = quantising.compare_predictions(*rows, (np.arange(200) < count) & is_sick)
    assert result.used == (refusal is None)
    assert (refusal or "of 200") in result.reason


def test_too_few_validation_images_leave_a_model_in_float(oct_run):
    assert "takes 50 validation images" in retifuse.info(oct_run).int8.reason
    assert not (oct_run / "model" / "model.int8.onnx").exists()
