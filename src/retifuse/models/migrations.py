"""Models of the earlier formats, brought to the current one as they are opened."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from retifuse.presets import task_for
from retifuse.tasks import HIGHEST_CLEARED_RISK

T = TypeVar("T")


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade formats 1 to 3. They have one task, implied by the classes, and no `clear` limit."""
    if content["format_version"] >= 4:
        return content
    limits, provenance = content.get("thresholds", {}), content.get("provenance")
    if not (provenance and "classes" in content):
        return content  # validation will refuse it, and name the missing fields
    doubt = 1 - limits.get("confidence", 0)
    counts = np.array([provenance["training_images"].get(name, 1) for name in content["classes"]])
    sampled = counts ** (1 - provenance["recipe"]["training"].get("balance", 0))
    task = task_for(content["classes"]).model_dump() | {
        "decision": content.get("decision", "likeliest"),
        "temperature": content.get("calibration", {}).get("temperature", 1),
        "thresholds": limits
        | {"clear": min(HIGHEST_CLEARED_RISK, doubt, limits.get("referable", 1))},
        "priors": (sampled / sampled.sum()).tolist(),
    }
    return content | {"tasks": [task]}


def migrate_weights(tensors: Mapping[str, T]) -> dict[str, T]:
    """Rename the tensors of formats 1 to 3, whose `head` holds the trunk and the one head."""
    layers = [int(match[1]) for name in tensors if (match := re.match(r"head\.(\d+)\.", name))]
    last = f"^head\\.{max(layers, default=0)}\\."
    return {
        re.sub(r"^head\.", "trunk.", re.sub(last, "heads.0.", name)): tensor
        for name, tensor in tensors.items()
    }
