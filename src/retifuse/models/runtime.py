"""An exported network on ONNX Runtime."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from retifuse.errors import RetifuseError
from retifuse.images.scan import Pixels
from retifuse.models.folder import (
    COPY_AGAIN,
    GATE_FILE,
    INT8_FILE,
    ONNX_FILE,
    STARTERS,
    STARTERS_FOLDER,
)
from retifuse.models.manifest import Manifest
from retifuse.parallel import map_in_order, usable_cores

INPUT_NAME = "images"
LOGITS = "logits"
FEATURES = "features"  # what the last layer takes; not in format 1
STREAM_LOGITS = "stream_logits"  # of fused networks: each stream alone
MAPS = "maps"  # of a segmentation task
CLASS_MAPS = "class_maps"  # of a pooled CNN with linear heads: each logit, cell by cell

Arrays = dict[str, NDArray[np.float32]]
_GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider")
_CPU = "CPUExecutionProvider"
LIGHT_BYTES = 40 * 2**20
_PIXELS_PER_BATCH = 8 * 224 * 224


def logits_name(task: int) -> str:
    return f"{LOGITS}_{task}" if task else LOGITS


@cache
def _providers() -> list[str]:
    """A build for GPUs lists them even where there is none, so a session is asked."""
    listed = [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
    if not listed:
        return [_CPU]
    small = STARTERS_FOLDER / STARTERS[0] / GATE_FILE
    return list(onnxruntime.InferenceSession(small, providers=[*listed, _CPU]).get_providers())


def network_file(manifest: Manifest) -> str:
    """A GPU is faster in float."""
    return INT8_FILE if manifest.int8.used and len(_providers()) == 1 else ONNX_FILE


class Runtime:
    """A light network runs one picture on each core, which then holds it in its cache.

    One with many weights, or on a GPU, runs in batches, which read those weights only once.
    """

    def __init__(self, path: Path) -> None:
        self.is_light = (
            len(_providers()) == 1 and path.exists() and path.stat().st_size < LIGHT_BYTES
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if self.is_light else usable_cores()
        # Between batches the cores are needed for decoding, so idle threads must not spin.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=_providers())
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise RetifuseError(f"{path} cannot be loaded ({error}). {COPY_AGAIN}") from error
        self.input_shape = tuple(self._session.get_inputs()[0].shape[1:])
        self.output_shapes = {out.name: tuple(out.shape[1:]) for out in self._session.get_outputs()}
        heavy_batch = max(1, _PIXELS_PER_BATCH // (self.input_shape[0] * self.input_shape[1]))
        self._step = 1 if self.is_light else heavy_batch
        self.batch_size = 4 * usable_cores() if self.is_light else heavy_batch

    def run(self, pictures: Sequence[Pixels] | Pixels, names: Sequence[str] = ()) -> Arrays:
        """These outputs, or else all, with a row for each picture."""
        outputs = {
            name: np.empty((len(pictures), *shape), np.float32)
            for name, shape in self.output_shapes.items()
            if name in names or not names
        }

        def fill(start: int) -> None:
            batch = slice(start, start + self._step)
            results = self._session.run(list(outputs), {INPUT_NAME: np.asarray(pictures[batch])})
            for output, result in zip(outputs.values(), results, strict=True):
                output[batch] = result

        starts = range(0, len(pictures), self._step)
        list((map_in_order if self.is_light and len(starts) > 1 else map)(fill, starts))
        return outputs
