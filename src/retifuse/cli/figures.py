"""The figures of an evaluation, as text for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from retifuse.reports.wording import SCREENING, SHORT_TITLES, headlines, with_interval
from retifuse.tabular import aligned

Metrics = Mapping[str, Any]


def metrics_text(metrics: Metrics) -> str:
    parts = [
        f"Split {metrics['split']}: {metrics['n']} {metrics['by']}s, of which "
        f"{metrics['n_labelled']} ({metrics['coverage']:.1%}) got a label and {metrics['n_ok']} "
        f"({metrics['ok_share']:.1%}) are ok. In brackets: 95 % intervals."
    ]
    if figures := headlines(metrics):
        parts.append(aligned(figures.items()))
    if referrals := metrics["screening"]:
        parts.append(_actions_text(metrics))
    if referrals and referrals["prevalence_is_stated"]:
        text = aligned(headlines(referrals, SCREENING).items())
        parts.append(f"Screening at a prevalence of {referrals['prevalence']:.1%}:\n{text}")
    if metrics["accuracy"] is not None:
        pairs = zip(metrics["classes"], metrics["confusion_matrix"], strict=True)
        rows = [[name, *counts] for name, counts in pairs]
        parts.append(aligned([["truth \\ predicted", *metrics["classes"]], *rows], align=">"))
    return "\n\n".join([*parts, *further_tasks_text(metrics), *_breakdown_text(metrics)])


def further_tasks_text(metrics: Metrics) -> Iterator[str]:
    for name, task in list(metrics["tasks"].items())[1:]:
        if task["kind"] == "segmentation":
            bounds = task["intervals"]["per_class"]
            figures = {
                f"Pixel AUPR, {lesion}": with_interval(scores["aupr"], bounds[lesion]["aupr"])
                for lesion, scores in task["per_class"].items()
                if scores["n"]
            }
        else:
            figures = headlines(task)
        if task["n"] and figures:
            yield f"Task {name}, on {task['n']} with a true label:\n{aligned(figures.items())}"


def _actions_text(metrics: Metrics) -> str:
    rows = [["truth \\ action", "n", *metrics["actions"], "share cleared"]]
    for name, task in metrics["tasks"].items():
        for truth, counts in task.get("actions_by_truth", {}).items():
            title = f"{name}: {truth}" if len(metrics["tasks"]) > 1 else truth
            if counts["n"]:
                rows.append(
                    [
                        title,
                        counts["n"],
                        *counts["actions"].values(),
                        _figure(counts, "cleared_share"),
                    ]
                )
    return aligned(rows, align=">")


def _breakdown_text(metrics: Metrics) -> Iterator[str]:
    keys = [*("missed_share", "cleared_share") * bool(metrics["screening"]), "accuracy"]
    for column, groups in metrics["breakdown"].items():
        rows = [
            [name, group["n"], group["n_labelled"], *(_figure(group, key) for key in keys)]
            for name, group in groups.items()
        ]
        yield aligned([[column, "n", "With a label", *(SHORT_TITLES[key] for key in keys)], *rows])


def _figure(metrics: Metrics, key: str) -> str:
    return with_interval(metrics[key], metrics["intervals"][key])
