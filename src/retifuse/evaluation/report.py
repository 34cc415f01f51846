"""Reports: single HTML files that load nothing from outside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from retifuse.evaluation.intervals import RESAMPLES
from retifuse.evaluation.metrics import CLASS_METRICS, Scorer
from retifuse.evaluation.summary import headlines, with_interval
from retifuse.files import writing

REPORT_FILE = "report.html"


def write_report(
    path: Path, template: str, metrics: Mapping[str, Any], scorer: Scorer, **content: object
) -> None:
    from retifuse.evaluation.plots import roc_curves  # Matplotlib is slow to import

    environment = Environment(
        loader=PackageLoader("retifuse.evaluation"), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template(template).render(
        metrics=metrics,
        headlines=headlines(metrics),
        roc=roc_curves(scorer),
        class_metrics=CLASS_METRICS,
        with_interval=with_interval,
        resamples=RESAMPLES,
        **content,
    )
    with writing(path) as stream:
        stream.write(page)
