"""One result for an eye from the results for its B-scans.

A lesion has a size, so it shows on neighbouring slices, and on more of them in a denser volume.
A false alarm seldom does. So a finding or a doubt counts once it covers a share of the volume.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean, median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from retifuse.inference.postprocessing import decide_action, finding_name
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction, TaskResult

_FINDING_WIDTH = 1 / 50  # of the volume: 120 µm of the usual 6 mm, the size of a large druse
_DOUBT_WIDTH = 1 / 25
_SURE_RISK = 0.9
_MOST_SCATTERED_FINDINGS, _MOST_SCATTERED_DOUBTS = 0.1, 0.25  # shares of the slices
_FEWEST_DENSE_SLICES = 16  # fewer slices are too far apart to confirm each other
_SPANS_SHOWN = 6


def summarise_volume(slices: Sequence[Prediction], series_length: int = 0) -> Prediction:
    """Return the summary row of a volume, given its slices in order.

    For a series of files, `series_length` is the number of slices that it should have. A gap in the
    frame numbers also means that slices are missing.
    """
    graded = [row for row in slices if row.main]
    first = (graded or slices)[0]
    summary = replace(
        first,
        case=replace(slices[0].case, frame=WHOLE_VOLUME),
        role="picture",
        flags=(),
        quality=_median(row.quality for row in graded),
        ood_score=_median(row.ood_score for row in graded),
        heatmap="",
        stream_shares="",
        lesions="",
    )
    if not first.main:
        return summary
    volume, task = _Volume(slices, series_length), first.main.task
    is_referred = volume.is_finding([row.action == "refer" for row in slices])
    obstacle = volume.obstacle_to_clearing()
    findings = {result.finding for row in graded for result in row.results.values()}
    action = decide_action(
        ["refer" if is_referred else None if findings == {None} else "clear"],
        is_in_doubt=bool(obstacle),
    )
    main, is_sure, notes = volume.main_result(is_in_doubt=is_referred or bool(obstacle))
    further = [volume.result_of(name) for name in list(first.results)[1:]]
    for result in further:
        hits = [row for row in graded if row.results[result.task.name].finding == "refer"]
        notes += [f"{finding_name(result)} on {volume.name(hits)}"] * bool(hits)
    notes += volume.doubts(main.label, is_referred=is_referred)
    if action == "review":
        notes.append(obstacle)
    elif action == "clear" and any(row.action != "clear" for row in slices):
        notes.append("these are too few and too scattered to count")
    if (start := _number(slices[0])) > 1 and not series_length:
        notes.append(f"its slice 1 is frame {start} of the file")
    referable = volume.result_of(task.name).finding == "refer" if task.has_referral_cutoff else None
    is_sure &= bool(referable) or all(result.finding != "refer" for result in further)
    return replace(
        summary,
        results={result.task.name: result for result in (main, *further)},
        counts={name: sum(row.counts[name] for row in graded) for name in first.counts},
        status="ok" if is_sure else "uncertain",
        action=action,
        reason="; ".join(notes),
        referable=referable,
    )


class _Volume:
    def __init__(self, slices: Sequence[Prediction], series_length: int) -> None:
        self._slices, self._count = slices, len(slices)
        self._offset = 0 if series_length else _number(slices[0]) - 1
        self._missing = (series_length or _number(slices[-1]) - self._offset) - self._count
        self._finding_width = 1 + math.ceil(_FINDING_WIDTH * self._count)

    def is_finding(self, marks: Sequence[bool]) -> bool:
        return _sustained(marks, self._finding_width) > 0

    def result_of(self, task: str) -> TaskResult:
        """Return the result whose risk is the highest that enough neighbouring slices reach."""
        results = [row.results.get(task) for row in self._slices]
        risk = _sustained([result.risk if result else 0 for result in results], self._finding_width)
        return min(filter(None, results), key=lambda result: abs(result.risk - risk))

    def obstacle_to_clearing(self) -> str:
        """Return why the volume must not be cleared, or an empty string."""
        slices = self._slices
        if obstacle := self._weigh_doubts([row.action not in ("clear", None) for row in slices]):
            return obstacle
        sure = list(map(_is_sure_finding, slices))
        if _sustained(sure, 2) or sum(sure) >= self._finding_width - 1:
            return "a sure finding is too narrow to refer, and is not cleared"
        has_referred_label = [
            bool(row.main and row.label in row.main.task.referred) for row in slices
        ]
        found = fmean(row.action == "refer" for row in slices)
        if self.is_finding(has_referred_label) or found > _MOST_SCATTERED_FINDINGS:
            return "too many slices show a finding"
        return ""

    def _weigh_doubts(self, doubts: Sequence[bool]) -> str:
        """Return why doubts on these slices prevent clearing, or an empty string."""
        if self._missing:
            return "an incomplete volume is not cleared"
        if any(doubts) and self._count < _FEWEST_DENSE_SLICES:
            return "with so few slices, each must be clear"
        if _sustained(doubts, 1 + math.ceil(_DOUBT_WIDTH * self._count)):
            return "neighbouring slices are in doubt"
        return "too many slices are in doubt" if fmean(doubts) > _MOST_SCATTERED_DOUBTS else ""

    def main_result(self, *, is_in_doubt: bool) -> tuple[TaskResult, bool, list[str]]:
        """Return the main task's result, whether it is certain, and where each finding is."""
        slices, by_label = self._slices, defaultdict[str, list[Prediction]](list)
        for row in slices:
            if row.main:
                task = row.main.task
                by_label[row.main.label].append(row)
        ranked = sorted(by_label, key=lambda name: _weight(by_label[name]), reverse=True)
        findings = [name for name in ranked if name not in task.normal]
        sustained = [
            name for name in findings if self.is_finding([row.label == name for row in slices])
        ]
        # Scattered findings give the label only if the volume is in doubt and none is sustained.
        counted = findings if is_in_doubt or not task.normal else sustained
        normal = [name for name in ranked if name in task.normal]
        label = max(sustained or counted or normal or ranked, key=task.severity)
        sure = [row.label == label and row.status == "ok" for row in slices]
        if label in task.normal:
            is_sure = not self._weigh_doubts([not flag for flag in sure])
        else:
            more_urgent = [
                n for n in findings if n != label and task.severity(n) > task.severity(label)
            ]
            if not task.normal:
                more_urgent = (findings if self._count < _FEWEST_DENSE_SLICES else sustained)[1:]
            is_sure = self.is_finding(sure) and not more_urgent
        notes = [f"{name} on {self.name(by_label[name])}" for name in findings or ranked]
        notes[-1] += f" of {self._count + self._missing}"
        means = {n: fmean(row.probabilities[n] for row in by_label[label]) for n in task.classes}
        return TaskResult(task, label, means), is_sure, notes

    def doubts(self, label: str, *, is_referred: bool) -> list[str]:
        slices = self._slices
        notes = [f"{self._missing} missing from the series"] if self._missing else []
        if unjudged := [row for row in slices if row.label is None]:
            notes.append(f"{self.name(unjudged)} could not be judged")
        if unsure := [
            row
            for row in slices
            if (row.action == "review" and not is_referred)
            or (row.label == label and row.status != "ok")
        ]:
            notes.append(f"uncertain on {self.name(unsure)}")
        return notes

    def name(self, slices: Sequence[Prediction]) -> str:
        """Name the slices as in `slices 3-5, 9`, counted within this volume."""
        numbers = [_number(row) - self._offset for row in slices]
        runs = [
            [number for _, number in run]
            for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        ]
        if len(runs) > _SPANS_SHOWN:
            return f"{len(numbers)} slices between {numbers[0]} and {numbers[-1]}"
        spans = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs]
        return f"{'slices' if len(numbers) > 1 else 'slice'} {', '.join(spans)}"


def _sustained(values: Sequence[float], width: int) -> float:
    """Return the highest value that `width` neighbours reach, allowing gaps of under a third."""
    if len(values) < width:
        return 0
    windows = sliding_window_view(
        np.array(values, float), min(len(values), width + (width - 1) // 2)
    )
    return float(np.sort(windows, axis=1)[:, -width].max())


def _is_sure_finding(row: Prediction) -> bool:
    found = (result.risk for result in row.results.values() if result.finding == "refer")
    return not row.flags and max(found, default=0) >= _SURE_RISK


def _number(row: Prediction) -> int:
    return int(row.frame or 0)


def _weight(slices: list[Prediction]) -> tuple[int, float]:
    return len(slices), sum(row.confidence or 0 for row in slices)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
