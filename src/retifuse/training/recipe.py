"""A recipe: all that defines a training, validated before any work starts."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from retifuse.datasets.splits import SplitSettings
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.preprocess import Preprocessing
from retifuse.models.manifest import TrustSettings
from retifuse.networks.specs import FusionSpec, HeadSpec, StreamSpec
from retifuse.presets import DR_GRADES, DR_STAGES
from retifuse.settings import Settings, describe_invalid
from retifuse.tasks import Task, TaskSpec, name_key

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MOST_FOLDS = 20
_SHORTCUTS = {
    "epochs": "training.epochs",
    "seed": "training.seed",
    "by": "training.label_unit",
    "split_seed": "split.seed",
    "folds": "split.folds",
    "fold_column": "split.fold_column",
}


class SplitSpec(SplitSettings):
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    folds: int | None = Field(default=None, ge=2, le=MOST_FOLDS)
    fold_column: str | None = None  # each of its values is a fold


class TrainingSettings(Settings):
    tuning: Literal["joint", "separate", "frozen"] = "joint"
    epochs: PositiveInt = 20
    images_per_epoch: int | None = Field(default=None, ge=2)  # if not the training set's size
    batch_size: int = Field(default=32, ge=2)
    optimizer: Literal["adam", "adamw"] = "adam"
    learning_rate: float = Field(default=0.001, gt=0)
    weight_decay: float = Field(default=0, ge=0)
    schedule: Literal["constant", "cosine", "drop-on-rise"] = "cosine"
    warmup: float = Field(default=0, ge=0, lt=1)  # the share of the steps
    clip_norm: float | None = Field(default=None, gt=0)
    balance: float = Field(default=0, ge=0, le=1)  # 1 shows every class equally often
    source_weights: dict[str, PositiveFloat] = Field(default_factory=dict)  # of their images' draws
    mask_share: float = Field(default=0.1, gt=0, lt=1)  # the least share of draws with a mask
    mosaics: float = Field(default=0, ge=0, le=1)  # of the draws with masks but no class label
    label_unit: Literal["image", "eye"] = "image"  # what a label is true of; a volume is one image
    diseased_share: float = Field(default=0.1, gt=0, le=1)  # the least, of a volume's slices
    logit_adjustment: bool = False  # undo the balancing, and each source's own class shares
    ordinal: float = Field(default=0, ge=0)  # for ordinal tasks only
    head_rate_factor: float = Field(default=1, gt=0)  # times the streams' learning rate
    freeze_depthwise: bool = False  # their gradient is slow on a CPU
    keep: Literal["best", "last"] = "best"
    flips: tuple[Literal["horizontal", "vertical"], ...] = ()
    other_devices: bool = False
    drawn_oedema: float = Field(default=0, ge=0, lt=1)  # the share of NORMAL and DME scans
    drawn_drusen: float = Field(default=0, ge=0, lt=1)  # the share of NORMAL scans
    drawn_cnv: float = Field(default=0, ge=0, lt=1)  # likewise
    drawn_other_disease: float = Field(default=0, ge=0, lt=1)  # likewise
    off_centre: float = Field(default=0, ge=0, lt=1)  # likewise
    small_first: float = Field(default=0, ge=0, lt=1)  # the share of the steps on smaller pictures
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63)


class StudentSettings(Settings):
    """One small stream that learns from the recipe's network, and is exported in its place."""

    stream: StreamSpec
    epochs: PositiveInt = 10
    learning_rate: float = Field(default=0.0004, gt=0)
    temperature: float = Field(default=2, gt=0)
    teacher_share: float = Field(default=0.5, gt=0, le=1)


class Recipe(Settings):
    name: str
    dr_classes: Literal[3, 5] = 5  # what DR grades become; other labels stay as they are
    tasks: tuple[TaskSpec, ...] = ()  # by default one, from the data's label column
    preprocessing: Preprocessing
    streams: tuple[StreamSpec, ...] = Field(min_length=1)
    fusion: FusionSpec = FusionSpec()
    head: HeadSpec = HeadSpec()
    split: SplitSpec = SplitSpec()
    training: TrainingSettings = TrainingSettings()
    student: StudentSettings | None = None
    trust: TrustSettings = TrustSettings()

    @model_validator(mode="after")
    def _augmentation_fits_the_pictures(self) -> Self:
        modality, is_normalised = self.preprocessing.modality, self.preprocessing.normalise
        if self.training.other_devices and modality == "fundus" and not is_normalised:
            raise ValueError("training.other_devices on photographs needs preprocessing.normalise")
        drawn = ("drawn_oedema", "drawn_drusen", "drawn_cnv", "drawn_other_disease", "off_centre")
        for key in drawn:
            if getattr(self.training, key) and not (modality == "oct" and is_normalised):
                raise ValueError(f"training.{key} needs B-scans, and preprocessing.normalise")
        return self

    @model_validator(mode="after")
    def _tasks_fit_one_network(self) -> Self:
        kinds = [task.kind for task in self.tasks]
        if kinds[:1] == ["segmentation"] or kinds.count("segmentation") > 1:
            raise ValueError("tasks may include one segmentation task, but not as the first")
        if len({name_key(task.name) for task in self.tasks}) < len(self.tasks):
            raise ValueError("each of the tasks needs a name of its own")
        return self

    @property
    def exported(self) -> "Recipe":
        """The recipe of the network that the run ends with."""
        if not self.student:
            return self
        own = {"epochs": self.student.epochs, "learning_rate": self.student.learning_rate}
        training = self.training.model_copy(update=own | {"tuning": "joint"})
        network = {"streams": (self.student.stream,), "fusion": FusionSpec(), "head": HeadSpec()}
        return self.model_copy(update={**network, "training": training, "student": None})

    @property
    def split_seed(self) -> int:
        """By default a single split follows the training's seed, and folds do not."""
        if self.split.seed is not None:
            return self.split.seed
        return 0 if self.split.folds else self.training.seed

    @property
    def dr_scale(self) -> Task | None:
        if self.preprocessing.modality != "fundus":
            return None
        return DR_STAGES if self.dr_classes == 3 else DR_GRADES

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def load_recipe(source: StrPath, overrides: Mapping[str, object] | None = None) -> Recipe:
    """A built-in name or a TOML file, with overrides such as `{"streams.0.pool": "average"}`."""
    path = BUILT_IN.get(str(source), Path(source))
    if not path.is_file():
        raise RetifuseError(
            f"There is no recipe {str(source)!r}. Name a TOML file, or {', '.join(BUILT_IN)}."
        )
    try:
        content = {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RetifuseError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    return make_recipe(content, overrides, source)


def with_shortcuts(overrides: Mapping[str, object] | None, **options: object) -> dict[str, object]:
    """Adds the settings that have an option of their own, where that was given."""
    if name := options.pop("backbone", None):
        overrides = {"streams": [{"backbone": name}], **(overrides or {})}
    given = {_SHORTCUTS[key]: value for key, value in options.items() if value is not None}
    return {**(overrides or {}), **given}


def make_recipe(
    content: dict[str, Any], overrides: Mapping[str, object] | None, source: StrPath
) -> Recipe:
    for key, value in (overrides or {}).items():
        _override(content, key, value)
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        raise RetifuseError(f"The recipe {source} is invalid:\n{describe_invalid(error)}") from None


def _override(content: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    node: Any = content
    try:
        for part in parents:
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError, AttributeError):
        raise RetifuseError(
            f"The recipe has no place for {key!r}. Keys look like training.batch_size or "
            "streams.0.backbone."
        ) from None
