"""Predictions from stated probabilities, as postprocessing makes them."""

from dataclasses import replace

import numpy as np

from retifuse import Prediction
from retifuse.datasets.dataset import Case
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.presets import DR_GRADES, OCT_CLASSES, binary_task
from retifuse.tasks import Thresholds

LIMITS = Thresholds(confidence=0.6, referable=0.4, clear=0.1)
DR = DR_GRADES.model_copy(update={"thresholds": LIMITS, "decision": "median"})
OCT = OCT_CLASSES.model_copy(update={"thresholds": LIMITS})
OTHER = binary_task("other_disease").model_copy(update={"thresholds": LIMITS})


def row_of(task, probabilities, *, other=None, flags=(), name="a", **case):
    """`other` is the probability of a further, binary finding."""
    results = [task_result(task, np.array(probabilities, float))]
    if other is not None:
        results.append(task_result(OTHER, np.array([1 - other, other])))
    modality = "fundus" if task.preset else "oct"
    start = Prediction(case=Case(name=name, **case), flags=flags, modality=modality)
    return with_results(start, results)


def sure(task, label, **options):
    rest = 0.01 / len(task.classes)
    return row_of(task, [rest + 0.99 * (name == label) for name in task.classes], **options)


def rejected(name="dark", **case):
    return Prediction(case=Case(name=name, **case), status="rejected", modality="fundus")


def with_case(row, **changes):
    return replace(row, case=replace(row.case, **changes))


SLICES = {
    "normal": sure(OCT, "NORMAL", other=0.01),
    "doubtful": row_of(OCT, (0.05, 0.2, 0.05, 0.7), other=0.01),
    "unusual": sure(OCT, "NORMAL", other=0.01, flags=("unlike each class",)),
    "poor": sure(OCT, "DME", other=0.01, flags=("poor",)),
    "blank": rejected(),
    "faint": row_of(OCT, (0.05, 0.6, 0.05, 0.3), other=0.01),
    "faint other": sure(OCT, "NORMAL", other=0.6),
    "DME": sure(OCT, "DME", other=0.01),
    "other": sure(OCT, "NORMAL", other=0.95),
}
DOUBTS = ("doubtful", "unusual", "poor", "blank", "faint", "faint other")
