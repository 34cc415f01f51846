"""Subgroups by a column's values, and the differences between them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

EMPTY = "(empty)"
COMPARED = ("missed_share", "cleared_share", "accuracy", "referable_auc", "auc", "macro_auc")
_MOST_NUMBERS = 10  # a column with more is a measurement, such as an age
_NAMES_A_CODE = re.compile(r"site|cent(er|re)|clinic|hospital|camera|device|grader|source|fold")


def as_number(text: str) -> float | None:
    match = re.fullmatch(r"-?\d{1,15}([.,]\d+)?", text.strip())
    return float(match[0].replace(",", ".")) if match else None


def subgroups(
    heading: str, values: Sequence[str], edges: Sequence[float] = ()
) -> dict[str, list[int]]:
    """Return the row indices of each group. Numbers are cut at `edges`, or at their quartiles.

    `F` and `f` are one value. Words among numbers, such as `unknown`, are groups of their own.
    """
    numbers = list(map(as_number, values))
    known = [number for number in numbers if number is not None]
    if not edges and len(set(known)) > _MOST_NUMBERS and not _NAMES_A_CODE.search(heading.lower()):
        edges = _quartiles(known)
    rows = defaultdict[tuple[float, str], list[int]](list)
    titles, ranges = dict[object, str](), _ranges(edges)
    for at, (value, number) in enumerate(zip(values, numbers, strict=True)):
        if number is None:
            key, title = (math.inf, _natural(value) or "\U0010ffff"), value or EMPTY
        elif edges:
            place = int(np.searchsorted(edges, number, side="right"))
            key, title = (place, ""), ranges[place]
        else:
            key, title = (number, ""), value
        titles.setdefault(key, title)
        rows[key].append(at)
    return {titles[key]: members for key, members in sorted(rows.items())}


def _natural(text: str) -> str:
    """Return a sort key by which `Site 2` comes before `Site 10`."""
    return re.sub(r"\d+", lambda digits: f"{len(digits[0]):03}{digits[0]}", text.casefold())


def _quartiles(numbers: Sequence[float]) -> list[float]:
    """Return the quartiles, rounded to about a tenth of their range."""
    quartiles = np.quantile(numbers, [0.25, 0.5, 0.75], method="higher")
    digits = 1 - math.floor(math.log10(2 * (np.ptp(quartiles) or np.ptp(numbers))))
    digits = min(0, digits) if all(number.is_integer() for number in numbers) else digits
    return sorted({round(edge, digits) for edge in quartiles.tolist()})


def _ranges(edges: Sequence[float]) -> list[str]:
    if not edges:
        return []
    between = [f"{low:.12g} to under {high:.12g}" for low, high in pairwise(edges)]
    return [f"under {edges[0]:.12g}", *between, f"{edges[-1]:.12g} and over"]


def group_differences(groups: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Compare each group with the largest, with Newcombe's square-and-add intervals."""
    largest = max(groups, key=lambda name: groups[name]["n"])
    rows, reference = [], groups[largest]
    for name, group in groups.items():
        for metric in COMPARED if name != largest else ():
            if not (group["intervals"].get(metric) and reference["intervals"].get(metric)):
                continue
            below, above = np.subtract(group["intervals"][metric], group[metric])
            their_below, their_above = np.subtract(
                reference["intervals"][metric], reference[metric]
            )
            difference = group[metric] - reference[metric]
            rows.append(
                {
                    "group": name,
                    "reference": largest,
                    "metric": metric,
                    "difference": difference,
                    "low": difference - math.hypot(below, their_above),
                    "high": difference + math.hypot(above, their_below),
                }
            )
    return rows
