"""From labelled images to a finished run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from retifuse.datasets.dataset import Dataset
from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import load_dataset
from retifuse.errors import UnreadableImageError
from retifuse.evaluation.trust import fit_trust
from retifuse.files import StrPath, new_folder
from retifuse.images.reader import read_scans
from retifuse.inference.folder import info
from retifuse.inference.routing import modality_of
from retifuse.networks.network import Network
from retifuse.progress import log
from retifuse.training import team
from retifuse.training.describing import manifest_of, provenance_of
from retifuse.training.export import export_model
from retifuse.training.hardware import choose_hardware, pick_device
from retifuse.training.memory import managing_memory
from retifuse.training.preparation import describe_split, prepare, trainable
from retifuse.training.recipe import Recipe, load_recipe, with_shortcuts
from retifuse.training.run import Run, digest_data
from retifuse.training.run_report import report_run
from retifuse.training.stages import build_network, distil, run_stages
from retifuse.training.start import Start


def train(
    data: StrPath,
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
    columns: Columns | None = None,
) -> Run:
    """Train into the folder `output`, or resume the same run there.

    `recipe` is a built-in name or a TOML file; by default that of `start_from`, a model to go on
    from, or else the built-in one for the data's modality. `overrides` change its settings by
    dotted key. `weights` is a folder to use in place of the hub.
    """
    changes = with_shortcuts(overrides, epochs, seed)
    dataset, start = load_dataset(data, columns), Start(start_from) if start_from else None
    if start and not recipe:
        plan = start.recipe(changes)
    else:
        plan = load_recipe(recipe or default_recipe(dataset), changes)
    dataset, classes = trainable(dataset, plan, class_map)

    run = Run(Path(output))
    digest = digest_data(dataset.samples) + (start.digest() if start else "")
    with team.joined(pick_device(device)) as where:
        run.check_is_ours(plan, digest)
        if team.gather(run.is_finished)[0]:
            info(run)  # a damaged model is not to be called finished
            log.info("%s is already finished", run.folder)
        else:
            networks = _networks(plan, classes, start, Path(weights) if weights else None)
            with run.claimed(plan, digest) if team.is_leader() else nullcontext():
                if not team.gather(run.is_finished)[0]:  # by another command, meanwhile
                    _train_and_export(run, networks, plan, dataset, classes, where, start, show_ids)
        if team.is_leader():
            run.drop_checkpoint()
        team.wait()
    return run


def _networks(
    recipe: Recipe, classes: Sequence[str], start: Start | None, weights: Path | None
) -> list[Network]:
    """The recipe's, and then its student if it has one."""
    count = len(classes)
    first = start.network(recipe, classes) if start else build_network(recipe, count, weights)
    return [first, build_network(recipe.exported, count, weights)] if recipe.student else [first]


def default_recipe(dataset: Dataset) -> str:
    """Each modality's default recipe has that modality's name."""
    votes: Counter[str] = Counter()
    for sample in dataset.samples[:: max(1, len(dataset.samples) // 15)]:
        with suppress(UnreadableImageError):
            votes.update(modality_of(scan) for scan in read_scans(sample.path) if scan.frames)
    return "fundus" if votes["fundus"] > votes["oct"] else "oct"


def _train_and_export(
    run: Run,
    networks: list[Network],
    recipe: Recipe,
    dataset: Dataset,
    classes: Sequence[str],
    device: torch.device,
    start: Start | None,
    show_ids: bool,
) -> None:
    examples, ledger = prepare(run, dataset, classes, recipe, start.learnt if start else None)
    notes = describe_split(run, ledger, recipe)
    hardware = choose_hardware(device, recipe.training.precision, networks[0], examples)
    with managing_memory():
        history = run_stages(networks[0], recipe, examples, hardware, run.checkpoint)
        if recipe.student:
            history += distil(networks[0], networks[1], recipe, examples, hardware, run.checkpoint)

    if not team.is_leader():
        return
    val = [dataset.samples[row] for row in examples.val]
    groups = ledger.groups(examples.val)
    if not run.model.exists():
        log.info("Exporting to ONNX and checking it; a large network takes a minute")
        origin = provenance_of(networks[-1], recipe, dataset, examples, hardware.precision, start)
        with new_folder(run.model) as scratch:
            manifest = manifest_of(networks[-1], recipe, examples, ledger, origin)
            export_model(scratch, networks[-1], manifest, examples)
            fit_trust(scratch, val, groups, recipe.trust)
    report_run(run, examples, ledger, val, history, notes, show_ids=show_ids)
