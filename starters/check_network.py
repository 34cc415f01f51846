"""The network of an input check: small heads on a frozen ImageNet backbone."""

import timm
import torch
from torch import nn
from torch.nn import functional

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
_MAP_STAGE = 3  # at stride 16


def box_blur(pixels, side):
    """A convolution, which ONNX Runtime computes several times as fast as the same pooling."""
    return functional.conv2d(pixels, torch.full((1, 1, side, side), side**-2), padding=side // 2)


class Features(nn.Module):
    """The mean of every stage's features, and a coarse map of content, light and sharpness."""

    def __init__(self):
        super().__init__()
        self.stages = timm.create_model(BACKBONE, pretrained=True, features_only=True)
        self.mean, self.std = (
            255 * torch.tensor(self.stages.pretrained_cfg[key]).view(1, 3, 1, 1)
            for key in ("mean", "std")
        )
        self.eval().requires_grad_(False)

    def forward(self, images):
        pixels = images.permute(0, 3, 1, 2).float()
        maps = self.stages((pixels - self.mean) / self.std)
        green = pixels[:, pixels.shape[1] // 2, None]
        soft = box_blur(green, 3)
        softer = box_blur(soft, 5)
        bands = torch.cat([green, (green - soft).abs(), (soft - softer).abs()], dim=1)
        energy = (functional.avg_pool2d(bands, 16) + 0.05).log()
        means = torch.cat([one.mean((2, 3)) for one in maps], dim=1)
        return means, torch.cat([maps[_MAP_STAGE], 3 * energy], dim=1)


class QualityHead(nn.Module):
    """Logits for poor and for ungradable. The maxima tell whether a thing is anywhere in view."""

    def __init__(self, means, maps):
        super().__init__()
        self.local = nn.Sequential(
            *(nn.BatchNorm2d(maps), nn.Conv2d(maps, 40, 1), nn.ReLU()),
            *(nn.Conv2d(40, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()),
            *(nn.Conv2d(48, 48, 3, stride=2, padding=1), nn.BatchNorm2d(48), nn.ReLU()),
        )
        self.whole = nn.Sequential(nn.BatchNorm1d(means), nn.Dropout(0.3), nn.Linear(means, 32))
        self.output = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, means, maps):
        local = self.local(maps)
        pooled = [local.mean((2, 3)), local.amax((2, 3)), self.whole(means).relu()]
        return self.output(torch.cat(pooled, dim=1))

    def fit(self, means, maps, targets, epochs=12):
        """A target is NaN where it is not known."""
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        batches = [
            b for _ in range(epochs) for b in torch.randperm(len(means)).chunk(len(means) // 64)
        ]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, len(batches))
        for rows in batches:
            wanted, logits = targets[rows], self(means[rows], maps[rows].float())
            smoothed = 0.01 + 0.98 * wanted.nan_to_num()
            loss = functional.binary_cross_entropy_with_logits(logits, smoothed, ~wanted.isnan())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return self.eval()


class CheckNetwork(nn.Module):
    """Logits for being the modality, poor and ungradable; and the features."""

    def __init__(self, features, kind, quality):
        super().__init__()
        self.features, self.kind, self.quality = features, kind, quality

    def forward(self, images):
        means, maps = self.features(images)
        return torch.cat([self.kind(means), self.quality(means, maps)], dim=1), means
