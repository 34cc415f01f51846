"""Retinal images from a folder to a validated classifier. For research; not a medical device."""

import importlib
import os
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from retifuse.errors import RetifuseError, needs_extra

# The libraries read these once, when they are imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.4.0"

if TYPE_CHECKING:
    from retifuse.calibration.calibrating import calibrate
    from retifuse.comparison.comparing import compare
    from retifuse.datasets.auditing import Audit, audit
    from retifuse.datasets.headings import Columns
    from retifuse.evaluation.evaluating import evaluate
    from retifuse.evaluation.results import Evaluation
    from retifuse.inference.aggregation import sum_up
    from retifuse.inference.embedding import Embeddings
    from retifuse.inference.job import embed, predict
    from retifuse.inference.loading import Model, load
    from retifuse.inference.predictions import Prediction
    from retifuse.inference.results import Predictions
    from retifuse.models.folder import info
    from retifuse.serving.server import serve
    from retifuse.training.pipeline import train

__all__ = [
    "Audit",
    "Columns",
    "Embeddings",
    "Evaluation",
    "Model",
    "Prediction",
    "Predictions",
    "RetifuseError",
    "audit",
    "calibrate",
    "compare",
    "embed",
    "evaluate",
    "info",
    "load",
    "predict",
    "serve",
    "sum_up",
    "train",
]

# Imported on first use, so that predicting neither needs PyTorch nor waits for Matplotlib.
_NAMES_BY_MODULE = {
    "datasets.auditing": ("Audit", "audit"),
    "datasets.headings": ("Columns",),
    "evaluation.evaluating": ("evaluate",),
    "evaluation.results": ("Evaluation",),
    "models.folder": ("info",),
    "inference.aggregation": ("sum_up",),
    "inference.loading": ("Model", "load"),
    "inference.job": ("embed", "predict"),
    "inference.embedding": ("Embeddings",),
    "inference.results": ("Predictions",),
    "serving.server": ("serve",),
    "training.pipeline": ("train",),
    "comparison.comparing": ("compare",),
    "calibration.calibrating": ("calibrate",),
    "inference.predictions": ("Prediction",),
}
_EXTRAS = {
    "train": ("train", "Training"),
    "compare": ("train", "Comparing"),
    "serve": ("serve", "Serving"),
}


def __getattr__(name: str) -> Any:
    module = next(
        (f"retifuse.{key}" for key, names in _NAMES_BY_MODULE.items() if name in names), None
    )
    if module is None:
        raise AttributeError(f"module 'retifuse' has no attribute {name!r}")
    if name not in _EXTRAS:
        return getattr(importlib.import_module(module), name)
    try:
        with needs_extra(*_EXTRAS[name]):
            return getattr(importlib.import_module(module), name)
    except RetifuseError as error:
        # Fail only on a call, because `help` and `import *` look up every name.
        return partial(_refuse, error)


def _refuse(error: RetifuseError, /, *_: object, **__: object) -> NoReturn:
    raise error


def __dir__() -> list[str]:
    return __all__
