"""Diseases and off-centre views, drawn onto flattened B-scans of healthy eyes.

Public sets hold gross disease, scanned through the fovea, and often one device for each disease.
Drawn findings are mild as well as gross, and appear on every device.
"""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d, median_filter, minimum_filter1d

from retifuse.images.scan import Pixels


@dataclass(frozen=True)
class Retina:
    levels: np.ndarray
    surface: np.ndarray  # the row of the inner limiting membrane, in each column
    rpe: np.ndarray  # and that of the pigment epithelium

    @classmethod
    def of(cls, scan: Pixels) -> Self:
        levels = scan[..., 0].astype(np.float32)
        height, smooth = len(levels), cv2.blur(levels, (7, 3))
        start = round(0.5 * height)
        rpe = _smoothed(start + smooth[start : round(0.8 * height)].argmax(axis=0), 25)
        rows = np.arange(height)[:, np.newaxis]
        is_vitreous = (smooth < 55) & (rows < rpe - 0.16 * height)
        lowest = height - is_vitreous[::-1].argmax(axis=0)
        first = ((smooth > 65) & (rows > rpe - 0.45 * height)).argmax(axis=0)
        surface = _smoothed(np.minimum(first, lowest), 9)
        return cls(levels, np.minimum(surface, rpe - 0.08 * height), rpe)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.levels))[:, np.newaxis]

    @property
    def unit(self) -> float:
        """The usual thickness of this retina."""
        return float(np.median(self.rpe - self.surface))

    @property
    def fovea(self) -> float:
        """The fovea's column, as a share of the width."""
        closeness = self.bump(0.5, 0.25)
        return float(np.argmin((self.rpe - self.surface) / closeness)) / len(self.rpe)

    def across(self, centre: float, reach: float) -> np.ndarray:
        """Each column's distance from `centre` over `reach`. Both are shares of the width."""
        return (np.linspace(0, 1, len(self.rpe)) - centre) / reach

    def bump(self, centre: float, reach: float) -> np.ndarray:
        return np.asarray(np.exp(-0.5 * self.across(centre, reach) ** 2))

    def bridged_surface(self, span: int, sigma: float) -> np.ndarray:
        """A smooth line along the surface, which bridges any pit under `span` columns wide."""
        return np.asarray(gaussian_filter1d(minimum_filter1d(self.surface, span), sigma))

    def moved(self, shifts: np.ndarray) -> Self:
        """Each pixel takes the level that lies `shifts` rows below it."""
        places = np.broadcast_arrays(np.arange(len(self.rpe)), self.rows + shifts)
        x, y = (np.ascontiguousarray(place, np.float32) for place in places)
        levels = cv2.remap(self.levels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return replace(self, levels=levels)

    def with_surface(self, surface: np.ndarray) -> Self:
        """The layers above the photoreceptors swell or shrink to reach this surface."""
        base = self.rpe - 0.2 * self.unit
        share = np.clip((base - self.rows) / np.maximum(base - surface, 1), 0, 1)
        return replace(self.moved(share * (self.surface - surface)), surface=surface)

    def painted(self, mask: np.ndarray, level: np.ndarray | float) -> Self:
        soft = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.6)
        return replace(self, levels=self.levels + (level - self.levels) * soft)

    def fluid(self, random: Generator) -> np.ndarray:
        """Grey levels for fluid, like those of this scan's vitreous."""
        vitreous = self.levels[: max(2, int(self.surface.min()) - 4)]
        return np.asarray(random.choice(vitreous.ravel(), self.levels.shape))

    def with_cysts(self, random: Generator, centre: float, reach: float) -> Self:
        """Cystoid spaces side by side, with thin walls between them."""
        depth = (self.rows - self.surface) / (self.rpe - self.surface)
        layer = (depth - random.uniform(0.35, 0.55)) / random.uniform(0.1, 0.28)
        walls = _ripple(random, len(self.rpe), random.uniform(1, 3))
        slant = random.uniform(-0.6, 0.6) * (self.rows - self.surface)
        walls = np.interp(np.arange(len(walls)) + slant, np.arange(len(walls)), np.abs(walls))
        mask = self.across(centre, reach) ** 2 + layer**2 + np.exp(-4 * walls) * 2 < 1
        return self.painted(mask, random.uniform(0.02, 0.3) * self.levels)

    def spots(
        self, random: Generator, count: int, centre: float, reach: float, largest: float
    ) -> np.ndarray:
        """A mask of round spots in the middle layers, around a place."""
        mask, width = np.zeros_like(self.levels), len(self.rpe)
        for _ in range(count):
            column = int(np.clip(random.normal(centre, reach), 0, 0.99) * width)
            row = np.interp(
                random.uniform(0.3, 0.65), (0, 1), (self.surface[column], self.rpe[column])
            )
            size = random.uniform(0.3, 1) * largest * self.unit
            cv2.ellipse(mask, ((column, row), (size, size * random.uniform(0.7, 1.6)), 0), (1,), -1)
        return mask

    def pixels(self) -> Pixels:
        return np.asarray(self.levels.clip(0, 255)[..., np.newaxis], np.uint8)


def _smoothed(rows: np.ndarray, span: int) -> np.ndarray:
    return np.asarray(gaussian_filter1d(median_filter(rows, span).astype(float), span / 5))


def _ripple(random: Generator, width: int, sigma: float) -> np.ndarray:
    noise = gaussian_filter1d(random.standard_normal(width), sigma)
    return np.asarray(noise / noise.std())


def off_centre(scan: Pixels, random: Generator) -> Pixels:
    """A slice that misses the fovea, narrowly or widely."""
    return (edge_of_the_pit if random.random() < 0.35 else periphery)(scan, random)


def edge_of_the_pit(scan: Pixels, random: Generator) -> Pixels:
    """The pit is shallow, as it also is under a membrane."""
    retina = Retina.of(scan)
    width = len(retina.rpe)
    level = retina.bridged_surface(width // 6, width / 30)
    filling = (retina.surface - level).clip(0) * retina.bump(retina.fovea, 0.08)
    return retina.with_surface(retina.surface - random.uniform(0.2, 0.7) * filling).pixels()


def periphery(scan: Pixels, random: Generator) -> Pixels:
    """The scan's flanks, joined, with large vessels and more nerve fibres."""
    width, fovea = scan.shape[1], Retina.of(scan).fovea
    gap = random.uniform(0.07, 0.2)
    flanks = [scan[:, 8 : round((fovea - gap) * width)], scan[:, round((fovea + gap) * width) : -8]]
    flank = max(flanks[:: random.choice([-1, 1])], key=lambda one: one.shape[1] > width / 5)
    flank = flank if flank.shape[1] > width / 5 else scan[:, 8 : width // 4]
    tiles = np.hstack([flank, flank[:, ::-1]] * 4)
    length = round(flank.shape[1] * random.uniform(1.3, 3))
    start = random.integers(2 * flank.shape[1])
    view = cv2.resize(tiles[:, start : start + length], (width, len(scan)))
    retina = Retina.of(np.asarray(view[..., np.newaxis], np.uint8))
    fibres = (
        random.uniform(0, 0.35) * retina.unit * retina.bump(random.random(), random.uniform(0.2, 1))
    )
    vessels = [(random.random(), random.uniform(0.004, 0.014)) for _ in range(random.integers(8))]
    crossings = sum((retina.bump(*one) for one in vessels), np.zeros(width)).clip(0, 1)
    retina = retina.with_surface(retina.surface - random.uniform(0, 0.1) * retina.unit * crossings)
    depth = retina.rows - retina.surface
    gain = 1 + random.uniform(0.2, 0.9) * (
        (depth > 0) & (depth < fibres + 0.3 * retina.unit * crossings)
    )
    gain = gain * (1 - random.uniform(0.4, 0.85) * crossings * (depth > 0.3 * retina.unit))
    return replace(retina, levels=retina.levels * cv2.blur(gain, (3, 3))).pixels()


def with_hyaloid(scan: Pixels, random: Generator) -> Pixels:
    """The back of the vitreous: a faint line above the retina, which is no disease."""
    retina = Retina.of(scan)
    width = len(retina.rpe)
    level = retina.bridged_surface(width // 8, width / 25)
    attachment = random.uniform(0, 1.3) * retina.bump(retina.fovea, random.uniform(0.05, 0.2))
    gap = random.uniform(0.1, 0.7) * retina.unit * (1 + 0.3 * _ripple(random, width, width / 8))
    line = level - gap * (1 - attachment).clip(0)
    brightness = random.uniform(25, 80) * (1 + 0.4 * _ripple(random, width, width / 20))
    film = np.exp(-(((retina.rows - line) / random.uniform(0.6, 1.2)) ** 2)) * brightness
    return replace(retina, levels=np.maximum(retina.levels, film)).pixels()


def with_oedema(scan: Pixels, random: Generator, *, cysts: bool) -> Pixels:
    """A swelling with cysts and perhaps exudates; without `cysts`, exudates alone."""
    retina = Retina.of(scan)
    centre, reach = random.uniform(0.25, 0.75), random.uniform(0.03, 0.12)
    if cysts:
        severity = random.random()
        swelling = 0.6 * severity * retina.unit * retina.bump(centre, reach)
        retina = retina.with_surface(retina.surface - swelling)
        if severity > 0.3 and random.random() < 0.5:
            retina = retina.with_cysts(random, centre, reach)
        count, size = int(random.integers(2, 9)), 0.16 + 0.2 * severity
        mask = retina.spots(random, count, centre, 0.7 * reach, size)
        retina = retina.painted(mask, retina.levels * random.uniform(0.05, 0.4))
    if not cysts or random.random() < 0.6:
        count, size = int(random.integers(2, 14)), 0.08 + 0.35 * random.random() ** 3
        mask = retina.spots(random, count, centre, 0.7 * reach, size)
        shadows = np.exp(-random.uniform(0.05, 0.25) * mask.cumsum(axis=0))
        retina = replace(retina, levels=retina.levels * shadows)
        retina = retina.painted(mask, random.uniform(170, 255))
    return retina.pixels()


def with_drusen(scan: Pixels, random: Generator) -> Pixels:
    """Grey mounds that lift the pigment epithelium."""
    retina = Retina.of(scan)
    centre, largest = random.uniform(0.3, 0.7), random.uniform(0.16, 0.45)
    mounds = [
        size * retina.bump(random.normal(centre, 0.1), size * random.uniform(0.03, 0.07))
        for size in (largest, *random.uniform(0.08, largest, random.integers(6)))
    ]
    return _with_raised_rpe(retina, random, retina.unit * np.max(mounds, axis=0)).pixels()


def with_neovascularisation(scan: Pixels, random: Generator) -> Pixels:
    """A broad, irregular mound under the pigment epithelium, with fluid or tissue upon it."""
    retina = Retina.of(scan)
    width, unit = len(retina.rpe), retina.unit
    centre, reach = random.normal(retina.fovea, 0.06), random.uniform(0.07, 0.22)
    mound = (1 - retina.across(centre, reach) ** 2).clip(0) ** 0.8
    mound *= (1 + 0.25 * _ripple(random, width, random.uniform(2, 7))).clip(0)
    retina = _with_raised_rpe(retina, random, random.uniform(0.12, 0.6) * unit * mound)
    for _ in range(random.integers(1, 3)):
        place = retina.across(centre + random.uniform(-1, 1) * reach, random.uniform(0.03, 0.12))
        lift = random.uniform(0.1, 0.45) * unit * (1 - place**2).clip(0)
        tissue = random.uniform(90, 170) * (1 + 0.15 * random.standard_normal(scan.shape[:2]))
        filling = retina.fluid(random) + random.uniform(0, 25) if random.random() < 0.7 else tissue
        retina = _with_subretinal_space(retina, lift, filling)
    return retina.pixels()


def _with_raised_rpe(retina: Retina, random: Generator, lift: np.ndarray) -> Retina:
    depth = retina.rpe + 2 - retina.rows
    retina = retina.moved(lift * (depth > 0) * np.clip(1.25 - depth / retina.unit, 0, 1))
    grain = 1 + 0.15 * random.standard_normal(depth.shape)
    retina = retina.painted((depth > 1) & (depth < lift), random.uniform(60, 130) * grain)
    return replace(retina, rpe=retina.rpe - lift)


def _with_subretinal_space(retina: Retina, lift: np.ndarray, filling: np.ndarray) -> Retina:
    depth = retina.rpe - 2 - retina.rows
    return retina.moved(lift * (depth > 0)).painted((depth > 0) & (depth < lift), filling)


def with_other_disease(scan: Pixels, random: Generator) -> Pixels:
    draw = (_membrane, _hole, _detachment)[random.choice(3, p=(0.5, 0.4, 0.1))]
    return draw(Retina.of(scan), random).pixels()


def with_hole_in_oedema(scan: Pixels, random: Generator) -> Pixels:
    """Real holes have the cysts of oedema at their edges, so only the gap tells the two apart."""
    retina = Retina.of(scan)
    width, thickness = len(retina.rpe), retina.rpe - retina.surface
    centre = np.argmax(gaussian_filter1d(thickness, width / 20) * retina.bump(0.5, 0.2)) / width
    return _with_gap(retina, random, float(centre), random.uniform(0.01, 0.05)).pixels()


def _membrane(retina: Retina, random: Generator) -> Retina:
    """An epiretinal membrane: a taut bright line that fills the pit and wrinkles the surface."""
    width, unit = len(retina.rpe), retina.unit
    centre, reach = random.normal(retina.fovea, 0.05), random.uniform(0.1, 0.3)
    extent = np.exp(-(retina.across(centre, 1.3 * reach) ** 4))
    taut = retina.bridged_surface(width // 8, width / 30)
    swelling = random.uniform(0, 0.5) * unit * retina.bump(centre, 0.6 * reach)
    line = retina.surface + (taut - retina.surface) * extent - swelling
    pit = (retina.surface - swelling - line).clip(0) * random.uniform(-0.7, 0.8)
    folds = _ripple(random, width, random.uniform(1, 3)).clip(0) * random.uniform(0.02, 0.1) * unit
    retina = retina.with_surface(line + pit.clip(0) + folds * extent)
    if random.random() < 0.25:
        cysts = retina.spots(random, int(random.integers(1, 6)), centre, 0.04, 0.25)
        retina = retina.painted(cysts, 0.2 * retina.levels)
    film = np.exp(-(((retina.rows - line) / random.uniform(0.5, 0.9)) ** 2)) * extent
    brightness = random.uniform(150, 255) * (1 + 0.15 * _ripple(random, width, 2))
    return replace(retina, levels=np.maximum(retina.levels, film * brightness))


def _hole(retina: Retina, random: Generator) -> Retina:
    """A macular hole with swollen, cystic edges. Most reach the pigment epithelium."""
    centre, radius = retina.fovea, random.uniform(0.005, 0.06)
    rim = retina.rpe - retina.unit * random.uniform(1.15, 2.1)
    swelling = retina.bump(centre, radius + random.uniform(0.04, 0.09))
    retina = retina.with_surface(retina.surface + (rim - retina.surface).clip(max=0) * swelling)
    for side in (-1, 1):
        if (reach := random.uniform(0, 0.08)) > 0.015:
            retina = retina.with_cysts(random, centre + side * (radius + 0.015 + reach), reach)
    return _with_gap(retina, random, centre, radius)


def _with_gap(retina: Retina, random: Generator, centre: float, radius: float) -> Retina:
    width, unit = len(retina.rpe), retina.unit
    height = (retina.rpe - retina.rows) / (retina.rpe - retina.surface)
    neck, base, mouth = random.uniform((0.35, 0, 0.01), (0.75, 0.08, 0.05))
    flare = np.where(
        height < neck, base * (1 - height / neck) ** 2, mouth * ((height - neck) / (1 - neck)) ** 2
    )
    walls = radius + flare + 0.002 * _ripple(random, len(height), 1)[:, np.newaxis]
    floor = 1.5 if random.random() < 0.85 else 0.45 * unit
    gap = (np.abs(retina.across(centre, 1)) < walls) & (retina.rows < retina.rpe - floor)
    gap &= height < 1.1
    light = 1 + random.uniform(0, 0.6) * retina.bump(centre, radius) * (height < 0)
    retina = replace(retina, levels=retina.levels * light).painted(gap, retina.fluid(random))
    if random.random() < 0.4:  # an operculum
        row = retina.surface[int(centre * width)] - random.uniform(-0.1, 0.5) * unit
        lid = (retina.across(centre, radius + 0.005) ** 2 + ((retina.rows - row) / 2) ** 2) < 1
        retina = retina.painted(lid, random.uniform(70, 150))
    return retina


def _detachment(retina: Retina, random: Generator) -> Retina:
    """Clear fluid that lifts the retina off a flat pigment epithelium."""
    place = retina.across(random.normal(retina.fovea, 0.08), random.uniform(0.06, 0.3))
    lift = random.uniform(0.2, 1) * retina.unit * (1 - place**2).clip(0) ** 1.3
    return _with_subretinal_space(retina, lift, retina.fluid(random) + random.uniform(0, 20))
