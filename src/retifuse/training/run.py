"""A run's folder: who may write to it, and what lies where."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from retifuse.datasets.dataset import Case
from retifuse.datasets.split_record import SPLIT_RECORD_FILE
from retifuse.errors import RetifuseError, readable
from retifuse.files import (
    LOCK_FILE,
    PARTIAL_SUFFIX,
    claimed_folder,
    file_digest,
    write_json,
    writing,
)
from retifuse.images.names import identify
from retifuse.models.folder import MODEL_FOLDER, RUN_FILE
from retifuse.models.manifest import FORMAT_VERSION
from retifuse.models.provenance import record_path
from retifuse.parallel import map_in_order
from retifuse.progress import track
from retifuse.reports.report import REPORT_FILE
from retifuse.tasks import MASK_PREFIX
from retifuse.training.recipe import Recipe

RECIPE_FILE = "recipe.toml"
SPLIT_FILE = "split.csv"
IMAGE_CACHE, THUMBNAIL_CACHE, MASK_CACHE = "images.npy", "thumbnails.npy", "masks.npy"
BAG_CACHE, FOLD_CACHE = "bags.npy", "folds.npy"
METRICS_FILE = "metrics.json"
TRIALS_FOLDER = "trials"
_CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class Run(PathLike[str]):
    """A training's folder. It can be passed wherever a model's path is expected."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def model(self) -> Path:
        return self.folder / MODEL_FOLDER

    @property
    def checkpoint(self) -> Path:
        """Everything that only an unfinished run needs."""
        return self.folder / _CHECKPOINT

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    @property
    def audit(self) -> Path:
        return self.folder / "audit.json"

    @property
    def earlier(self) -> Path:
        """The record of the images that its base model has seen."""
        return record_path(self.model)

    @property
    def is_finished(self) -> bool:
        # The checkpoint goes last, so a model without one is complete even if files were moved.
        return self.model.exists() and (self.report.exists() or not self.checkpoint.exists())

    @property
    def has_progress(self) -> bool:
        return (
            any(self.checkpoint.rglob("*.safetensors"))
            or (self.checkpoint / TRIALS_FOLDER).exists()
        )

    def metrics(self) -> dict[str, Any] | None:
        """The metrics of the validation images. Runs before format 4 have none."""
        with readable(path := self.folder / METRICS_FILE, "Restore it, or delete it."):
            return dict(json.loads(path.read_bytes())) if path.exists() else None

    def findings(self) -> list[dict[str, Any]]:
        with readable(self.audit, "Write it again with `retifuse audit DATA -o`."):
            return list(json.loads(self.audit.read_bytes())["findings"])

    def check_is_ours(self, recipe: Recipe, data_digest: str) -> None:
        """The folder must be new, empty, or hold this same run."""
        if not (self.folder / RUN_FILE).is_file():
            if self.folder.is_file() or any(map(_is_content, self.folder.glob("*"))):
                raise RetifuseError(f"{self.folder} is in use and is no run. Choose another -o.")
            return
        with readable(self.folder / RUN_FILE, "Restore it, or choose another folder with -o."):
            stored = json.loads((self.folder / RUN_FILE).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise RetifuseError(f"{self.folder} is from a newer retifuse. Upgrade retifuse.")
            theirs, their_data = _flat(Recipe(**stored["recipe"]).as_dict()), stored["data"]
        ours = _flat(recipe.as_dict())
        changes = [
            f"{key} is {theirs.get(key)!r} there, not {ours.get(key)!r}"
            for key in {**theirs, **ours}
            if theirs.get(key) != ours.get(key)
        ]
        if their_data != data_digest:
            changes.append(
                "its images, labels or splits differ, or one of --from, --weights, --against, "
                "--external, --external-map, --seeds and --tune"
            )
        if changes:
            raise RetifuseError(
                f"{self.folder} holds another run: {'; '.join(changes[:4])}. "
                "Repeat its own command to resume it, or choose another folder with -o."
            )

    @contextmanager
    def claimed(self, recipe: Recipe, data_digest: str) -> Iterator[None]:
        """Lock the folder against other processes."""
        with claimed_folder(self.folder):
            self.check_is_ours(recipe, data_digest)
            if not (self.folder / RUN_FILE).exists():
                self.drop_checkpoint()
            try:
                if not self.is_finished:
                    write_json(self.folder / RUN_FILE, _identity(recipe, data_digest))
                    with writing(self.folder / RECIPE_FILE) as stream:
                        stream.write(tomli_w.dumps(recipe.as_dict()))
                yield
            except (RetifuseError, OSError):
                if not self.model.exists() and not self.has_progress:
                    self._abandon()
                raise

    def _abandon(self) -> None:
        """Free the folder of a run that has learnt nothing, for a corrected command."""
        self.drop_checkpoint()
        for name in (
            self.earlier.name,
            SPLIT_RECORD_FILE,
            SPLIT_FILE,
            self.audit.name,
            RECIPE_FILE,
            RUN_FILE,
        ):
            (self.folder / name).unlink(missing_ok=True)

    def drop_checkpoint(self) -> None:
        shutil.rmtree(self.checkpoint, ignore_errors=True)


def digest_data(cases: Sequence[Case]) -> str:
    """Hash the contents, labels, patients and splits. Moving the data does not change this."""

    def content(path: Path) -> str:
        try:
            return file_digest(path)
        except OSError:  # the audit reports it
            return ""

    def digest(case: Case) -> bytes:
        patient = case.patient or identify(case.name).patient
        further = list(case.targets.items())[1:]
        targets = [
            content(Path(v)) if key.startswith(MASK_PREFIX) else [key, v] for key, v in further
        ]
        return json.dumps([content(case.path), case.label, patient, case.split, *targets]).encode()

    parts = track(map_in_order(digest, cases), "Checking files", len(cases))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _identity(recipe: Recipe, data_digest: str) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, "data": data_digest, "recipe": recipe.as_dict()}


def _is_content(path: Path) -> bool:
    """Windows cannot delete the cache of an abandoned run while it is still mapped."""
    is_cache = (
        path.name == _CHECKPOINT
        and (path / IMAGE_CACHE).is_file()
        and all(file.suffix == ".npy" for file in path.iterdir())
    )
    is_leftover = is_cache or path.name.endswith(PARTIAL_SUFFIX)
    return path.name not in (LOCK_FILE, ".DS_Store") and not is_leftover


def _flat(value: object, key: str = "") -> dict[str, object]:
    if not isinstance(value, dict | list):
        return {key.removeprefix("."): value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, part in parts for k, v in _flat(part, f"{key}.{name}").items()}
