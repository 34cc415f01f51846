"""The training loop of one stage.

Every random choice is seeded by the stage, epoch and step, so a resumed run takes exactly the
steps that an unbroken one would.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from retifuse.arrays import Indices
from retifuse.datasets.classes import is_ordered
from retifuse.errors import RetifuseError
from retifuse.progress import Meter, log
from retifuse.training import checkpoints, team
from retifuse.training.checkpoints import Position
from retifuse.training.feeding import Examples, epoch_order, training_batch
from retifuse.training.hardware import Hardware
from retifuse.training.objective import label_loss, with_teacher
from retifuse.training.recipe import StudentSettings, TrainingSettings
from retifuse.training.schedules import learning_rate

SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclass(frozen=True, kw_only=True)
class Stage:
    number: int
    name: str
    module: nn.Module
    examples: Examples
    teacher: tuple[nn.Module, StudentSettings] | None = None


def batches(rows: Indices, size: int, least: int = 2) -> list[Indices]:
    """Nearly equal batches of at most `size`, but never of one, which batch norm cannot take."""
    return np.array_split(rows, max(1, min(math.ceil(len(rows) / size), len(rows) // least)))


@torch.no_grad()
def infer(
    module: nn.Module, inputs: NDArray[Any], rows: Indices, batch_size: int, hardware: Hardware
) -> Iterator[tuple[Indices, Tensor]]:
    module.eval()
    for batch in batches(rows, batch_size):
        with hardware.autocast():
            outputs = module(torch.from_numpy(inputs[batch]).to(hardware.device))
        yield batch, outputs.float().cpu()


class Trainer:
    def __init__(
        self, stage: Stage, settings: TrainingSettings, hardware: Hardware, folder: Path
    ) -> None:
        self.stage, self.settings, self.hardware = stage, settings, hardware
        self.module = hardware.place(stage.module)
        self.learner = team.synchronised(self.module)
        self.checkpoint = folder / f"stage-{stage.number}.safetensors"
        self.best = folder / f"stage-{stage.number}-best.safetensors"
        self.position = checkpoints.read_position(self.checkpoint)
        self.steps = len(self._batches(stage.examples.train))
        self.optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer](
            self.module.parameters(), weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.GradScaler("cuda", enabled=hardware.precision == "float16")
        self.saved_at = time.monotonic()

    def run(self) -> list[dict[str, Any]]:
        """Train on from the checkpoint; leave the chosen weights in the module."""
        if self.checkpoint.exists():
            checkpoints.load_checkpoint(self.checkpoint, self.module, self.optimizer, self.scaler)
        epochs = self.settings.epochs
        done = self.position.epoch * self.steps + self.position.step
        with Meter(self.stage.name, epochs * self.steps, done=done) as meter:
            while self.position.epoch < epochs:
                meter.title = f"{self.stage.name}, epoch {self.position.epoch + 1} of {epochs}"
                self._train_epoch(meter)
                self._close_epoch()
        team.wait()
        if self.settings.keep == "best":
            checkpoints.load_weights(self.best, self.module)
        self.optimizer.zero_grad()
        return self.position.history

    def _train_epoch(self, meter: Meter) -> None:
        position = self.position
        order = epoch_order(self.stage.examples, self.settings.balance, self._random())
        self.module.train()
        for batch in self._batches(order)[position.step :]:
            started = time.monotonic()
            self.train_step(batch)
            position.step += 1
            position.seconds += time.monotonic() - started
            meter.advance()
            if self._is_due() and position.step < self.steps:
                self._save()

    def train_step(self, batch: Indices) -> None:
        examples, position, device = self.stage.examples, self.position, self.hardware.device
        random, rows = self._random(position.step + 1), team.share(batch)
        torch.manual_seed(int(random.integers(2**63)))
        arrays = training_batch(
            examples, rows, self.settings, self._progress(position.step), random
        )
        inputs, targets = (torch.from_numpy(array).to(device) for array in arrays)

        self.optimizer.param_groups[0]["lr"] = self._rate(position.step)
        self.optimizer.zero_grad()
        with self.hardware.autocast():
            logits = self.learner(inputs).float()
            loss = label_loss(logits, targets, self.settings, is_ordered(examples.classes))
            if self.stage.teacher:
                teacher, teaching = self.stage.teacher
                with torch.no_grad():
                    taught = teacher.eval()(inputs).float()
                loss = with_teacher(loss, logits, taught, teaching)
        weight = len(rows) * team.size() / len(batch)  # shares may differ by one image
        self.scaler.scale(weight * loss).backward()  # type: ignore[no-untyped-call]
        if self.settings.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.module.parameters(), self.settings.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        own = loss.item() * len(rows), int((logits.argmax(1) == targets).sum())
        losses, hits = zip(*team.gather(own), strict=True)
        position.loss_sum += self._finite(sum(losses))
        position.correct += sum(hits)

    def _validate(self) -> tuple[Tensor, Tensor]:
        examples, size = self.stage.examples, self.settings.batch_size
        for buffer in self.module.buffers() if team.size() > 1 else ():
            torch.distributed.broadcast(buffer, 0)  # batch norm's statistics, as they are saved
        rows = team.share(examples.val)
        own = (
            list(infer(self.module, examples.inputs, rows, size, self.hardware))
            if len(rows)
            else []
        )
        places, logits = zip(*(pair for part in team.gather(own) for pair in part), strict=True)
        return torch.cat(logits), torch.from_numpy(examples.targets[np.concatenate(places)])

    def _close_epoch(self) -> None:
        examples, position = self.stage.examples, self.position
        logits, targets = self._validate()
        record: dict[str, Any] = {
            "stage": self.stage.name,
            "epoch": position.epoch + 1,
            "learning_rate": self._rate(0),
            "train_loss": position.loss_sum / len(examples.train),
            "train_accuracy": position.correct / len(examples.train),
            "val_loss": self._finite(functional.cross_entropy(logits, targets).item()),
            "val_accuracy": (logits.argmax(1) == targets).double().mean().item(),
            "seconds": round(position.seconds, 1),
        }
        is_best = all(record["val_loss"] < past["val_loss"] for past in position.history)
        if self.settings.keep == "best" and is_best and team.is_leader():
            checkpoints.save_weights(self.best, self.module)
        self.position = Position(epoch=position.epoch + 1, history=[*position.history, record])
        if self._is_due() or self.position.epoch in (1, self.settings.epochs):
            self._save()
        log.info(
            "%(stage)s, epoch %(epoch)d: rate %(learning_rate).1e, loss %(train_loss).3f, "
            "validation loss %(val_loss).3f and accuracy %(val_accuracy).3f",
            record,
        )

    def _progress(self, step: int) -> float:
        return (self.position.epoch + step / self.steps) / self.settings.epochs

    def _rate(self, step: int) -> float:
        losses = [record["train_loss"] for record in self.position.history]
        return learning_rate(self.settings, self._progress(step), losses)

    def _random(self, step: int = 0) -> np.random.Generator:
        seeds = [self.settings.seed, self.stage.number, self.position.epoch, step]
        seeds += [team.rank()] if step else []  # the order is shared, the augmentation is not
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
        """The team shares each batch, so its size does not change what is learnt."""
        return batches(rows, self.settings.batch_size, 2 * team.size())

    def _save(self) -> None:
        if not team.is_leader():
            return
        checkpoints.save_checkpoint(
            self.checkpoint, self.position, self.module, self.optimizer, self.scaler
        )
        self.saved_at = time.monotonic()
