"""Models with known answers on drawn images. Making them needs no training."""

import shutil

from onnx_stubs import STORED, write_stub_model

from retifuse.models.folder import read_manifest, write_manifest
from retifuse.presets import DR_GRADES, binary_task
from retifuse.tasks import Task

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
stub (uint8[n, 128, 128, 3] images) => (float[n, 5] logits%s)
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
FURTHER_OUTPUTS = ", float[n, 2] logits_1, float[n, 1, 128, 128] maps"


def oct_model(folder):
    """A stored model, made sure of its answers."""
    shutil.copytree(STORED / "format-3" / "model", folder, dirs_exist_ok=True)
    manifest = read_manifest(folder)
    tasks = (manifest.tasks[0].model_copy(update={"temperature": 0.5}),)
    write_manifest(folder, manifest.model_copy(update={"tasks": tasks, "checks": ()}))
    return folder


def fundus_model(folder, tasks=(DR, binary_task("dme"), LESIONS)):  # noqa: B008
    (folder / "README.md").write_text(CARD)
    network = NETWORK % (FURTHER_OUTPUTS if LESIONS in tasks else "")
    return write_stub_model(folder, network, "format-3-fundus", tasks, size=128)
