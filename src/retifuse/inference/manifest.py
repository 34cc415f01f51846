"""The model folder, and the manifest that says what its network takes and gives."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.preprocess import Preprocessing
from retifuse.settings import Settings, describe_invalid

FORMAT_VERSION = 1
MODEL_FOLDER = "model"
MANIFEST_FILE = "manifest.json"
ONNX_FILE = "model.onnx"
WEIGHTS_FILE = "weights.safetensors"
RUN_FILE = "run.json"


class Calibration(Settings):
    temperature: float = Field(default=1.0, gt=0)


class Thresholds(Settings):
    referable: float = Field(default=0.5, gt=0, lt=1)  # used by five-grade DR models


class Provenance(Settings):
    recipe: dict[str, Any]
    training_images: dict[str, int]  # by class
    class_map: dict[str, str] = Field(default_factory=dict)  # applied to the training labels
    backbone_licences: dict[str, str]
    precision: str
    versions: dict[str, str]


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...] = Field(min_length=2)
    parameters: int
    preprocessing: Preprocessing
    trained_on: Literal["colour", "grey", "both"]
    calibration: Calibration = Calibration()
    thresholds: Thresholds = Thresholds()
    provenance: Provenance


def find_model_folder(model: StrPath) -> Path:
    """The model folder, given itself or its run."""
    path = Path(model)
    for folder in (path, path / MODEL_FOLDER):
        if (folder / MANIFEST_FILE).is_file():
            return folder
    if (path / RUN_FILE).is_file():
        raise RetifuseError(f"The run {path} has not finished. Repeat its train command to resume.")
    raise RetifuseError(
        f"{path} is not a model: it has no {MANIFEST_FILE}. "
        "Name a run that `retifuse train` wrote, or its model folder."
    )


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
