"""Learning rates, as functions of progress and history: there is no state to lose in a kill."""

import math
from collections.abc import Sequence
from itertools import pairwise

from retifuse.training.recipe import TrainingSettings


def learning_rate(settings: TrainingSettings, progress: float, losses: Sequence[float]) -> float:
    """`progress` runs from 0 to 1 over the stage; `losses` are past epochs' training losses."""
    if progress < settings.warmup:
        return settings.learning_rate * max(0.02, progress / settings.warmup)
    match settings.schedule:
        case "constant":
            return settings.learning_rate
        case "cosine":
            return settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        case "drop-on-rise":
            rises = sum(later > earlier for earlier, later in pairwise(losses))
            return settings.learning_rate * 0.1**rises
