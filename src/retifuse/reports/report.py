"""Reports: one HTML file that loads nothing from outside, with its figures and tables beside it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from retifuse.files import replacing, writing
from retifuse.images.encoding import as_data_url, data_url
from retifuse.reports import wording
from retifuse.scoring.intervals import RESAMPLES
from retifuse.scoring.metrics import CLASS_METRICS
from retifuse.spreadsheets import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILE = "report.html"
Findings = Sequence[Mapping[str, Any]]  # as in audit.json


class Report:
    def __init__(self, folder: Path) -> None:
        self.folder, self._figures = folder, dict[str, str]()
        self.omitted: list[str] = []  # the files for which there was no content

    def add_figure(self, name: str, figure: Figure | None) -> None:
        file = f"figures/{name}.svg"
        if figure is None:
            self.omitted.append(file)
            return
        path = self.folder / file
        with replacing(path) as scratch, warnings.catch_warnings(action="ignore"):  # missing glyphs
            figure.savefig(scratch, format="svg", metadata={"Date": None})
        self._figures[name] = data_url("image/svg+xml", path.read_bytes())

    def add_table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        file = f"tables/{name}.csv"
        if rows:
            write_table(self.folder / file, rows)
        else:
            self.omitted.append(file)

    def render(self, template: str, findings: Findings, **content: object) -> None:
        """Write the page. It quotes only the audit's shortcuts: other findings name patients."""
        environment = Environment(
            loader=PackageLoader("retifuse.reports"), autoescape=True, undefined=StrictUndefined
        )
        environment.filters["picture"] = lambda pixels: as_data_url(pixels, 480)
        environment.filters["lookup"] = lambda key, mapping: mapping[key]
        page = environment.get_template(template).render(
            figures=self._figures,
            findings=Counter(finding["kind"] for finding in findings),
            shortcuts=[finding["message"] for finding in findings if finding["kind"] == "shortcut"],
            wording=wording,
            headlines=wording.headlines,
            today=date.today().isoformat(),
            class_metrics=CLASS_METRICS,
            with_interval=wording.with_interval,
            resamples=RESAMPLES,
            **content,
        )
        with writing(self.folder / REPORT_FILE) as stream:
            stream.write(page)
