"""From labelled images to a finished run."""

import copy
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

import torch

from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import Data
from retifuse.files import StrPath, new_folder, write_json
from retifuse.models.folder import MODEL_FOLDER, info
from retifuse.models.manifest import Manifest, Provenance
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.progress import log
from retifuse.tasks import classification_tasks
from retifuse.training import distributed
from retifuse.training.batches import Sampler, TrainingData
from retifuse.training.ensemble import check_ensemble_size, write_ensemble
from retifuse.training.experiment import Experiment, LabelOptions, Setup
from retifuse.training.export import export_model, library_versions
from retifuse.training.fine_tuning import BaseModel
from retifuse.training.folds import HELD_OUT, Folds
from retifuse.training.hardware import pick_device
from retifuse.training.recipe import with_shortcuts
from retifuse.training.run import Run
from retifuse.training.run_report import report_run
from retifuse.training.stages import History, build_network, distil, run_stages
from retifuse.training.validation import Member, validate


def train(
    data: Data,
    output: StrPath,
    *,
    recipe: StrPath | None = None,
    start_from: StrPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    split_seed: int | None = None,
    folds: int | None = None,
    fold_column: str | None = None,
    by: Literal["image", "eye"] | None = None,
    backbone: str | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: StrPath | None = None,
    device: str | None = None,
    show_ids: bool = False,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    refer_from: str | None = None,
    columns: Columns | None = None,
) -> Run:
    """Train on one data set or several into the folder `output`, or resume the same run there.

    `recipe` is a built-in name or a TOML file; by default that of `start_from`, a model to go on
    from, or else the built-in one for the data's modality. `overrides` change its settings by
    dotted key. `classes` is the main task's scale, mildest first, and `refer_from` the first class
    of it that is referred. `by="eye"` says that a label is true of an eye, not of each picture.

    `folds` cross-validates, and gives an ensemble; `fold_column` leaves out each of a column's
    values in turn. `backbone` is a timm name to use in place of the recipe's streams. `weights` is
    a file for the first stream, or a folder to use in place of the hub.
    """
    labels = LabelOptions(
        columns=columns or Columns(), class_map=class_map, classes=classes, refer_from=refer_from
    )
    base = BaseModel(start_from) if start_from else None
    changes = with_shortcuts(overrides, epochs=epochs, seed=seed, by=by, backbone=backbone)
    changes = with_shortcuts(changes, split_seed=split_seed, folds=folds, fold_column=fold_column)
    experiment = Experiment(data, output, recipe, changes, labels, weights, base)
    run = experiment.run
    with distributed.process_group(pick_device(device)) as where:
        run.check_is_ours(experiment.recipe, experiment.identity)
        if distributed.gather(run.is_finished)[0]:
            info(run)  # a damaged model is not to be called finished
            log.info("%s is already finished", run.folder)
        else:
            networks = _networks(experiment)
            check_ensemble_size(networks[-1], experiment.recipe)
            with experiment.claimed():
                if not distributed.gather(run.is_finished)[0]:  # by another command, meanwhile
                    _train_and_export(experiment, networks, where, show_ids)
        if distributed.is_rank_zero():
            run.drop_checkpoint()
        distributed.barrier()
    return run


def _networks(experiment: Experiment) -> list[Network]:
    """Return the recipe's network, followed by its student if it has one."""
    recipe, tasks, base = experiment.recipe, experiment.dataset.tasks, experiment.base
    weights = experiment.weights
    first = base.network(recipe, tasks) if base else build_network(recipe, tasks, weights)
    return [first, build_network(recipe.exported, tasks, weights)] if recipe.student else [first]


def _train_and_export(
    experiment: Experiment, networks: list[Network], device: torch.device, show_ids: bool
) -> None:
    run = experiment.run
    with experiment.prepared(device, networks[0]) as setup:
        data, folds = setup.prepared.data, setup.prepared.folds
        if folds:
            history, members = _train_folds(experiment, networks, setup, folds)
        else:
            history = _train(experiment, networks, setup, data, run.checkpoint)
    if not distributed.is_rank_zero():
        return
    log.info("Exporting to ONNX and checking it; a large network takes a minute")
    shutil.rmtree(run.model, ignore_errors=True)  # of a run that was killed before its report
    manifest = _manifest(experiment, networks[-1], setup)
    with new_folder(run.model) as scratch:
        if folds:
            write_ensemble(scratch, [member.folder for member in members], manifest)
        else:
            export_model(scratch, networks[-1], manifest, data)
            members = [Member(scratch, data.val)]
        validation = validate(scratch, members, experiment, setup.prepared)
    report_run(run, setup, validation, history, show_ids=show_ids)


def _train(
    experiment: Experiment,
    networks: list[Network],
    setup: Setup,
    data: TrainingData,
    folder: Path,
    title: str = "",
) -> History:
    recipe, place = experiment.recipe, (data, setup.hardware, folder, title)
    shared = (
        (experiment.run.checkpoint, setup.prepared.data.train) if setup.prepared.folds else None
    )
    history = run_stages(networks[0], recipe, *place, shared)
    return history + distil(networks[0], networks[1], recipe, *place) if recipe.student else history


def _train_folds(
    experiment: Experiment, networks: list[Network], setup: Setup, folds: Folds
) -> tuple[History, list[Member]]:
    """Each fold starts from the same weights. One that has been exported is not trained again."""
    prepared, members, history = setup.prepared, [], list[dict[str, object]]()
    for number, (name, parts) in enumerate(zip(folds.names.tolist(), folds.parts, strict=True), 1):
        folder = experiment.run.checkpoint / f"fold-{number}"
        members.append(member := Member(folder / MODEL_FOLDER, prepared.rows(parts == HELD_OUT)))
        if not distributed.gather(member.folder.exists())[0]:
            val = prepared.rows(parts == "val") if "val" in parts else member.rows
            data = replace(prepared.data, train=prepared.rows(parts == "train"), val=val)
            own, title = copy.deepcopy(networks), f"fold {number} of {len(folds.names)}: "
            records = _train(experiment, own, setup, data, folder / "stages", title)
            if distributed.is_rank_zero():
                write_json(folder / "history.json", [one | {"fold": name} for one in records])
                with new_folder(member.folder) as scratch:
                    export_model(scratch, own[-1], _manifest(experiment, own[-1], setup), data)
                shutil.rmtree(folder / "stages", ignore_errors=True)
        if distributed.is_rank_zero():
            history += json.loads((folder / "history.json").read_bytes())
    return history, members


def _manifest(experiment: Experiment, network: Network, setup: Setup) -> Manifest:
    recipe, base, prepared = experiment.recipe, experiment.base, setup.prepared
    data, is_trained = prepared.data, prepared.record.splits == "train"
    sampler, tasks = Sampler(data, recipe.training), list(data.tasks)
    for at, task in enumerate(classification_tasks(tasks)):
        priors = sampler.priors(at, adjusted=recipe.training.logit_adjustment)
        decision = "median" if recipe.training.ordinal and task.kind == "ordinal" else "likeliest"
        tasks[at] = task.model_copy(update={"priors": tuple(priors.tolist()), "decision": decision})
    names = [spec.backbone for spec in recipe.exported.streams]
    streams = dict(zip(names, cast(Sequence[Stream], network.streams), strict=True))
    counts = prepared.class_counts(is_trained)
    colour_share = prepared.record.hashes.is_colour[is_trained].mean()
    return Manifest(
        tasks=tuple(tasks),
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        preprocessing=recipe.preprocessing,
        trained_on="colour" if colour_share > 0.98 else "grey" if colour_share < 0.02 else "both",
        provenance=Provenance(
            recipe=recipe.as_dict(),
            training_images=dict(zip(tasks[0].classes, counts, strict=True)),
            class_map=experiment.dataset.class_map,
            backbone_licences={
                k: s.weights_licence for k, s in streams.items() if s.weights_licence
            },
            backbone_files={k: s.weights_file for k, s in streams.items() if s.weights_file},
            started_from=base.manifest.name if base else "",
            terms=base.manifest.provenance.terms if base else (),
            precision=setup.hardware.precision,
            versions=library_versions(),
        ),
    )
