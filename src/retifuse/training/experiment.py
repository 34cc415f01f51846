"""What `train` and `compare` share: the recipe, the labelled data, and the run."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from retifuse.datasets.dataset import Dataset
from retifuse.datasets.derived_tasks import derive_tasks, task_specs
from retifuse.datasets.headings import NONE, Columns
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.loader import Data, load_dataset
from retifuse.errors import RetifuseError, UnreadableImageError
from retifuse.files import StrPath, file_digest
from retifuse.images.reader import read_scans
from retifuse.inference.predictor import modality_of
from retifuse.networks.backbones import Weights
from retifuse.networks.network import Network
from retifuse.networks.specs import SMALL_VIT
from retifuse.progress import log, quietly
from retifuse.tasks import TaskSpec, classification_tasks, name_key, segmentation_task
from retifuse.training import distributed
from retifuse.training.fine_tuning import BaseModel
from retifuse.training.folds import count_given_folds, given_folds
from retifuse.training.hardware import Hardware, choose_hardware
from retifuse.training.memory import managing_memory
from retifuse.training.preparation import Prepared, describe_split, prepare
from retifuse.training.recipe import Recipe, load_recipe, make_recipe
from retifuse.training.run import Run, digest_data


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How the labels are to be read."""

    columns: Columns
    class_map: Mapping[str, str] | None
    classes: Sequence[str]
    refer_from: str | None


class Setup(NamedTuple):
    prepared: Prepared
    notes: list[str]
    hardware: Hardware


class Experiment:
    def __init__(
        self,
        data: Data,
        output: StrPath,
        recipe: StrPath | None,
        overrides: Mapping[str, object],
        labels: LabelOptions,
        weights: StrPath | None,
        base: BaseModel | None = None,
    ) -> None:
        self.run, self.base = Run(Path(output)), base
        general = {key: value for key, value in overrides.items() if not key.startswith("tasks.")}
        if base and not recipe:
            plan = base.recipe(general)
        else:
            plan = load_recipe(recipe or _default_recipe(data, labels.columns), general)
        specs = task_specs(plan.tasks, labels.columns.labels, labels.classes, labels.refer_from)
        of_tasks = {key: value for key, value in overrides.items() if key not in general}
        if plan.tasks or of_tasks or len(specs) > 1 or labels.classes or labels.refer_from:
            content = plan.as_dict() | {"tasks": [spec.model_dump() for spec in specs]}
            specs = (plan := make_recipe(content, of_tasks, plan.name)).tasks
        dataset, plan = _load_with_folds(data, labels.columns, specs, plan)
        dataset = derive_tasks(dataset, specs, ClassMap(labels.class_map), plan.dr_scale)
        self.recipe, self.dataset = plan, _trainable(dataset, plan, base)
        self.identity = digest_data(self.dataset.cases) + (base.digest() if base else "")
        if column := plan.split.fold_column:
            cases, asked = self.dataset.cases, plan.split.folds
            self.recipe = _with_split(plan, folds=count_given_folds(cases, column, asked))
            self.identity += hashlib.sha256(json.dumps(given_folds(cases)).encode()).hexdigest()
        self.weights: Weights = Path(weights) if weights else None
        if weights and not Path(weights).is_dir():
            self.weights = _own_weights(Path(weights), plan, base)
            self.identity += file_digest(Path(weights))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        is_writer = distributed.is_rank_zero()
        with self.run.claimed(self.recipe, self.identity) if is_writer else nullcontext():
            yield

    @contextmanager
    def prepared(self, device: torch.device, network: Network) -> Iterator[Setup]:
        """Decodes, audits and splits, unless that was done, and chooses a precision."""
        seen = self.base.seen if self.base else None
        prepared = prepare(self.run, self.dataset, self.recipe, seen)
        notes, data = describe_split(self.run, prepared, self.recipe), prepared.data
        hardware = choose_hardware(device, self.recipe.training.precision, network, data)
        with managing_memory():
            yield Setup(prepared, notes, hardware)


def _load_with_folds(
    data: Data, columns: Columns, specs: Sequence[TaskSpec], plan: Recipe
) -> tuple[Dataset, Recipe]:
    """A table's column `fold` is obeyed, as its column `split` is."""
    column = plan.split.fold_column
    if plan.split.folds and not column:
        with quietly():
            headings = load_dataset(data, columns, specs).columns
        column = "fold" if "fold" in map(name_key, headings) else None
    others = (column,) if column and column != NONE else ()
    dataset = load_dataset(data, replace(columns, others=others), specs)
    return dataset, _with_split(plan, fold_column=column if others else None)


def _with_split(plan: Recipe, **changes: object) -> Recipe:
    return plan.model_copy(update={"split": plan.split.model_copy(update=changes)})


def _own_weights(path: Path, plan: Recipe, base: BaseModel | None) -> Weights:
    first = plan.streams[0]
    if not path.is_file():
        raise RetifuseError(f"{path} does not exist. --weights takes a file or a folder.")
    if base or not first.pretrained or first.backbone == SMALL_VIT:
        raise RetifuseError(
            f"The first stream takes no weights from {path}: it starts at random, or from --from. "
            "Leave out --from, and name the file's architecture with --backbone."
        )
    return {first.backbone: path}


def _default_recipe(data: Data, columns: Columns) -> str:
    """Each modality's default recipe has that modality's name."""
    with quietly():
        cases = load_dataset(
            data, columns, task_specs(load_recipe("fundus").tasks, columns.labels)
        ).cases
    votes: Counter[str] = Counter()
    for case in cases[:: max(1, len(cases) // 15)]:
        with suppress(UnreadableImageError):
            votes.update(modality_of(scan) for scan in read_scans(case.path) if scan.frames)
    return "fundus" if votes["fundus"] > votes["oct"] else "oct"


def _trainable(dataset: Dataset, recipe: Recipe, base: BaseModel | None) -> Dataset:
    """A base model's segmentation head stays, even where the new data has no masks."""
    dataset.require_sound()
    tasks, masks = classification_tasks(dataset.tasks), segmentation_task(dataset.tasks)
    if base and not masks and segmentation_task(recipe.tasks):
        masks = segmentation_task(base.manifest.tasks)
    if masks and recipe.training.tuning != "joint":
        log.warning("The task %s is left out, as it needs training.tuning = joint.", masks.name)
        masks = None
    log.info("Recipe %s", recipe.name)
    for task in tasks:
        if len(task.classes) < 2:
            raise RetifuseError(
                f"Training needs two classes or more, and {dataset.source} has "
                f"{list(task.classes)} for {task.name!r}."
            )
        action = f"refer {', '.join(task.referred)}" if task.is_screening else _NO_ACTION
        log.info("Task %s: classes %s; %s", task.name, ", ".join(task.classes), action)
    names = {task.name for task in tasks}
    for task in classification_tasks(base.manifest.tasks)[1:] if base else ():
        if task.name not in names:
            log.warning(
                "The data has no labels for %s, so the new model does not assess it.", task.name
            )
    if any(case.split for case in dataset.cases) and not recipe.split.folds:
        log.info("The data's own split is used; --split-column none draws the recipe's instead")
    return replace(dataset, tasks=(*tasks, masks) if masks else tasks)


_NO_ACTION = "none is known to be normal, so it decides no action (see --classes)"
