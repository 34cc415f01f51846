"""Model folders with a network that is written by hand, so that its answers are known."""

from pathlib import Path

import pytest

from retifuse.models.folder import read_manifest, write_manifest

STORED = Path(__file__).parent / "stored"


def write_stub_model(folder, network, stored, tasks, *, streams=1, **preprocessing):
    """Write `network`, in ONNX's text format, with the manifest of the model named `stored`."""
    onnx = pytest.importorskip("onnx", reason="needs the train extra")
    header = '<ir_version: 10, opset_import: ["": 18]>'
    onnx.save(onnx.parser.parse_model(header + network), folder / "model.onnx")
    manifest = read_manifest(STORED / stored / "model")
    manifest.provenance.recipe["streams"] *= streams
    settings = manifest.preprocessing.model_copy(update=preprocessing)
    changes = {"tasks": tasks, "checks": (), "preprocessing": settings}
    write_manifest(folder, manifest.model_copy(update=changes))
    return folder
