"""From labelled images to a finished comparison."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from retifuse.arrays import Floats
from retifuse.comparison.cost import Costs, total
from retifuse.comparison.external import ExternalSet
from retifuse.comparison.scores import Truth, score_variants, vote
from retifuse.comparison.trials import Stacked, Trials
from retifuse.comparison.variants import Variant, list_variants, stream_pool
from retifuse.comparison.verdict import verdict
from retifuse.comparison.writing import write_comparison
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import Data
from retifuse.errors import RetifuseError, readable
from retifuse.files import StrPath, write_json
from retifuse.networks.backbones import Weights
from retifuse.networks.heads import NO_LABEL
from retifuse.networks.network import Network
from retifuse.networks.specs import FusionSpec, HeadSpec, StreamSpec
from retifuse.networks.streams import Stream
from retifuse.progress import log
from retifuse.tasks import classification_tasks, segmentation_task
from retifuse.training.experiment import Experiment, LabelOptions, Setup
from retifuse.training.hardware import pick_device
from retifuse.training.recipe import with_shortcuts
from retifuse.training.run import TRIALS_FOLDER, digest_data
from retifuse.training.run_report import split_sizes

RESULT_FILE = "comparison.json"
MOST_STREAMS = 5


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: list[dict[str, Any]]  # as in comparison.csv
    verdict: list[str]
    n_unreadable: int


def compare(
    data: Data,
    output: StrPath,
    *,
    recipe: StrPath,
    against: Sequence[str] = (),
    external: Data | None = None,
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
    classes: Sequence[str] = (),
    refer_from: str | None = None,
    columns: Columns | None = None,
) -> Comparison:
    """Train the variants of a recipe on one split and score them on its test part; or resume that.

    `against` names timm backbones for further rows, and `external` a data set to score every row
    on as well. Pretrained streams stay frozen unless `tune` is set. The rest is as in `train`.
    """
    labels = LabelOptions(
        columns=columns or Columns(), class_map=class_map, classes=classes, refer_from=refer_from
    )
    changes = with_shortcuts(overrides, epochs=epochs, seed=seed)
    changes |= {"student": None, "split.folds": None, "split.fold_column": None}
    experiment = Experiment(data, output, recipe, changes, labels, weights)
    plan, run, tasks = experiment.recipe, experiment.run, experiment.dataset.tasks
    if seeds < 1 or len(plan.streams) > MOST_STREAMS:
        raise RetifuseError(f"compare takes 1 seed or more, and up to {MOST_STREAMS} streams.")
    if not tune and (masks := segmentation_task(tasks)):
        log.warning("The task %s is left out; --tune compares with and without it.", masks.name)
        experiment.dataset = replace(experiment.dataset, tasks=classification_tasks(tasks))
    external_set = None if external is None else ExternalSet(external, tasks[0], external_map or {})
    pool = stream_pool(plan, [against] if isinstance(against, str) else against)
    digests = [
        experiment.identity,
        *([digest_data(external_set.dataset.cases)] if external_set else []),
    ]
    mapping = [sorted(external_map.items())] if external_map else []
    experiment.identity = json.dumps([digests, against, seeds, tune, *mapping])
    torch_device, result = pick_device(device), run.folder / RESULT_FILE
    run.check_is_ours(plan, experiment.identity)
    if result.exists():
        log.info("%s is already finished", run.folder)
    else:
        plain = [spec.model_copy(update={"attention": False}) for spec in pool]
        streams = [Stream(spec, plan.preprocessing.shape[:2], experiment.weights) for spec in plain]
        study = _Study(pool, streams, experiment.weights, seeds, tune, show_ids)
        with experiment.claimed():
            if not result.exists():  # by another command, meanwhile
                first = Network(streams[:1], FusionSpec(), HeadSpec(), tasks[:1])
                with experiment.prepared(torch_device, first) as setup:
                    write_json(result, asdict(_run_study(study, experiment, setup, external_set)))
    run.drop_checkpoint()
    with readable(result, "Delete it, and repeat the command to compare anew."):
        return Comparison(**json.loads(result.read_bytes()))


class _Study(NamedTuple):
    pool: Sequence[StreamSpec]
    streams: Sequence[Stream]
    weights: Weights
    seeds: int
    tune: bool
    show_ids: bool


def _run_study(
    study: _Study, experiment: Experiment, setup: Setup, external: ExternalSet | None
) -> Comparison:
    recipe, run, dataset = experiment.recipe, experiment.run, experiment.dataset
    data, record, main = setup.prepared.data, setup.prepared.record, dataset.tasks[0]
    if data.bags:
        raise RetifuseError(
            "compare needs a label for each picture, and these labels are of volumes or eyes. "
            "Train each model, and give them all to `retifuse evaluate`."
        )
    scored = test = np.flatnonzero((record.splits == "test") & (data.labels[:, 0] != NO_LABEL))
    if not len(test):
        raise RetifuseError(
            f"{dataset.source} has no test split to compare on. Mark some rows as test, or have "
            "it split anew with --split-column none."
        )
    truth = Truth(
        task=main,
        targets=data.labels[test, 0],
        groups=record.groups(test),
        merging=np.eye(len(main.classes)),
    )
    if external:
        folder = run.checkpoint / "external"
        images, usable, external_truth = external.prepare(
            folder, recipe.preprocessing, record, setup.notes
        )
        scored = np.r_[test, len(data.inputs) + usable]
        data = replace(data, inputs=cast(Any, Stacked(data.inputs, images)))
    trials = Trials(
        recipe=recipe,
        pool=study.pool,
        streams=study.streams,
        data=data,
        scored=scored,
        hardware=setup.hardware,
        weights=study.weights,
        tune=study.tune,
        folder=run.checkpoint / TRIALS_FOLDER,
    )
    cnns = [at for at in range(len(recipe.streams)) if study.streams[at].is_convolutional]
    variants = list_variants(recipe, study.pool, cnns, segmentation_task(data.tasks))
    probabilities = _probabilities(trials, variants, study.seeds)
    rows = _described(variants, Costs(recipe, study.pool, study.streams, data.tasks))
    internal = probabilities[:, :, : len(test)]
    for row, figures in zip(rows, score_variants(internal, truth), strict=True):
        row |= figures
    if external:
        external_scores = score_variants(probabilities[:, :, len(test) :], external_truth)
        for row, figures in zip(rows, external_scores, strict=True):
            row |= {f"external_{key}": value for key, value in figures.items()}
    findings = run.findings()
    write_comparison(
        run.folder,
        rows,
        internal[:, 0].argmax(axis=-1),
        [dataset.cases[at] for at in test],
        recipe,
        findings,
        classes=main.classes,
        notes=setup.notes,
        tune=study.tune,
        seeds=study.seeds,
        show_ids=study.show_ids,
        **split_sizes(setup.prepared),
    )
    unreadable = sum(finding["kind"] == "unreadable" for finding in findings)
    return Comparison(rows=rows, verdict=verdict(rows), n_unreadable=unreadable)


def _probabilities(trials: Trials, variants: Sequence[Variant], seeds: int) -> Floats:
    """Return the probabilities by variant, seed, image and class."""
    first, results = trials.recipe.training.seed, dict[Variant, Floats]()
    for number, variant in enumerate(variants):
        log.info("Variant %d of %d: %s", number + 1, len(variants), variant.name)
        if variant.kind == "vote":
            results[variant] = vote([results[voter] for voter in _voters(variants)])
        else:
            by_seed = [trials.probabilities(number, variant, first + at) for at in range(seeds)]
            results[variant] = np.array(by_seed)
    return np.array(list(results.values()))


def _voters(variants: Sequence[Variant]) -> list[Variant]:
    return [
        variant for variant in variants if variant.kind == "subset" and len(variant.streams) == 1
    ]


def _described(variants: Sequence[Variant], costs: Costs) -> list[dict[str, Any]]:
    measured = {item: costs.of(item) for item in variants if item.kind != "vote"}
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
