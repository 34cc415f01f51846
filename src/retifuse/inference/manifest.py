"""The model folder, and the manifest that says what its network takes and gives."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from retifuse import __version__
from retifuse.errors import RetifuseError
from retifuse.files import StrPath, write_json
from retifuse.images.preprocess import Preprocessing
from retifuse.settings import Settings, describe_invalid

FORMAT_VERSION = 2
MODEL_FOLDER = "model"
MANIFEST_FILE = "manifest.json"
ONNX_FILE = "model.onnx"
INT8_FILE = "model.int8.onnx"
WEIGHTS_FILE = "weights.safetensors"
CLASSES_FILE = "classes.npz"
CARD_FILE = "README.md"
RUN_FILE = "run.json"
STARTERS = ("oct", "fundus")
STARTERS_FOLDER = Path(__file__).parents[1] / "starters"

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

    @property
    def streams(self) -> list[str]:
        """The backbones of the network in the folder."""
        recipe = self.provenance.recipe
        specs = [recipe["student"]["stream"]] if "student" in recipe else recipe["streams"]
        return [spec["backbone"] for spec in specs]


def find_model_folder(model: StrPath) -> Path:
    """The model folder, given itself, its run, or a starter's name. Your own folder comes first."""
    path = Path(model)
    is_starter = str(model) in STARTERS and not (path / RUN_FILE).is_file()
    for folder in (path, path / MODEL_FOLDER, *[STARTERS_FOLDER / path] * is_starter):
        if (folder / MANIFEST_FILE).is_file():
            return folder
    if (path / RUN_FILE).is_file():
        raise RetifuseError(f"The run {path} has not finished. Repeat its train command to resume.")
    raise RetifuseError(
        f"{path} is not a model: it has no {MANIFEST_FILE}. "
        f"Name a starter ({', '.join(STARTERS)}), a run of `retifuse train`, or its model folder."
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST_FILE, manifest.model_dump(mode="json"))


def model_version(folder: Path) -> str:
    """Changes with the release, and with any new training or calibration of the model."""
    digest = hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()[:12]
    return f"{__version__} model {info(folder).provenance.recipe['name']} {digest}"


def info(model: StrPath) -> Manifest:
    """What a model is, without loading its network."""
    path = find_model_folder(model) / MANIFEST_FILE
    remedy = "Copy the model folder again."
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise RetifuseError(
                f"{path} has format {content['format_version']}, and this retifuse reads up to "
                f"{FORMAT_VERSION}. Upgrade retifuse."
            )
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise RetifuseError(f"{path} is invalid:\n{describe_invalid(error)}\n{remedy}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise RetifuseError(f"{path} is damaged ({error!r}). {remedy}") from error
