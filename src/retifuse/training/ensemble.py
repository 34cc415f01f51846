"""The networks of all folds as one ONNX graph, so that an ensemble is a model like any other."""

import hashlib
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from retifuse.errors import RetifuseError
from retifuse.models.folder import (
    CLASSES_FILE,
    ONNX_FILE,
    WEIGHTS_FILE,
    read_manifest,
    write_manifest,
)
from retifuse.models.manifest import Int8, Manifest
from retifuse.models.runtime import FEATURES, INPUT_NAME
from retifuse.networks.network import Network
from retifuse.training.recipe import Recipe

_MOST_PARAMETERS = 500_000_000  # an ONNX file holds 2 GiB


def check_ensemble_size(network: Network, recipe: Recipe) -> None:
    own = sum(parameter.numel() for parameter in network.parameters())
    is_frozen = recipe.exported.training.tuning == "frozen"
    shared = is_frozen * sum(parameter.numel() for parameter in network.streams.parameters())
    if shared + (own - shared) * (recipe.split.folds or 0) > _MOST_PARAMETERS:
        raise RetifuseError(
            f"Take fewer folds, a smaller network, or --set training.tuning=frozen: an ensemble "
            f"may have {_MOST_PARAMETERS:,} parameters, and each of these networks has {own:,}."
        )


def write_ensemble(folder: Path, members: Sequence[Path], manifest: Manifest) -> None:
    """The first member supplies the embedding, its detector, and the weights for fine-tuning."""
    model = merge_graphs([member / ONNX_FILE for member in members])
    onnx.save(model, folder / ONNX_FILE)
    for name in (WEIGHTS_FILE, CLASSES_FILE):
        if (members[0] / name).exists():
            shutil.copyfile(members[0] / name, folder / name)
    changes = {
        "parameters": sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        "checks": read_manifest(members[0]).checks,
        "int8": Int8(reason="an ensemble has learnt from every image that could check int8"),
    }
    write_manifest(folder, manifest.model_copy(update=changes))


def merge_graphs(paths: Sequence[Path]) -> onnx.ModelProto:
    """Each output is the members' mean, except the embedding.

    A value is named by a digest of what makes it, so a frozen stream is stored and run only once.
    """
    tensors, nodes, members = dict[str, onnx.TensorProto](), dict[str, onnx.NodeProto](), []
    for path in paths:
        model, names = onnx.load(path), {INPUT_NAME: INPUT_NAME, "": ""}
        for tensor in model.graph.initializer:
            own, tensor.name = tensor.name, ""
            names[own] = tensor.name = _digest(tensor.SerializeToString())
            tensors.setdefault(tensor.name, tensor)
        for node in model.graph.node:
            outputs, inputs = list(node.output), [names[name] for name in node.input]
            node.name, node.input[:], node.output[:] = "", inputs, [""] * len(outputs)
            node.name = _digest(node.SerializeToString())
            node.output[:] = [name and f"{node.name}.{at}" for at, name in enumerate(outputs)]
            names.update(zip(outputs, node.output, strict=True))
            nodes.setdefault(node.name, node)
        members.append(names)
    means = [
        helper.make_node("Mean", [names[output.name] for names in sources], [output.name])
        for output in model.graph.output
        for sources in [members[:1] if output.name == FEATURES else members]
    ]
    graph = helper.make_graph(
        [*nodes.values(), *means],
        "ensemble",
        model.graph.input,
        model.graph.output,
        list(tensors.values()),
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
