"""A stream turns preprocessed bytes into a feature vector."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from retifuse.errors import RetifuseError
from retifuse.networks.backbones import create_backbone
from retifuse.networks.specs import SMALL_VIT, StreamSpec, VitSpec
from retifuse.networks.vit import SmallVit


class Stream(nn.Module):
    """Takes uint8 batches, channels last, and normalises them as its own weights expect."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: StreamSpec, input_size: int, weights: Path | None) -> None:
        super().__init__()
        self.size = spec.size or input_size
        self.resizes = self.size != input_size
        self.flattens = spec.pool == "flatten" and spec.backbone != SMALL_VIT
        self.backbone: Any
        if spec.backbone == SMALL_VIT:
            self.backbone = SmallVit(spec.vit or VitSpec(), self.size)
            config: dict[str, Any] = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        else:
            self.backbone = create_backbone(spec, self.size, weights)
            config = self.backbone.pretrained_cfg
        self.weights_licence: str | None = config.get("license") if spec.pretrained else None
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(config[name]).view(1, 3, 1, 1))
        self.width = self._measure_width(spec, input_size)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).float()
        if self.resizes:
            pixels = functional.interpolate(pixels, (self.size, self.size), mode="bilinear")
        pixels = (pixels - self.mean) / self.std  # a grey image broadcasts to three channels
        if self.flattens:
            return cast(Tensor, self.backbone.forward_features(pixels).flatten(1))
        return cast(Tensor, self.backbone(pixels))

    def _measure_width(self, spec: StreamSpec, input_size: int) -> int:
        self.eval()
        try:
            with torch.no_grad():
                return int(self(torch.zeros(1, input_size, input_size, 3)).shape[1])
        except (RuntimeError, AssertionError) as error:
            raise RetifuseError(
                f"{spec.backbone} cannot take pictures of {self.size} pixels ({error}). "
                "Change preprocessing.size, or the stream's own size."
            ) from error
        finally:
            self.train()
