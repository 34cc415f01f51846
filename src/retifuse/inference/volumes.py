"""One answer for an eye from the answers for its B-scans.

No labelled volume has validated this rule; see docs/predict.md.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from retifuse.datasets.classes import healthy_class, severity
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction

MIN_SLICES_FOR_A_FINDING = 2


def summarise_volume(slices: Sequence[Prediction], classes: Sequence[str]) -> Prediction:
    first = slices[0]
    summary = replace(
        first, frame=WHOLE_VOLUME, role="picture", referable=None, stage=None, flags=()
    )
    by_label: defaultdict[str, list[Prediction]] = defaultdict(list)
    for one in slices:
        if one.label is not None:
            by_label[one.label].append(one)
    if not by_label:
        return summary

    healthy = healthy_class(classes)
    ranked = sorted(by_label, key=lambda name: _weight(by_label[name]), reverse=True)
    findings = [name for name in ranked if name != healthy]
    backed = [name for name in findings if len(by_label[name]) >= MIN_SLICES_FOR_A_FINDING]
    label = max(backed or findings or ranked, key=lambda name: severity(name, classes))
    is_gravest = all(severity(name, classes) <= severity(label, classes) for name in findings)
    behind = by_label[label]
    unjudged = [one for one in slices if one.label is None]
    notes = [f"{name} on {_name_slices(by_label[name])}" for name in findings or ranked]
    notes[-1] += f" of {len(slices)}"
    if unjudged:
        notes.append(f"{_name_slices(unjudged)} could not be judged")
    doubtful = [one for one in behind if one.status != "ok"]
    if doubtful:
        notes.append(f"uncertain on {_name_slices(doubtful)}")

    if label == healthy:
        is_sure = not unjudged and not doubtful
    elif len(behind) < MIN_SLICES_FOR_A_FINDING:
        is_sure = False
        notes.append("a finding on a single slice is neither disease nor normal")
    else:
        is_backed = len(behind) - len(doubtful) >= MIN_SLICES_FOR_A_FINDING
        is_sure = is_backed and is_gravest and (healthy is not None or len(findings) == 1)
    means = {name: fmean(one.probabilities[name] for one in behind) for name in classes}
    summary = replace(summary, status="ok" if is_sure else "uncertain", reason="; ".join(notes))
    return replace(summary, label=label, confidence=means[label], probabilities=means)


def _weight(slices: list[Prediction]) -> tuple[int, float]:
    return len(slices), sum(one.confidence or 0 for one in slices)


def _name_slices(slices: list[Prediction]) -> str:
    """As in `slices 3-5, 9`."""
    numbers = [int(one.frame or 0) for one in slices]
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'slices' if len(numbers) > 1 else 'slice'} {', '.join(spans)}"
