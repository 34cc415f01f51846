"""Writing a trained network as a model folder."""

import logging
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
from retifuse.models.classifier import softmax
from retifuse.models.folder import CLASSES_FILE, ONNX_FILE, WEIGHTS_FILE, write_manifest
from retifuse.models.manifest import Manifest
from retifuse.models.ood import MahalanobisDetector
from retifuse.models.runtime import (
    CLASS_MAPS,
    FEATURES,
    INPUT_NAME,
    MAPS,
    STREAM_LOGITS,
    Runtime,
    logits_name,
)
from retifuse.networks.activation_maps import has_class_maps, with_class_maps
from retifuse.networks.network import Network
from retifuse.training.batches import TrainingData
from retifuse.training.checkpoints import save_weights

_TOLERANCE = 1e-3  # in probability
_TYPICAL_PER_CLASS = 200
_FEWEST_FOR_A_CENTRE = 3


class _Exported(nn.Module):
    """The network with the further outputs that trust and heat maps need."""

    def __init__(self, network: Network, typical: Tensor) -> None:
        super().__init__()
        self.network = network
        self.names = [*map(logits_name, range(len(network.heads))), FEATURES]
        self.names += [MAPS] * bool(network.segmentation)
        self.names += [CLASS_MAPS] * has_class_maps(network, typical[:2])
        if len(network.widths) > 1:
            self.names.append(STREAM_LOGITS)
            owners = torch.repeat_interleave(torch.tensor(network.widths))
            # A stream that is left out gives the features of the average image.
            self.kept = (owners == torch.arange(len(network.widths))[:, None]).float()
            self.filler = network.streams(typical).mean(0) * (1 - self.kept)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if CLASS_MAPS in self.names:
            return with_class_maps(self.network, images)
        features, local = self.network.encode(images)
        logits, embedding, maps = self.network.classify(features, local)
        outputs = [*logits, embedding, *([] if maps is None else [maps])]
        if STREAM_LOGITS in self.names:
            count = len(self.kept)
            alone = (features[:, None] * self.kept + self.filler).flatten(0, 1)
            repeated = local and (local[0], local[1].repeat_interleave(count, dim=0))
            main = self.network.classify(alone, repeated).logits[0]
            outputs.append(torch.unflatten(main, 0, (-1, count)))
        return tuple(outputs)


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "timm", "onnx")} | {"retifuse": __version__}


@torch.no_grad()
def export_model(folder: Path, network: Network, manifest: Manifest, data: TrainingData) -> None:
    """Raises unless ONNX Runtime agrees with PyTorch."""
    network.cpu().eval()
    network.to(memory_format=torch.contiguous_format)
    save_weights(folder / WEIGHTS_FILE, network)
    shuffled = np.random.default_rng(0).permutation(data.train)
    exported = _Exported(network, torch.from_numpy(data.inputs[shuffled[:32]])).eval()
    export_onnx(folder / ONNX_FILE, exported, manifest.preprocessing.shape, exported.names)

    runtime, pictures = Runtime(folder / ONNX_FILE), data.inputs[data.val[:5]]
    outputs, originals = runtime.run(pictures), network(torch.from_numpy(pictures)).logits
    gap = np.max(
        [
            np.abs(softmax(outputs[logits_name(at)]) - softmax(logits.numpy())).max()
            for at, logits in enumerate(originals)
        ]
    )
    if not gap <= _TOLERANCE:
        raise RetifuseError(
            f"The exported network differs from the trained one by {gap:.2g} in probability. "
            "Upgrade torch and onnxruntime and repeat the command; the training is kept."
        )
    labels = data.labels[:, 0]
    by_class = [shuffled[labels[shuffled] == at] for at in range(len(manifest.classes))]
    # The centre of one or two images would be a record of those images.
    if min(map(len, by_class)) >= _FEWEST_FOR_A_CENTRE:
        rows = np.concatenate([own[:_TYPICAL_PER_CLASS] for own in by_class])
        features = runtime.run([data.inputs[row] for row in rows], [FEATURES])[FEATURES]
        MahalanobisDetector.fit(features, labels[rows]).save(folder / CLASSES_FILE)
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
