"""An int8 copy of the network, kept only where it answers like the original."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from retifuse.arrays import Floats
from retifuse.images.scan import Pixels
from retifuse.models.classifier import softmax
from retifuse.models.folder import INT8_FILE, ONNX_FILE
from retifuse.models.manifest import Int8, Manifest
from retifuse.models.runtime import INPUT_NAME, Runtime, logits_name
from retifuse.networks.heads import NO_LABEL
from retifuse.tasks import Task, classification_tasks
from retifuse.training.batches import TrainingData

AGREEMENT = 0.99
FEWEST_IMAGES = 50  # each is also tried mirrored
_MOST_IMAGES = 1000
_RANGE_IMAGES = 64
_OPERATORS = ["Conv", "Gemm", "Add", "Relu", "Concat", "MaxPool", "AveragePool"]


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, pictures: Pixels) -> None:
        self._batches = iter(np.array_split(pictures, -(-len(pictures) // 4)))

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({INPUT_NAME: batch} for batch in self._batches), None)


def add_int8(folder: Path, manifest: Manifest, data: TrainingData) -> Int8:
    if len(data.val) < FEWEST_IMAGES:
        return Int8(reason=f"checking int8 takes {FEWEST_IMAGES} validation images")
    if classification_tasks(manifest.tasks) != manifest.tasks:
        return Int8(reason="int8 is not checked for a segmentation task")
    graph = onnx.load(folder / ONNX_FILE).graph
    operators = [node.op_type for node in graph.node]
    if 5 * operators.count("LayerNormalization") > operators.count("Conv"):
        return Int8(reason="int8 does not speed up a network with this many layer norms")
    random = np.random.default_rng(0)
    rows = random.permutation(data.val)[:_MOST_IMAGES]
    pictures = [*data.inputs[rows], *data.inputs[rows][:, :, ::-1]]
    try:
        quantise(folder, data.inputs[random.permutation(data.train)[:_RANGE_IMAGES]])
        small = Runtime(folder / INT8_FILE).run(pictures)
    except Exception as error:  # any timm network may come here, and float32 serves them all
        result = Int8(reason=f"ONNX Runtime could not make int8 of it ({type(error).__name__})")
    else:
        full, truth = Runtime(folder / ONNX_FILE).run(pictures), np.tile(data.labels[rows].T, 2)
        results = [
            compare_predictions(softmax(full[name]), softmax(small[name]), truth[at], task)
            for at, task in enumerate(manifest.tasks)
            for name in [logits_name(at)]
        ]
        result = min(results, key=lambda one: one.used)
    if not result.used:
        (folder / INT8_FILE).unlink(missing_ok=True)
    return result


def compare_predictions(full: Floats, small: Floats, truth: np.ndarray, task: Task) -> Int8:
    agreement = np.mean(task.decide(full) == task.decide(small))
    reason = f"int8 gave float32's label on {agreement:.1%} of {len(truth)} validation pictures"
    if agreement < AGREEMENT:
        return Int8(reason=f"{reason}, and {AGREEMENT:.0%} are needed")
    if task.is_screening and (sick := task.is_referred[truth] & (truth != NO_LABEL)).any():
        before, after = task.risk(full[sick]), task.risk(small[sick])
        threshold = min(0.5, np.quantile(before, 0.1))
        if np.sum(after >= threshold) < np.sum(before >= threshold):
            return Int8(reason=f"{reason}, but referred fewer of the eyes that need it")
    return Int8(used=True, reason=reason)


def quantise(folder: Path, pictures: Pixels) -> None:
    """Weights get 7 bits, so that no sum saturates on a CPU without VNNI."""
    model = onnx.load(folder / ONNX_FILE)
    makers = {output: node.op_type for node in model.graph.node for output in node.output}
    dense = [node.name for node in model.graph.node if node.op_type in ("Gemm", "MatMul")]
    # Only a CNN's own additions; a transformer's carry values of too wide a range.
    in_float = [
        node.name
        for node in model.graph.node
        if node.op_type == "Add" and "Conv" not in map(makers.get, node.input)
    ]
    with _quietly(), tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, copy := Path(scratch, ONNX_FILE))
        quantization.quantize_static(
            copy,
            folder / INT8_FILE,
            _Batches(pictures),
            op_types_to_quantize=_OPERATORS,
            nodes_to_exclude=[*in_float, *dense[-1:]],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives its advice to the root logger, which would get a handler for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
