"""An int8 copy of the network, kept only where it answers like the original."""

import copy
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization

from retifuse.arrays import Mask
from retifuse.datasets.dataset import Case
from retifuse.images.scan import Pixels
from retifuse.inference.postprocessing import postprocess
from retifuse.inference.predictions import Prediction
from retifuse.models.classifier import Classifier
from retifuse.models.folder import INT8_FILE, ONNX_FILE, read_manifest, write_manifest
from retifuse.models.input_check import Verdict
from retifuse.models.manifest import Int8
from retifuse.models.runtime import INPUT_NAME, LIGHT_BYTES, Runtime
from retifuse.progress import track

AGREEMENT = 0.99  # on each task's label
ACTION_AGREEMENT = 0.98  # lower, as an action has two thresholds for each task
MAP_AGREEMENT = 0.9  # the Dice score of the two networks' masks
FURTHER_MISSES = 0.005  # of the pictures to refer: those at a threshold fall to either side
FEWEST_IMAGES, MOST_IMAGES = 50, 1000
_FEW_IMAGES = 200  # so few are also tried mirrored
_RANGE_IMAGES = 64
_OPERATORS = ["Conv", "Gemm", "Add", "Relu", "Concat", "MaxPool", "AveragePool"]
# Narrow layers lose most by rounding. Those of at most this many channels stay in float: first
# the smallest number, and the next ones if that network fails the check.
_FLOAT_WIDTHS = (32, 64, 128)


def add_int8(folder: Path, pictures: Pixels, to_refer: Mask) -> Int8:
    """Give a calibrated model an int8 network if that passes the check; the manifest says which.

    `pictures` are preprocessed validation images, and `to_refer` marks those that need referral.
    """
    manifest = read_manifest(folder).model_copy(update={"int8": Int8()})
    (folder / INT8_FILE).unlink(missing_ok=True)
    write_manifest(folder, manifest)
    for result in _attempts(folder, pictures, to_refer):
        if result.used:
            break
    else:
        (folder / INT8_FILE).unlink(missing_ok=True)
    write_manifest(folder, manifest.model_copy(update={"int8": result}))
    return result


def _attempts(folder: Path, pictures: Pixels, to_refer: Mask) -> Iterator[Int8]:
    """Write ever more precise int8 networks, and yield the verdict on each."""
    if len(pictures) < FEWEST_IMAGES:
        yield Int8(reason=f"checking int8 takes {FEWEST_IMAGES} validation images")
        return
    full, graph = Classifier(folder), onnx.load(folder / ONNX_FILE, load_external_data=False).graph
    operators = [node.op_type for node in graph.node]
    # Fixed ranges speed up plain CNNs, but not ConvNeXts and transformers.
    is_dynamic = 5 * operators.count("LayerNormalization") > operators.count("Conv")
    # A heavy network runs in batches, and one picture would then set the ranges of another.
    too_heavy = Int8(reason="the network is too large for dynamic int8")
    if is_dynamic and full.manifest.parameters >= LIGHT_BYTES:
        yield too_heavy
        return
    views = [*pictures, *(pictures[:, :, ::-1] if len(pictures) < _FEW_IMAGES else ())]
    small, expected = copy.copy(full), _answers(full, views)
    for width in _FLOAT_WIDTHS if is_dynamic else _FLOAT_WIDTHS[:1]:
        try:
            with _quietly():
                quantise_dynamic(folder, width) if is_dynamic else quantise_static(folder, pictures)
            small.runtime = Runtime(folder / INT8_FILE)
        except Exception as error:  # any timm network may come here, and float32 serves them all
            yield Int8(reason=f"ONNX Runtime could not make int8 of it ({type(error).__name__})")
            return
        if is_dynamic and not small.runtime.is_light:
            yield too_heavy
            return
        yield _verdict(expected, _answers(small, views), np.resize(to_refer, len(views)))


class _Answers(NamedTuple):
    rows: list[Prediction]
    masks: list[NDArray[np.uint8]]  # packed into bits


def _answers(model: Classifier, pictures: Sequence[Pixels]) -> _Answers:
    answers, row = _Answers([], []), Prediction(case=Case(name=""))
    starts = range(0, len(pictures), step := model.runtime.batch_size)
    for start in track(starts, "Checking int8", len(starts)):
        for outputs in model.run(pictures[start : start + step]):
            answers.rows.append(postprocess(model, row, Verdict(), outputs))
            answers.masks.append(np.packbits(False if outputs.maps is None else outputs.maps > 0))
    return answers


def _verdict(full: _Answers, small: _Answers, to_refer: Mask) -> Int8:
    result, masks = compare_predictions(full.rows, small.rows, to_refer), (full.masks, small.masks)
    overlap, area = (np.bitwise_count(bits).sum() for bits in (np.bitwise_and(*masks), masks))
    if result.used and 2 * overlap < MAP_AGREEMENT * area:
        return Int8(reason=f"{result.reason}, but other masks (Dice {2 * overlap / area:.2f})")
    return result


def compare_predictions(
    full: Sequence[Prediction], small: Sequence[Prediction], to_refer: Mask
) -> Int8:
    pairs = list(zip(full, small, strict=True))
    labels = min(
        np.mean([one.results[task].label == other.results[task].label for one, other in pairs])
        for task in full[0].results
    )
    before, after = (np.array([str(row.action) for row in rows]) for rows in (full, small))
    actions = np.mean(before == after)
    reason = (
        f"int8 gave float32's label on {labels:.1%} of {len(pairs)} validation pictures, "
        f"and its action on {actions:.1%}"
    )
    if labels < AGREEMENT or actions < ACTION_AGREEMENT:
        return Int8(reason=f"{reason}; {AGREEMENT:.0%} and {ACTION_AGREEMENT:.0%} are needed")
    counts = to_refer & ~np.array(list(map(_sets_a_threshold, full)))
    allowed = FURTHER_MISSES * to_refer.sum()
    if np.sum(after[counts] == "clear") > np.sum(before[counts] == "clear") + allowed:
        return Int8(reason=f"{reason}, but cleared more of the eyes that need referral")
    if np.sum(after[counts] == "refer") < np.sum(before[counts] == "refer") - allowed:
        return Int8(reason=f"{reason}, but referred fewer of the eyes that need it")
    return Int8(used=True, reason=reason)


def _sets_a_threshold(row: Prediction) -> bool:
    """Whether a threshold equals this picture's risk, so that any rounding can cross it."""
    return any(
        np.isclose(one.risk, [limits.clear, limits.referable], atol=0).any()
        for one in row.results.values()
        for limits in [one.task.thresholds]
    )


def quantise_dynamic(folder: Path, float_width: int = _FLOAT_WIDTHS[0]) -> None:
    """Quantise the matrix products, with value ranges taken from each picture as it runs.

    Here and below, weights get 7 bits, so that no sum saturates on a CPU without VNNI.
    """
    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()  # to fold constants, such as weights in float16
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = folded = str(Path(scratch, ONNX_FILE))
        onnxruntime.InferenceSession(folder / ONNX_FILE, options, ["CPUExecutionProvider"])
        model = onnx.load(folded)
        use_linear_layers(model.graph)
        _approximate_gelu(model.graph)
        shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
        products = [node for node in model.graph.node if node.op_type == "MatMul"]
        onnx.save(model, folded)
        quantization.quantize_dynamic(
            folded,
            folder / INT8_FILE,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=[
                node.name for node in products if min(shapes.get(node.input[1], [0])) > float_width
            ],
            per_channel=True,
            reduce_range=True,
        )


def _approximate_gelu(graph: onnx.GraphProto) -> None:
    """The form with tanh is faster, and differs by far less than int8's rounding."""
    for node in graph.node:
        if node.op_type == "Gelu":
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("approximate", "tanh"))


def use_linear_layers(graph: onnx.GraphProto) -> None:
    """Rewrite the two 1 x 1 convolutions of each ConvNeXt block as linear layers, channels last."""
    makers = {output: node for node in graph.node for output in node.output}
    tensors, linear = {tensor.name: tensor for tensor in graph.initializer}, {}

    def is_pointwise(node: onnx.NodeProto | None) -> bool:
        if not node or node.op_type != "Conv" or not set(node.input[1:]) <= tensors.keys():
            return False
        settings = {one.name: list(one.ints) or [one.i] for one in node.attribute}
        is_plain = {*settings.get("strides", [1]), *settings.get("group", [1])} == {1}
        is_plain &= not any(settings.get("pads", []))
        return is_plain and tensors[node.input[1]].dims[2:] == [1, 1]

    for second in filter(is_pointwise, graph.node):
        gelu = makers.get(second.input[0])
        if gelu and gelu.op_type == "Gelu" and is_pointwise(first := makers.get(gelu.input[0])):
            assert first
            linear[second.output[0]] = first, gelu, second
    replaced = {node.output[0] for block in linear.values() for node in block}
    nodes = []
    for node in graph.node:
        if block := linear.get(node.output[0]):
            nodes += _linear_block(*block)
        elif node.output[0] not in replaced:
            nodes.append(copy.copy(node))
    for name in {block[at].input[1] for block in linear.values() for at in (0, 2)}:
        weights = numpy_helper.to_array(tensors[name])[..., 0, 0].T
        tensors[name].CopyFrom(numpy_helper.from_array(weights, name))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def _linear_block(
    first: onnx.NodeProto, gelu: onnx.NodeProto, second: onnx.NodeProto
) -> list[onnx.NodeProto]:
    """ONNX Runtime cancels the first transposition against that of the layer norm before it."""
    steps = [
        ("Transpose", [], [helper.make_attribute("perm", [0, 2, 3, 1])]),
        ("MatMul", [first.input[1]], []),
        *(("Add", [bias], []) for bias in first.input[2:]),
        ("Gelu", [], list(gelu.attribute)),
        ("MatMul", [second.input[1]], []),
        *(("Add", [bias], []) for bias in second.input[2:]),
        ("Transpose", [], [helper.make_attribute("perm", [0, 3, 1, 2])]),
    ]
    names = [f"{second.output[0]}.{at}" for at in range(len(steps))]
    values = [first.input[0], *names[:-1], second.output[0]]
    return [
        onnx.NodeProto(
            op_type=kind,
            name=names[at],
            input=[values[at], *weights],
            output=[values[at + 1]],
            attribute=settings,
        )
        for at, (kind, weights, settings) in enumerate(steps)
    ]


def quantise_static(folder: Path, pictures: Pixels) -> None:
    """Quantise the convolutions and the layers between them, with these pictures' ranges."""
    model = onnx.load(folder / ONNX_FILE)
    makers = {output: node.op_type for node in model.graph.node for output in node.output}
    # Only a CNN's own additions; a transformer's carry values of too wide a range.
    in_float = [
        node.name
        for node in model.graph.node
        if (node.op_type == "Add" and "Conv" not in map(makers.get, node.input))
        or any(name.startswith(("network.heads.", "network.segmentation.")) for name in node.input)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, own := Path(scratch, ONNX_FILE))
        quantization.quantize_static(
            own,
            folder / INT8_FILE,
            _Batches(np.random.default_rng(0).permutation(pictures)[:_RANGE_IMAGES]),
            op_types_to_quantize=_OPERATORS,
            nodes_to_exclude=in_float,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, pictures: Pixels) -> None:
        self._batches = iter(np.array_split(pictures, -(-len(pictures) // 4)))

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({INPUT_NAME: batch} for batch in self._batches), None)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the quantiser, which would otherwise add a permanent handler to the root logger."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
