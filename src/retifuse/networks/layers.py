"""Pieces that streams and heads share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn


def dense_layers(widths: Sequence[int], activation: Callable[[], nn.Module]) -> list[nn.Module]:
    """From `widths[0]` features through each further width."""
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
