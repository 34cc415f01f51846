"""Copies of good pictures that are too poor to clear an eye on, to train the input checks.

Each function takes a picture, a strength from 0 (poor) to 1 (ungradable), and a random generator.
"""

import cv2
import numpy as np
from landmarks import disc_place, macula_place

from retifuse.images.degrade import compressed, noisier
from retifuse.images.pixels import resize


def _between(strength, mild, severe):
    return mild + strength * (severe - mild)


def _grid(picture):
    """Down and across, from -1 to 1, shaped to multiply the picture."""
    down, across = np.ogrid[-1 : 1 : len(picture) * 1j, -1 : 1 : picture.shape[1] * 1j]
    return [one.astype(np.float32)[(..., *[None] * (picture.ndim - 2))] for one in (down, across)]


def _beyond(picture, place, softness, random):
    """1 beyond a line, which is most often upright, and 0 before it."""
    turn = random.choice([0, np.pi, random.uniform(0, 2 * np.pi)], p=(0.25, 0.25, 0.5))
    down, across = _grid(picture)
    distance = float(np.cos(turn)) * across + float(np.sin(turn)) * down - place
    return 0.5 + 0.5 * np.tanh(distance / softness)


def _bytes(values):
    return values.clip(0, 255).astype(np.uint8)


def _lit(photo):
    return cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY)[..., np.newaxis] > 3


def blurred(picture, strength, random):
    sigma = _between(strength**2, 0.0055, 0.025) * picture.shape[1]
    if random.random() < 0.25:  # by motion
        return cv2.blur(picture, (round(5 * sigma), 1 + round(sigma))[:: random.choice([-1, 1])])
    soft = cv2.GaussianBlur(picture, (0, 0), sigma)
    return soft * _lit(picture) if picture.ndim == 3 and random.random() < 0.5 else soft


def tiny(picture, strength, random):
    width = round(_between(strength, 125, 40))
    return resize(picture, width, max(8, round(width * len(picture) / picture.shape[1])))


def blocky(photo, strength, random):
    width = round(random.uniform(0.5, 1) * photo.shape[1])
    small = resize(photo, width, round(width * len(photo) / photo.shape[1]))
    return compressed(small, round(_between(strength, 14, 3)))


def hazy(photo, strength, random):
    inside = _lit(photo)
    soft = cv2.GaussianBlur(photo, (0, 0), random.uniform(0.5, 2.5))
    veil = cv2.blur(photo, (len(photo) // 5,) * 2) * random.uniform(0.8, 1.3, 3).astype("f4")
    veil = veil + random.uniform(0, 60)
    return _bytes(veil + (soft - veil) * _between(strength, 0.3, 0.05)) * inside


def dark(photo, strength, random):
    gain = _between(strength, 17, 5) / max(1, photo.mean(where=_lit(photo)))
    return noisier(_bytes(photo * np.float32(gain)), random, 2) * _lit(photo)


def glaring(photo, strength, random):
    cover = _beyond(photo, _between(strength, 0.25, -0.5), random.uniform(0.1, 0.4), random)
    return _bytes(photo + (random.uniform(200, 255, 3).astype("f4") - photo) * cover) * _lit(photo)


def half_dark(photo, strength, random):
    softness = random.choice([0.005, random.uniform(0.05, 0.3)])
    cover = _beyond(photo, _between(strength, 0.25, -0.3), softness, random)
    return _bytes(photo * (1 - cover * random.uniform(0.75, 1)))


def cut_off(photo, strength, random):
    return _bytes(photo * (1 - _beyond(photo, _between(strength, 0.35, -0.3), 0.002, random)))


def corner_only(photo, strength, random):
    height, width = (_between(strength, 0.65, 0.4) * np.array(photo.shape[:2])).astype(int)
    return photo[:: random.choice([-1, 1]), :: random.choice([-1, 1])][:height, :width].copy()


def dark_macula(photo, strength, random):
    """The shadow of a small pupil."""
    (down, across), (row, shift) = _grid(photo), random.uniform(-0.1, 0.1, 2).tolist()
    distance = np.hypot(down - row, across - float(macula_place(photo)) - shift)
    cover = np.exp(-((distance / _between(strength, 0.38, 0.7)) ** random.uniform(2.5, 4)))
    return _bytes(photo * (1 - cover * random.uniform(0.75, 0.97)))


def _field(photo, row, column, radius):
    """What a camera with a narrower field would show."""
    down, across = _grid(photo)
    return photo * (np.hypot(down - row, across - column) < radius)


def no_disc(photo, strength, random):
    """A field that ends before the disc."""
    side, end = np.sign(disc := disc_place(photo)) or 1, abs(disc) - _between(strength, 0.13, 0.3)
    radius = random.uniform(0.8, 1) * (1 + end) / 2
    return _field(photo, random.uniform(-0.15, 0.15), side * (end - radius), radius)


def no_macula(photo, strength, random):
    """A field around the disc that ends before the macula."""
    macula, radius = macula_place(photo), random.uniform(0.45, 0.6)
    centre = macula + np.sign(disc_place(photo) - macula) * (radius + _between(strength, 0.1, 0.25))
    return _field(photo, random.uniform(-0.1, 0.1), centre, radius)


def both_in_view(photo, random):
    """A narrow field that is not spoiled, so that the check cannot go by the field's size."""
    centre = (disc_place(photo) + macula_place(photo)) / 2
    return _field(photo, 0, centre, random.uniform(0.6, max(0.6, min(0.8, 1 - abs(centre)))))


def weak_signal(scan, strength, random):
    noise = random.standard_normal(scan.shape, np.float32) * random.uniform(15, 35)
    return _bytes(scan * _between(strength, 0.17, 0.05) + noise + random.uniform(10, 40))


def shadowed(scan, strength, random):
    """By a floater, a lid or a blink."""
    across = _grid(scan)[1] - random.uniform(-0.4, 0.4)
    cover = np.exp(-((across / _between(strength, 0.35, 0.9)) ** 8)) * random.uniform(0.88, 1)
    floor = random.choice(scan[:: max(1, len(scan) // 8)].ravel(), scan.shape)
    return _bytes(scan + (np.minimum(floor, np.median(scan)) - scan.astype("f4")) * cover)


SPOILERS = {
    "fundus": (
        *(blurred, blurred, tiny, blocky, hazy, dark, glaring),
        *(half_dark, half_dark, cut_off, corner_only, dark_macula, dark_macula),
        *(no_disc, no_disc, no_disc, no_macula, no_macula),
    ),
    "oct": (blurred, blurred, blurred, tiny, weak_signal, shadowed),
}
