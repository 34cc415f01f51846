"""From a network's output to a label, and to whether it can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Floats, Indices
from retifuse.datasets.classes import DR_GRADES, DR_STAGES, FIRST_REFERABLE_GRADE
from retifuse.inference.manifest import Decision, Manifest
from retifuse.inference.predictions import Prediction

UNFAMILIAR = "this retina is unlike each class that the model knows"


def softmax(logits: NDArray[np.floating], temperature: float = 1) -> Floats:
    odds = np.exp((logits - logits.max(axis=-1, keepdims=True)).astype(float) / temperature)
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))


def decide(probabilities: Floats, decision: Decision) -> Indices:
    """The median of ordered grades avoids the far misses that the likeliest one risks."""
    if decision == "median":
        return np.asarray((probabilities.cumsum(axis=-1) < 0.5).sum(axis=-1))
    return np.asarray(probabilities.argmax(axis=-1))


def judge(
    row: Prediction, classes: Sequence[str], probabilities: Floats, manifest: Manifest
) -> Prediction:
    """`classes` are the model's, or fewer where some were merged."""
    is_merged = len(classes) != len(manifest.classes)
    if is_merged and tuple(classes) == DR_STAGES and row.stage:
        label = row.stage
    else:
        label = classes[int(decide(probabilities, "likeliest" if is_merged else manifest.decision))]
    by_class = dict(zip(classes, probabilities.tolist(), strict=True))
    doubts, referable, stage = list(row.flags), None, None
    if by_class[label] < manifest.thresholds.confidence:
        rival = max((name for name in classes if name != label), key=by_class.__getitem__)
        doubts.append(f"it could also be {rival} (p = {by_class[rival]:.2f})")
    if tuple(classes) == DR_GRADES:
        chance, stage = (
            float(probabilities[FIRST_REFERABLE_GRADE:].sum()),
            _stage(label, probabilities, manifest),
        )
        referable = chance >= manifest.thresholds.referable
        if referable != (label in DR_GRADES[FIRST_REFERABLE_GRADE:]):
            doubts.append(f"the grade is {label}, yet referable DR has p = {chance:.2f}")
    return replace(
        row,
        status="uncertain" if doubts else "ok",
        label=label,
        confidence=by_class[label],
        reason="; ".join(doubts),
        referable=referable,
        stage=stage,
        probabilities=by_class,
    )


def _stage(grade: str, probabilities: Floats, manifest: Manifest) -> str:
    """NPDR against PDR as if both were equally common, like a model trained on balanced classes."""
    if grade in DR_STAGES:
        return grade
    origin = manifest.provenance
    counts = np.array([origin.training_images[name] for name in DR_GRADES])
    shown = counts ** (1 - origin.recipe["training"].get("balance", 0))
    is_proliferative = probabilities[-1] / shown[-1] > probabilities[1:-1].sum() / shown[1:-1].sum()
    return "PDR" if is_proliferative else "NPDR"
