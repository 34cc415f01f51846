"""Class activation maps (Zhou et al., 2016): each logit as a mean over the last feature map."""

from typing import cast

import torch
from torch import Tensor, nn

from retifuse.networks.network import Network
from retifuse.networks.streams import Stream


@torch.no_grad()
def has_class_maps(network: Network, images: Tensor) -> bool:
    """Whether it is one pooled CNN with linear heads, so that its maps average to its logits."""
    stream, *others = cast(list[Stream], list(network.streams))
    if others or network.segmentation or not stream.is_convolutional:
        return False
    is_plain = all(isinstance(one, nn.Identity | nn.Dropout) for one in network.trunk)
    if not (is_plain and isinstance(network.fusion, nn.Identity)):
        return False
    if stream.width != stream.map_shape[0] or min(stream.map_shape[1:]) < 2:
        return False
    *logits, _, maps = with_class_maps(network, images)
    return torch.allclose(maps.mean((2, 3)), torch.cat(logits, dim=1), atol=1e-3)


def with_class_maps(network: Network, images: Tensor) -> tuple[Tensor, ...]:
    """Each task's logits, the embedding, and a map for each class of each task, in one pass."""
    stream = cast(Stream, network.streams[0])
    feature_map = stream.attention(stream.feature_map(images))
    logits, embedding, _ = network.classify(stream.pool(feature_map), None)
    cells = feature_map.permute(0, 2, 3, 1)
    norm = getattr(getattr(stream.backbone, "head", None), "norm", None)
    if isinstance(norm, nn.LayerNorm):  # after the pooling, so all cells share one scale
        cells = cells - cells.mean(3, keepdim=True)
        variance = cells.mean((1, 2), keepdim=True).square().mean(3, keepdim=True)
        cells = cells * torch.rsqrt(variance + norm.eps) * norm.weight + norm.bias
    heads = cast(list[nn.Linear], list(network.heads))
    weight, bias = (torch.cat([getattr(one, name) for one in heads]) for name in ("weight", "bias"))
    # Not a matrix product, which the int8 conversion would take for the last layer.
    maps = torch.einsum("bhwc,kc->bkhw", cells, weight) + bias[:, None, None]
    return *logits, embedding, maps
