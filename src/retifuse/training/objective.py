"""What training minimises."""

import torch
from torch import Tensor
from torch.nn import functional

from retifuse.training.recipe import StudentSettings, TrainingSettings


def label_loss(
    logits: Tensor, targets: Tensor, settings: TrainingSettings, ordered: bool
) -> Tensor:
    loss = functional.cross_entropy(logits, targets)
    if not (ordered and settings.ordinal):
        return loss
    # The ranked probability score: a miss by three grades costs more than a miss by one.
    at_most = torch.arange(logits.shape[1], device=logits.device) >= targets[:, None]
    misfit = logits.softmax(1).cumsum(1) - at_most.float()
    return loss + settings.ordinal * misfit.square().sum(1).mean()


def with_teacher(loss: Tensor, logits: Tensor, taught: Tensor, settings: StudentSettings) -> Tensor:
    heat = settings.temperature
    gap = functional.kl_div(
        (logits / heat).log_softmax(1), (taught / heat).softmax(1), reduction="batchmean"
    )
    return (1 - settings.teacher_share) * loss + settings.teacher_share * heat**2 * gap
