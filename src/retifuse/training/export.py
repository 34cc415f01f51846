"""Writing a trained network as a model folder."""

import logging
import shutil
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retifuse import __version__
from retifuse.errors import RetifuseError
from retifuse.inference.cloud import Cloud
from retifuse.inference.folder import CLASSES_FILE, ONNX_FILE, WEIGHTS_FILE, write_manifest
from retifuse.inference.judging import softmax
from retifuse.inference.manifest import Manifest
from retifuse.inference.runtime import (
    FEATURES,
    INPUT_NAME,
    LOGITS,
    STREAM_LOGITS,
    Runtime,
    network_file,
)
from retifuse.networks.network import Network
from retifuse.training.checkpoints import save_weights
from retifuse.training.feeding import Examples
from retifuse.training.quantising import add_int8

_TOLERANCE = 1e-3  # in probability
_TYPICAL_PER_CLASS = 200
_FEWEST_FOR_A_CENTRE = 3


class _Exported(nn.Module):
    """The network with the further outputs that trust and heat maps need."""

    def __init__(self, network: Network, typical: Tensor) -> None:
        super().__init__()
        self.network = network
        self.names = [LOGITS, FEATURES]
        if len(network.widths) > 1:
            self.names.append(STREAM_LOGITS)
            owners = torch.repeat_interleave(torch.tensor(network.widths))
            # A stream that is left out gives the features of the average image.
            self.kept = (owners == torch.arange(len(network.widths))[:, None]).float()
            self.filler = network.streams(typical).mean(0) * (1 - self.kept)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        streams, fusion, head = self.network.streams(images), self.network.fusion, self.network.head
        if STREAM_LOGITS not in self.names:
            features = head[:-1](fusion(streams))
            return head[-1](features), features
        cases = torch.cat([streams[:, None], streams[:, None] * self.kept + self.filler], dim=1)
        features = head[:-1](fusion(cases.flatten(0, 1))).unflatten(0, (-1, cases.shape[1]))
        logits = head[-1](features)
        return logits[:, 0], features[:, 0], logits[:, 1:]


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "timm", "onnx")} | {"retifuse": __version__}


@torch.no_grad()
def export_model(folder: Path, network: Network, manifest: Manifest, examples: Examples) -> None:
    """Raises unless ONNX Runtime agrees with PyTorch."""
    network.cpu().eval()
    network.to(memory_format=torch.contiguous_format)
    save_weights(folder / WEIGHTS_FILE, network)
    shuffled = np.random.default_rng(0).permutation(examples.train)
    exported = _Exported(network, torch.from_numpy(examples.inputs[shuffled[:32]])).eval()
    export_onnx(folder / ONNX_FILE, exported, manifest.preprocessing.shape, exported.names)
    shutil.copymode(folder / ONNX_FILE, folder / WEIGHTS_FILE)  # safetensors saves privately

    runtime, pictures = Runtime(folder / ONNX_FILE), examples.inputs[examples.val[:5]]
    original = network(torch.from_numpy(pictures)).numpy()
    gap = np.abs(softmax(runtime.run(pictures)[LOGITS]) - softmax(original)).max()
    if not gap <= _TOLERANCE:
        raise RetifuseError(
            f"The exported network differs from the trained one by {gap:.2g} in probability. "
            "Upgrade torch and onnxruntime and repeat the command; the training is kept."
        )
    manifest = manifest.model_copy(update={"int8": add_int8(folder, manifest, examples)})
    if manifest.int8.used:
        runtime = Runtime(folder / network_file(manifest))
    by_class = [shuffled[examples.targets[shuffled] == at] for at in range(len(examples.classes))]
    # The centre of one or two images would be a record of those images.
    if min(map(len, by_class)) >= _FEWEST_FOR_A_CENTRE:
        rows = np.concatenate([own[:_TYPICAL_PER_CLASS] for own in by_class])
        features = runtime.run([examples.inputs[row] for row in rows])[FEATURES]
        Cloud.fit(features, examples.targets[rows]).save(folder / CLASSES_FILE)
        manifest = manifest.model_copy(update={"checks": ("classes",)})
    write_manifest(folder, manifest)


def export_onnx(
    path: Path, network: nn.Module, shape: tuple[int, int, int], outputs: Sequence[str]
) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program: Any = torch.onnx.export(
            network,
            (torch.zeros(2, *shape, dtype=torch.uint8),),
            input_names=[INPUT_NAME],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)
