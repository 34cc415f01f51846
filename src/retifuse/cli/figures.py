"""The figures of an evaluation, as text for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from retifuse.cli.display import table
from retifuse.reports.wording import SCREENING, SHORT_TITLES, headlines, with_interval

Metrics = Mapping[str, Any]


def metrics_text(metrics: Metrics) -> str:
    parts = [
        f"Split {metrics['split']}: {metrics['n']} {metrics['by']}s, of which "
        f"{metrics['n_labelled']} ({metrics['coverage']:.1%}) got a label and {metrics['n_ok']} "
        f"({metrics['ok_share']:.1%}) are ok. In brackets: 95 % intervals."
    ]
    if figures := headlines(metrics):
        parts.append(table(figures.items()))
    if referrals := metrics["screening"]:
        parts.append(_actions_text(metrics))
    if referrals and referrals["prevalence_is_stated"]:
        text = table(headlines(referrals, SCREENING).items())
        parts.append(f"Screening at a prevalence of {referrals['prevalence']:.1%}:\n{text}")
    if metrics["accuracy"] is not None:
        pairs = zip(metrics["classes"], metrics["confusion_matrix"], strict=True)
        rows = [[name, *counts] for name, counts in pairs]
        parts.append(table([["truth \\ predicted", *metrics["classes"]], *rows], align=">"))
    return "\n\n".join([*parts, *further_tasks_text(metrics), *_breakdown_text(metrics)])


def further_tasks_text(metrics: Metrics) -> Iterator[str]:
    for name, own in list(metrics["tasks"].items())[1:]:
        if own["kind"] == "segmentation":
            bounds = own["intervals"]["per_class"]
            figures = {
                f"Pixel AUPR, {lesion}": with_interval(scores["aupr"], bounds[lesion]["aupr"])
                for lesion, scores in own["per_class"].items()
                if scores["n"]
            }
        else:
            figures = headlines(own)
        if own["n"] and figures:
            yield f"Task {name}, on {own['n']} with a truth:\n{table(figures.items())}"


def _actions_text(metrics: Metrics) -> str:
    rows = [["truth \\ action", "n", *metrics["actions"], "share cleared"]]
    for name, task in metrics["tasks"].items():
        for truth, own in task.get("actions_by_truth", {}).items():
            title = f"{name}: {truth}" if len(metrics["tasks"]) > 1 else truth
            if own["n"]:
                rows.append(
                    [title, own["n"], *own["actions"].values(), _figure(own, "cleared_share")]
                )
    return table(rows, align=">")


def _breakdown_text(metrics: Metrics) -> Iterator[str]:
    keys = [*("missed_share", "cleared_share") * bool(metrics["screening"]), "accuracy"]
    for column, groups in metrics["breakdown"].items():
        rows = [
            [name, own["n"], own["n_labelled"], *(_figure(own, key) for key in keys)]
            for name, own in groups.items()
        ]
        yield table([[column, "n", "With a label", *(SHORT_TITLES[key] for key in keys)], *rows])


def _figure(metrics: Metrics, key: str) -> str:
    return with_interval(metrics[key], metrics["intervals"][key])
