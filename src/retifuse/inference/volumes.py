"""One answer for an eye from the answers for its B-scans.

No labelled volume has validated this rule; see docs/predict.md.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from retifuse.inference.postprocessing import decide_action
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction, TaskResult

MIN_SLICES_FOR_A_FINDING = 2


def summarise_volume(slices: Sequence[Prediction]) -> Prediction:
    graded = [one for one in slices if one.main]
    first = (graded or slices)[0]
    summary = replace(
        first,
        case=replace(first.case, frame=WHOLE_VOLUME),
        role="picture",
        referable=None,
        flags=(),
    )
    if not first.main:
        return summary
    task, by_label = first.main.task, defaultdict[str, list[Prediction]](list)
    for one in graded:
        by_label[one.label or ""].append(one)

    ranked = sorted(by_label, key=lambda name: _weight(by_label[name]), reverse=True)
    findings = [name for name in ranked if name not in task.normal]
    backed = [name for name in findings if len(by_label[name]) >= MIN_SLICES_FOR_A_FINDING]
    label = max(backed or findings or ranked, key=task.severity)
    is_gravest = all(task.severity(name) <= task.severity(label) for name in findings)
    behind = by_label[label]
    unjudged = [one for one in slices if one.label is None]
    notes = [f"{name} on {_name_slices(by_label[name])}" for name in findings or ranked]
    notes[-1] += f" of {len(slices)}"
    if unjudged:
        notes.append(f"{_name_slices(unjudged)} could not be judged")
    doubtful = [one for one in behind if one.status != "ok"]
    if doubtful:
        notes.append(f"uncertain on {_name_slices(doubtful)}")

    if label in task.normal:
        is_sure = not unjudged and not doubtful
    elif len(behind) < MIN_SLICES_FOR_A_FINDING:
        is_sure = False
        notes.append("a finding on a single slice is neither disease nor normal")
    else:
        is_backed = len(behind) - len(doubtful) >= MIN_SLICES_FOR_A_FINDING
        is_sure = is_backed and is_gravest and (bool(task.normal) or len(findings) == 1)
    means = {name: fmean(one.probabilities[name] for one in behind) for name in task.classes}
    results = {name: _second_highest_risk(graded, name) for name in first.results}
    further = [name for name, one in list(results.items())[1:] if one.finding == "refer"]
    actions = [one.action for one in slices]
    if actions.count("refer") < MIN_SLICES_FOR_A_FINDING:
        actions = ["review" if action == "refer" else action for action in actions]
    return replace(
        summary,
        results=results | {task.name: TaskResult(task, label, means)},
        counts={name: sum(one.counts[name] for one in graded) for name in first.counts},
        status="ok" if is_sure and not further else "uncertain",
        action=decide_action(actions, is_in_doubt=False),
        reason="; ".join([*notes, *(f"{name} is found" for name in further)]),
        quality=None,
        ood_score=None,
    )


def _second_highest_risk(slices: Sequence[Prediction], task: str) -> TaskResult:
    results = sorted((one.results[task] for one in slices), key=lambda result: -result.risk)
    return results[:MIN_SLICES_FOR_A_FINDING][-1]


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
