"""The manifest, which says what a model's network takes and gives."""

from typing import Any, Literal

from pydantic import Field

from retifuse.images.preprocess import Preprocessing
from retifuse.settings import Settings

FORMAT_VERSION = 3

# A picture must be of the modality (or like the model's own images), gradable, and like a class.
Check = Literal["kind", "own", "quality", "classes"]
Decision = Literal["likeliest", "median"]


class TrustSettings(Settings):
    """What the thresholds are set for."""

    error_rate: float = Field(default=0.05, gt=0, lt=1)  # among `ok` answers
    sensitivity: float = Field(default=0.9, gt=0, lt=1)  # for referable DR
    gate: bool = True


class Calibration(Settings):
    temperature: float = Field(default=1.0, gt=0)
    aims: TrustSettings | None = None  # None where nothing was fitted
    images: int = 0
    notes: tuple[str, ...] = ()


class Thresholds(Settings):
    confidence: float = Field(default=0, ge=0, lt=1)  # below it, an answer is uncertain
    referable: float = Field(default=0.5, gt=0, lt=1)  # used by five-grade DR models


class Int8(Settings):
    used: bool = False
    reason: str = "int8 was not tried"


class Provenance(Settings):
    recipe: dict[str, Any]
    training_images: dict[str, int]  # by class
    class_map: dict[str, str] = Field(default_factory=dict)  # applied to the training labels
    backbone_licences: dict[str, str]
    started_from: str = ""  # the recipe of the model that training went on from
    terms: tuple[str, ...] = ()  # inherited from the data behind the gate or an earlier model
    precision: str
    versions: dict[str, str]


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...] = Field(min_length=2)
    parameters: int
    preprocessing: Preprocessing
    trained_on: Literal["colour", "grey", "both"]
    decision: Decision = "likeliest"
    int8: Int8 = Int8()
    checks: tuple[Check, ...] = ()
    calibration: Calibration = Calibration()
    thresholds: Thresholds = Thresholds()
    provenance: Provenance
    checksums: dict[str, str] = Field(default_factory=dict)  # CRC-32, by file; from format 3

    @property
    def streams(self) -> list[str]:
        """The backbones of the network in the folder."""
        recipe = self.provenance.recipe
        specs = [recipe["student"]["stream"]] if "student" in recipe else recipe["streams"]
        return [spec["backbone"] for spec in specs]
