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
from retifuse.datasets.classes import DR_GRADES, FIRST_REFERABLE_GRADE
from retifuse.images.scan import Pixels
from retifuse.inference.folder import INT8_FILE, ONNX_FILE
from retifuse.inference.judging import decide, softmax
from retifuse.inference.manifest import Int8, Manifest
from retifuse.inference.runtime import INPUT_NAME, LOGITS, Runtime
from retifuse.training.feeding import Examples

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


def add_int8(folder: Path, manifest: Manifest, examples: Examples) -> Int8:
    if len(examples.val) < FEWEST_IMAGES:
        return Int8(reason=f"checking int8 takes {FEWEST_IMAGES} validation images")
    graph = onnx.load(folder / ONNX_FILE).graph
    operators = [node.op_type for node in graph.node]
    if 5 * operators.count("LayerNormalization") > operators.count("Conv"):
        return Int8(reason="int8 does not speed up a network with this many layer norms")
    random = np.random.default_rng(0)
    rows = random.permutation(examples.val)[:_MOST_IMAGES]
    pictures = [*examples.inputs[rows], *examples.inputs[rows][:, :, ::-1]]
    try:
        quantise(folder, examples.inputs[random.permutation(examples.train)[:_RANGE_IMAGES]])
        small = softmax(Runtime(folder / INT8_FILE).run(pictures)[LOGITS])
    except Exception as error:  # any timm network may come here, and float32 serves them all
        result = Int8(reason=f"ONNX Runtime could not make int8 of it ({type(error).__name__})")
    else:
        full = softmax(Runtime(folder / ONNX_FILE).run(pictures)[LOGITS])
        result = compare_answers(full, small, np.tile(examples.targets[rows], 2), manifest)
    if not result.used:
        (folder / INT8_FILE).unlink(missing_ok=True)
    return result


def compare_answers(full: Floats, small: Floats, truth: np.ndarray, manifest: Manifest) -> Int8:
    agreement = np.mean(decide(full, manifest.decision) == decide(small, manifest.decision))
    reason = f"int8 gave float32's label on {agreement:.1%} of {len(truth)} validation pictures"
    if agreement < AGREEMENT:
        return Int8(reason=f"{reason}, and {AGREEMENT:.0%} are needed")
    if manifest.classes == DR_GRADES and (sick := truth >= FIRST_REFERABLE_GRADE).any():
        before, after = (one[sick, FIRST_REFERABLE_GRADE:].sum(axis=1) for one in (full, small))
        threshold = min(0.5, np.quantile(before, 0.1))
        if np.sum(after >= threshold) < np.sum(before >= threshold):
            return Int8(reason=f"{reason}, but referred fewer eyes with referable DR")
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
