"""Writing the model folder."""

import logging
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from retifuse.errors import RetifuseError
from retifuse.files import PARTIAL_SUFFIX, write_json
from retifuse.images.scan import Pixels
from retifuse.inference.manifest import MANIFEST_FILE, ONNX_FILE, WEIGHTS_FILE, Manifest
from retifuse.inference.runtime import INPUT_NAME, OUTPUT_NAME, Runtime
from retifuse.training.checkpoints import save_weights

_TOLERANCE = 1e-3  # in probability


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("retifuse", "torch", "timm", "onnx")}


def export_model(folder: Path, network: nn.Module, manifest: Manifest, examples: Pixels) -> None:
    """The folder appears whole, and only after ONNX Runtime has agreed with PyTorch."""
    scratch = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    network.cpu().eval()
    network.to(memory_format=torch.contiguous_format)
    save_weights(scratch / WEIGHTS_FILE, network)
    _export_onnx(scratch / ONNX_FILE, network, manifest.preprocessing.shape)
    shutil.copymode(scratch / ONNX_FILE, scratch / WEIGHTS_FILE)  # safetensors saves privately

    exported = torch.from_numpy(Runtime(scratch / ONNX_FILE).logits(examples)).softmax(1)
    with torch.no_grad():
        original = network(torch.from_numpy(examples)).softmax(1)
    if not np.allclose(exported, original, atol=_TOLERANCE):
        raise RetifuseError(
            f"The exported network differs from the trained one by "
            f"{(exported - original).abs().max():.2g} in probability. Upgrade torch and "
            "onnxruntime and repeat the command; the training is kept."
        )
    write_json(scratch / MANIFEST_FILE, manifest.model_dump(mode="json"))
    scratch.rename(folder)


def _export_onnx(path: Path, network: nn.Module, shape: tuple[int, int, int]) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program: Any = torch.onnx.export(
            network,
            (torch.zeros(2, *shape, dtype=torch.uint8),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)
