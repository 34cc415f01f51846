"""Cross-validation: which images train each fold's network, and which ones it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from retifuse.arrays import Indices, Mask
from retifuse.datasets.dataset import Case, list_some
from retifuse.datasets.groups import inseparable_groups, with_inferred_groups
from retifuse.datasets.splits import LEAKING, stratified_group_split
from retifuse.errors import RetifuseError
from retifuse.files import replacing
from retifuse.tasks import name_key
from retifuse.training.recipe import MOST_FOLDS, Recipe

HELD_OUT = "test"


@dataclass(frozen=True)
class Folds:
    names: NDArray[np.str_]
    parts: NDArray[np.str_]  # by fold and case: train, val, HELD_OUT, LEAKING or empty

    @property
    def of_cases(self) -> list[str]:
        """The fold that holds each case out; empty if none does."""
        is_held_out = self.parts == HELD_OUT
        return list(np.where(is_held_out.any(0), self.names[is_held_out.argmax(0)], "").tolist())

    def save(self, path: Path) -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, np.column_stack([self.names, self.parts]))

    @classmethod
    def load(cls, path: Path) -> Self:
        table = np.load(path)
        return cls(table[:, 0], table[:, 1:])


def given_folds(cases: Sequence[Case]) -> list[str]:
    """The cells of the fold column, with one spelling for `Leeds` and `leeds`."""
    spellings = {name_key(case.others[0]): case.others[0] for case in reversed(cases)}
    return [spellings[name_key(case.others[0])] for case in cases]


def count_given_folds(cases: Sequence[Case], column: str, asked: int | None) -> int:
    cases = [case for case in cases if case.split != "test"]
    if empty := [case.place for case in cases if not case.others[0]]:
        raise RetifuseError(
            f"Give each image a value in a table's column {column!r}, or mark it as test. "
            f"There is none for {list_some(empty, 5)}."
        )
    names = _in_order(given_folds(cases))
    found = f"The column {column!r} has {len(names)} values ({list_some(names)})"
    if not 2 <= len(names) <= MOST_FOLDS:
        raise RetifuseError(f"{found}. Name one with 2 to {MOST_FOLDS}: each is a fold.")
    if asked and asked != len(names):
        raise RetifuseError(
            f"{found}, and each is a fold. Say --folds {len(names)}, or draw {asked} new folds "
            "with --fold-column none."
        )
    return len(names)


def assign_folds(
    cases: Sequence[Case], copies: Indices, is_used: Mask, recipe: Recipe, pinned: Mask | None
) -> Folds:
    """`pinned` cases trained the base model. No fold holds them out, if enough others are left."""
    settings, random = recipe.split, np.random.default_rng(recipe.split_seed)
    cases, by_patient = (
        [cases[at] for at in np.flatnonzero(is_used).tolist()],
        settings.by == "patient",
    )
    known = inseparable_groups([case.patient * by_patient for case in cases], copies[is_used])
    groups = with_inferred_groups(cases, known) if by_patient else known
    labels = np.unique([case.label for case in cases], return_inverse=True)[1]
    is_free = ~np.isin(groups, [] if pinned is None else groups[pinned[is_used]])
    if settings.fold_column:
        folds = np.array(given_folds(cases))
        names = _in_order(folds.tolist())
        folds[~is_free & (set(folds[is_free]) == set(names))] = ""
    else:
        names = [str(number + 1) for number in range(settings.folds or 0)]
        is_free |= len(set(groups[is_free])) < 2 * len(names)
        folds = np.full(len(cases), "", object)
        shares = dict.fromkeys(names, 1.0)
        folds[is_free] = stratified_group_split(groups[is_free], labels[is_free], shares, random)
    parts = np.full((len(names), len(is_used)), "", f"U{len(LEAKING)}")
    for name, part in zip(names, parts, strict=True):
        own = np.where(np.isin(known, known[folds == name]), LEAKING, "train")
        own[folds == name] = HELD_OUT
        # Choosing the best epoch on the held-out images would flatter their figures.
        if recipe.training.keep == "best" and (rest := own == "train").any():
            shares = {"train": settings.train, "val": settings.val}
            is_pinned = ~is_free[rest] if is_free[rest].any() else None
            own[rest] = stratified_group_split(
                groups[rest], labels[rest], shares, random, is_pinned
            )
        part[is_used] = own
    return Folds(np.array(names), parts)


def in_one_pool(cases: Sequence[Case]) -> list[Case]:
    """Pool all cases for the folds, except those of a given test split."""
    return [case if case.split == "test" else replace(case, split="train") for case in cases]


def _in_order(folds: Sequence[str]) -> list[str]:
    return sorted(set(folds), key=lambda name: name.zfill(9) if name.isdigit() else name)
