"""A whole `predict` command: from inputs to a table, overlays and DICOM reports."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from retifuse.errors import RetifuseError, needs_extra
from retifuse.files import StrPath, exclusive, write_csv, writing
from retifuse.inference.heatmaps import HeatmapWriter
from retifuse.inference.intake import Named, Sources
from retifuse.inference.journal import Files, resumed
from retifuse.inference.manifest import model_version
from retifuse.inference.patients import Unit, check_unit, sum_up
from retifuse.inference.predictions import HEATMAP_COLUMNS, Prediction, write_jsonl
from retifuse.inference.predictor import Predictor
from retifuse.inference.routing import load
from retifuse.progress import track


def predict(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    models: Sequence[StrPath] = (),
    by: Unit = "image",
    heatmaps: StrPath | None = None,
    dicom_reports: StrPath | None = None,
    ray: str | None = None,
) -> Counter[str]:
    """Write the rows to a CSV or JSONL file, or print them as CSV; return a count of each status.

    With a file, the same call goes on after a kill. `ray` is the address of a cluster to use.
    """
    check_unit(by)
    path = Path(output) if output else None
    if path and path.suffix.casefold() not in (".csv", ".jsonl"):
        raise RetifuseError(f"{path} must end in .csv or .jsonl.")
    predictor, sources, statuses = load(*models), Sources(inputs), Counter[str]()
    columns = [*predictor.columns, *(HEATMAP_COLUMNS if heatmaps else ())]
    with ExitStack() as stack:
        classify = _classifier(predictor, ray, stack)
        steps = _further_steps(predictor, heatmaps, dicom_reports)
        if path:
            journal = path.with_name(f".{path.name}.journal")
            busy = f"Another command is writing {path}."
            stack.enter_context(exclusive(path.with_name(f".{path.name}.lock"), busy))
            job = "; ".join(map(model_version, predictor.folders))
            files = resumed(journal, job, sources, classify)
        else:
            files = classify(sources)

        def rows() -> Iterator[Prediction]:
            for (_, source), own in zip(
                sources, track(files, "Predicting", len(sources)), strict=True
            ):
                for step in steps:
                    own = step(source, own)
                statuses.update(row.status for row in own)
                yield from own

        table = (row.as_row(columns) for row in (rows() if by == "image" else sum_up(rows(), by)))
        if not path:
            write_csv(sys.stdout, columns, table)
            return statuses
        with writing(path) as stream:
            if path.suffix.casefold() == ".csv":
                write_csv(stream, columns, table)
            else:
                write_jsonl(stream, table)
        journal.unlink()
    return statuses


def _classifier(
    predictor: Predictor, ray: str | None, stack: ExitStack
) -> Callable[[Iterable[Named]], Files]:
    if not ray:
        return predictor.predict_named
    with needs_extra("cluster", "Predicting on Ray"):
        from retifuse.inference import cluster
    stack.enter_context(cluster.connected(ray))
    return partial(cluster.predict_on_cluster, [str(path.resolve()) for path in predictor.folders])


def _further_steps(
    predictor: Predictor, heatmaps: StrPath | None, dicom_reports: StrPath | None
) -> list[Callable[..., list[Prediction]]]:
    steps: list[Callable[..., list[Prediction]]] = []
    if heatmaps:
        steps.append(HeatmapWriter(predictor, Path(heatmaps)).add)
    if dicom_reports:
        with needs_extra("serve", "Writing DICOM reports"):
            from retifuse.inference.structured_report import ReportWriter
        steps.append(ReportWriter(predictor, Path(dicom_reports)).add)
    return steps
