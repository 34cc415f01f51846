"""The training loop of one stage.

Every random choice is seeded by the stage, epoch and step, so a resumed run takes exactly the
steps that an unbroken one would.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from retifuse.arrays import Indices, Mask
from retifuse.errors import RetifuseError
from retifuse.networks.heads import NO_LABEL, ClassificationHead
from retifuse.networks.network import Network, NetworkOutputs
from retifuse.parallel import map_in_order
from retifuse.progress import ProgressBar, log
from retifuse.training import checkpoints, distributed
from retifuse.training.bags import find_keys, key_share, on_keys
from retifuse.training.batches import (
    Batch,
    Sampler,
    TrainingData,
    split_into_batches,
    training_batch,
)
from retifuse.training.checkpoints import Position
from retifuse.training.distillation import distillation_loss
from retifuse.training.hardware import Hardware
from retifuse.training.recipe import StudentSettings, TrainingSettings

SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclass(frozen=True, kw_only=True)
class Stage:
    number: int
    name: str
    network: Network
    data: TrainingData
    teacher: tuple[Network, StudentSettings] | None = None


@torch.no_grad()
def infer(
    module: nn.Module, inputs: NDArray[Any], rows: Indices, batch_size: int, hardware: Hardware
) -> Iterator[tuple[Indices, Any]]:
    """Yield each batch's rows with the module's outputs for them."""
    module.eval()
    for batch in split_into_batches(rows, batch_size) if len(rows) else ():
        with hardware.autocast():
            outputs = module(torch.from_numpy(inputs[batch]).to(hardware.device))
        yield batch, outputs


def learning_rate(settings: TrainingSettings, progress: float, losses: Sequence[float]) -> float:
    """`progress` runs from 0 to 1 over the stage; `losses` are past epochs' training losses."""
    if progress < settings.warmup:
        return settings.learning_rate * max(0.02, progress / settings.warmup)
    match settings.schedule:
        case "constant":
            return settings.learning_rate
        case "cosine":
            return settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        case "drop-on-rise":
            rises = sum(later > earlier for earlier, later in pairwise(losses))
            return settings.learning_rate * 0.1**rises


class Trainer:
    def __init__(
        self, stage: Stage, settings: TrainingSettings, hardware: Hardware, folder: Path
    ) -> None:
        self.stage, self.settings, self.hardware = stage, settings, hardware
        self.network, self.data = hardware.place(stage.network), stage.data
        learns_maps = bool(self.data.masks or stage.teacher)
        self.optimizer = _optimizer(self.network, settings, learns_maps=learns_maps)
        self.learner = distributed.synchronised(self.network)
        self.sampler = Sampler(self.data, settings)
        self.offsets = [
            settings.logit_adjustment
            * torch.tensor(self.sampler.logit_offsets(at), dtype=torch.float32).to(hardware.device)
            for at in range(len(self.network.heads))
        ]
        self.checkpoint = folder / f"stage-{stage.number}.safetensors"
        self.best = folder / f"stage-{stage.number}-best.safetensors"
        self.position = checkpoints.read_position(self.checkpoint)
        self.steps = len(self._batches(np.arange(self.sampler.epoch_size)))
        self.scaler = torch.GradScaler("cuda", enabled=hardware.precision == "float16")
        self.saved_at = time.monotonic()

    def run(self) -> list[dict[str, Any]]:
        """Train, resuming from any checkpoint, and leave the chosen weights in the network."""
        if self.checkpoint.exists():
            checkpoints.load_checkpoint(self.checkpoint, self.network, self.optimizer, self.scaler)
        epochs = self.settings.epochs
        done = self.position.epoch * self.steps + self.position.step
        with ProgressBar(self.stage.name, epochs * self.steps, done=done) as bar:
            while self.position.epoch < epochs:
                bar.title = f"{self.stage.name}, epoch {self.position.epoch + 1} of {epochs}"
                self._train_epoch(bar)
                self._close_epoch()
        distributed.barrier()
        if self.settings.keep == "best":
            checkpoints.load_weights(self.best, self.network)
        self.optimizer.zero_grad()
        return self.position.history

    def _train_epoch(self, bar: ProgressBar) -> None:
        position = self.position
        data, order = self._epoch_data()
        batches = self._batches(order)

        def make_batch(step: int) -> Batch:
            rows, random = distributed.own_part(batches[step]), self._random(step + 1)
            batch = training_batch(data, rows, self.settings, self._progress(step), random)
            return Batch(*map(self.hardware.pinned, batch))

        self.network.train()
        started = time.monotonic()
        # On threads, as worker processes would need a main guard in each user's script.
        for batch in map_in_order(make_batch, range(position.step, self.steps), ahead=1):
            self.train_step(batch, len(batches[position.step]))
            position.step += 1
            position.seconds += time.monotonic() - started
            started = time.monotonic()
            bar.advance()
            if self._is_due() and position.step < self.steps:
                self._save()

    def _epoch_data(self) -> tuple[TrainingData, Indices]:
        """Return this epoch's labels, and its rows in the order in which they are shown."""
        data, position, random = self.data, self.position, self._random()
        order = self.sampler.epoch_order(random)
        if not data.bags:
            return data, order
        is_key = np.zeros(data.labels.shape, bool)
        if position.step:  # the weights that chose them have moved on
            is_key.flat[position.keys] = True
        else:
            share = key_share(self.settings.diseased_share, self._progress(0), data)
            is_key[data.train] = share == 1 or self._keys(
                data.train, self._logits(data.train), share
            )
            position.keys = np.flatnonzero(is_key).tolist()
        return on_keys(data, order, is_key, random)

    def _keys(self, rows: Indices, logits: Sequence[Tensor], share: float) -> Mask:
        return find_keys(
            self.data, rows, [one.double().softmax(1).numpy() for one in logits], share
        )

    def train_step(self, batch: Batch, size: int) -> None:
        """`batch` is this process's part of `size` images."""
        position = self.position
        batch = Batch(*(one.to(self.hardware.device, non_blocking=True) for one in batch))
        torch.manual_seed(int(self._random(position.step + 1).integers(2**63)))
        for group in self.optimizer.param_groups:
            group["lr"] = group["factor"] * self._rate(position.step)
        self.optimizer.zero_grad()
        with self.hardware.autocast():
            outputs = self.learner(batch.inputs)
            loss = self._loss(outputs, batch).sum()
        self.scaler.scale(loss * distributed.world_size() / size).backward()  # type: ignore[no-untyped-call]
        if self.settings.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        main = batch.labels[:, 0]
        own = [loss, (outputs.logits[0].argmax(1) == main).sum(), (main == NO_LABEL).sum()]
        losses, hits, unlabelled = np.sum(distributed.gather([one.item() for one in own]), axis=0)
        position.loss_sum += self._finite(float(losses))
        position.correct += int(hits)
        position.unlabelled += int(unlabelled)

    def _loss(self, outputs: NetworkOutputs, batch: Batch) -> Tensor:
        """Return each image's loss, summed over the tasks."""
        parts = zip(self.network.heads, outputs.logits, self.offsets, batch.labels.T, strict=True)
        losses = [
            cast(ClassificationHead, head).loss(
                logits + offsets[batch.rows], labels, self.settings.ordinal
            )
            for head, logits, offsets, labels in parts
        ]
        if self.network.segmentation and outputs.maps is not None and batch.masks.numel():
            masks = batch.masks.movedim(-1, 1) / 255
            losses.append(self.network.segmentation.loss(outputs.maps, masks, batch.has_mask))
        loss = torch.stack(losses).sum(0)
        if not self.stage.teacher:
            return loss
        teacher, settings = self.stage.teacher
        with torch.no_grad():
            taught = teacher.eval()(batch.inputs)
        gap = distillation_loss(outputs, taught, settings.temperature)
        return torch.lerp(loss, gap, settings.teacher_share)

    def _logits(self, rows: Indices) -> list[Tensor]:
        """Return each task's logits. The processes share the work, and each gets all of them."""
        distributed.broadcast_buffers(self.network)
        part, size = distributed.own_part(rows), self.settings.batch_size
        own = [
            (batch, [logits.cpu() for logits in outputs.logits])
            for batch, outputs in infer(self.network, self.data.inputs, part, size, self.hardware)
        ]
        places, logits = zip(*(one for p in distributed.gather(own) for one in p), strict=True)
        order = np.argsort(np.concatenate(places))[np.argsort(np.argsort(rows))]
        return [torch.cat(task)[order] for task in zip(*logits, strict=True)]

    def _validate(self) -> tuple[float, float]:
        """Return the mean loss of the classification tasks, and the main task's accuracy."""
        rows = self.data.val
        by_task, labels = self._logits(rows), torch.from_numpy(self.data.labels[rows])
        if self.data.bags:
            is_key = self._keys(rows, by_task, self.settings.diseased_share)
            labels[torch.from_numpy(~is_key)] = NO_LABEL
        losses = [
            functional.cross_entropy(task, truth, ignore_index=NO_LABEL).item()
            for task, truth in zip(by_task, labels.T, strict=True)
            if (truth != NO_LABEL).any()
        ]
        is_right = (by_task[0].argmax(1) == labels[:, 0])[labels[:, 0] != NO_LABEL]
        return self._finite(float(np.mean(losses))), is_right.double().mean().item()

    def _close_epoch(self) -> None:
        position, (loss, accuracy) = self.position, self._validate()
        record: dict[str, Any] = {
            "stage": self.stage.name,
            "epoch": position.epoch + 1,
            "learning_rate": self._rate(0),
            "train_loss": position.loss_sum / self.sampler.epoch_size,
            "train_accuracy": position.correct
            / max(1, self.sampler.epoch_size - position.unlabelled),
            "val_loss": loss,
            "val_accuracy": accuracy,
            "seconds": round(position.seconds, 1),
        }
        is_best = all(loss < past["val_loss"] for past in position.history)
        if self.settings.keep == "best" and is_best and distributed.is_rank_zero():
            checkpoints.save_weights(self.best, self.network)
        self.position = Position(epoch=position.epoch + 1, history=[*position.history, record])
        if self._is_due() or self.position.epoch in (1, self.settings.epochs):
            self._save()
        log.info(
            "%(stage)s, epoch %(epoch)d: rate %(learning_rate).1e, loss %(train_loss).3f, "
            "validation loss %(val_loss).3f",
            record,
        )

    def _progress(self, step: int) -> float:
        return (self.position.epoch + step / self.steps) / self.settings.epochs

    def _rate(self, step: int) -> float:
        losses = [record["train_loss"] for record in self.position.history]
        return learning_rate(self.settings, self._progress(step), losses)

    def _random(self, step: int = 0) -> np.random.Generator:
        seeds = [self.settings.seed, self.stage.number, self.position.epoch, step]
        seeds += [distributed.rank()] if step else []  # all share the order, not the augmentation
        return np.random.default_rng(seeds)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise RetifuseError(
                f"The loss of {self.stage.name} became {loss} in epoch {self.position.epoch + 1}. "
                "Start a new run with a lower training.learning_rate."
            )
        return loss

    def _is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    def _batches(self, rows: Indices) -> list[Indices]:
        """The processes share each batch, so their number does not change its size."""
        return split_into_batches(rows, self.settings.batch_size, 2 * distributed.world_size())

    def _save(self) -> None:
        if distributed.is_rank_zero():
            checkpoints.save_checkpoint(
                self.checkpoint, self.position, self.network, self.optimizer, self.scaler
            )
            self.saved_at = time.monotonic()


def _optimizer(
    network: Network, settings: TrainingSettings, *, learns_maps: bool
) -> torch.optim.Optimizer:
    """Freeze the layers that must not learn, and return the optimiser."""
    for layer in network.modules() if settings.freeze_depthwise else ():
        if isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels:
            layer.requires_grad_(False)
    if network.segmentation and not learns_maps:
        network.segmentation.requires_grad_(False)
    named = list(network.named_parameters())
    groups = [
        {
            "params": [p for name, p in named if name.startswith("streams.") == is_stream],
            "factor": f,
        }
        for is_stream, f in ((True, 1), (False, settings.head_rate_factor))
    ]
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, weight_decay=settings.weight_decay, fused=True)
