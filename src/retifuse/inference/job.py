"""A whole `predict` command: from inputs to a table, overlays and DICOM reports."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import tee
from pathlib import Path

from retifuse.errors import RetifuseError, needs_extra
from retifuse.files import StrPath, claimed_name, hidden_beside, writing
from retifuse.inference.folder import model_version
from retifuse.inference.heatmaps import HeatmapWriter
from retifuse.inference.intake import Named, Sources
from retifuse.inference.journal import Files, resumed
from retifuse.inference.patients import Unit, check_unit, has_unit, sum_up
from retifuse.inference.predictions import HEATMAP_COLUMNS, Prediction, write_jsonl
from retifuse.inference.predictor import Predictor
from retifuse.inference.routing import load
from retifuse.progress import log, track
from retifuse.spreadsheets import first_headings, holds_predictions, write_csv

Step = Callable[..., list[Prediction]]  # takes a file and its rows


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
    if path:
        _check_output(path)
    predictor, sources, statuses = load(*models), Sources(inputs), Counter[str]()
    columns = [*predictor.columns, *(HEATMAP_COLUMNS if heatmaps else ())]
    with ExitStack() as stack:
        if path:
            stack.enter_context(claimed_name(path))
        if heatmaps:
            stack.enter_context(claimed_name(Path(heatmaps, "heatmaps")))
        classify = _classifier(predictor, ray, stack)
        work = _Work(predictor, classify, _further_steps(predictor, heatmaps, dicom_reports))
        if path:
            job = [*map(model_version, predictor.folders), os.fspath(heatmaps or "")]
            journal = hidden_beside(path, ".journal")
            files = resumed(journal, "; ".join(job), sources, work.answer, work.mend)
        else:
            files = work.answer(sources)

        def rows() -> Iterator[Prediction]:
            for own in track(files, "Predicting", len(sources)):
                statuses.update(row.status for row in own)
                yield from own

        table = (row.as_row(columns) for row in (rows() if by == "image" else _sum_up(rows(), by)))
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


@dataclass(frozen=True)
class _Work:
    predictor: Predictor
    classify: Callable[[Iterable[Named]], Files]
    steps: Sequence[Step]

    def answer(self, sources: Iterable[Named]) -> Files:
        ahead, behind = tee(sources)
        return map(self._with_steps, behind, self.classify(ahead))

    def mend(self, source: Named, rows: list[Prediction]) -> list[Prediction]:
        """A file that could not be read before the kill, as on a lost share, gets another try."""
        if rows[0].status == "error":
            (rows,) = self.predictor.predict_named([source])
        return self._with_steps(source, rows)

    def _with_steps(self, source: Named, rows: list[Prediction]) -> list[Prediction]:
        for step in self.steps:
            rows = step(source[1], rows)
        return rows


def _sum_up(rows: Iterable[Prediction], by: Unit) -> list[Prediction]:
    sums = sum_up(rows, by)
    if alone := sum(not has_unit(row.patient, row.eye, by) for row in sums):
        log.warning("%d files are of no known %s, so each has a row of its own.", alone, by)
    return sums


def _check_output(path: Path) -> None:
    if path.suffix.casefold() not in (".csv", ".jsonl") or path.is_dir():
        raise RetifuseError(f"{path} must be a file that ends in .csv or .jsonl.")
    if path.suffix.casefold() != ".csv" or not path.is_file():
        return
    headings = first_headings(path)
    # The page saves a person's `reading` beside the answers.
    if "reading" in headings or (len(headings) > 1 and not holds_predictions(path)):
        raise RetifuseError(f"{path} holds another table, which would be lost. Choose another -o.")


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
) -> list[Step]:
    steps: list[Step] = []
    if heatmaps:
        steps.append(HeatmapWriter(predictor, Path(heatmaps)).add)
    if dicom_reports:
        with needs_extra("serve", "Writing DICOM reports"):
            from retifuse.inference.structured_report import ReportWriter
        steps.append(ReportWriter(predictor, Path(dicom_reports)).add)
    return steps
