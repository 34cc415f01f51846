import onnxruntime
import pytest

from retifuse.models import runtime
from retifuse.models.folder import INT8_FILE
from retifuse.models.manifest import Int8


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_that_is_listed_but_does_not_load_is_not_tuned_for(oct_model, monkeypatch):
    if len(runtime._providers()) > 1:
        pytest.skip("needs a machine without a GPU")
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    monkeypatch.setattr(runtime, "_providers", runtime._providers.__wrapped__)
    manifest = oct_model.manifest.model_copy(update={"int8": Int8(used=True)})
    assert runtime.network_file(manifest) == INT8_FILE
    reopened = runtime.Runtime(oct_model.folder / "model.onnx")
    assert reopened.batch_size == oct_model.runtime.batch_size


@pytest.mark.parametrize(
    ("nodes", "share"),
    [
        ([{"CPU": 8, "GPU": 1}, {"CPU": 16}], 0),
        ([{"CPU": 8, "GPU": 1}, {"CPU": 4, "GPU": 1}, {"memory": 1}], 0.12),
        ([{"CPU": 2, "GPU": 4}], 1),
    ],
)
def test_workers_ask_for_a_gpu_only_if_no_node_would_idle(nodes, share):
    pytest.importorskip("ray", reason="needs the cluster extra")
    from retifuse.inference.cluster import gpu_share

    assert gpu_share(nodes) == share
