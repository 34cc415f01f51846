"""The tables and the report of a comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from retifuse.arrays import Indices
from retifuse.comparison import plots
from retifuse.comparison.cost import BATCH
from retifuse.comparison.scores import Rows
from retifuse.comparison.verdict import verdict
from retifuse.datasets.dataset import Sample
from retifuse.evaluation.gallery import Exhibit, picture_of, preprocessing_stages
from retifuse.evaluation.plots import confusion_matrix
from retifuse.evaluation.report import Findings, Report, confusion_rows
from retifuse.spreadsheets import write_table
from retifuse.training.recipe import Recipe

_SAMPLES_SHOWN = 8


def write_comparison(
    folder: Path,
    rows: Rows,
    labels: Indices,
    samples: Sequence[Sample],
    recipe: Recipe,
    findings: Findings,
    *,
    classes: Sequence[str],
    show_ids: bool,
    **content: object,
) -> None:
    """`labels` are the first seed's, by variant and sample."""
    write_table(folder / "comparison.csv", rows)
    report, names = Report(folder), [row["variant"] for row in rows]
    by_sample = [
        {"file": sample.name, "truth": sample.label}
        | {name: classes[label] for name, label in zip(names, answers, strict=True)}
        for sample, answers in zip(samples, labels.T.tolist(), strict=True)
    ]
    write_table(folder / "by_sample.csv", by_sample)
    report.add_figure("differences", plots.differences(rows))
    report.add_figure("cost", plots.cost(rows))
    truth = np.array([classes.index(sample.label) for sample in samples])
    matrices = np.zeros((len(rows), len(classes), len(classes)), int)
    np.add.at(matrices, (np.arange(len(rows))[:, np.newaxis], truth, labels), 1)
    for number, matrix in enumerate(matrices.tolist(), 1):
        report.add_figure(f"confusion-{number}", confusion_matrix(classes, matrix))
    report.add_table("comparison", rows)
    cells = [
        {"variant": name, **row}
        for name, matrix in zip(names, matrices.tolist(), strict=True)
        for row in confusion_rows(classes, matrix)
    ]
    report.add_table("confusion", cells)
    disputed = []
    for at in _disputed(labels == truth, truth):
        pixels = picture_of(samples[at], recipe.preprocessing.modality, show_ids=show_ids)
        name = samples[at].name if show_ids else f"Row {at + 2}"
        if pixels is not None:
            disputed.append((Exhibit(pixels, name), by_sample[at]))
    report.render(
        "comparison.html",
        findings,
        rows=rows,
        verdict=verdict(rows),
        recipe=recipe,
        classes=classes,
        disputed=disputed,
        stages=preprocessing_stages(samples[:20], recipe.preprocessing, show_ids=show_ids),
        show_ids=show_ids,
        batch=BATCH,
        **content,
    )


def _disputed(is_right: np.ndarray, truth: Indices) -> Iterator[int]:
    """The samples on which the variants disagree most, from each class in turn."""
    discord = is_right.var(axis=0)
    order = [at for at in np.argsort(-discord, kind="stable").tolist() if discord[at]]
    turns: Counter[int] = Counter()
    turn_of = {}
    for at in order:
        turn_of[at] = turns[truth[at]]
        turns[truth[at]] += 1
    yield from sorted(
        sorted(order, key=turn_of.__getitem__)[:_SAMPLES_SHOWN], key=truth.__getitem__
    )
