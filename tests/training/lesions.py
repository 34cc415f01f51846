"""Drawn photographs with a grade, a further finding and a mask, and a recipe for all three."""

import cv2
import numpy as np
from drawing import fundus

LESION_RECIPE = """
[[tasks]]
name = "grade"
kind = "ordinal"
classes = ["R0", "R1", "R2"]

[[tasks]]
name = "scar"
kind = "binary"

[[tasks]]
name = "lesions"
kind = "segmentation"
classes = ["exudates"]

[preprocessing]
modality = "fundus"
size = 64

[[streams]]
backbone = "test_resnet"
pretrained = false

[split]
train = 0.6
val = 0.2
test = 0.2

[training]
epochs = 26
batch_size = 8
learning_rate = 0.005
flips = ["horizontal", "vertical"]
keep = "last"
precision = "float32"

[trust]
gate = false
"""


def photograph(seed, grade, has_scar=False):
    photo = fundus(seed, grade**2, size=(200, 160))
    if has_scar:
        cv2.circle(photo, (70, 80), 22, (70, 60, 130), -1)
    return photo


def exudate_mask(photo):
    return (photo == (250, 235, 110)).all(axis=2) * np.uint8(255)
