"""Splits that never put a patient, or copies of an image, on two sides."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from retifuse.arrays import Indices, Mask
from retifuse.datasets.dataset import SPLITS, Case
from retifuse.datasets.groups import inseparable_groups, with_inferred_groups
from retifuse.settings import Settings

# The reasons why an image is in none of train, val and test.
LEAKING = "leaking"
SURPLUS = "surplus"
UNREADABLE = "unreadable"


class SplitSettings(Settings):
    train: float = Field(default=0.7, gt=0, lt=1)
    val: float = Field(default=0.15, gt=0, lt=1)
    test: float = Field(default=0.15, ge=0, lt=1)
    by: Literal["patient", "image"] = "patient"
    undersample: bool = False

    @model_validator(mode="after")
    def _shares_add_up(self) -> Self:
        if not math.isclose(total := self.train + self.val + self.test, 1, abs_tol=1e-6):
            raise ValueError(f"train, val and test must add up to 1, not {total:g}")
        return self


def assign_splits(
    cases: Sequence[Case],
    copies: Indices,
    settings: SplitSettings,
    seed: int,
    trained: Mask | None = None,
) -> list[str]:
    """Return each case's split, or why it is not used.

    A split that the data gives is kept, without its leaking images. Cases that `trained` marks stay
    in training, as long as that leaves some cases for each split.
    """
    random, by_patient = np.random.default_rng(seed), settings.by == "patient"
    groups = inseparable_groups([s.patient if by_patient else "" for s in cases], copies)
    inferred = with_inferred_groups(cases, groups) if by_patient else groups
    labels = np.unique([case.label for case in cases], return_inverse=True)[1]
    splits = np.array([case.split for case in cases], dtype=object)
    given = set(splits)

    def split_pool(pool: Mask, names: Sequence[str]) -> None:
        shares = {name: getattr(settings, name) for name in names}
        splits[pool] = stratified_group_split(inferred[pool], labels[pool], shares, random)
        if trained is not None and (splits[pool & trained] != "train").any():
            again = stratified_group_split(
                inferred[pool], labels[pool], shares, random, trained[pool]
            )
            splits[pool] = again if set(again) == set(splits[pool]) else splits[pool]

    if "" in given:
        split_pool(splits == "", SPLITS)
    if given != {""}:
        for kept, yielding in (("test", "val"), ("test", "train"), ("val", "train")):
            splits[(splits == yielding) & np.isin(groups, groups[splits == kept])] = LEAKING
        if not (splits == "val").any():
            split_pool(splits == "train", ("train", "val"))

    if settings.undersample:
        for name in SPLITS:
            if name != "test" or "test" not in given:
                splits[_surplus(np.flatnonzero(splits == name), labels, random)] = SURPLUS
    return list(splits)


def stratified_group_split(
    groups: Indices,
    labels: Indices,
    shares: Mapping[str, float],
    random: np.random.Generator,
    pinned: Mask | None = None,
) -> np.ndarray:
    """Assign whole groups, each to the split that is furthest behind in the group's classes.

    The groups of `pinned` cases go to the first split.
    """
    names = [name for name, share in shares.items() if share > 0]
    weights = np.array([shares[name] for name in names])
    members = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members[group].append(index)
    by_group = list(members.values())
    class_count = labels.max(initial=0) + 1
    assigned = np.zeros((len(names), class_count))
    splits = np.empty(len(groups), dtype=object)
    is_free = [pinned is None or not pinned[group].any() for group in by_group]
    for turn in sorted(random.permutation(len(by_group)).tolist(), key=is_free.__getitem__):
        counts = np.bincount(labels[by_group[turn]], minlength=class_count)
        # A split that still lacks the class comes first, so that rare classes reach all of them.
        lacking = np.flatnonzero(assigned[:, counts.argmax()] == 0)
        choice = (
            lacking[0] if len(lacking) else np.argmin((assigned + counts / 2) @ counts / weights)
        )
        choice = choice if is_free[turn] else 0
        assigned[choice] += counts
        splits[by_group[turn]] = names[choice]
    return splits


def _surplus(rows: Indices, labels: Indices, random: np.random.Generator) -> Indices:
    """Return the rows to drop so that each class is as small as the smallest."""
    by_class = [rows[labels[rows] == label] for label in np.unique(labels[rows])]
    smallest = min(map(len, by_class), default=0)
    return np.concatenate(
        [rows[:0], *(random.permutation(members)[smallest:] for members in by_class)]
    )
