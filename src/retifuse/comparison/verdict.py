"""What a comparison shows, in plain words."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from retifuse.comparison.scores import BETTER, UNCLEAR, WORSE, Rows


def verdict(rows: Rows) -> list[str]:
    full, *others = rows
    sentences = [
        f"The full model reaches a balanced accuracy of {full['balanced_accuracy']:.1%} on "
        f"{full['n']} test images."
    ]
    sentences += _about_fusion(rows, "") + _about_segmentation(rows, "")
    sentences.append(_tally(others))
    if "external_n" in full:
        sentences.append(
            f"On the {full['external_n']} external images it reaches "
            f"{full['external_balanced_accuracy']:.1%}."
        )
        sentences += _about_fusion(rows, "external_") + _about_segmentation(rows, "external_")
    return sentences


def _about_fusion(rows: Rows, prefix: str) -> list[str]:
    singles = [row for row in rows if row["kind"] == "subset" and row["streams"] == 1]
    if not singles:
        return []
    best = max(singles, key=lambda row: row[f"{prefix}balanced_accuracy"])
    verdicts = {row[f"{prefix}verdict"] for row in singles}
    if verdicts == {WORSE}:
        finding = "Fusion helps"
    else:
        finding = "Fusion does harm" if BETTER in verdicts else "Fusion shows no clear gain"
    return [
        f"{finding} {'there' if prefix else 'here'}: the best single stream, {best['variant']}, "
        f"{_difference(best, rows[0], prefix)}."
    ]


def _about_segmentation(rows: Rows, prefix: str) -> list[str]:
    findings = {WORSE: "helps", BETTER: "does harm", UNCLEAR: "shows no clear gain"}
    return [
        f"The segmentation task {findings[row[f'{prefix}verdict']]} "
        f"{'there' if prefix else 'here'}: the model without it "
        f"{_difference(row, rows[0], prefix)}."
        for row in rows
        if row["kind"] == "segmentation"
    ]


def _difference(row: Mapping[str, Any], full: Mapping[str, Any], prefix: str) -> str:
    gap, low, high = (100 * row[f"{prefix}difference{end}"] for end in ("", "_low", "_high"))
    return (
        f"differs by {gap:+.1f} points ({low:+.1f} to {high:+.1f}), with "
        f"{row['macs'] / full['macs']:.0%} of the computation"
    )


def _tally(rows: Rows) -> str:
    counts = Counter(row["verdict"] for row in rows)
    return (
        f"Of the {len(rows)} other variants, {counts[BETTER]} did better and {counts[WORSE]} "
        f"worse; {counts[UNCLEAR]} show no clear difference on these images."
    )
