"""A stream turns preprocessed bytes into a feature vector."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from retifuse.errors import RetifuseError
from retifuse.networks.backbones import Weights, create_backbone
from retifuse.networks.layers import MapAttention
from retifuse.networks.specs import SMALL_VIT, StreamSpec, VitSpec
from retifuse.networks.vit import SmallVit

PYRAMID_STRIDES = (4, 8, 16)


class Stream(nn.Module):
    """Takes uint8 batches, channels last, and normalises them as its own weights expect."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: StreamSpec, input_size: tuple[int, int], weights: Weights) -> None:
        super().__init__()
        self.size = (spec.size, spec.size) if spec.size else input_size
        self.resizes = self.size != input_size
        self.is_small_vit = spec.backbone == SMALL_VIT
        self.flattens = spec.pool == "flatten"
        self.backbone: Any
        if self.is_small_vit:
            self.backbone = SmallVit(spec.vit or VitSpec(), self.size)
            config: dict[str, Any] = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        else:
            self.backbone = create_backbone(spec, self.size, weights)
            config = self.backbone.pretrained_cfg
        self.weights_licence: str | None = config.get("license") if spec.pretrained else None
        self.weights_file: str | None = config.get("source_file")  # its name and digest
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(config[name]).view(1, 3, 1, 1))
        self.attention: nn.Module = nn.Identity()
        self.is_rigid = False
        self.map_shape, self.width = self._measure(spec, input_size)
        # Training may start on smaller pictures, which only a pooled CNN takes as they are.
        self.is_rigid = self.flattens or not self.is_convolutional
        if spec.attention:
            if not self.is_convolutional:
                raise RetifuseError(f"{spec.backbone} is no CNN, so it takes no `attention`.")
            self.attention = MapAttention(self.map_shape[0])

    @property
    def is_convolutional(self) -> bool:
        return len(self.map_shape) == 3 and self.map_shape[0] == self.backbone.num_features

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(self.attention(self.feature_map(images)))

    def feature_map(self, images: Tensor) -> Tensor:
        extract = self.backbone if self.is_small_vit else self.backbone.forward_features
        return cast(Tensor, extract(self._normalised(images)))

    def with_pyramid(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features, and the feature maps at `PYRAMID_STRIDES`."""
        last, maps = self.backbone.forward_intermediates(
            self._normalised(images), indices=self._pyramid_levels()
        )
        return self.pool(self.attention(last)), maps

    def pyramid_channels(self) -> list[int]:
        return [self.backbone.feature_info[at]["num_chs"] for at in self._pyramid_levels()]

    def _pyramid_levels(self) -> list[int]:
        levels = getattr(self.backbone, "feature_info", ())
        by_stride = {level["reduction"]: at for at, level in enumerate(levels)}
        has_levels = hasattr(self.backbone, "forward_intermediates")
        if not (has_levels and by_stride.keys() >= set(PYRAMID_STRIDES)):
            raise RetifuseError(
                "A segmentation task needs a CNN as the first stream, with feature maps at strides "
                "4, 8 and 16. Choose another backbone, such as convnext_atto.d2_in1k."
            )
        return [by_stride[stride] for stride in PYRAMID_STRIDES]

    def _normalised(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).float()
        if self.resizes or (self.is_rigid and pixels.shape[2:] != self.size):
            pixels = functional.interpolate(pixels, self.size, mode="bilinear")
        pixels = (pixels - self.mean) / self.std  # a grey image broadcasts to three channels
        if self.training and pixels.device.type != "mps":
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        return pixels

    def pool(self, feature_map: Tensor) -> Tensor:
        if self.flattens or self.is_small_vit:
            return feature_map.flatten(1)
        return cast(Tensor, self.backbone.forward_head(feature_map))

    def _measure(self, spec: StreamSpec, size: tuple[int, int]) -> tuple[tuple[int, ...], int]:
        self.eval()
        try:
            with torch.no_grad():
                feature_map = self.feature_map(torch.zeros(1, *size, 3))
                return tuple(feature_map.shape[1:]), int(self.pool(feature_map).shape[1])
        except (RuntimeError, AssertionError) as error:
            raise RetifuseError(
                f"{spec.backbone} cannot take pictures of {self.size[1]} pixels ({error}). "
                "Change preprocessing.size, or the stream's own size."
            ) from error
        finally:
            self.train()
