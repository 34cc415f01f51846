"""Retinal images from a folder to a validated classifier. For research; not a medical device."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from retifuse.errors import RetifuseError, needs_extra

# Both libraries read these once, when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

if TYPE_CHECKING:
    from retifuse.datasets.auditing import Audit, audit
    from retifuse.datasets.tables import Columns
    from retifuse.evaluation.evaluating import Evaluation, evaluate
    from retifuse.inference.manifest import info
    from retifuse.inference.model import Model, load
    from retifuse.inference.predictions import Prediction
    from retifuse.training.pipeline import train

__all__ = [
    "Audit",
    "Columns",
    "Evaluation",
    "Model",
    "Prediction",
    "RetifuseError",
    "audit",
    "evaluate",
    "info",
    "load",
    "train",
]

# Imported on first use, so that predicting neither needs PyTorch nor waits for Matplotlib.
_HOMES = {
    "datasets.auditing": ("Audit", "audit"),
    "datasets.tables": ("Columns",),
    "evaluation.evaluating": ("Evaluation", "evaluate"),
    "inference.manifest": ("info",),
    "inference.model": ("Model", "load"),
    "inference.predictions": ("Prediction",),
}


def __getattr__(name: str) -> Any:
    if name == "train":
        with needs_extra("train", "Training"):
            return importlib.import_module("retifuse.training.pipeline").train
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"retifuse.{module}"), name)
    raise AttributeError(f"module 'retifuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
