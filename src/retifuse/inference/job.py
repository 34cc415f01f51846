"""A whole `predict` command: from inputs to a table, overlays and DICOM reports."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import tee
from pathlib import Path

from retifuse.errors import RetifuseError, needs_extra
from retifuse.files import StrPath, claimed_name, hidden_beside, writing
from retifuse.inference.aggregation import Unit, check_unit, has_unit, sum_up
from retifuse.inference.journal import Files, resumed
from retifuse.inference.loading import load
from retifuse.inference.overlays import overlay_writers
from retifuse.inference.predictions import HEATMAP_COLUMNS, Prediction, write_jsonl
from retifuse.inference.predictor import Predictor
from retifuse.inference.sources import Named, Sources
from retifuse.models.folder import model_version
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
    lesions: StrPath | None = None,
    name_pattern: str | None = None,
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
    predictor, sources = load(*models).predictor, Sources(inputs, name_pattern)
    statuses, actions = Counter[str](), Counter[str]()
    columns = [*predictor.columns, *(HEATMAP_COLUMNS if heatmaps else ())]
    folders = {"heatmaps": heatmaps, "lesions": lesions}
    with ExitStack() as stack:
        overlays = [Path(folder, name) for name, folder in folders.items() if folder]
        for name in filter(None, [path, *overlays]):
            stack.enter_context(claimed_name(name))
        classify = _classifier(predictor, ray, stack)
        steps: list[Step] = [one.add for one in overlay_writers(predictor, heatmaps, lesions)]
        work = _Work(predictor, classify, steps + _report_steps(predictor, dicom_reports))
        if path:
            job = [*map(model_version, predictor.folders.values()), str(heatmaps), str(lesions)]
            journal = hidden_beside(path, ".journal")
            files = resumed(
                journal, "; ".join(job), sources, work.answer, work.mend, predictor.tasks
            )
        else:
            files = work.answer(sources)

        def rows() -> Iterator[Prediction]:
            for own in track(files, "Predicting", len(sources)):
                statuses.update(row.status for row in own)
                yield from own

        def table() -> Iterator[dict[str, object]]:
            for row in rows() if by == "image" else _sum_up(rows(), by):
                actions.update([row.action] if row.action and row.role != "slice" else [])
                yield row.as_row(columns)

        _write(path, columns, table())
        if path:
            journal.unlink()
    if actions:
        log.info("Actions: %s.", ", ".join(f"{n} {name}" for name, n in actions.most_common()))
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
            (rows,) = self.predictor.predict_cases([source])
        return self._with_steps(source, rows)

    def _with_steps(self, source: Named, rows: list[Prediction]) -> list[Prediction]:
        for step in self.steps:
            rows = step(source[1], rows)
        return rows


def _write(path: Path | None, columns: list[str], table: Iterable[dict[str, object]]) -> None:
    with writing(path) if path else nullcontext(sys.stdout) as stream:
        if path and path.suffix.casefold() == ".jsonl":
            write_jsonl(stream, table)
        else:
            write_csv(stream, columns, table)


def _sum_up(rows: Iterable[Prediction], by: Unit) -> list[Prediction]:
    sums = sum_up(rows, by)
    if alone := sum(not has_unit(row.patient, row.eye, by) for row in sums):
        log.warning("%d files are of no known %s, so each has a row of its own.", alone, by)
    return sums


def _check_output(path: Path) -> None:
    if path.suffix.casefold() not in (".csv", ".jsonl") or path.is_dir():
        raise RetifuseError(f"{path} must be a file that ends in .csv or .jsonl.")
    if path.is_file() and path.stat().st_size:
        headings = first_headings(path)
        # The page saves a person's `reading` beside the answers.
        if "reading" in headings or not holds_predictions(path):
            raise RetifuseError(
                f"{path} holds another table, which would be lost. Choose another -o."
            )


def _classifier(
    predictor: Predictor, ray: str | None, stack: ExitStack
) -> Callable[[Iterable[Named]], Files]:
    if not ray:
        return predictor.predict_cases
    with needs_extra("cluster", "Predicting on Ray"):
        from retifuse.inference import cluster
    stack.enter_context(cluster.connected(ray))
    return partial(cluster.predict_on_cluster, predictor)


def _report_steps(predictor: Predictor, folder: StrPath | None) -> list[Step]:
    if not folder:
        return []
    with needs_extra("serve", "Writing DICOM reports"):
        from retifuse.inference.structured_report import ReportWriter
    return [ReportWriter(predictor, Path(folder)).add]
