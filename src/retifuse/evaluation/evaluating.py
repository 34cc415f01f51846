"""Scoring a model on labelled images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from retifuse.datasets.auditing import audit_index
from retifuse.datasets.dataset import Case, Dataset, list_some
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import Data, paths_of
from retifuse.errors import RetifuseError
from retifuse.evaluation.selection import Overlap, Selection, choose_split, select
from retifuse.evaluation.truth import (
    ClassMerge,
    in_model_classes,
    load_for_model,
    merge_classes,
    with_training_map,
)
from retifuse.files import (
    PARTIAL_SUFFIX,
    StrPath,
    claimed_folder,
    has_json_keys,
    replacing_together,
    write_json,
)
from retifuse.images.encoding import at_most
from retifuse.images.masks import read_mask
from retifuse.images.scan import Scan
from retifuse.inference.aggregation import Unit, check_unit, has_unit
from retifuse.inference.overlays import LARGEST_SIDE
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction
from retifuse.inference.predictor import Predictor
from retifuse.inference.volumes import summarise_volume
from retifuse.models.classifier import Classifier
from retifuse.models.folder import MANIFEST_FILE, RUN_FILE, model_version
from retifuse.progress import log
from retifuse.reports.model_report import ModelReport
from retifuse.reports.report import REPORT_FILE, Findings
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.segmentation import PixelCounts, count_pixels
from retifuse.spreadsheets import write_table
from retifuse.tasks import mask_column

PREDICTIONS_FILE, METRICS_FILE = "predictions.csv", "metrics.json"
MOST_BREAKDOWN_VALUES = 50
_Observation = tuple[list[Prediction], PixelCounts]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: dict[str, Any]  # as in metrics.json
    predictions: list[Prediction]
    truth: list[str]


def evaluate(
    data: Data,
    model: StrPath | Classifier,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    refer_from: str | None = None,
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
    place of images. `breakdown` names columns of the label table to give figures for. `classes`
    gives the model's classes an order, mildest first, and `refer_from` the first that is referred.
    """
    _check_options(output, by, prevalence)
    model = model if isinstance(model, Classifier) else Classifier(model)
    breakdown = (breakdown,) if isinstance(breakdown, str) else tuple(breakdown)
    dataset = load_for_model(data, replace(columns or Columns(), others=breakdown), model.tasks)
    renaming, map_notes = with_training_map(class_map, dataset, model.manifest)
    merge = merge_classes(dataset, model.tasks[0], renaming, classes, refer_from)
    split = choose_split(dataset, split)
    dataset, n_left_out = in_model_classes(dataset, split, merge, renaming, model.tasks[1:])
    _check_breakdown(dataset.cases, breakdown)
    with claimed_folder(Path(output)) if output else nullcontext():
        predictor = Predictor([model])
        selection = select(dataset.cases, model, split, overlap, partial(_observe, predictor))
        notes = [*selection.notes, *map_notes, *_notes(selection, n_left_out, by)]
        for note in notes:
            log.warning("%s", note)
        images = _scored_images(predictor, selection, dataset, merge)
        scored = images.summed_up(by)
        metrics = scored.metrics(prevalence) | {
            "n_excluded": selection.n_excluded,
            "n_seen_in_training": selection.n_seen,
            "by": by,
            "breakdown": {
                column: {
                    value: images.only(rows).summed_up(by).metrics(prevalence)
                    for value, rows in _by_value(selection.cases, at).items()
                }
                for at, column in enumerate(breakdown)
            },
            "data": ", ".join(path.resolve().name for path in paths_of(data)),
            "model": model_version(model.folder),
            "split": selection.split,
            "map": renaming.pairs,
            "notes": notes,
        }
        if output:
            findings = audit_index(dataset, selection.index, selection.copies).as_dict()["findings"]
            _write(Path(output), model, scored, metrics, findings, show_ids=show_ids)
    return Evaluation(metrics=metrics, predictions=scored.rows, truth=scored.truth(merge.scored))


def _observe(predictor: Predictor, _: int, case: Case, scans: list[Scan]) -> _Observation:
    rows, (model,), frame = (
        predictor.predict_scans(case, scans),
        predictor.models(),
        scans[0].frames[0],
    )
    names = (
        model.segmentation.classes
        if model.segmentation and rows[0].label and len(rows) == 1
        else ()
    )
    masks = {
        name: at_most(read_mask(Path(path), frame), LARGEST_SIDE) > 127
        for name in names
        if (path := case.targets.get(mask_column(name)))
    }
    maps = {
        shape: model.segment(frame, *shape[::-1]) for shape in {one.shape for one in masks.values()}
    }
    return rows, {name: count_pixels(maps[mask.shape][name], mask) for name, mask in masks.items()}


def _scored_images(
    predictor: Predictor, selection: Selection[_Observation], dataset: Dataset, merge: ClassMerge
) -> ScoredRows:
    rows, pixels = [], {}
    for at, case in zip(selection.rows, selection.cases, strict=True):
        if at in selection.observations:
            own, pixels[case.name] = selection.observations[at]
        else:  # the predictor tells a refusal from an error
            (own,) = predictor.predict_cases([(case, case.path)])
            if own[0].label:
                own = [
                    Prediction(case=case, status="error", reason=selection.index.facts[at].error)
                ]
        rows.append(_one_row(case, list(map(merge.apply, own))))
    return ScoredRows(tasks=dataset.tasks, rows=rows, groups=selection.groups, pixels=pixels)


def _one_row(case: Case, rows: list[Prediction]) -> Prediction:
    """A label belongs to a whole file, so a volume is judged by its summary."""
    if len(rows) == 1:
        return rows[0]
    if [row.frame == WHOLE_VOLUME for row in rows].count(True) == 1 and all(
        row.role == "slice" for row in rows[:-1]
    ):
        return summarise_volume(rows[:-1])
    reason = "several scans share one label; export and label each on its own"
    return Prediction(case=case, status="error", reason=reason)


def _write(
    folder: Path,
    model: Classifier,
    scored: ScoredRows,
    metrics: Mapping[str, Any],
    findings: Findings,
    *,
    show_ids: bool,
) -> None:
    """As one set, so that a failure leaves no new table beside an old report."""
    with replacing_together(folder) as scratch:
        write_table(scratch / PREDICTIONS_FILE, scored.as_table())
        write_json(scratch / METRICS_FILE, metrics)
        main = scored.tasks[0]
        parts = {metrics["split"]: list(map(scored.truth(main).count, main.classes))}
        report = ModelReport(scratch, model, scored, show_ids=show_ids)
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
    is_ours = has_json_keys(Path(output, METRICS_FILE), ["n_excluded"])
    was_killed = Path(output, PARTIAL_SUFFIX).exists()
    for name in () if is_ours or was_killed else (PREDICTIONS_FILE, METRICS_FILE, REPORT_FILE):
        if Path(output, name).exists():
            raise RetifuseError(f"{Path(output, name)} would be overwritten. {remedy}")


def _check_breakdown(cases: Sequence[Case], columns: Sequence[str]) -> None:
    for at, column in enumerate(columns):
        if cases and not cases[0].row and column.casefold() != "source":
            raise RetifuseError(f"A breakdown by {column!r} needs a label table with that column.")
        if len(values := _by_value(cases, at)) > MOST_BREAKDOWN_VALUES:
            raise RetifuseError(
                f"The column {column!r} has {len(values)} values ({list_some(list(values), 4)}), "
                f"and a breakdown takes {MOST_BREAKDOWN_VALUES}. Group them in another column."
            )


def _by_value(cases: Sequence[Case], column: int) -> dict[str, list[int]]:
    """`F` and `f` are one value."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for at, case in enumerate(cases):
        rows[case.others[column].casefold()].append(at)
    return {cases[own[0]].others[column] or "(empty)": own for _, own in sorted(rows.items())}


def _notes(selection: Selection[_Observation], n_left_out: int, by: Unit) -> Iterator[str]:
    cases = selection.cases
    if n_left_out:
        yield f"{n_left_out} images of the data are labelled ungradable or mapped away: not scored."
    alone = sum(not has_unit(s.patient, s.eye, by) for s in cases)
    if by != "image" and alone:
        yield f"{alone} images are of no known {by}, so each counts as one."
    record = selection.provenance.split_record
    if record and (record.patients != "").any() and not any(case.patient for case in cases):
        yield "These images have no patient ids, so the run's patients could not be left out."
