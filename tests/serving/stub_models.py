"""Models with known answers on drawn images. Making them needs no training."""

import shutil
from pathlib import Path

import pytest

from retifuse.models.folder import read_manifest, write_manifest
from retifuse.presets import DR_GRADES, binary_task
from retifuse.tasks import Task

STORED = Path(__file__).parents[1] / "stored"
DR = DR_GRADES.model_copy(update={"decision": "median"})
LESIONS = Task(name="lesions", kind="segmentation", classes=("hard_exudates",))
CARD = """# Stub

Counts yellow spots. <script>alert(1)</script> [A link](javascript:alert(1))

## Figures

| Set | Kappa |
|---|---|
| Drawn | none |

## Limits

- It knows **only drawings**.
"""
# The grade follows from the share of the retina that is yellow. Oedema comes with PDR.
NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
stub (uint8[n, 128, 128, 3] images)
    => (float[n, 5] logits, float[n, 2] logits_1, float[n, 1, 128, 128] maps)
<float[3, 1] yellow = {0, 0.25, -0.25}, float least = {25}, int64[2] axes = {2, 3},
 float[1, 5] shares = {0, 0.024, 0.047, 0.068, 0.09}, float sharpness = {-20000},
 float[1, 2] slopes = {0, 400}, float[1, 2] offsets = {0, 31.5}>
{
    pixels = Cast<to = 1>(images)
    yellowness = MatMul(pixels, yellow)
    excess = Sub(yellowness, least)
    maps = Transpose<perm = [0, 3, 1, 2]>(excess)
    found = Sigmoid(maps)
    share = ReduceMean<keepdims = 0>(found, axes)
    distance = Sub(share, shares)
    square = Mul(distance, distance)
    logits = Mul(square, sharpness)
    scaled = Mul(share, slopes)
    logits_1 = Sub(scaled, offsets)
}
"""


def oct_model(folder):
    """A stored model, made sure of its answers."""
    shutil.copytree(STORED / "format-3" / "model", folder, dirs_exist_ok=True)
    manifest = read_manifest(folder)
    tasks = (manifest.tasks[0].model_copy(update={"temperature": 0.5}),)
    write_manifest(folder, manifest.model_copy(update={"tasks": tasks, "checks": ()}))
    return folder


def fundus_model(folder, tasks=(DR, binary_task("dme"), LESIONS)):  # noqa: B008
    onnx = pytest.importorskip("onnx", reason="needs the train extra")
    network = onnx.parser.parse_model(NETWORK)
    if LESIONS not in tasks:
        del network.graph.output[1:]
    onnx.save(network, folder / "model.onnx")
    (folder / "README.md").write_text(CARD)
    manifest = read_manifest(STORED / "format-3-fundus" / "model")
    preprocessing = manifest.preprocessing.model_copy(update={"size": 128})
    changes = {"tasks": tasks, "checks": (), "preprocessing": preprocessing}
    write_manifest(folder, manifest.model_copy(update=changes))
    return folder
