"""The report on several models that were scored on the same images."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from retifuse.reports.report import Report
from retifuse.reports.wording import difference_title, paired_verdict
from retifuse.scoring.scored import ScoredRows


def write_paired_report(
    folder: Path,
    metrics: Mapping[str, Mapping[str, Any]],
    scored: Mapping[str, ScoredRows],
    differences: Sequence[Mapping[str, Any]],
) -> list[str]:
    """Write the report from mappings by model name. Return the files that had no content."""
    from retifuse.reports import plots  # Matplotlib is slow to import

    report = Report(folder)
    scorers = {name: model.scorer(model.tasks[0]) for name, model in scored.items()}
    rows = [{**row, "title": difference_title(row["metric"])} for row in differences]
    report.add_figure("differences", plots.differences(rows))
    report.add_figure("roc", plots.referral_roc_curves(scorers))
    curves = {name: figures.get("decision_curve", []) for name, figures in metrics.items()}
    report.add_figure("decision", plots.decision_curves(curves))
    report.add_figure("flow", plots.flow_diagram(next(iter(metrics.values())), with_labels=False))
    report.render(
        "paired.html",
        [],
        models=metrics,
        rows=rows,
        verdict=paired_verdict(metrics, differences),
        notes=list(_notes(metrics, scored)),
    )
    return report.omitted


def _notes(
    metrics: Mapping[str, Mapping[str, Any]], scored: Mapping[str, ScoredRows]
) -> Iterator[str]:
    yield from (f"{name}: {note}" for name in metrics for note in metrics[name]["notes"])
    (first, reference), *others = scored.items()
    for name, model in others:
        mains = [(side.tasks[0].classes, side.tasks[0].referred) for side in (model, reference)]
        if mains[0] != mains[1]:
            yield (
                f"{name} and {first} differ in their classes, or in which they refer. Only their "
                f"actions are compared, by the truth of {first}. --map can merge classes."
            )
        further = [
            {task.name for task in side.tasks[1:] if task.is_screening and any(side.truth(task))}
            for side in (model, reference)
        ]
        if unshared := sorted(further[0] ^ further[1]):
            yield (
                f"Only one of {name} and {first} has {' and '.join(unshared)}. The differences "
                "leave out that truth, so their missed and cleared shares are not those of that "
                "model's own report."
            )
