"""The one function between decoded pixels and a network, in training and in prediction."""

from typing import Self

from pydantic import Field, model_validator

from retifuse.errors import RejectedImageError
from retifuse.images.bscan import clean_bscan
from retifuse.images.fundus import crop_to_retina, equalise_green
from retifuse.images.pixels import resize
from retifuse.images.reader import DECODE_SIDE
from retifuse.images.scan import Modality, Pixels, Scan
from retifuse.settings import Settings


class Clahe(Settings):
    clip_limit: float = Field(default=2.0, gt=0)
    tiles: int = Field(default=8, ge=1, le=32)


class Preprocessing(Settings):
    modality: Modality
    size: int = Field(ge=32, le=2048)
    clahe: Clahe | None = None

    @model_validator(mode="after")
    def _clahe_needs_colour(self) -> Self:
        if self.clahe and self.modality != "fundus":
            raise ValueError("clahe works on the green channel, so only on fundus photographs")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 3 if self.modality == "fundus" else 1

    @property
    def decode_side(self) -> int:
        """The least that a reduced decoding must keep of a picture's shorter side."""
        return max(DECODE_SIDE, 2 * self.size)


def check_modality(scan: Scan, settings: Preprocessing) -> None:
    if scan.modality not in (None, settings.modality):
        raise RejectedImageError(
            f"the file says that it holds {scan.modality} images, and this model is for "
            f"{settings.modality}; use a model for that kind"
        )


def preprocess(pixels: Pixels, settings: Preprocessing) -> Pixels:
    """Bytes of `settings.shape`. Stretched, not cut, to the square: no retina is lost.

    Each stream scales and normalises them inside the network, so that too is exported.
    """
    if settings.modality == "oct":
        return clean_bscan(pixels, settings.size).reshape(settings.shape)
    photo = resize(crop_to_retina(pixels), settings.size, settings.size)
    if settings.clahe:
        return equalise_green(photo, settings.clahe.clip_limit, settings.clahe.tiles)
    return photo
