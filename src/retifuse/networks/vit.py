"""The small vision transformer of the Conv-ViT paper."""

from typing import cast

import torch
from torch import Tensor, nn

from retifuse.networks.layers import attend, dense_layers
from retifuse.networks.specs import VitSpec


class SmallVit(nn.Module):
    positions: Tensor

    def __init__(self, spec: VitSpec, size: tuple[int, int]) -> None:
        super().__init__()
        tokens = (size[0] // spec.patch) * (size[1] // spec.patch)
        self.embed = nn.Conv2d(3, spec.width, spec.patch, stride=spec.patch)
        self.register_buffer("positions", _sinusoids(tokens, spec), persistent=False)
        self.encoder = nn.Sequential(
            *(_Block(spec) for _ in range(spec.depth)),
            nn.LayerNorm(spec.width),
            nn.Flatten(),
            nn.Dropout(spec.dropout),
            *dense_layers((tokens * spec.width, *spec.mlp), nn.GELU),
        )

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images).flatten(2).transpose(1, 2)
        return cast(Tensor, self.encoder(tokens + self.positions))


class _Block(nn.Module):
    """Pre-norm. Each head has its own width, so together they are wider than the tokens."""

    def __init__(self, spec: VitSpec) -> None:
        super().__init__()
        self.head_shape = (3, spec.heads, spec.head_width)
        inner = spec.heads * spec.head_width
        self.project_in = nn.Sequential(nn.LayerNorm(spec.width), nn.Linear(spec.width, 3 * inner))
        self.project_out = nn.Linear(inner, spec.width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(spec.width),
            *dense_layers((spec.width, spec.block_mlp, spec.width), nn.GELU),
            nn.Dropout(spec.dropout),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.project_out(attend(self.project_in(tokens), self.head_shape))
        return cast(Tensor, tokens + self.mlp(tokens))


def _sinusoids(tokens: int, spec: VitSpec) -> Tensor:
    rates = spec.position_base ** (-torch.arange(0, spec.width, 2) / spec.width)
    angles = torch.outer(torch.arange(tokens), rates)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
