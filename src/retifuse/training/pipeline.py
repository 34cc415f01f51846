"""From labelled images to a finished run."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from retifuse.calibration.fitting import Calibrator, Observation
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import Data
from retifuse.files import StrPath, new_folder
from retifuse.images.pixels import resize
from retifuse.models.classifier import Classifier, Input
from retifuse.models.folder import info
from retifuse.models.manifest import Manifest, Provenance
from retifuse.networks.heads import NO_LABEL
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.parallel import map_in_order
from retifuse.progress import log, track
from retifuse.scoring.scored import ScoredRows
from retifuse.scoring.segmentation import PixelCounts, count_pixels
from retifuse.tasks import classification_tasks
from retifuse.training import distributed
from retifuse.training.batches import Sampler, TrainingData
from retifuse.training.experiment import Experiment, LabelOptions, Prepared
from retifuse.training.export import export_model, library_versions
from retifuse.training.fine_tuning import BaseModel
from retifuse.training.hardware import pick_device
from retifuse.training.recipe import with_shortcuts
from retifuse.training.run import THUMBNAIL_CACHE, Run
from retifuse.training.run_report import report_run
from retifuse.training.stages import build_network, distil, run_stages


def train(
    data: Data,
    output: StrPath,
    *,
    recipe: StrPath | None = None,
    start_from: StrPath | None = None,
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
) -> Run:
    """Train on one data set or several into the folder `output`, or resume the same run there.

    `recipe` is a built-in name or a TOML file; by default that of `start_from`, a model to go on
    from, or else the built-in one for the data's modality. `overrides` change its settings by
    dotted key. `weights` is a folder to use in place of the hub. `classes` is the main task's
    scale, mildest first, and `refer_from` the first class of it that is referred.
    """
    labels = LabelOptions(
        columns=columns or Columns(), class_map=class_map, classes=classes, refer_from=refer_from
    )
    base = BaseModel(start_from) if start_from else None
    experiment = Experiment(
        data, output, recipe, with_shortcuts(overrides, epochs, seed), labels, base
    )
    run = experiment.run
    with distributed.process_group(pick_device(device)) as where:
        run.check_is_ours(experiment.recipe, experiment.identity)
        if distributed.gather(run.is_finished)[0]:
            info(run)  # a damaged model is not to be called finished
            log.info("%s is already finished", run.folder)
        else:
            networks = _networks(experiment, Path(weights) if weights else None)
            with experiment.claimed():
                if not distributed.gather(run.is_finished)[0]:  # by another command, meanwhile
                    _train_and_export(experiment, networks, where, show_ids)
        if distributed.is_rank_zero():
            run.drop_checkpoint()
        distributed.barrier()
    return run


def _networks(experiment: Experiment, weights: Path | None) -> list[Network]:
    """The recipe's, and then its student if it has one."""
    recipe, tasks, base = experiment.recipe, experiment.dataset.tasks, experiment.base
    first = base.network(recipe, tasks) if base else build_network(recipe, tasks, weights)
    return [first, build_network(recipe.exported, tasks, weights)] if recipe.student else [first]


def _train_and_export(
    experiment: Experiment, networks: list[Network], device: torch.device, show_ids: bool
) -> None:
    run, recipe = experiment.run, experiment.recipe
    with experiment.prepared(device, networks[0]) as prepared:
        place = prepared.data, prepared.hardware, run.checkpoint
        history = run_stages(networks[0], recipe, *place)
        if recipe.student:
            history += distil(networks[0], networks[1], recipe, *place)
    if not distributed.is_rank_zero():
        return
    log.info("Exporting to ONNX and checking it; a large network takes a minute")
    shutil.rmtree(run.model, ignore_errors=True)  # of a run that was killed before its report
    with new_folder(run.model) as scratch:
        export_model(
            scratch, networks[-1], _manifest(experiment, networks[-1], prepared), prepared.data
        )
        validation = _calibrate(scratch, experiment, prepared)
    report_run(run, prepared, validation, history, show_ids=show_ids)


def _manifest(experiment: Experiment, network: Network, prepared: Prepared) -> Manifest:
    recipe, base, data = experiment.recipe, experiment.base, prepared.data
    sampler, tasks = Sampler(data, recipe.training), list(data.tasks)
    for at, task in enumerate(classification_tasks(tasks)):
        priors = sampler.priors(at, adjusted=recipe.training.logit_adjustment)
        decision = "median" if recipe.training.ordinal and task.kind == "ordinal" else "likeliest"
        tasks[at] = task.model_copy(update={"priors": tuple(priors.tolist()), "decision": decision})
    streams = zip(recipe.exported.streams, cast(Sequence[Stream], network.streams), strict=True)
    counts = data.class_counts(0, data.train).astype(int).tolist()
    colour_share = prepared.record.hashes.is_colour[data.train].mean()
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
                s.backbone: one.weights_licence for s, one in streams if one.weights_licence
            },
            started_from=base.manifest.name if base else "",
            terms=base.manifest.provenance.terms if base else (),
            precision=prepared.hardware.precision,
            versions=library_versions(),
        ),
    )


def _calibrate(folder: Path, experiment: Experiment, prepared: Prepared) -> ScoredRows:
    """On the cached validation images, whose predictions it returns."""
    data, record, rows = prepared.data, prepared.record, prepared.data.val.tolist()
    calibrator = Calibrator(folder, experiment.recipe.trust, len(rows))
    thumbnails = np.load(experiment.run.checkpoint / THUMBNAIL_CACHE, mmap_mode="r")

    def observe(at: int) -> list[Observation]:
        return calibrator.observe(at, Input(data.inputs[rows[at]], thumbnails[rows[at]]))

    images = list(track(map_in_order(observe, range(len(rows))), "Calibrating", len(rows)))
    cases = [replace(experiment.dataset.cases[at], patient=str(record.patients[at])) for at in rows]
    groups, model = record.groups(data.val), calibrator.model
    pixels = {
        case.name: _count_pixels(model, data, at) for case, at in zip(cases, rows, strict=True)
    }
    predictions = calibrator.fit(cases, images, groups, model.tasks)
    return ScoredRows(tasks=info(folder).tasks, rows=predictions, groups=groups, pixels=pixels)


def _count_pixels(model: Classifier, data: TrainingData, row: int) -> PixelCounts:
    """At the size of the network's maps."""
    if not data.masks or (place := data.masks.places[row]) == NO_LABEL:
        return {}
    (outputs,) = model.run([data.inputs[row]])
    pairs = enumerate(zip(outputs.counts, outputs.map_probabilities(), strict=True))
    return {
        name: count_pixels(
            one, resize(data.masks.pixels[place, ..., at].copy(), *one.shape[::-1]) > 127
        )
        for at, (name, one) in pairs
        if data.masks.is_assessed[row, at]
    }
