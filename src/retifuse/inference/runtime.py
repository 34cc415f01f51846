"""The exported network on ONNX Runtime."""

from pathlib import Path
from typing import cast

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from retifuse.errors import RetifuseError
from retifuse.images.scan import Pixels
from retifuse.parallel import usable_cores

INPUT_NAME = "images"
OUTPUT_NAME = "logits"


class Runtime:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        # Between batches the cores are needed for decoding, so idle threads must not spin.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 3
        available = onnxruntime.get_available_providers()
        providers = [p for p in ("CUDAExecutionProvider", "CPUExecutionProvider") if p in available]
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=providers)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise RetifuseError(
                f"{path} cannot be loaded ({error}). Copy the model folder again."
            ) from error

    @property
    def shapes(self) -> tuple[tuple[int, ...], int]:
        """Of one image, and the number of classes."""
        (images,), (logits,) = self._session.get_inputs(), self._session.get_outputs()
        return tuple(images.shape[1:]), logits.shape[1]

    def logits(self, batch: Pixels) -> NDArray[np.float32]:
        return cast(NDArray[np.float32], self._session.run([OUTPUT_NAME], {INPUT_NAME: batch})[0])
