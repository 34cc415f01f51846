"""The peer: a plain timm fine-tune, as a researcher would write it. It does not use retifuse.

    python benchmarks/plain_timm.py TABLE -o DIR [--epochs N] [--size N] [--score TABLE:SPLIT]...

ImageNet weights at 224 px, AdamW at 0.001 with one cycle, batch 16, flips, affine and brightness
changes; a photograph's border is cropped and a scan's white margins are blacked. For each --score
it writes the probabilities to DIR, as TABLE's folder name and the split.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

TO_TENSOR = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]
AUGMENT = [
    v2.RandomHorizontalFlip(),
    v2.RandomAffine(10, translate=(0.05, 0.05), scale=(0.9, 1.1)),
    v2.ColorJitter(0.2, 0.2),
]


class Pictures(Dataset):
    def __init__(self, paths, steps=(), size=(224, 224)):
        self.paths, self.size, self.transform = paths, size, v2.Compose([*steps, *TO_TENSOR])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        if image.mode == "L":
            image = image.point(lambda value: value if value < 250 else 0)
        else:
            image = image.crop(image.convert("L").point(lambda value: value > 10).getbbox())
        return self.transform(image.convert("RGB").resize(self.size, Image.BILINEAR)), index


def read(table, split):
    with open(table, encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if split in ("all", row.get("split"))]
    return [Path(table).parent / row["image"] for row in rows], [row["label"] for row in rows]


def fit(table, backbone, epochs, size):
    torch.manual_seed(0)
    paths, labels = read(table, "train")
    classes, targets = np.unique(labels, return_inverse=True)
    network = timm.create_model(backbone, pretrained=True, num_classes=len(classes))
    loader = DataLoader(Pictures(paths, AUGMENT, size), 16, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.001, epochs * len(loader))
    for _ in range(epochs):
        for images, rows in loader:
            loss = torch.nn.functional.cross_entropy(network(images), torch.tensor(targets)[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return network.eval(), classes


@torch.no_grad()
def probabilities(network, paths, size=(224, 224), workers=0):
    loader = DataLoader(Pictures(paths, size=size), 16, num_workers=workers)
    return torch.cat([network(images).softmax(1) for images, _ in loader]).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--score", action="append", default=[])
    options = parser.parse_args()
    started = time.perf_counter()
    size = (options.size, options.size)
    network, classes = fit(options.table, options.backbone, options.epochs, size)
    print(f"Trained in {time.perf_counter() - started:.0f} s")
    options.output.mkdir(parents=True, exist_ok=True)
    for table, _, split in (part.rpartition(":") for part in options.score):
        paths, labels = read(table, split)
        with open(options.output / f"{Path(table).parent.name}-{split}.csv", "w") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["file", "truth", "label", *(f"p_{name}" for name in classes)])
            values = probabilities(network, paths, size)
            writer.writerows(zip(paths, labels, classes[values.argmax(1)], *values.T, strict=True))


if __name__ == "__main__":
    main()
