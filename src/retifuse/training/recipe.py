"""A recipe: all that defines a training, validated before any work starts."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from retifuse.datasets.classes import DR_GRADES, DR_STAGES
from retifuse.datasets.splits import SplitSettings
from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.images.preprocess import Preprocessing
from retifuse.networks.specs import FusionSpec, HeadSpec, StreamSpec
from retifuse.settings import Settings, describe_invalid

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
DEFAULT_FOR_MODALITY = {"oct": "conv-vit", "fundus": "fundus-concat"}


class TrainingSettings(Settings):
    tuning: Literal["joint", "separate", "frozen"] = "joint"
    epochs: PositiveInt = 20
    batch_size: int = Field(default=32, ge=2)
    optimizer: Literal["adam", "adamw"] = "adam"
    learning_rate: float = Field(default=0.001, gt=0)
    weight_decay: float = Field(default=0, ge=0)
    schedule: Literal["constant", "cosine", "drop-on-rise"] = "cosine"
    keep: Literal["best", "last"] = "best"
    flips: tuple[Literal["horizontal", "vertical"], ...] = ()
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63)


class Recipe(Settings):
    name: str
    dr_classes: Literal[3, 5] = 5  # what DR grades become; other labels stay as they are
    preprocessing: Preprocessing
    streams: tuple[StreamSpec, ...] = Field(min_length=1)
    fusion: FusionSpec = FusionSpec()
    head: HeadSpec = HeadSpec()
    split: SplitSettings = SplitSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def dr_class_names(self) -> tuple[str, ...] | None:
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
