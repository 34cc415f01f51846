"""The model folder: finding it, reading its manifest and checking its files."""

import hashlib
import json
import zlib
from pathlib import Path

from pydantic import ValidationError

from retifuse import __version__
from retifuse.errors import RetifuseError, readable
from retifuse.files import StrPath, write_json
from retifuse.models.manifest import FORMAT_VERSION, Manifest
from retifuse.models.migrations import migrate_manifest
from retifuse.settings import describe_invalid

MODEL_FOLDER = "model"
MANIFEST_FILE = "manifest.json"
ONNX_FILE = "model.onnx"
INT8_FILE = "model.int8.onnx"
WEIGHTS_FILE = "weights.safetensors"
CLASSES_FILE = "classes.npz"
GATE_FILE = "gate.onnx"
KIND_FILE = "gate.npz"
OWN_FILE = "own.npz"
CARD_FILE = "README.md"
RUN_FILE = "run.json"
STARTERS = ("oct", "fundus")
STARTERS_FOLDER = Path(__file__).parents[1] / "starters"
COPY_AGAIN = "Copy the model folder again."

_BINARIES = (ONNX_FILE, INT8_FILE, WEIGHTS_FILE, CLASSES_FILE, GATE_FILE, KIND_FILE, OWN_FILE)


def info(model: StrPath) -> Manifest:
    """Return a model's manifest without loading its network. A damaged file raises an error."""
    folder = find_model_folder(model)
    manifest = read_manifest(folder)
    for name in manifest.checksums.keys() & _BINARIES:
        path = folder / name
        if not path.exists() and name != WEIGHTS_FILE:  # prediction does not need them
            raise RetifuseError(f"{path} is missing. {COPY_AGAIN}")
        if path.exists() and _checksum(path) != manifest.checksums[name]:
            raise RetifuseError(f"{path} is damaged, or belongs to another model. {COPY_AGAIN}")
    return manifest


def find_model_folder(model: StrPath) -> Path:
    """Resolve a model folder, a run or a starter's name. A folder of that name comes first."""
    path = Path(model)
    for folder in (path, path / MODEL_FOLDER):
        if (folder / MANIFEST_FILE).is_file():
            return folder
        if (folder / ONNX_FILE).is_file():
            raise RetifuseError(f"{folder / MANIFEST_FILE} is missing. {COPY_AGAIN}")
    if (path / RUN_FILE).is_file():
        raise RetifuseError(
            f"The run {path} has no model: it has not finished, or is a comparison. "
            "To resume it, repeat its command."
        )
    if str(model) in STARTERS:
        return STARTERS_FOLDER / path
    raise RetifuseError(
        f"{path} is not a model: it has no {MANIFEST_FILE}. "
        f"Name a starter ({', '.join(STARTERS)}), a run of `retifuse train`, or its model folder."
    )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    with readable(path, COPY_AGAIN):
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise RetifuseError(
                f"{path} has format {content['format_version']}, and this retifuse reads up to "
                f"{FORMAT_VERSION}. Upgrade retifuse."
            )
        content = migrate_manifest(content)
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        faults = describe_invalid(error)
        raise RetifuseError(f"{path} is invalid:\n{faults}\n{COPY_AGAIN}") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest. Call this last, because it stores checksums of the other files."""
    checksums = {name: _checksum(folder / name) for name in _BINARIES if (folder / name).exists()}
    current = {"format_version": FORMAT_VERSION, "checksums": checksums}
    write_json(folder / MANIFEST_FILE, manifest.model_dump(mode="json") | current)


def model_digest(folder: Path) -> str:
    """Return a short hash of the manifest, which changes with each training or calibration."""
    return hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()[:12]


def model_version(folder: Path) -> str:
    return f"{__version__} model {read_manifest(folder).name} {model_digest(folder)}"


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"
