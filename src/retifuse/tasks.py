"""A task: one question that a model answers about an image. All knowledge of a disease is here."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, Self, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from retifuse.arrays import Floats, Indices, Mask
from retifuse.errors import RetifuseError
from retifuse.settings import Settings

Kind = Literal["categorical", "ordinal", "binary", "segmentation"]
ABSENT, PRESENT = BINARY_CLASSES = ("false", "true")
NOT_ASSESSED = ""
MASK_PREFIX = "mask_"
HIGHEST_CLEARED_RISK = 0.2
# The fixed columns of a prediction. A further task must not use one of these names.
ROW_COLUMNS = """file frame patient eye status label confidence reason referable stage action date
model quality ood_score modality role heatmap stream_shares truth reading""".split()


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Return a key for comparing names.

    It is equal for `No DR`, `no-dr` and `NO_DR`, and for `2` and `2.0`, but not for `DR+` and
    `DR-`.
    """
    text = unicodedata.normalize("NFKC", name).strip().casefold()
    if re.fullmatch(r"\d{1,6}([.,]\d+)?(e\+?0*\d)?", text):
        number = float(text.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "_", text).removesuffix(".")


def mask_column(name: str) -> str:
    return MASK_PREFIX + name


class _TaskSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field(min_length=1)
    column: str | None = None  # the heading of its labels, if that is not its name
    classes: tuple[str, ...] = ()
    normal: tuple[str, ...] = ()
    referred: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()  # binary: the labels of a scale that count as present
    weight: float = Field(default=1, gt=0)  # the weight of its loss in training
    absent_when_normal: bool = False  # in training, an empty cell of a healthy eye means absent
    missed_share: float | None = Field(default=None, gt=0, lt=1)  # overrides the model's target


class TaskSpec(_TaskSettings):
    """A task as a recipe states it. What it leaves open is taken from the labels."""

    kind: Kind | None = None
    refer_from: str | None = None
    optional: bool = False  # the task is dropped if the data has no column for it

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.classes and self.kind in ("ordinal", "segmentation"):
            raise ValueError(f"the task {self.name!r} needs its classes, mildest first")
        if len(set(map(name_key, self.classes))) < len(self.classes):
            raise ValueError(f"the task {self.name!r} lists a class twice")
        return self


class Thresholds(Settings):
    confidence: float = Field(default=0, ge=0, lt=1)  # below it, the label is uncertain
    referable: float = Field(default=0.5, gt=0, lt=1)  # from this risk on, refer
    clear: float = Field(default=HIGHEST_CLEARED_RISK, ge=0, lt=1)  # below this risk, clear


class Task(_TaskSettings):
    kind: Kind
    preset: Literal["dr"] | None = None  # the standard scale whose spellings are accepted
    urgency: tuple[str, ...] = ()  # categorical: the classes, least urgent first, if known
    stages: tuple[str, ...] = ()  # a coarser class for each class
    priors: tuple[float, ...] = ()  # the class shares that the probabilities assume
    decision: Literal["likeliest", "median"] = "likeliest"
    temperature: float = Field(default=1.0, gt=0)
    thresholds: Thresholds = Thresholds()

    @model_validator(mode="after")
    def _names_its_own_classes(self) -> Self:
        if unknown := {*self.normal, *self.referred, *self.urgency} - set(self.classes):
            raise ValueError(f"the task {self.name!r} has no class {', '.join(sorted(unknown))}")
        return self

    @property
    def is_screening(self) -> bool:
        """Whether the task has both normal classes and classes to refer."""
        return bool(self.normal and self.referred)

    @property
    def has_referral_cutoff(self) -> bool:
        """Whether it has findings that are too mild to refer."""
        return self.is_screening and len({*self.normal, *self.referred}) < len(self.classes)

    @property
    def is_referred(self) -> Mask:
        """For each class, whether it needs referral."""
        return np.array([name in self.referred for name in self.classes])

    def risk(self, probabilities: Floats) -> Floats:
        """Return the total probability of the referred classes."""
        return np.asarray(probabilities[..., self.is_referred].sum(axis=-1))

    def decide(self, probabilities: Floats) -> Indices:
        """Return the predicted class indices. On a scale, the median avoids large errors."""
        if self.decision == "median":
            return np.asarray((probabilities.cumsum(axis=-1) < 0.5).sum(axis=-1))
        return np.asarray(probabilities.argmax(axis=-1))

    def severity(self, label: str) -> int:
        """Return a class's urgency. Classes with no known order get the same number."""
        if order := self.classes if self.kind == "ordinal" else self.urgency:
            return order.index(label)
        return 2 if label in self.referred else int(bool(self.normal) and label not in self.normal)

    def stage_of(self, label: str) -> str | None:
        return self.stages[self.classes.index(label)] if self.stages else None

    def balanced_stage(self, label: str, probabilities: Floats) -> str:
        """Return the stage that would be predicted if all stages were equally common."""
        if self.stages.count(stage := self.stages[self.classes.index(label)]) == 1:
            return stage
        stages, priors = np.array(self.stages), np.array(self.priors or [1] * len(self.stages))
        pairs = zip(self.classes, self.stages, strict=True)
        diseased = dict.fromkeys(stage for name, stage in pairs if name not in self.normal)
        return max(
            diseased, key=lambda s: probabilities[stages == s].sum() / priors[stages == s].sum()
        )

    def with_order(self, order: Sequence[str], refer_from: str | None = None) -> Self:
        """Return the task with its classes ordered, mildest first.

        By default, all classes but the first are referred.
        """
        spellings = {name_key(name): name for name in self.classes}
        if not order and (self.kind == "ordinal" or self.urgency):
            order = sorted(self.classes, key=self.severity)
        if sorted(map(name_key, order)) != sorted(spellings):
            raise RetifuseError(
                f"--classes must list each class once, mildest first. The classes are "
                f"{', '.join(self.classes)}; it gives {', '.join(order) or 'none'}."
            )
        scale = tuple(spellings[name_key(name)] for name in order)
        first = spellings.get(name_key(refer_from)) if refer_from else scale[1]
        if first not in scale[1:]:
            raise RetifuseError(
                f"--refer-from is {refer_from!r}. Choose from: {', '.join(scale[1:])}."
            )
        changes: dict[str, object] = {"normal": scale[:1], "referred": scale[scale.index(first) :]}
        changes |= {"kind": "ordinal"} if scale == self.classes else {"urgency": scale}
        return self.model_copy(update=changes)


T = TypeVar("T", Task, TaskSpec)


def classification_tasks(tasks: Sequence[Task]) -> tuple[Task, ...]:
    return tuple(task for task in tasks if task.kind != "segmentation")


def segmentation_task(tasks: Sequence[T]) -> T | None:
    return next((task for task in tasks if task.kind == "segmentation"), None)
