import numpy as np
import onnx
from drawing import bscan, oct_folders

import retifuse
from retifuse.presets import DR_GRADES
from retifuse.training.quantising import compare_predictions


def test_int8_is_used_where_it_agrees_and_cannot_saturate_without_vnni(
    tiny_recipe, shell, tmp_path
):
    data = oct_folders(tmp_path / "data", patients=16)
    overrides = {
        "streams": 2 * [{"backbone": "test_resnet", "pretrained": False}],
        "training.epochs": 12,
    }
    overrides |= {"split": {"train": 0.5, "val": 0.5, "test": 0}}
    run = retifuse.train(data, tmp_path / "run", recipe=tiny_recipe, overrides=overrides)
    assert "int8: int8 gave float32's label on 100.0% of 128" in shell("info", run.folder).out
    tensors = map(
        onnx.numpy_helper.to_array, onnx.load(run.model / "model.int8.onnx").graph.initializer
    )
    assert max(np.abs(t.astype(int)).max() for t in tensors if t.dtype == np.int8) == 64
    assert retifuse.load(run).predict(bscan(5, "DME"))[0].label == "DME"


def test_int8_is_refused_for_other_labels_or_fewer_referrals():
    truth = np.arange(200) % 5
    full = np.eye(5)[truth]
    assert compare_predictions(full, full, truth, DR_GRADES).used
    for changed, reason in (([0, 1, 5], "99% are needed"), ([2], "referred fewer")):
        small = full.copy()
        small[changed] = np.eye(5)[1 - truth[changed] % 2]
        result = compare_predictions(full, small, truth, DR_GRADES)
        assert (result.used, reason in result.reason) == (False, True)


def test_too_few_validation_images_leave_a_model_in_float(oct_run):
    assert "takes 50 validation images" in retifuse.info(oct_run).int8.reason
    assert not (oct_run / "model" / "model.int8.onnx").exists()
