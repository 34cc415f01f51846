"""Pieces that streams and heads share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor, nn
from torch.nn import functional


def dense_layers(widths: Sequence[int], activation: Callable[[], nn.Module]) -> list[nn.Module]:
    """From `widths[0]` features through each further width."""
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]


class ChannelsLastGelu(nn.GELU):
    """GELU for channels-last tensors. PyTorch's fast CPU kernel takes only contiguous ones."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or values.ndim != 4 or values.is_contiguous():
            return super().forward(values)
        return super().forward(values.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class MapAttention(nn.Module):
    """Self-attention between the cells of a feature map, added to it. It starts as no change."""

    def __init__(self, channels: int, heads: int = 4, head_width: int = 32) -> None:
        super().__init__()
        self.head_shape = (3, heads, head_width)
        inner = heads * head_width
        self.project_in = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * inner))
        self.project_out = nn.Linear(inner, channels)
        for parameter in self.project_out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, feature_map: Tensor) -> Tensor:
        cells = feature_map.flatten(2).transpose(1, 2)
        change = self.project_out(attend(self.project_in(cells), self.head_shape))
        return cast(Tensor, feature_map + change.transpose(1, 2).reshape(feature_map.shape))


def attend(projected: Tensor, head_shape: tuple[int, int, int]) -> Tensor:
    """Compute multi-head attention from each token's queries, keys and values."""
    heads = projected.unflatten(-1, head_shape).permute(2, 0, 3, 1, 4)  # type: ignore[no-untyped-call]
    attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
    return attended.transpose(1, 2).flatten(2)
