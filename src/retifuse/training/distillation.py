"""The loss by which a student learns its teacher's answers and lesion maps."""

import torch
from torch import Tensor
from torch.nn import functional

from retifuse.networks.heads import map_cross_entropy
from retifuse.networks.network import NetworkOutputs


def distillation_loss(own: NetworkOutputs, taught: NetworkOutputs, temperature: float) -> Tensor:
    """Return each image's loss, summed over the tasks. It needs no labels and no masks."""
    losses = [
        _divergence(*pair, temperature) for pair in zip(own.logits, taught.logits, strict=True)
    ]
    if own.maps is not None and taught.maps is not None:
        wanted = functional.interpolate(taught.maps, own.maps.shape[2:]).sigmoid()
        losses.append(map_cross_entropy(own.maps, wanted).sum(1))
    return torch.stack(losses).sum(0)


def _divergence(logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
    own, wanted = (logits / temperature).log_softmax(1), (taught / temperature).softmax(1)
    return temperature**2 * functional.kl_div(own, wanted, reduction="none").sum(1)
