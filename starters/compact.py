"""Weights in half precision, stored once. ONNX Runtime widens them when it loads the network."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

SMALLEST = 1024  # values; smaller tensors stay as they are


def halve(graph_file, weights_file=None):
    """Given `weights_file`, the graph points into it wherever it holds the same tensor."""
    full, places = _halve_weights(weights_file) if weights_file else ({}, {})
    model, casts = onnx.load(graph_file), []
    for tensor in model.graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype != np.float32 or values.size < SMALLEST:
            continue
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
        casts.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
        key = name.removeprefix("network.")
        if key in full and np.array_equal(full[key], values):
            onnx.external_data_helper.set_external_data(tensor, weights_file.name, *places[key])
            tensor.ClearField("raw_data")
    nodes = [*casts, *model.graph.node]
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    graph_file.write_bytes(model.SerializeToString())


def _halve_weights(path):
    """The tensors as they were, and the offset and length of each in the new file."""
    full = {name: values.copy() for name, values in load_file(path).items()}
    is_large = {name: v.dtype == np.float32 and v.size >= SMALLEST for name, v in full.items()}
    save_file({n: v.astype(np.float16) if is_large[n] else v for n, v in full.items()}, path)
    path.chmod(0o644)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    spans = {name: entry["data_offsets"] for name, entry in json.loads(content[8:start]).items()}
    return full, {name: (start + low, high - low) for name, (low, high) in spans.items()}
