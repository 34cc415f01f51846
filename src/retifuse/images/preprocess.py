"""The one function between decoded pixels and a network, in training and in prediction."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from retifuse.errors import RejectedImageError
from retifuse.images.band import flatten_bscan
from retifuse.images.bscan import clean_bscan, stretched
from retifuse.images.composite import bare_bscan
from retifuse.images.fundus import equalise_green, find_retina
from retifuse.images.illumination import correct_illumination
from retifuse.images.pixels import resize
from retifuse.images.reader import DECODE_SIDE
from retifuse.images.scan import Modality, Pixels, Scan
from retifuse.images.window import Window
from retifuse.settings import Settings


class Clahe(Settings):
    clip_limit: float = Field(default=2.0, gt=0)
    tiles: int = Field(default=8, ge=1, le=32)


class Preprocessing(Settings):
    modality: Modality
    size: int = Field(ge=32, le=2048)
    height: int | None = Field(default=None, ge=32, le=2048)  # if not `size`, which is the width
    normalise: bool = False  # flatten a B-scan; take a photograph's lighting and colour out
    stretch: bool = False  # a B-scan's grey levels, so that the brightest is white
    clahe: Clahe | None = None
    decode_size: int | None = Field(default=None, ge=32)  # in place of the default `decode_side`

    @model_validator(mode="after")
    def _clahe_needs_colour(self) -> Self:
        if self.clahe and self.modality != "fundus":
            raise ValueError("clahe works on the green channel, so only on fundus photographs")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height or self.size, self.size, 3 if self.modality == "fundus" else 1

    @property
    def decode_side(self) -> int:
        """The least that a reduced decoding must keep of a picture's shorter side."""
        usual = max(DECODE_SIDE, 3 * self.size // 2 if self.normalise else 2 * self.size)
        return self.decode_size or usual


def check_modality(scan: Scan, settings: Preprocessing) -> None:
    if scan.modality not in (None, settings.modality):
        raise RejectedImageError(
            f"the file says that it holds {scan.modality} images, and this model is for "
            f"{settings.modality}; use a model for that kind"
        )


@dataclass(frozen=True)
class Prepared:
    pixels: Pixels  # the network's input
    retina: Pixels  # as taken: the whole B-scan, or the photograph's crop
    window: Window  # where `pixels` lie in the original


def preprocess(pixels: Pixels, settings: Preprocessing) -> Pixels:
    """Bytes of `settings.shape`. Stretched, not cut, to that shape: no retina is lost.

    Each stream scales and normalises them inside the network, so that too is exported.
    """
    return prepare_picture(pixels, settings).pixels


def prepare_picture(pixels: Pixels, settings: Preprocessing) -> Prepared:
    height, width, _ = settings.shape
    if settings.modality == "oct":
        pixels, box = bare_bscan(pixels)
        pixels = stretched(pixels) if settings.stretch else pixels
        if settings.normalise:
            scan, window = flatten_bscan(pixels, width, height)
        else:
            scan, window = clean_bscan(pixels, width, height), Window()
        return Prepared(scan.reshape(settings.shape), pixels, window.within(box))
    retina, window = find_retina(pixels)
    photo = resize(retina, width, height)
    if settings.normalise:
        photo = correct_illumination(photo)
    if settings.clahe:
        photo = equalise_green(photo, settings.clahe.clip_limit, settings.clahe.tiles)
    return Prepared(photo, retina, window)
