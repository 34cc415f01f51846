"""From labelled images to a finished run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch

from retifuse.datasets.dataset import Dataset
from retifuse.datasets.labels import ClassMap, derive_classes
from retifuse.datasets.ledger import Ledger
from retifuse.datasets.loader import load_dataset
from retifuse.datasets.tables import Columns
from retifuse.errors import RetifuseError, UnreadableImageError
from retifuse.files import StrPath
from retifuse.images.pixels import is_colour
from retifuse.images.reader import read_scans
from retifuse.inference.manifest import Manifest, Provenance
from retifuse.networks.network import Network
from retifuse.networks.streams import Stream
from retifuse.progress import log
from retifuse.training.export import export_model, library_versions
from retifuse.training.hardware import Hardware, pick_device, pick_precision, reusing_freed_memory
from retifuse.training.loop import Examples
from retifuse.training.preparation import describe_split, prepare
from retifuse.training.recipe import DEFAULT_FOR_MODALITY, Recipe, load_recipe
from retifuse.training.run import Run, digest_data
from retifuse.training.run_report import report_run
from retifuse.training.stages import build_network, run_stages


def train(
    data: StrPath,
    output: StrPath,
    *,
    recipe: StrPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: StrPath | None = None,
    device: str | None = None,
    class_map: Mapping[str, str] | None = None,
    columns: Columns | None = None,
) -> Run:
    """Train into the folder `output`, or resume the same run there.

    `recipe` is a built-in name or a TOML file, by default the built-in one for the data's modality.
    `overrides` change its settings by dotted key. `weights` is a folder to use in place of the hub.
    """
    shortcuts = {"training.epochs": epochs, "training.seed": seed}
    changes = {**(overrides or {}), **{k: v for k, v in shortcuts.items() if v is not None}}
    dataset = load_dataset(data, columns)
    plan = load_recipe(recipe or _default_recipe(dataset), changes)
    dataset, classes = derive_classes(dataset, ClassMap(class_map), plan.dr_class_names)
    dataset.require_sound()
    if len(classes) < 2:
        raise RetifuseError(f"Training needs two classes or more, and {data} has {list(classes)}.")
    log.info("Recipe %s; classes %s", plan.name, ", ".join(classes))

    run, digest, where = Run(Path(output)), digest_data(dataset.samples), pick_device(device)
    run.check_is_ours(plan, digest)
    if run.is_finished:
        log.info("%s is already finished", run.folder)
    else:
        network = build_network(plan, len(classes), Path(weights) if weights else None)
        with run.claimed(plan, digest):
            if not run.is_finished:  # by another process, meanwhile
                _train_and_export(run, network, plan, dataset, classes, where)
    run.drop_checkpoint()
    return run


def _default_recipe(dataset: Dataset) -> str:
    votes: Counter[str] = Counter()
    for sample in dataset.samples[:: max(1, len(dataset.samples) // 15)]:
        with suppress(UnreadableImageError):
            scan = read_scans(sample.path)[0]
            if scan.frames:
                votes[scan.modality or ("fundus" if is_colour(scan.frames[0]) else "oct")] += 1
    return DEFAULT_FOR_MODALITY["fundus" if votes["fundus"] > votes["oct"] else "oct"]


def _train_and_export(
    run: Run,
    network: Network,
    recipe: Recipe,
    dataset: Dataset,
    classes: Sequence[str],
    device: torch.device,
) -> None:
    if run.has_progress:
        log.info("Resuming %s", run.folder)
    try:
        examples, ledger = prepare(run, dataset, classes, recipe)
    except RetifuseError:
        run.abandon()
        raise
    notes = describe_split(run, ledger, recipe)
    for note in notes:
        log.warning("%s", note)

    precision = recipe.training.precision
    if precision == "auto":
        trial_batch = torch.from_numpy(examples.inputs[examples.train[:16]])
        precision = pick_precision(device, network, trial_batch)
    sizes = len(examples.train), len(examples.val)
    log.info("Training on %d images, validating on %d; %s in %s", *sizes, device, precision)
    with reusing_freed_memory():
        history = run_stages(network, recipe, examples, Hardware(device, precision), run.checkpoint)

    if not run.model.exists():
        log.info("Exporting to ONNX")
        manifest = _manifest(network, recipe, dataset, classes, examples, ledger, precision)
        export_model(run.model, network, manifest, examples.inputs[examples.val[:5]])
    report_run(run, examples, ledger, history, notes)


def _manifest(
    network: Network,
    recipe: Recipe,
    dataset: Dataset,
    classes: Sequence[str],
    examples: Examples,
    ledger: Ledger,
    precision: str,
) -> Manifest:
    colour_share = ledger.appearances.is_colour[examples.train].mean()
    licences = [cast(Stream, stream).weights_licence for stream in network.streams]
    counts = np.bincount(examples.targets[examples.train]).tolist()
    return Manifest(
        classes=tuple(classes),
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        preprocessing=recipe.preprocessing,
        trained_on="colour" if colour_share > 0.98 else "grey" if colour_share < 0.02 else "both",
        provenance=Provenance(
            recipe=recipe.as_dict(),
            training_images=dict(zip(classes, counts, strict=True)),
            class_map=dataset.class_map,
            backbone_licences={
                spec.backbone: licence
                for spec, licence in zip(recipe.streams, licences, strict=True)
                if licence
            },
            precision=precision,
            versions=library_versions(),
        ),
    )
