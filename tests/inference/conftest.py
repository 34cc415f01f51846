"""Networks written by hand, so that their right answers are known exactly."""

import pytest
from onnx_stubs import write_stub_model

from retifuse.presets import DR_GRADES, OCT_CLASSES, binary_task
from retifuse.tasks import Task

# Yellow pixels are exudates, and the grade is NO_DR or PDR by their share.
LESIONS = """
stub (uint8[n, 128, 128, 3] images) => (float[n, 5] logits, float[n, 1, 128, 128] maps)
<float[3, 1] yellow = {0, 0.25, -0.25}, float least = {25}, int64[2] axes = {2, 3},
 float[1, 5] slopes = {0, 0, 0, 0, 2000}, float[1, 5] offsets = {9, 0, 0, 0, 0}> {
    pixels = Cast<to = 1>(images)
    yellowness = MatMul(pixels, yellow)
    excess = Sub(yellowness, least)
    maps = Transpose<perm = [0, 3, 1, 2]>(excess)
    found = Sigmoid(maps)
    share = ReduceMean<keepdims = 0>(found, axes)
    scaled = Mul(share, slopes)
    logits = Add(scaled, offsets)
}"""
# `cells` holds how much of each cell is brighter than any drawn layer, and `bright` their mean.
BRIGHT_CELLS = """
    pixels = Cast<to = 1>(images)
    first = Transpose<perm = [0, 3, 1, 2]>(pixels)
    excess = Sub(first, least)
    found = Relu(excess)
    cells = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(found)
    bright = ReduceMean<keepdims = 0>(cells, axes)
"""
# A bright spot is the further finding, and leaves the main label NORMAL.
CLASS_MAPS = f"""
stub (uint8[n, 96, 96, 1] images)
    => (float[n, 4] logits, float[n, 2] logits_1, float[n, 6, 12, 12] class_maps)
<float least = {{235}}, int64[2] axes = {{2, 3}}, int64[2] sizes = {{4, 2}},
 float[6, 1, 1] slopes = {{0, 0, 0, 0, 0, 100}}, float[6, 1, 1] offsets = {{0, 0, 0, 9, 5, 0}}> {{
    {BRIGHT_CELLS}
    scaled = Mul(cells, slopes)
    class_maps = Add(scaled, offsets)
    means = ReduceMean<keepdims = 0>(class_maps, axes)
    logits, logits_1 = Split<axis = 1>(means, sizes)
}}"""
# The first stream calls a bright spot DME. The second sees nothing.
FUSED = f"""
stub (uint8[n, 96, 96, 1] images) => (float[n, 4] logits, float[n, 2, 4] stream_logits)
<float least = {{235}}, int64[2] axes = {{2, 3}}, int64[1] one = {{1}},
 float[1, 4] slopes = {{0, 100, 0, 0}}, float[2, 1] sight = {{1, 0}}> {{
    {BRIGHT_CELLS}
    logits = Mul(bright, slopes)
    stacked = Unsqueeze(logits, one)
    stream_logits = Mul(stacked, sight)
}}"""


@pytest.fixture(scope="session")
def stub_model(tmp_path_factory):
    def build(network, stored, size, tasks, streams=1):
        folder = tmp_path_factory.mktemp("stub")
        return write_stub_model(
            folder, network, stored, tasks, streams=streams, size=size, normalise=False
        )

    return build


@pytest.fixture(scope="session")
def lesion_model(stub_model):
    lesions = Task(name="lesions", kind="segmentation", classes=("hard_exudates",))
    return stub_model(LESIONS, "format-3-fundus", 128, (DR_GRADES, lesions))


@pytest.fixture(scope="session")
def mapping_model(stub_model):
    return stub_model(CLASS_MAPS, "format-3", 96, (OCT_CLASSES, binary_task("other_disease")))


@pytest.fixture(scope="session")
def fused_model(stub_model):
    return stub_model(FUSED, "format-3", 96, (OCT_CLASSES,), streams=2)
