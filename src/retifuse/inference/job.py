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
from retifuse.inference.embedding import Embeddings, check_embedding_file
from retifuse.inference.journal import Files, resumed
from retifuse.inference.loading import load
from retifuse.inference.overlay_writer import OverlayWriter
from retifuse.inference.overwriting import check_replaceable
from retifuse.inference.predictions import (
    HEATMAP_COLUMNS,
    LESION_COLUMNS,
    Action,
    Prediction,
    write_jsonl,
)
from retifuse.inference.predictor import Predictor
from retifuse.inference.results import counted_action, describe_actions, warn_of_shift
from retifuse.inference.series import join_series
from retifuse.inference.sources import Inputs, Named, Sources
from retifuse.models.folder import model_version
from retifuse.progress import log, track
from retifuse.spreadsheets import write_csv


def predict(
    inputs: Inputs,
    output: StrPath | None = None,
    *,
    models: Sequence[StrPath] = (),
    by: Unit = "image",
    heatmaps: StrPath | None = None,
    lesions: StrPath | None = None,
    name_pattern: str | None = None,
    dicom_reports: StrPath | None = None,
    ray: str | None = None,
    show: Callable[[Iterable[Prediction]], None] | None = None,
) -> Counter[str]:
    """Write the rows to a CSV or JSONL file, or print them as CSV; return a count of each status.

    With a file, repeating the call resumes an interrupted job. Without a file, the rows go to
    `show` if it is given. `ray` is the address of a cluster to use.
    """
    check_unit(by)
    predictor = load(*models).predictor
    path = _checked_output(Path(output), predictor.columns) if output else None
    sources = Sources(inputs, name_pattern)
    statuses, actions = Counter[str](), Counter[Action | None]()
    columns = [*predictor.columns, *(HEATMAP_COLUMNS if heatmaps else ())]
    columns += LESION_COLUMNS if lesions else ()
    folders = {"heatmaps": heatmaps, "lesions": lesions}
    with ExitStack() as stack:
        overlays = [Path(folder, name) for name, folder in folders.items() if folder]
        for name in filter(None, [path, *overlays]):
            stack.enter_context(claimed_name(name))
        writer = OverlayWriter(predictor, heatmaps, lesions) if overlays else None
        runner = _Runner(predictor, writer, _cluster(predictor, ray, stack) if ray else None)
        report = _reporter(predictor, dicom_reports)
        if path:
            job = [*map(model_version, predictor.folders.values()), str(heatmaps), str(lesions)]
            journal = hidden_beside(path, ".journal")
            files = resumed(
                journal, "; ".join(job), sources, runner.predict, runner.complete, predictor.tasks
            )
        else:
            files = runner.predict(sources)

        def rows() -> Iterator[Prediction]:
            tracked = zip(sources, track(files, "Predicting", len(sources)), strict=True)
            reported = (report(source, group) for (_, source), group in join_series(tracked))
            for group in warn_of_shift(predictor, reported):
                statuses.update(row.status for row in group)
                yield from group

        def table() -> Iterator[Prediction]:
            for row in rows() if by == "image" else _sum_up(rows(), by):
                actions[counted_action(row)] += 1
                yield row

        if show and not path:
            show(table())
        else:
            _write(path, columns, (row.as_row(columns) for row in table()))
        if path:
            journal.unlink()
    if counts := describe_actions(actions):
        log.info("%s", counts)
    return statuses


def embed(
    inputs: Inputs,
    output: StrPath | None = None,
    *,
    model: StrPath | None = None,
) -> Embeddings:
    """Return the images' embeddings, and save them if `output` is given.

    Without a model, the starter of the images' modality is used.
    """
    if output:
        check_embedding_file(Path(output))
    with claimed_name(Path(output)) if output else nullcontext():
        embeddings = (load(model) if model else load()).embed(inputs)
        if output:
            embeddings.save(Path(output))
    return embeddings


@dataclass(frozen=True)
class _Runner:
    predictor: Predictor
    overlays: OverlayWriter | None
    cluster: Callable[[Iterable[Named]], Files] | None

    def predict(self, sources: Iterable[Named]) -> Files:
        if not self.cluster:
            return (self.overlays or self.predictor).predict_cases(sources)
        if not self.overlays:
            return self.cluster(sources)
        to_predict, to_draw = tee(sources)
        return map(self.overlays.complete, to_draw, self.cluster(to_predict))

    def complete(self, source: Named, rows: list[Prediction]) -> list[Prediction]:
        """Finish rows from the journal: retry an unreadable file, and draw missing overlays."""
        if rows[0].status == "error":
            (rows,) = self.predictor.predict_cases([source])
        return self.overlays.complete(source, rows) if self.overlays else rows


def _write(path: Path | None, columns: list[str], table: Iterable[dict[str, object]]) -> None:
    with writing(path) if path else nullcontext(sys.stdout) as stream:
        if path and path.suffix.casefold() == ".jsonl":
            write_jsonl(stream, table)
        else:
            write_csv(stream, columns, table)


def _sum_up(rows: Iterable[Prediction], by: Unit) -> list[Prediction]:
    sums = sum_up(rows, by)
    if alone := sum(not has_unit(row.patient, row.eye, by) for row in sums):
        log.warning("%d files have no known %s, so each has a row of its own.", alone, by)
    return sums


def _checked_output(path: Path, columns: Sequence[str]) -> Path:
    if path.suffix.casefold() not in (".csv", ".jsonl") or path.is_dir():
        raise RetifuseError(f"{path} must be a file that ends in .csv or .jsonl.")
    check_replaceable(path, columns)
    return path


def _cluster(
    predictor: Predictor, address: str, stack: ExitStack
) -> Callable[[Iterable[Named]], Files]:
    with needs_extra("cluster", "Predicting on Ray"):
        from retifuse.inference import cluster
    stack.enter_context(cluster.connected(address))
    return partial(cluster.predict_on_cluster, predictor)


def _reporter(predictor: Predictor, folder: StrPath | None) -> Callable[..., list[Prediction]]:
    if not folder:
        return lambda _, rows: rows
    with needs_extra("serve", "Writing DICOM reports"):
        from retifuse.inference.structured_report import ReportWriter
    return ReportWriter(predictor, Path(folder)).add
