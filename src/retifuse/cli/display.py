"""Results as text for a terminal."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from retifuse.tabular import aligned, as_text, cell_text

if TYPE_CHECKING:
    from retifuse.datasets.auditing import Audit
    from retifuse.inference.predictions import Prediction
    from retifuse.models.manifest import Manifest
    from retifuse.training.run import Run

_FINDINGS_SHOWN = 5  # of each kind
_FILES_SHOWN = 4
_LONGEST_FOLDER_SHOWN = 12  # a longer common folder is printed once, above the table
_ACTION_STYLES = {"refer": "bold red", "review": "yellow", "retake": "magenta", "clear": "green"}


def printable(text: str) -> str:
    """Escape control codes, so that labels and file names cannot drive a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)


def show(text: str) -> None:
    print(printable(text))


def show_predictions(rows: Iterable[Prediction]) -> None:
    """Print a line for each picture or volume. Reasons that do not fit go on the next line."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    from retifuse.inference.results import overview

    cells = overview(row for row in rows if row.role != "slice")
    reasons = [cell_text(row.pop("reason", "")) for row in cells]
    console, files = Console(highlight=False), [str(row["file"]) for row in cells]
    folder = "".join(os.path.commonprefix(files).rpartition(os.sep)[:2])  # noqa: RUF071
    if len(folder) > _LONGEST_FOLDER_SHOWN:
        show(f"In {cell_text(folder)}")
        cells = [
            row | {"file": name[len(folder) :]} for row, name in zip(cells, files, strict=True)
        ]
    head, *lines = as_text(cells).split("\n")
    width = max(map(len, [head, *lines])) + 2
    is_beside = width + max(map(len, reasons), default=0) <= console.width
    title = head.ljust(width) + "reason" if is_beside and any(reasons) else head
    console.print(Text(title, "bold"), soft_wrap=True)
    start = head.find("action")
    for row, line, reason in zip(cells, lines, reasons, strict=True):
        text = Text(line.ljust(width) if is_beside and reason else line)
        if action := str(row.get("action") or ""):
            text.stylize(_ACTION_STYLES[action], start, start + len(action))
        console.print(text.append(reason * is_beside, "dim"), soft_wrap=True)
        if reason and not is_beside:
            console.print(Padding(Text(reason, "dim"), (0, 0, 0, 4), expand=False))


def audit_text(audit: Audit) -> str:
    images = {**audit.images_by_split, "all": audit.n}
    patients = {**audit.patients_by_split, "all": audit.n_patients}
    rows = [
        [part, *counts.values(), images[part], patients[part] or "unknown"]
        for part, counts in {**audit.by_split, "all": audit.by_class}.items()
    ]
    lines = [aligned([["", *audit.by_class, "images", "patients"], *rows], align=">")]
    for task, counts in list(audit.by_task.items())[1:]:
        lines.append(f"{task}: " + ", ".join(f"{n} {name}" for name, n in counts.items()))
    for (severity, kind), group in groupby(audit.findings, lambda f: (f.severity, f.kind)):
        findings = list(group)
        lines.append(f"\n{severity}: {kind} ({len(findings)})")
        is_list_problem = kind in ("unreadable", "unknown_label", "bad_row", "empty_class")
        shown = findings[: 25 if is_list_problem else _FINDINGS_SHOWN]
        for finding in shown:
            lines.append(f"  {finding.message}")
            if len(finding.files) > 1:
                more = ", ..." if len(finding.files) > _FILES_SHOWN else ""
                lines.append(f"    {', '.join(finding.files[:_FILES_SHOWN])}{more}")
        if len(findings) > len(shown):
            lines.append(f"  and {len(findings) - len(shown)} more; -o FILE.json lists all")
    faults = len(audit.faults)
    lines.append(f"\nFaults: {faults}. Warnings: {len(audit.findings) - faults}.")
    return "\n".join(lines)


def run_text(run: Run) -> str:
    import retifuse
    from retifuse.cli.figures import further_tasks_text
    from retifuse.models.description import describe_outcomes
    from retifuse.reports.wording import headlines

    parts = [
        aligned(
            [
                *describe_outcomes(retifuse.info(run)).items(),
                ("Model", run.model),
                ("Report", run.report),
            ]
        )
    ]
    if metrics := run.metrics():
        figures = aligned(headlines(metrics).items())
        parts[:0] = [
            f"On the {metrics['n']} validation images:\n{figures}",
            *further_tasks_text(metrics),
        ]
    return "\n\n".join(parts)


def comparison_text(rows: Sequence[Mapping[str, Any]], verdict: Sequence[str]) -> str:
    from retifuse.reports.wording import with_interval

    def scores(title: str, prefix: str) -> str:
        lines = [[title, "accuracy", "balanced accuracy", "difference from the full model", ""]]
        for row in rows:
            figures = {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}
            difference = with_interval(
                figures["difference"], [figures["difference_low"], figures["difference_high"]]
            )
            shares = (f"{figures[key]:.3f}" for key in ("accuracy", "balanced_accuracy"))
            lines.append([row["variant"], *shares, difference, figures["verdict"]])
        return aligned(lines)

    external = [scores("External set", "external_")] if "external_n" in rows[0] else []
    return "\n\n".join([scores("Test split", ""), *external, " ".join(verdict)])


def manifest_text(manifest: Manifest) -> str:
    from retifuse.models.description import describe_model

    return aligned(describe_model(manifest).items())
