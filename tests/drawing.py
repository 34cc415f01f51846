"""Retinas drawn from a seed, for tests and benchmarks."""

import io

import cv2
import numpy as np
from PIL import Image

OCT_CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")


def fundus(seed=0, grade=0, size=(300, 240), surround=0, radius=0.46):
    """A disc with its own vessels, and more exudates the higher the grade."""
    random = np.random.default_rng([1, seed])
    width, height = size
    centre, reach = np.array([width / 2, height / 2]), radius * height
    texture = cv2.resize(random.normal(0, 5, (40, 40)), size, interpolation=cv2.INTER_CUBIC)
    photo = np.clip(np.array([170, 85, 40]) + texture[..., None], 0, 255).astype(np.uint8)
    disc = centre + np.array([0.55 * reach, 0])
    for _ in range(14):
        angles = random.uniform(0, 2 * np.pi) + random.normal(0, 0.3, 14).cumsum()
        path = disc + (0.11 * reach * np.c_[np.cos(angles), np.sin(angles)]).cumsum(axis=0)
        cv2.polylines(photo, [path.astype(np.int32)], False, (115, 35, 20), max(1, height // 120))
    cv2.circle(photo, disc.astype(int), int(0.14 * reach), (245, 210, 140), -1)
    for spot in centre + random.uniform(-0.6, 0.6, (12 * grade, 2)) * reach:
        cv2.circle(photo, spot.astype(int), int(0.06 * reach), (250, 235, 110), -1)
    inside = np.zeros((height, width), np.uint8)
    cv2.circle(inside, centre.astype(int), int(reach), 1, -1)
    photo[inside == 0] = surround
    return photo


def bscan(seed=0, label="NORMAL", size=(192, 160)):
    """Speckled layers with a foveal pit, and a sign of its own for each disease."""
    random = np.random.default_rng([2, seed])
    width, height = size
    x = np.linspace(-1, 1, width, dtype=np.float32)
    y = np.linspace(0, 1, height, dtype=np.float32)[:, None]
    floor = 0.58 + random.uniform(-0.02, 0.02) + random.uniform(-0.03, 0.03) * x
    top = floor - 0.18 + 0.06 * np.exp(-((x / 0.15) ** 2))
    if label == "DME":
        top = top - 0.24 * np.exp(-((x / 0.45) ** 2))
    scan = np.where((y > top) & (y < floor), np.float32(100), np.float32(22))
    scan[np.abs(y - floor) < 0.015] = 190
    if label == "CNV":
        scan[(y > floor) & (y < floor + 0.2 * np.exp(-((x / 0.45) ** 2)))] = 170
    if label == "DRUSEN":
        scan[(y < floor) & (y > floor - 0.14 * np.abs(np.sin(8 * x)))] = 200
    scan *= cv2.resize(random.uniform(0.7, 1.15, (64, 64)).astype(np.float32), size)
    scan += random.integers(0, 8, scan.shape, dtype=np.uint8)
    return np.clip(scan, 0, 255).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def resaved(pixels, scale=1.0, quality=80):
    image = Image.fromarray(pixels)
    jpeg = io.BytesIO()
    size = (round(image.width * scale), round(image.height * scale))
    image.resize(size, Image.Resampling.LANCZOS).save(jpeg, "JPEG", quality=quality)
    return np.asarray(Image.open(jpeg))


def oct_folders(root, patients=6, first=0, scans=2):
    """Class folders with Kermany's file names."""
    for number, label in enumerate(OCT_CLASSES):
        for patient in range(first + 100 * number, first + 100 * number + patients):
            for scan in range(scans):
                name = f"{label}-{patient}-{scan + 1}.png"
                save(root / label / name, bscan(patient * 10 + scan, label))
    return root


def write_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
