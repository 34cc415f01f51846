"""From labelled images to a finished comparison."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from retifuse.arrays import Floats
from retifuse.comparison.cost import Costs, total
from retifuse.comparison.outside import Outside
from retifuse.comparison.scores import Truth, score_variants, vote
from retifuse.comparison.trials import Stacked, Trials
from retifuse.comparison.variants import Variant, list_variants, stream_pool
from retifuse.comparison.verdict import verdict
from retifuse.comparison.writing import write_comparison
from retifuse.datasets.dataset import Dataset
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import load_dataset
from retifuse.errors import RetifuseError, readable
from retifuse.files import StrPath, write_json
from retifuse.networks.specs import StreamSpec
from retifuse.networks.streams import Stream
from retifuse.progress import log
from retifuse.training.hardware import choose_hardware, pick_device
from retifuse.training.memory import managing_memory
from retifuse.training.preparation import describe_split, prepare, trainable
from retifuse.training.recipe import Recipe, load_recipe, with_shortcuts
from retifuse.training.run import Run, digest_data
from retifuse.training.run_report import count_parts, count_patients

RESULT_FILE = "comparison.json"
MOST_STREAMS = 5


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: list[dict[str, Any]]  # as in comparison.csv
    verdict: list[str]
    n_unreadable: int


def compare(
    data: StrPath,
    output: StrPath,
    *,
    recipe: StrPath,
    against: Sequence[str] = (),
    external: StrPath | None = None,
    external_map: Mapping[str, str] | None = None,
    seeds: int = 1,
    tune: bool = False,
    epochs: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: StrPath | None = None,
    device: str | None = None,
    show_ids: bool = False,
    class_map: Mapping[str, str] | None = None,
    columns: Columns | None = None,
) -> Comparison:
    """Train the variants of a recipe on one split and score them on its test part; or resume that.

    `against` names timm backbones for further rows, and `external` a data set to score every row
    on as well. Pretrained streams stay frozen unless `tune` is set. The rest is as in `train`.
    """
    plan = load_recipe(recipe, with_shortcuts(overrides, epochs, seed)).model_copy(
        update={"student": None}
    )
    if seeds < 1 or len(plan.streams) > MOST_STREAMS:
        raise RetifuseError(f"compare takes 1 seed or more, and up to {MOST_STREAMS} streams.")
    dataset, classes = trainable(load_dataset(data, columns), plan, class_map)
    outside = Outside(external, classes, external_map or {}) if external else None
    pool = stream_pool(plan, [against] if isinstance(against, str) else against)
    sets = [dataset, *([outside.dataset] if outside else [])]
    identity = json.dumps([[digest_data(one.samples) for one in sets], against, seeds, tune])
    run, where, folder = Run(Path(output)), pick_device(device), Path(weights) if weights else None
    run.check_is_ours(plan, identity)
    result = run.folder / RESULT_FILE
    if result.exists():
        log.info("%s is already finished", run.folder)
    else:
        plain = [spec.model_copy(update={"attention": False}) for spec in pool]
        streams = [Stream(spec, plan.preprocessing.shape[:2], folder) for spec in plain]
        study = _Study(plan, pool, streams, folder, where, seeds, tune, show_ids)
        with run.claimed(plan, identity):
            if not result.exists():  # by another command, meanwhile
                write_json(result, asdict(_carry_out(study, run, dataset, classes, outside)))
    run.drop_checkpoint()
    with readable(result, "Delete it, and repeat the command to compare anew."):
        return Comparison(**json.loads(result.read_bytes()))


class _Study(NamedTuple):
    recipe: Recipe
    pool: Sequence[StreamSpec]
    streams: Sequence[Stream]
    weights: Path | None
    device: torch.device
    seeds: int
    tune: bool
    show_ids: bool


def _carry_out(
    study: _Study, run: Run, dataset: Dataset, classes: tuple[str, ...], outside: Outside | None
) -> Comparison:
    recipe, pool, streams = study.recipe, study.pool, study.streams
    examples, ledger = prepare(run, dataset, classes, recipe)
    notes, test = describe_split(run, ledger, recipe), np.flatnonzero(ledger.splits == "test")
    if not len(test):
        raise RetifuseError(
            f"{dataset.source} has no test split to compare on. Mark some rows as test, or have "
            "it split anew with --split-column none."
        )
    parts, scored = count_parts(examples, ledger), test
    truth = Truth(
        classes=classes,
        targets=examples.targets[test],
        groups=ledger.groups(test),
        merging=np.eye(len(classes)),
    )
    if outside:
        cache = run.checkpoint / "outside.npy"
        images, usable, outside_truth = outside.prepare(cache, recipe.preprocessing, ledger, notes)
        scored = np.r_[test, len(examples.inputs) + usable]
        examples = replace(examples, inputs=cast(Any, Stacked(examples.inputs, images)))
    trials = Trials(
        recipe=recipe,
        pool=pool,
        streams=streams,
        examples=examples,
        scored=scored,
        hardware=choose_hardware(study.device, recipe.training.precision, streams[0], examples),
        weights=study.weights,
        tune=study.tune,
        folder=run.checkpoint,
    )
    cnns = [at for at in range(len(recipe.streams)) if streams[at].is_convolutional]
    variants = list_variants(recipe, pool, cnns)
    with managing_memory():
        answers = _answers(trials, variants, study.seeds)
        rows = _described(variants, Costs(recipe, pool, streams, len(classes)))
    own = answers[:, :, : len(test)]
    for row, figures in zip(rows, score_variants(own, truth), strict=True):
        row |= figures
    if outside:
        theirs = score_variants(answers[:, :, len(test) :], outside_truth)
        for row, figures in zip(rows, theirs, strict=True):
            row |= {f"external_{key}": value for key, value in figures.items()}
    findings = run.findings()
    write_comparison(
        run.folder,
        rows,
        own[:, 0].argmax(axis=-1),
        [dataset.samples[at] for at in test],
        recipe,
        findings,
        classes=classes,
        parts=parts,
        patients=count_patients(ledger),
        notes=notes,
        tune=study.tune,
        seeds=study.seeds,
        show_ids=study.show_ids,
    )
    unreadable = sum(finding["kind"] == "unreadable" for finding in findings)
    return Comparison(rows=rows, verdict=verdict(rows), n_unreadable=unreadable)


def _answers(trials: Trials, variants: Sequence[Variant], seeds: int) -> Floats:
    """By variant, seed, image and class."""
    first, answers = trials.recipe.training.seed, dict[Variant, Floats]()
    for number, variant in enumerate(variants):
        log.info("Variant %d of %d: %s", number + 1, len(variants), variant.name)
        if variant.kind == "vote":
            answers[variant] = vote([answers[voter] for voter in _voters(variants)])
        else:
            by_seed = [trials.probabilities(number, variant, first + at) for at in range(seeds)]
            answers[variant] = np.array(by_seed)
    return np.array(list(answers.values()))


def _voters(variants: Sequence[Variant]) -> list[Variant]:
    return [one for one in variants if one.kind == "subset" and len(one.streams) == 1]


def _described(variants: Sequence[Variant], costs: Costs) -> list[dict[str, Any]]:
    measured = {one: costs.of(one) for one in variants if one.kind != "vote"}
    return [
        {
            "variant": variant.name,
            "kind": variant.kind,
            "streams": len(variant.streams),
            "parameters": int(cost.parameters),
            "macs": int(cost.macs),
            "images_per_second": round(1 / cost.seconds, 1),
        }
        for variant in variants
        for cost in [measured.get(variant) or total([measured[v] for v in _voters(variants)])]
    ]
