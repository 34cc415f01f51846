"""Scoring a model on labelled images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from retifuse.datasets.auditing import audit_survey
from retifuse.datasets.dataset import Sample, list_some
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import load_dataset
from retifuse.errors import RetifuseError
from retifuse.evaluation.answering import answer_samples
from retifuse.evaluation.model_report import ModelReport
from retifuse.evaluation.report import REPORT_FILE, Findings
from retifuse.evaluation.scoring import Answers
from retifuse.evaluation.selection import Overlap, Selection, choose_split, select
from retifuse.evaluation.truth import in_model_classes, merged_classes, with_training_map
from retifuse.files import PARTIAL_SUFFIX, StrPath, claimed_folder, replacing_together, write_json
from retifuse.inference.folder import MANIFEST_FILE, RUN_FILE, model_version
from retifuse.inference.model import Model
from retifuse.inference.patients import Unit, check_unit, has_unit
from retifuse.inference.predictions import Prediction
from retifuse.progress import log
from retifuse.spreadsheets import write_table

PREDICTIONS_FILE, METRICS_FILE = "predictions.csv", "metrics.json"
MOST_BREAKDOWN_VALUES = 50


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: dict[str, Any]  # as in metrics.json
    predictions: list[Prediction]
    truth: list[str]


def evaluate(
    data: StrPath,
    model: StrPath | Model,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    class_map: Mapping[str, str] | None = None,
    overlap: Overlap = "exclude",
    columns: Columns | None = None,
    by: Unit = "image",
    prevalence: float | None = None,
    breakdown: Sequence[str] = (),
    show_ids: bool = False,
) -> Evaluation:
    """Score the test split, or everything if there is none; write the results to `output`.

    `class_map` renames or merges classes and labels. Images and patients that the model learnt from
    are left out and counted, unless `overlap` says otherwise. `by` scores eyes or patients in
    place of images. `breakdown` names columns of the label table to give figures for.
    """
    _check_options(output, by, prevalence)
    model = model if isinstance(model, Model) else Model(model)
    breakdown = (breakdown,) if isinstance(breakdown, str) else tuple(breakdown)
    dataset = load_dataset(data, replace(columns or Columns(), others=breakdown))
    merge, map_notes = with_training_map(class_map, dataset, model.manifest)
    targets = merged_classes(dataset, model.classes, merge)
    split = choose_split(dataset, split)
    dataset, n_left_out = in_model_classes(dataset, split, targets, merge)
    _check_breakdown(dataset.samples, breakdown)

    with claimed_folder(Path(output)) if output else nullcontext():
        selection = select(dataset.samples, model, split, overlap)
        samples = selection.samples
        notes = [*selection.notes, *map_notes, *_notes(selection, n_left_out, by)]
        for note in notes:
            log.warning("%s", note)
        images = answer_samples(model, samples, selection.groups, targets)
        answers = images.summed_up(by)
        metrics = answers.metrics(prevalence) | {
            "n_excluded": selection.n_excluded,
            "n_seen_in_training": selection.n_seen,
            "by": by,
            "breakdown": {
                column: {
                    value: images.only(rows).summed_up(by).metrics(prevalence)
                    for value, rows in _by_value(samples, at).items()
                }
                for at, column in enumerate(breakdown)
            },
            "data": Path(data).resolve().name,
            "model": model_version(model.folder),
            "split": selection.split,
            "map": merge.pairs,
            "notes": notes,
        }
        if output:
            audit = audit_survey(dataset, answers.classes, selection.seen, selection.copies)
            findings = audit.as_dict()["findings"]
            _write(Path(output), model, answers, samples, metrics, findings, show_ids=show_ids)
    return Evaluation(metrics=metrics, predictions=answers.rows, truth=answers.truth)


def _write(
    folder: Path,
    model: Model,
    answers: Answers,
    samples: Sequence[Sample],
    metrics: Mapping[str, Any],
    findings: Findings,
    *,
    show_ids: bool,
) -> None:
    """As one set, so that a failure leaves no new table beside an old report."""
    with replacing_together(folder) as scratch:
        write_table(scratch / PREDICTIONS_FILE, answers.as_table())
        write_json(scratch / METRICS_FILE, metrics)
        parts = {metrics["split"]: [answers.truth.count(name) for name in answers.classes]}
        report = ModelReport(scratch, model, answers, samples, show_ids=show_ids)
        report.write("evaluation.html", metrics, findings, parts=parts)
    for name in report.omitted:  # an earlier report may have had them
        (folder / name).unlink(missing_ok=True)


def _check_options(output: StrPath | None, by: str, prevalence: float | None) -> None:
    check_unit(by)
    if prevalence is not None and not 0 < prevalence < 1:
        raise RetifuseError(f"The prevalence is {prevalence}. Give a share, such as 0.08 for 8 %.")
    if not output:
        return
    remedy = "Give the results a folder of their own."
    if Path(output).is_file() or any(Path(output, n).exists() for n in (RUN_FILE, MANIFEST_FILE)):
        raise RetifuseError(f"{output} is a file, a run or a model. {remedy}")
    metrics = Path(output, METRICS_FILE)
    is_ours = metrics.is_file() and b'"n_excluded"' in metrics.read_bytes()
    was_killed = Path(output, PARTIAL_SUFFIX).exists()
    for name in () if is_ours or was_killed else (PREDICTIONS_FILE, METRICS_FILE, REPORT_FILE):
        if Path(output, name).exists():
            raise RetifuseError(f"{Path(output, name)} would be overwritten. {remedy}")


def _check_breakdown(samples: Sequence[Sample], columns: Sequence[str]) -> None:
    for at, column in enumerate(columns):
        if samples and not samples[0].others:
            raise RetifuseError(f"A breakdown by {column!r} needs a label table with that column.")
        if len(values := _by_value(samples, at)) > MOST_BREAKDOWN_VALUES:
            raise RetifuseError(
                f"The column {column!r} has {len(values)} values ({list_some(list(values), 4)}), "
                f"and a breakdown takes {MOST_BREAKDOWN_VALUES}. Group them in another column."
            )


def _by_value(samples: Sequence[Sample], column: int) -> dict[str, list[int]]:
    """`F` and `f` are one value."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for at, sample in enumerate(samples):
        rows[sample.others[column].casefold()].append(at)
    return {samples[own[0]].others[column] or "(empty)": own for _, own in sorted(rows.items())}


def _notes(selection: Selection, n_left_out: int, by: Unit) -> Iterator[str]:
    samples = selection.samples
    if n_left_out:
        yield f"{n_left_out} images of the data are labelled ungradable or mapped away: not scored."
    alone = sum(not has_unit(s.patient, s.eye, by) for s in samples)
    if by != "image" and alone:
        yield f"{alone} images are of no known {by}, so each counts as one."
    ledger = selection.history.ledger
    if ledger and (ledger.patients != "").any() and not any(sample.patient for sample in samples):
        yield "These images have no patient ids, so the run's patients could not be left out."
