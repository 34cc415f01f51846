"""Models of the earlier formats, brought to the current one as they are opened."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from retifuse.presets import task_for
from retifuse.tasks import HIGHEST_CLEARED_RISK

T = TypeVar("T")


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 3 have one task, which their class names imply, and no threshold to clear."""
    if content["format_version"] >= 4:
        return content
    limits, origin = content.get("thresholds", {}), content.get("provenance")
    if not (origin and "classes" in content):
        return content  # which validation then refuses, naming all that it lacks
    doubt = 1 - limits.get("confidence", 0)
    counts = np.array([origin["training_images"].get(name, 1) for name in content["classes"]])
    drawn = counts ** (1 - origin["recipe"]["training"].get("balance", 0))
    task = task_for(content["classes"]).model_dump() | {
        "decision": content.get("decision", "likeliest"),
        "temperature": content.get("calibration", {}).get("temperature", 1),
        "thresholds": limits
        | {"clear": min(HIGHEST_CLEARED_RISK, doubt, limits.get("referable", 1))},
        "priors": (drawn / drawn.sum()).tolist(),
    }
    return content | {"tasks": [task]}


def migrate_weights(tensors: Mapping[str, T]) -> dict[str, T]:
    """In formats 1 to 3, `head` is the trunk, with the one task's head as its last layer."""
    layers = [int(match[1]) for name in tensors if (match := re.match(r"head\.(\d+)\.", name))]
    last = f"^head\\.{max(layers, default=0)}\\."
    return {
        re.sub(r"^head\.", "trunk.", re.sub(last, "heads.0.", name)): tensor
        for name, tensor in tensors.items()
    }
