"""The manifest, which says what a model's network takes and gives."""

from typing import Any, Literal

from pydantic import Field, computed_field, model_validator

from retifuse.images.preprocess import Preprocessing
from retifuse.settings import Settings
from retifuse.tasks import Task, Thresholds

FORMAT_VERSION = 4

# kind: the picture is of the model's modality. own: or else it is like the calibration images.
# quality: it is gradable. classes: its embedding is in distribution.
Check = Literal["kind", "own", "quality", "classes"]


class TrustSettings(Settings):
    """The targets that the thresholds are fitted to."""

    missed_share: float = Field(default=0.05, gt=0, lt=1)  # of the cases to refer, those cleared
    error_rate: float = Field(default=0.05, gt=0, lt=1)  # among `ok` answers
    sensitivity: float = Field(default=0.9, gt=0, lt=1)  # of the column `referable`
    gate: bool = True


class Outcomes(Settings):
    """Counts of a model's results on its calibration images."""

    to_refer: int
    missed: int
    others: int
    cleared: int
    ok: int


class Calibration(Settings):
    temperature: float = Field(default=1.0, gt=0)  # the main task's, for those who run the ONNX
    aims: TrustSettings | None = None  # the targets; None if nothing was fitted
    images: int = 0
    before: Outcomes | None = None
    after: Outcomes | None = None
    median_ood_score: float | None = Field(default=None, gt=0)  # of those images, if enough
    notes: tuple[str, ...] = ()


class Int8(Settings):
    used: bool = False
    reason: str = "int8 was not tried"


class Provenance(Settings):
    recipe: dict[str, Any]
    training_images: dict[str, int]  # by class of the main task
    class_map: dict[str, str] = Field(default_factory=dict)  # applied to the training labels
    backbone_licences: dict[str, str]
    backbone_files: dict[str, str] = Field(default_factory=dict)  # the user's own: name and digest
    started_from: str = ""  # the recipe of the model that was fine-tuned
    terms: tuple[str, ...] = ()  # from the data behind the input check or an earlier model
    precision: str
    versions: dict[str, str]


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    tasks: tuple[Task, ...] = Field(min_length=1)  # the main one first, any segmentation last
    parameters: int
    preprocessing: Preprocessing
    trained_on: Literal["colour", "grey", "both"]
    int8: Int8 = Int8()
    checks: tuple[Check, ...] = ()
    calibration: Calibration = Calibration()
    provenance: Provenance
    checksums: dict[str, str] = Field(default_factory=dict)  # CRC-32, by file; from format 3

    @model_validator(mode="before")
    @classmethod
    def _without_computed_fields(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value for key, value in content.items() if key not in cls.model_computed_fields
        }

    # These three repeat the main task's, for programs that read the manifest.
    @computed_field  # type: ignore[prop-decorator]
    @property
    def classes(self) -> tuple[str, ...]:
        return self.tasks[0].classes

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decision(self) -> str:
        return self.tasks[0].decision

    @computed_field  # type: ignore[prop-decorator]
    @property
    def thresholds(self) -> Thresholds:
        return self.tasks[0].thresholds

    @property
    def name(self) -> str:
        return str(self.provenance.recipe["name"])

    @property
    def streams(self) -> list[str]:
        """The backbones of the network in the folder."""
        recipe = self.provenance.recipe
        specs = [recipe["student"]["stream"]] if "student" in recipe else recipe["streams"]
        return [spec["backbone"] for spec in specs]
