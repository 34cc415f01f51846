"""Scoring a model on labelled images."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from retifuse.datasets.dataset import Sample
from retifuse.datasets.labels import ClassMap, labels_of
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.tables import Columns
from retifuse.errors import RetifuseError
from retifuse.evaluation.metrics import Scorer
from retifuse.evaluation.report import REPORT_FILE, write_report
from retifuse.evaluation.selection import Overlap, Selection, choose_split, select
from retifuse.evaluation.summary import summarise
from retifuse.evaluation.truth import in_model_classes
from retifuse.files import StrPath, write_csv, write_json, writing
from retifuse.inference.manifest import MANIFEST_FILE, RUN_FILE
from retifuse.inference.model import Model
from retifuse.inference.predictions import WHOLE_VOLUME, Prediction, columns_for
from retifuse.inference.volumes import summarise_volume
from retifuse.progress import log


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
) -> Evaluation:
    """Score the test split, or everything if there is none; write the results to `output`.

    `class_map` renames or merges classes and labels. Images and patients that the run trained on
    are left out and counted, unless `overlap` says otherwise.
    """
    if overlap not in get_args(Overlap):
        raise RetifuseError(f"overlap is {overlap!r}. Choose from: {', '.join(get_args(Overlap))}.")
    if output:
        _check_output(Path(output))
    model = model if isinstance(model, Model) else Model(model)
    dataset, merge = load_dataset(data, columns), ClassMap(class_map)
    merge.check_sources([*model.classes, *labels_of(dataset)])
    targets = merge.of_model_classes(model.classes)
    classes = tuple(dict.fromkeys(targets.values()))
    split = choose_split(dataset, split)
    dataset, n_left_out = in_model_classes(dataset, split, targets, merge)

    selection = select(dataset.samples, model, split, overlap)
    if n_left_out:
        selection.notes.append(
            f"{n_left_out} images labelled ungradable or mapped away: not scored."
        )
    if model.manifest.provenance.class_map and not class_map:
        pairs = " ".join(f"--map {a}={b}" for a, b in model.manifest.provenance.class_map.items())
        selection.notes.append(f"The model was trained with {pairs}; these labels are not mapped.")
    for note in selection.notes:
        log.warning("%s", note)
    answers = model.predict_each([sample.path for sample in selection.samples])
    predictions = [
        _one_answer(sample, [_merged(row, targets) for row in rows], classes)
        for sample, rows in zip(selection.samples, answers, strict=True)
    ]
    truth = [sample.label for sample in selection.samples]
    scorer, labelled = _scorer(predictions, truth, classes, model)
    metrics = _counts(selection, predictions) | summarise(scorer, selection.groups[labelled])
    metrics |= {"split": selection.split, "map": dict(class_map or {}), "notes": selection.notes}
    result = Evaluation(metrics=metrics, predictions=predictions, truth=truth)
    if output:
        _write(Path(output), result, classes)
        report = Path(output) / REPORT_FILE
        write_report(report, "evaluation.html", metrics, scorer, manifest=model.manifest)
    return result


def _check_output(folder: Path) -> None:
    if folder.is_file() or any((folder / name).exists() for name in (RUN_FILE, MANIFEST_FILE)):
        raise RetifuseError(
            f"{folder} is a file, a run or a model. Give the results a folder of their own."
        )


def _merged(row: Prediction, targets: Mapping[str, str]) -> Prediction:
    if row.label is None or all(name == target for name, target in targets.items()):
        return row
    sums: dict[str, float] = {}
    for name, target in targets.items():
        sums[target] = sums.get(target, 0) + row.probabilities[name]
    return replace(row, status="ok", reason="", referable=None).with_probabilities(sums)


def _one_answer(sample: Sample, rows: list[Prediction], classes: Sequence[str]) -> Prediction:
    """A label belongs to a whole file, so a volume is judged by its summary."""
    summaries = [row for row in rows if row.frame == WHOLE_VOLUME]
    if len(rows) == 1:
        answer = rows[0]
    elif len(summaries) == 1 and rows[-1] is summaries[0] and _is_one_series(rows):
        answer = summarise_volume(rows[:-1], classes)
    else:
        reason = "several scans share one label; export and label each on its own"
        answer = Prediction(file=sample.name, status="error", reason=reason)
    return replace(answer, file=sample.name, patient=sample.patient, eye=sample.eye or answer.eye)


def _is_one_series(rows: list[Prediction]) -> bool:
    return len({(row.patient, row.eye) for row in rows}) == 1


def _scorer(
    predictions: list[Prediction], truth: list[str], classes: Sequence[str], model: Model
) -> tuple[Scorer, list[int]]:
    labelled = [index for index, row in enumerate(predictions) if row.label is not None]
    probabilities = [[predictions[i].probabilities[name] for name in classes] for i in labelled]
    scorer = Scorer(
        classes,
        np.array([classes.index(truth[index]) for index in labelled], np.intp),
        np.array(probabilities).reshape(-1, len(classes)),
        referable_threshold=model.manifest.thresholds.referable,
    )
    return scorer, labelled


def _counts(selection: Selection, predictions: list[Prediction]) -> dict[str, Any]:
    statuses = Counter(row.status for row in predictions)
    labelled = statuses["ok"] + statuses["uncertain"]
    return {
        "n": len(predictions),
        "n_patients": len({sample.patient for sample in selection.samples} - {""}),
        "n_labelled": labelled,
        "coverage": labelled / len(predictions),
        "n_uncertain": statuses["uncertain"],
        "n_rejected": statuses["rejected"],
        "n_error": statuses["error"],
        "n_excluded": selection.n_excluded,
        "n_seen_in_training": selection.n_seen,
    }


def _write(folder: Path, result: Evaluation, classes: Sequence[str]) -> None:
    rows = (
        row.as_row(classes) | {"truth": truth}
        for row, truth in zip(result.predictions, result.truth, strict=True)
    )
    with writing(folder / "predictions.csv") as stream:
        write_csv(stream, [*columns_for(classes), "truth"], rows)
    write_json(folder / "metrics.json", result.metrics)
